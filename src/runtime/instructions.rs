//! The executor of instruction skills, whose call returns their text and the names of their files.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{launch::Launcher, one_shot};
use crate::{
    executor::{Attempt, Executor, Outcome},
    json::json_text,
    memory::Intake,
    skill::{Diagnostic, Run, Skill, manifest::is_manifest_name},
};

pub(super) struct InstructionsExecutor {
    launcher: Arc<Launcher>,
}

impl InstructionsExecutor {
    pub fn new(launcher: Arc<Launcher>) -> Self {
        Self { launcher }
    }
}

impl Executor for InstructionsExecutor {
    /// A call starts no process, but the model may go on to run the skill's scripts. Their packages are
    /// installed later, by `Runtime::install_for_scripts`, so that the text serves at once.
    fn prepare<'a>(&'a self, skill: &'a Arc<Skill>) -> BoxFuture<'a, Vec<Diagnostic>> {
        Box::pin(async move {
            let mut diagnostics = self.launcher.sandbox.check(skill);
            diagnostics.extend(skill.snapshot.scripts().filter_map(|file| one_shot::check_line_endings(skill, file)));
            diagnostics
        })
    }

    fn run<'a>(&'a self, skill: &'a Arc<Skill>, attempt: Attempt<'a>) -> BoxFuture<'a, Outcome> {
        let Run::Instructions(body) = &skill.run else { unreachable!("this executor gets only instruction skills") };
        Box::pin(async move {
            let files: Vec<_> = bundled_files(skill).collect();
            let scripts: Vec<_> = skill.snapshot.scripts().collect();
            let arguments = attempt.arguments;
            let mut intake = Intake::new(attempt.host.memory());
            intake.make_room_for(body.len()).await;
            let data = json_text!({"instructions": body, "arguments": arguments, "files": files, "scripts": scripts});
            Outcome::success(data).with_memory(intake.take(body.len()))
        })
    }
}

/// The files that a model may read. The manifests are left out: it has their body, and the rest is not meant for it.
pub fn bundled_files(skill: &Skill) -> impl Iterator<Item = &str> {
    skill.snapshot.files.iter().map(String::as_str).filter(|file| !is_manifest_name(file))
}
