//! `skillgate new`: writes a working skill from the files in `templates/`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::print;

#[derive(Args)]
pub struct NewCommand {
    /// The skill's name, such as greet or orders:refund
    name: String,
    #[arg(long, value_enum, default_value = "python")]
    kind: TemplateKind,
    /// The directory of skills to put it in
    #[arg(long, value_name = "DIR", default_value = "skills")]
    skills: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum TemplateKind {
    /// skill.yaml and run.py
    Python,
    /// skill.yaml and run.js
    Node,
    /// A SKILL.md that tells a model how to do something
    Instructions,
}

impl NewCommand {
    pub fn run(self) -> Result<()> {
        let name = &self.name;
        ensure!(
            name.starts_with(char::is_alphanumeric)
                && name.chars().count() <= 64
                && name.chars().all(|c| c.is_alphanumeric() || "-_:.".contains(c)),
            "{name:?} cannot name a new skill: use up to 64 letters, digits and any of - _ : ."
        );
        ensure!(!name.to_lowercase().starts_with("skillgate"), "names that start with `skillgate` are reserved");
        let manifest = ("skill.yaml", include_str!("templates/skill.yaml"));
        let cases = ("evals.yaml", include_str!("templates/evals.yaml"));
        let files: &[_] = match self.kind {
            TemplateKind::Python => &[("run.py", include_str!("templates/run.py")), cases, manifest],
            TemplateKind::Node => &[("run.js", include_str!("templates/run.js")), cases, manifest],
            TemplateKind::Instructions => &[("SKILL.md", include_str!("templates/SKILL.md"))],
        };
        let dir = self.skills.join(name.replace(':', "_"));
        let created = fs::create_dir_all(&self.skills).and_then(|()| fs::create_dir(&dir));
        created.with_context(|| format!("cannot create {}", dir.display()))?;
        for (file, template) in files {
            fs::write(dir.join(file), template.replace("SKILL_NAME", name))?;
            print::line(&format!("Wrote {}", dir.join(file).display()));
        }
        let arguments = if matches!(self.kind, TemplateKind::Instructions) { "" } else { r#" '{"name": "Ada"}'"# };
        print::line(&format!("With the gateway running, try: skillgate call {name}{arguments}"));
        Ok(())
    }
}
