//! A manifest with `from`, which yields one skill for each function, tool or operation that its `expose` matches.
//!
//! Only the source itself knows those, so loading has two steps. [`CollectionManifest::load`] gives a stand-in skill,
//! with which the runtime describes the source. [`CollectionManifest::members`] then builds each member from three
//! layers of keys: the manifest's own, what the source says, and the entries of `expose`.

mod definition;
mod described;
mod expose;
mod file_parameters;
mod groups;
mod source;
mod source_block;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use definition::Definition;
pub use described::DescribedFunction;
use expose::Expose;
use serde_json::json;

use super::{
    Collection, Diagnostic, Function, Kind, Run, Skill, Snapshot,
    fields::ManifestFields,
    keys::ManifestKey,
    manifest::{self, LoadedManifest, NAME_KEYS, SourceFiles},
    manifest_file::ManifestFile,
    parameters, run_rules,
};
use crate::{
    config::{Config, Limits},
    openapi::DocumentSource,
    text::clip,
    yaml::YamlDocument,
};

/// How many calls of an async read one worker serves at once, unless the manifest says.
const ASYNC_READS_PER_WORKER: usize = 256;

pub struct CollectionManifest {
    pub name: String,
    /// Stands in for the members while the source is described. It declares all that any of them does.
    pub stand_in: Arc<Skill>,
    /// The functions that `expose` names exactly.
    pub named: Vec<String>,
    /// A hash of `from`, which stays the same through edits of the other keys.
    pub source_digest: String,
    /// The secrets that `from` uses, which every member has.
    source_secrets: Vec<String>,
    files: Vec<ManifestFile>,
    warnings: Vec<Diagnostic>,
    digest: String,
}

impl CollectionManifest {
    /// Reads a manifest for which [`LoadedManifest::is_collection`] is set, and so blocks.
    pub fn load(
        snapshot: Arc<Snapshot>,
        digest: &str,
        default_name: &str,
        config: &Config,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut diagnostics = Vec::new();
        let files = manifest::read_files(&snapshot, &config.limits, &mut diagnostics).map_err(|error| vec![error])?;
        let mut fields = ManifestFields::gather(&files, diagnostics);
        let name = manifest::name(&mut fields, default_name);
        let from = fields.get(ManifestKey::From).expect("a collection's manifest has `from`");
        let source_digest = manifest::revision(&from.value.to_string(), &name);
        let (run, expose) = (source::read(&from, &snapshot), read_expose(&fields));
        for field in [ManifestKey::Run, ManifestKey::Pipeline].map(|key| fields.stated(key)).into_iter().flatten() {
            let message = format!("a manifest has either `from` or `{}`, not both", field.spelled);
            fields.report(field.locate(Diagnostic::error("invalid-from", message).hint("remove one of them"), &[]));
        }
        let mut warnings = fields.diagnostics;
        warnings.extend(run.as_ref().err().into_iter().chain(expose.as_ref().err()).cloned());
        let (Ok((run, source_secrets)), Ok(expose), false) = (run, expose, warnings.iter().any(Diagnostic::is_error))
        else {
            return Err(warnings);
        };

        let stand_in_name = groups::best_granted_name(&name, config);
        let collection = Arc::new(Collection { name: name.clone(), members: Vec::new() });
        let mut stand_in = Skill {
            revision: manifest::revision(digest, &stand_in_name),
            function: Some(Function { collection, ..Function::default() }),
            snapshot,
            ..declaring_everything(&files, &expose, &stand_in_name, run)
        };
        add_secrets(&mut stand_in, &source_secrets);
        let exact = expose.entries.iter().filter(|entry| entry.is_exact());
        let named = exact.map(|entry| entry.pattern.trim().into()).collect();
        Ok(Self {
            name,
            stand_in: stand_in.into(),
            named,
            source_digest,
            source_secrets,
            files,
            warnings,
            digest: digest.into(),
        })
    }

    /// Builds the member for each function that is served, by the function's name. It fails as a whole only if there is
    /// none, or if a guard in `expose` has no function. `absent` names those that a remote source has
    /// withdrawn or that are held, so that a guard for one of them does not stop the others.
    pub fn members(
        &self,
        functions: &[DescribedFunction],
        absent: &[&str],
        config: &Config,
    ) -> Result<Vec<(String, LoadedManifest)>, Vec<Diagnostic>> {
        let expose = read_expose(&ManifestFields::gather(&self.files, Vec::new())).map_err(|error| vec![error])?;
        let found: Vec<_> = functions.iter().map(|function| (function.name.as_str(), function.is_public)).collect();
        let known: Vec<_> = found.iter().copied().chain(absent.iter().map(|name| (*name, true))).collect();
        let mut shared = [expose.unmatched(&known), self.warnings.clone()].concat();
        let served = functions.iter().filter(|function| expose.serves(&function.name, function.is_public));
        if served.clone().next().is_none() && !absent.iter().any(|name| expose.serves(name, true)) {
            let names: Vec<_> = found.iter().map(|(name, _)| *name).collect();
            let hint = match names.is_empty() {
                true if self.stand_in.entry().is_none() => "its server lists no tools".into(),
                true => "a module's public functions are those that it defines or exports, with no `_` in front".into(),
                false => format!("it has: {}", clip(&names.join(", "), 300)),
            };
            let error = Diagnostic::error("no-members", "`expose` serves none of what `from` has").hint(hint);
            shared.insert(0, expose.field.locate(error, &[]));
        }
        if shared.iter().any(Diagnostic::is_error) {
            return Err(shared);
        }

        let mut members: Vec<_> =
            served.map(|it| (it.name.clone(), self.member(it, &expose, shared.clone(), &config.limits))).collect();
        let names = members.iter().filter_map(|(_, loaded)| loaded.name.clone()).collect();
        let collection = Arc::new(Collection { name: self.name.clone(), members: names });
        for function in members.iter_mut().filter_map(|(_, loaded)| loaded.skill.as_mut()?.function.as_mut()) {
            function.collection = collection.clone();
        }
        groups::assign(members.iter_mut().filter_map(|(_, loaded)| loaded.skill.as_mut()), &self.digest, config);
        Ok(members)
    }

    fn member(
        &self,
        function: &DescribedFunction,
        expose: &Expose,
        diagnostics: Vec<Diagnostic>,
        limits: &Limits,
    ) -> LoadedManifest {
        let own_keys = ManifestFields::gather(&self.files, Vec::new());
        let from = own_keys.get(ManifestKey::From).expect("a collection's manifest has `from`");
        // A remote source has no file of its own, so findings point at the `from` that names it.
        let (file, line) = match (self.stand_in.entry(), &self.stand_in.run) {
            (Some(entry), _) => {
                (function.file.clone().unwrap_or_else(|| entry.to_string_lossy().into()), function.line)
            }
            (_, Run::OpenApi(service)) if let DocumentSource::File(file) = &service.document => (file.clone(), None),
            _ => (from.manifest.file.clone(), from.line(&[])),
        };
        let at_function = |diagnostic: Diagnostic| diagnostic.at(&file, line);
        let document = YamlDocument::of(function.keys(|key| own_keys.get(key).is_some()));
        let code = ManifestFile { file: file.clone(), document, body: None };

        // The manifest's name is the collection's, and its description is only for a function that has none.
        let mut fields = ManifestFields::gather(&self.files, diagnostics);
        [ManifestKey::From, ManifestKey::Expose].iter().chain(&NAME_KEYS).for_each(|key| _ = fields.remove(*key));
        let general_description = fields.remove(ManifestKey::Description);
        fields.overlay(&code, None, &code.document.value);
        expose.overlay(&mut fields, &function.name);
        // The schema that the code gives, unless the manifest replaces it.
        let own_parameters = fields.stated(ManifestKey::Parameters).and_then(|stated| {
            let own = function.parameters.as_ref()?;
            let is_exact = stated.entry.is_some_and(|[_, pattern]| pattern.trim() == function.name);
            let is_own = std::ptr::eq(stated.manifest, &code);
            if is_own { Some(own.clone()) } else { file_parameters::amend(&mut fields, &stated, own, is_exact) }
        });
        let document = YamlDocument::of(json!({ManifestKey::Parameters.as_str(): own_parameters}));
        let amended = ManifestFile { file: file.clone(), document, body: None };
        if own_parameters.is_some() {
            fields.overlay(&amended, None, &amended.document.value);
        }

        let name = self.member_name(&mut fields, &function.name);
        let says_nothing =
            [ManifestKey::Description, ManifestKey::Parameters].iter().all(|it| fields.get(*it).is_none());
        let problem = says_nothing.then_some("it has neither a `description` nor `parameters`");
        if let Some(problem) = function.problem.as_deref().or(problem) {
            let hint = function.hint.as_deref().unwrap_or("describe it in the code, or leave it out of `expose`");
            let message = format!("`{}` cannot be described: {}", clip(&function.name, 80), clip(problem, 400));
            let diagnostics = vec![at_function(Diagnostic::error("undescribable", message).hint(hint))];
            return LoadedManifest { name: Some(name), skill: None, diagnostics, is_collection: false };
        }
        function.warnings.iter().for_each(|it| fields.report(at_function(Diagnostic::warning("hidden-parameter", it))));
        let stated = fields.stated(ManifestKey::Description).or(general_description);
        let description = stated
            .and_then(|field| manifest::description_text(field.value))
            .filter(|text| !text.is_empty())
            .unwrap_or_else(|| {
                let warning =
                    Diagnostic::warning("no-description", "the function has no description, so its name is used");
                fields.report(at_function(warning.hint("give it a docstring, or a `description` in `expose`")));
                function.name.replace('_', " ")
            });

        let states_calls = fields.get(ManifestKey::CallsPerWorker).is_some();
        let Skill { run, snapshot, .. } = &*self.stand_in;
        let digest = &self.digest_with(&function.digest);
        let files = SourceFiles { manifests: &self.files, snapshot, digest, limits };
        let mut loaded = manifest::build(fields, name, &description, Some(run.clone()), files);
        for diagnostic in loaded.diagnostics.iter_mut().filter(|it| it.file.as_ref() == Some(&file)) {
            diagnostic.line = diagnostic.line.or(line);
        }
        if let Some(skill) = &mut loaded.skill {
            add_secrets(skill, &self.source_secrets);
            if skill.runs_in_workers() && !skill.ignored_lints.iter().any(|rule| rule == file_parameters::PATH_RULE) {
                loaded
                    .diagnostics
                    .extend(own_parameters.iter().flat_map(file_parameters::warn_of_paths).map(at_function));
            }
            if function.is_async && skill.kind == Kind::Read && !states_calls {
                skill.calls_per_worker = ASYNC_READS_PER_WORKER;
            }
            skill.function = Some(Function {
                name: function.name.clone(),
                is_async: function.is_async,
                takes_context: function.takes_context,
                location: (file, line),
                target: function.target.clone(),
                ..Function::default()
            });
        }
        loaded
    }

    /// The revision that the member called `name` has with this definition.
    pub fn revision_of(&self, name: &str, definition: &Definition) -> String {
        manifest::revision(&self.digest_with(&definition.digest()), name)
    }

    fn digest_with(&self, definition_digest: &str) -> String {
        format!("{}{definition_digest}", self.digest)
    }

    /// A `name` in an entry of `expose` takes the place of the function's.
    fn member_name(&self, fields: &mut ManifestFields, function: &str) -> String {
        let prefix = format!("{}:", self.name);
        let stated = NAME_KEYS.into_iter().filter_map(|key| fields.remove(key)?.as_typed()).next();
        let own = stated.as_deref().map_or(function, |stated| stated.strip_prefix(&prefix).unwrap_or(stated));
        // The store knows a collection only from its members' names, which end at their last colon.
        manifest::name(fields, &(prefix + &own.replace(':', "_")))
    }
}

fn add_secrets(skill: &mut Skill, names: &[String]) {
    skill.secrets.extend(names.iter().filter(|name| !skill.secrets.contains(name)).cloned().collect::<Vec<_>>());
}

/// The keys of a member that come from the manifest, for a finding that must point at one of them.
pub(super) fn overlay_member_keys(fields: &mut ManifestFields, function: &str) {
    if let Ok(expose) = read_expose(fields) {
        [ManifestKey::Description].iter().chain(&NAME_KEYS).for_each(|key| _ = fields.remove(*key));
        expose.overlay(fields, function);
    }
}

fn read_expose<'a>(fields: &ManifestFields<'a>) -> Result<Expose<'a>, Diagnostic> {
    let missing = || {
        let error = Diagnostic::error("invalid-expose", "there is no `expose`, which says what to serve");
        let error = error.hint(r#"add `expose: {"*": {}}` to serve them all"#);
        fields.get(ManifestKey::From).map_or(error.clone(), |from| from.locate(error, &[]))
    };
    Expose::read(fields.stated(ManifestKey::Expose).ok_or_else(missing)?)
}

/// A skill with the secrets and the permissions of every entry. Mistakes in them are reported for the members.
fn declaring_everything(files: &[ManifestFile], expose: &Expose, name: &str, run: Run) -> Skill {
    let mut all = Skill::new(name, "", parameters::any_object(), run);
    all.permissions.network = false;
    for entry in &expose.entries {
        let (mut fields, mut one) = (ManifestFields::gather(files, Vec::new()), all.clone());
        one.permissions = Skill::DEFAULT_PERMISSIONS;
        expose.overlay_entry(&mut fields, entry);
        run_rules::apply(&mut fields, &mut one);
        all.secrets.extend(one.secrets);
        all.permissions.network |= one.permissions.network;
        all.permissions.read.extend(one.permissions.read);
        all.permissions.write.extend(one.permissions.write);
    }
    all
}
