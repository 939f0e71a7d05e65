//! The first stage: works out what a call asks for, and begins its record.
//!
//! This stage refuses nothing. It comes before the guards so that even a refused call's record is complete and masked.

use std::sync::Arc;

use serde_json::Value;

use super::{
    arguments,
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
    json::JsonText,
    memory::{ARGUMENT_COPIES, CALL_BYTES, Reservation},
    route::Router,
    schema::{self, Repair},
    store::{RUNNING, Record},
    task::compute,
    text,
    trust::Mask,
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
    pub arguments: Result<JsonText, Failure>,
    /// Whether `arguments` are those that the record has masked, with nothing taken out.
    pub is_as_recorded: bool,
    /// The idempotency key, whether it came beside the arguments or among them.
    pub key: Option<String>,
    pub key_mode: KeyMode,
    pub is_dry_run: bool,
    pub skips_cache: bool,
    pub refusal: Option<Failure>,
    pub held_back: Option<HeldBack>,
}

impl ResolveStage {
    pub async fn run(&self, invocation: &Invocation, mut call: Call) -> Resolved {
        let mut held = Reservation::default();
        if !invocation.is_root() {
            // A root's arguments are held by its request, and the first copy of a step's by its pipeline.
            call.memory.shrink_to(call.arguments.size());
            let copies = if call.is_step { ARGUMENT_COPIES - 1 } else { ARGUMENT_COPIES };
            let bytes = CALL_BYTES + call.arguments.size() * copies;
            match Box::pin(invocation.memory.hold_instead(&mut call.memory, bytes)).await {
                Ok(()) => held = std::mem::take(&mut call.memory),
                Err(refusal) => {
                    held = invocation.memory.charge(std::mem::take(&mut call.memory).bytes());
                    call.refusal = call.refusal.or(Some(refusal.into()));
                }
            }
        }
        let (limits, mut repairs, size) = (&self.config.limits, Vec::new(), call.arguments.size());
        let decode = || {
            call.unwrap_skillgate_call(limits.nesting, &mut repairs);
            let lookup = lookup::find(&self.builtins, &invocation.catalog, &call.skill);
            repairs.extend(lookup.had_prefix.then(|| Repair { path: String::new(), rule: "name_prefix".into() }));
            let mut arguments = schema::decode(call.arguments.clone(), limits.nesting, &mut repairs);
            let sent = arguments.clone().unwrap_or(std::mem::take(&mut call.arguments));
            if let (KeyMode::RepeatsRefused { repeat_of }, Ok(arguments), Some(name)) =
                (&mut call.key_mode, &mut arguments, lookup.skill().and_then(|skill| repeats::argument(skill)))
            {
                *repeat_of = repeats::take_id(arguments, name).or(repeat_of.take());
            }
            let key_argument = arguments.as_mut().ok().and_then(|it| it.take_field(schema::IDEMPOTENCY_KEY));
            (lookup, sent, arguments, key_argument)
        };
        let (lookup, sent, arguments, key_argument) = compute(size, decode).await;
        let is_as_recorded = arguments.as_ref().is_ok_and(|arguments| arguments.shares_bytes_with(&sent));
        let (skill, key_mode) = (lookup.skill(), call.key_mode);
        let key = key_mode.choose_key(call.key, key_argument);

        let (recorded_arguments, declared) = match self.mask_sent(invocation, sent, &lookup, &mut held).await {
            Ok(masked) => masked,
            // Nothing says which of the arguments are sensitive, so the record gets none of them.
            Err(failure) => {
                call.refusal = call.refusal.or(Some(failure));
                (JsonText::of(text::MASK), Sensitive::default())
            }
        };

        let name = lookup.own_name().unwrap_or(&lookup.name);
        let mut record = Record {
            skill: (!name.is_empty()).then(|| text::clip(name, MAX_NAME_CHARS).into()),
            reason: call.reason.as_deref().map(|reason| text::clip(reason, MAX_REASON_CHARS).into()),
            idempotency_key: key.as_deref().map(|key| text::clip(key, keys::MAX_CHARS).into()),
            arguments: recorded_arguments,
            repairs,
            ..self.new_record(invocation)
        };
        if let Some(mask) = invocation.origin.caller.credentials.mask() {
            mask_credentials(&mut record, mask, &lookup);
        }
        let mut draft = Box::new(Draft {
            record,
            skill: skill.cloned(),
            result_chars: skill.and_then(|skill| skill.result_chars).unwrap_or(limits.result_chars),
            declared,
            learned: self.known_sensitive(invocation, &lookup),
            argument_masking: ArgumentMasking::BySearch,
            held,
            waiting_record: None,
        });
        if let Some(skill) = skill {
            draft.set_revision(skill);
        }
        let is_dry_run = call.dry_run.applies_to(skill.map(Arc::as_ref));
        let Call { skips_cache, refusal, held_back, .. } = call;
        Resolved {
            draft,
            call: DecodedCall {
                lookup,
                arguments,
                is_as_recorded,
                key,
                key_mode,
                is_dry_run,
                skips_cache,
                refusal,
                held_back,
            },
        }
    }

    /// Masks the record's copy of the arguments, and returns it with the sensitive values that it took out.
    async fn mask_sent(
        &self,
        Invocation { catalog, memory, .. }: &Invocation,
        sent: JsonText,
        lookup: &Lookup,
        held: &mut Reservation,
    ) -> Result<(JsonText, Sensitive), Failure> {
        let has_nothing_to_mask = match &lookup.target {
            Target::Serving(skill) if skill.name != builtin::CALL => !skill.has_sensitive_arguments(),
            Target::Serving(_) | Target::Unknown => catalog.sensitive_names().is_empty(),
            Target::NotServing(_) => false,
        };
        if has_nothing_to_mask {
            return Ok((sent, Sensitive::default()));
        }
        let mask = |tree: &mut Value| mask_sent_arguments(tree, lookup, catalog);
        let (masked, found) = Box::pin(arguments::masked(&sent, memory, &self.config.limits, mask)).await?;
        let declared = Sensitive::new(found);
        Box::pin(declared.hold(memory, held, sent.size())).await?;
        Ok((masked, declared))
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
            asked_at: Some(origin.asked_at),
            replica: self.replica.clone(),
            ..Record::default()
        }
    }

    /// The values that other calls have shown to be sensitive, and that may turn up in this one.
    fn known_sensitive(&self, invocation: &Invocation, lookup: &Lookup) -> Sensitive {
        let mut known = invocation.parent().map(|parent| parent.sensitive.clone()).unwrap_or_default();
        let ancestors = invocation.parent().into_iter().flat_map(|parent| parent.lineage());
        known.values.extend(ancestors.flat_map(|ancestor| ancestor.used_tokens.to_vec()));
        known.values.extend(invocation.origin.caller.credentials.masked_values().filter(|_| !invocation.is_root()));
        if lookup.name == builtin::SEARCH {
            // A model may quote a value from one of its earlier calls in a search.
            known.values.extend(self.router.sensitive.of(&invocation.origin.asker()));
        }
        known
    }
}

/// Masks the request's own credentials in all that the caller has written, whichever skill the call is for.
fn mask_credentials(record: &mut Record, mask: &Mask, lookup: &Lookup) {
    mask.json(&mut record.arguments);
    let unknown_name = record.skill.as_mut().filter(|_| lookup.own_name().is_none());
    let texts = [record.reason.as_mut(), record.idempotency_key.as_mut(), unknown_name].into_iter().flatten();
    texts.chain(record.repairs.iter_mut().map(|repair| &mut repair.path)).for_each(|text| mask.excerpt(text));
}

/// Returns the sensitive values that it took out.
fn mask_sent_arguments(arguments: &mut Value, lookup: &Lookup, catalog: &Catalog) -> Vec<String> {
    match (&lookup.target, arguments) {
        (Target::Serving(skill), arguments) if skill.name != builtin::CALL => match arguments {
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
