//! The first stage: works out what a call asks for, and begins its record.
//!
//! This stage refuses nothing. It comes before the guards so that even a refused call's record is complete and masked.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::{
    draft::{ArgumentMasking, Draft},
    invocation::Invocation,
    keys::{self, KeyMode, repeats},
    lookup::{self, Lookup, Target},
    request::{Call, HeldBack},
    sensitive::Sensitive,
};
use crate::{
    builtin::{self, Builtins},
    catalog::Catalog,
    config::Config,
    envelope::Failure,
    route::Router,
    schema::{self, Repair},
    store::{RUNNING, Record},
    text,
};

/// This is longer than any skill's name, and short enough for a database index.
const MAX_NAME_CHARS: usize = 300;
const MAX_REASON_CHARS: usize = 2000;

pub struct ResolveStage {
    pub config: Arc<Config>,
    pub replica: String,
    pub builtins: Arc<Builtins>,
    pub router: Arc<Router>,
}

pub struct Resolved {
    pub draft: Box<Draft>,
    pub call: DecodedCall,
}

/// What a call asks for. Nothing in it has been checked yet.
pub struct DecodedCall {
    pub lookup: Lookup,
    /// The arguments as an object, without those that are meant for the gateway, or else why they are not an object.
    pub arguments: Result<Map<String, Value>, Failure>,
    /// The idempotency key, whether it came beside the arguments or among them.
    pub key: Option<String>,
    pub key_mode: KeyMode,
    pub is_dry_run: bool,
    pub skips_cache: bool,
    pub refusal: Option<Failure>,
    pub held_back: Option<HeldBack>,
}

impl ResolveStage {
    pub fn run(&self, invocation: &Invocation, mut call: Call) -> Resolved {
        let (limits, mut repairs) = (&self.config.limits, Vec::new());
        call.unwrap_skillgate_call(limits.nesting, &mut repairs);
        let lookup = lookup::find(&self.builtins, &invocation.catalog, &call.skill);
        repairs.extend(lookup.had_prefix.then(|| Repair { path: String::new(), rule: "name_prefix".into() }));
        let skill = lookup.skill();

        let undecoded = (!call.arguments.is_object()).then(|| call.arguments.clone());
        let mut arguments = schema::decode(call.arguments, limits.nesting, &mut repairs);
        let mut recorded_arguments =
            arguments.as_ref().map_or_else(|_| undecoded.unwrap_or_default(), |arguments| arguments.clone().into());
        let declared = Sensitive::new(mask_sent_arguments(&mut recorded_arguments, &lookup, &invocation.catalog));

        let mut key_mode = call.key_mode;
        if let (KeyMode::RepeatsRefused { repeat_of }, Ok(arguments), Some(name)) =
            (&mut key_mode, &mut arguments, skill.and_then(|skill| repeats::argument(skill)))
        {
            *repeat_of = repeats::take_id(arguments, name).or(repeat_of.take());
        }
        let key_argument =
            arguments.as_mut().ok().and_then(|arguments| arguments.shift_remove(schema::IDEMPOTENCY_KEY));
        let key = key_mode.choose_key(call.key, key_argument);

        let name = lookup.own_name().unwrap_or(&lookup.name);
        let record = Record {
            skill: (!name.is_empty()).then(|| text::clip(name, MAX_NAME_CHARS).into()),
            reason: call.reason.as_deref().map(|reason| text::clip(reason, MAX_REASON_CHARS).into()),
            idempotency_key: key.as_deref().map(|key| text::clip(key, keys::MAX_CHARS).into()),
            arguments: recorded_arguments,
            repairs,
            ..self.new_record(invocation)
        };
        let mut draft = Box::new(Draft {
            record,
            skill: skill.cloned(),
            result_chars: skill.and_then(|skill| skill.result_chars).unwrap_or(limits.result_chars),
            declared,
            learned: self.known_sensitive(invocation, &lookup),
            argument_masking: ArgumentMasking::BySearch,
        });
        if let Some(skill) = skill {
            draft.set_revision(skill);
        }
        let is_dry_run = call.dry_run.applies_to(skill.map(Arc::as_ref));
        let Call { skips_cache, refusal, held_back, .. } = call;
        Resolved {
            draft,
            call: DecodedCall { lookup, arguments, key, key_mode, is_dry_run, skips_cache, refusal, held_back },
        }
    }

    fn new_record(&self, Invocation { id, started_at, origin, .. }: &Invocation) -> Record {
        Record {
            id: id.clone(),
            started_at: *started_at,
            status: RUNNING.into(),
            caller: origin.caller.name.to_string(),
            project: origin.caller.project.to_string(),
            on_behalf_of: origin.on_behalf_of.clone(),
            conversation_id: origin.conversation_id.clone(),
            parent_id: origin.parent.as_ref().map(|parent| parent.id.clone()),
            request_id: origin.request_id.clone(),
            replica: self.replica.clone(),
            ..Record::default()
        }
    }

    /// The values that other calls have shown to be sensitive, and that may turn up in this one.
    fn known_sensitive(&self, invocation: &Invocation, lookup: &Lookup) -> Sensitive {
        let mut known = invocation.parent().map(|parent| parent.sensitive.clone()).unwrap_or_default();
        if lookup.name == builtin::SEARCH {
            // A model may quote a value from one of its earlier calls in a search.
            known.values.extend(self.router.sensitive.of(&invocation.origin.asker()));
        }
        known
    }
}

/// Masks the record's copy of the arguments, and returns the sensitive values that it took out.
fn mask_sent_arguments(arguments: &mut Value, lookup: &Lookup, catalog: &Catalog) -> Vec<String> {
    match (&lookup.target, arguments) {
        (Target::Serving(skill), arguments) if skill.name != builtin::CALL => match arguments {
            _ if skill.sensitive_names().next().is_none() => {}
            Value::Object(_) => return skill.mask(arguments),
            _ => *arguments = text::MASK.into(),
        },
        // With no schema to go by, as after a slip in the name, hide whatever any skill calls sensitive.
        (Target::Serving(_) | Target::Unknown, arguments) => {
            return schema::mask_by_name(arguments, catalog.sensitive_names());
        }
        // A skill that does not load may have any argument that is sensitive.
        (Target::NotServing(_), Value::Object(fields)) => {
            fields.values_mut().for_each(|field| *field = text::MASK.into());
        }
        (Target::NotServing(_), arguments) => *arguments = text::MASK.into(),
    }
    Vec::new()
}
