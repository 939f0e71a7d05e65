//! `skillgate new`: writes a working skill from the files in `templates/`, or a collection for an existing module.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::print;
use crate::skill::{Language, manifest::is_manifest_name};

/// The files that declare a module's packages. They are copied with it.
const PYTHON_DEPENDENCIES: [&str; 2] = ["requirements.txt", "pyproject.toml"];
const NODE_DEPENDENCIES: [&str; 2] = ["package.json", "package-lock.json"];

#[derive(Args)]
pub struct NewCommand {
    /// The skill's name, such as greet or orders:refund
    name: String,
    /// The kind of skill to write
    #[arg(long, value_enum, default_value = "python")]
    kind: TemplateKind,
    /// Serve the functions of this Python, JavaScript or TypeScript file
    #[arg(long, value_name = "FILE", conflicts_with = "kind")]
    from: Option<PathBuf>,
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
    /// skill.yaml and prompt.md, which a model of the configuration answers
    Prompt,
    /// A SKILL.md that tells a model how to do something
    Instructions,
}

pub fn check_name(name: &str) -> Result<()> {
    ensure!(
        name.starts_with(char::is_alphanumeric)
            && name.chars().count() <= 64
            && name.chars().all(|c| c.is_alphanumeric() || "-_:.".contains(c)),
        "{name:?} cannot name a new skill: use up to 64 letters, digits and any of - _ : ."
    );
    ensure!(!name.to_lowercase().starts_with("skillgate"), "names that start with `skillgate` are reserved");
    Ok(())
}

/// A module's key in `from`, and the names of its file and of the lists of dependencies beside it.
pub fn module_files(module: &Path) -> Result<(&'static str, Vec<&str>)> {
    let file = module.file_name().and_then(|file| file.to_str()).unwrap_or_default();
    let (language, dependencies) = match Language::of(file) {
        Some(Language::Python) => ("python", PYTHON_DEPENDENCIES),
        Some(Language::Node) => ("node", NODE_DEPENDENCIES),
        _ => bail!("{} is not a Python, JavaScript or TypeScript file", module.display()),
    };
    let beside = dependencies.into_iter().filter(|name| module.with_file_name(name).is_file());
    Ok((language, [file].into_iter().chain(beside).collect()))
}

impl NewCommand {
    pub fn run(self) -> Result<()> {
        let name = &self.name;
        check_name(name)?;
        let dir = self.skills.join(name.replace(':', "_"));
        match &self.from {
            Some(module) => self.wrap(module, &dir),
            None => self.write_templates(&dir),
        }
    }

    fn create(&self, dir: &Path) -> Result<()> {
        anyhow::ensure!(!dir.exists(), "{} exists already. Edit it, or choose another name", dir.display());
        let created = fs::create_dir_all(&self.skills).and_then(|()| fs::create_dir(dir));
        created.with_context(|| format!("cannot create {}", dir.display()))
    }

    /// Writes a collection's manifest beside the module, which is copied first unless it is in `dir` already.
    fn wrap(&self, module: &Path, dir: &Path) -> Result<()> {
        let (language, files) = module_files(module)?;
        let file = files[0];
        let real = module.canonicalize().with_context(|| format!("cannot read {}", module.display()))?;
        let inside = dir.canonicalize().ok().and_then(|dir| Some(real.strip_prefix(dir).ok()?.to_str()?.to_owned()));
        if inside.is_some() {
            let mut names = fs::read_dir(dir)?.flatten().map(|entry| entry.file_name());
            ensure!(!names.any(|it| is_manifest_name(&it.to_string_lossy())), "{} is a skill already", dir.display());
        } else {
            self.create(dir)?;
            for name in files {
                let (from, to) = (module.with_file_name(name), dir.join(name));
                fs::copy(&from, &to).with_context(|| format!("cannot copy {}", from.display()))?;
                print::line(&format!("Copied {} to {}", from.display(), to.display()));
            }
        }
        let source = format!("{{{language}: {}}}", serde_json::Value::from(inside.as_deref().unwrap_or(file)));
        let manifest = include_str!("templates/collection.yaml").replace("SKILL_NAME", &self.name);
        fs::write(dir.join("skill.yaml"), manifest.replace("SKILL_SOURCE", &source))?;
        print::line(&format!("Wrote {}", dir.join("skill.yaml").display()));
        print::line(
            "It serves every public function. Say there which are reads, and copy any files that the module imports.",
        );
        print::line(&format!("Then try: skillgate check {}", dir.display()));
        Ok(())
    }

    fn write_templates(&self, dir: &Path) -> Result<()> {
        let name = &self.name;
        let manifest = ("skill.yaml", include_str!("templates/skill.yaml"));
        let cases = ("evals.yaml", include_str!("templates/evals.yaml"));
        let files: &[_] = match self.kind {
            TemplateKind::Python => &[("run.py", include_str!("templates/run.py")), cases, manifest],
            TemplateKind::Node => &[("run.js", include_str!("templates/run.js")), cases, manifest],
            TemplateKind::Prompt => &[
                ("prompt.md", include_str!("templates/prompt.md")),
                ("skill.yaml", include_str!("templates/prompt.yaml")),
            ],
            TemplateKind::Instructions => &[("SKILL.md", include_str!("templates/SKILL.md"))],
        };
        self.create(dir)?;
        for (file, template) in files {
            fs::write(dir.join(file), template.replace("SKILL_NAME", name))?;
            print::line(&format!("Wrote {}", dir.join(file).display()));
        }
        let arguments = match self.kind {
            TemplateKind::Python | TemplateKind::Node => r#" '{"name": "Ada"}'"#,
            TemplateKind::Prompt => {
                print::line("It serves once the gateway's configuration has an entry in `models` for it.");
                r#" '{"text": "The ferry leaves at nine."}'"#
            }
            TemplateKind::Instructions => "",
        };
        print::line(&format!("With the gateway running, try: skillgate call {name}{arguments}"));
        Ok(())
    }
}
