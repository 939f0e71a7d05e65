//! One call on its way through the path: its record so far, its deadlines and its one reply.

use std::{borrow::Cow, sync::Arc};

use serde_json::{Map, Value};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Call, Origin,
    admit::Named,
    parent::{Descendant, Trail},
    sensitive::{self, Sensitive},
};
use crate::{
    builtin,
    catalog::Catalog,
    envelope::{Envelope, Failure},
    schema,
    skill::{Passage, Skill},
    store::Record,
    telemetry::{Span, Telemetry},
    text,
    trust::Mask,
};

/// Longer than any skill's name, and short enough for an index.
const NAME_CHARS: usize = 300;
const REASON_CHARS: usize = 2000;

pub struct Invocation {
    pub origin: Arc<Origin>,
    /// One catalog serves the call from start to end.
    pub catalog: Arc<Catalog>,
    pub record: Record,
    /// The skill that it names, if that serves.
    skill: Option<Arc<Skill>>,
    pub span: Option<Span>,
    started: Instant,
    /// From the caller's `timeout_ms`, or a child's from its parent.
    pub deadline: Option<Instant>,
    /// From `Prefer: respond-async`.
    pub answer_at: Option<Instant>,
    /// The values of its own `x-sensitive` arguments.
    pub declared: Sensitive,
    /// The values that calls above or below it have declared.
    pub learned: Sensitive,
    /// The fields of its envelope that its pipeline passes to an `x-sensitive` argument.
    pub sensitive_result: Vec<Passage>,
    /// Once its schema has accepted the arguments, that says exactly where the sensitive ones are. In arguments that
    /// were refused, a value may be in the wrong place too.
    pub is_masked_by_position: bool,
    pub result_chars: Option<usize>,
    pub is_dry_run: bool,
    /// Taken by the first reply.
    pub reply: Option<oneshot::Sender<Envelope>>,
}

impl Invocation {
    pub fn begin(
        origin: Arc<Origin>,
        catalog: Arc<Catalog>,
        call: &Call,
        replica: &str,
        reply: oneshot::Sender<Envelope>,
    ) -> Self {
        let started = Instant::now();
        let record = Record {
            caller: origin.caller.name.to_string(),
            project: origin.caller.project.to_string(),
            on_behalf_of: origin.on_behalf_of.clone(),
            conversation_id: origin.conversation_id.clone(),
            parent_id: origin.parent.as_ref().map(|parent| parent.id.clone()),
            request_id: origin.request_id.clone(),
            replica: replica.into(),
            reason: call.reason.as_deref().map(|reason| text::clip(reason, REASON_CHARS).into()),
            ..Record::begin()
        };
        Self {
            declared: Sensitive::default(),
            learned: origin.parent.as_ref().map(|parent| parent.sensitive.clone()).unwrap_or_default(),
            sensitive_result: call.sensitive_result.clone(),
            is_masked_by_position: false,
            origin,
            catalog,
            record,
            skill: None,
            span: None,
            started,
            deadline: call.timeout.and_then(|timeout| started.checked_add(timeout)),
            answer_at: call.answer_after.and_then(|wait| started.checked_add(wait)),
            result_chars: None,
            is_dry_run: false,
            reply: Some(reply),
        }
    }

    pub fn name(&mut self, name: &str, skill: Option<&Arc<Skill>>) {
        self.skill = skill.cloned();
        self.record.skill = (!name.is_empty()).then(|| text::clip(name, NAME_CHARS).into());
        if let Some(skill) = skill {
            self.stamp(skill);
        }
    }

    pub fn stamp(&mut self, skill: &Skill) {
        self.record.version = skill.version.clone();
        self.record.revision = Some(skill.revision.clone()).filter(|revision| !revision.is_empty());
    }

    /// Decodes the arguments, and puts a masked copy in the record.
    pub fn take_arguments(
        &mut self,
        named: &Named,
        sent: Value,
        max_nesting: usize,
    ) -> Result<Map<String, Value>, Failure> {
        let undecoded = (!sent.is_object()).then(|| sent.clone());
        let decoded = schema::decode(sent, max_nesting, &mut self.record.repairs);
        let mut copy =
            decoded.as_ref().map_or_else(|_| undecoded.unwrap_or_default(), |arguments| arguments.clone().into());
        match named.skill.filter(|skill| skill.name != builtin::CALL) {
            Some(skill) if skill.sensitive_names().next().is_none() => {}
            Some(skill) if copy.is_object() => self.conceal(skill.mask(&mut copy)),
            Some(_) => copy = text::MASK.into(),
            // A skill that does not load may have any argument that is sensitive.
            None if named.own_name.is_some() && named.skill.is_none() => match &mut copy {
                Value::Object(fields) => fields.values_mut().for_each(|field| *field = text::MASK.into()),
                other => *other = text::MASK.into(),
            },
            // With no schema to go by, as after a slip in the name, hide whatever any skill calls sensitive.
            None => self.conceal(schema::mask_by_name(&mut copy, self.catalog.sensitive_names())),
        }
        self.record.arguments = copy;
        decoded
    }

    pub fn conceal(&mut self, values: Vec<String>) {
        self.declared.values.extend(values);
    }

    /// Settles how the arguments are stored, once they have been accepted.
    pub fn mask_accepted_arguments(&mut self, secrets: &Mask) {
        sensitive::mask_arguments(&mut self.record, secrets);
        if !self.learned.is_empty() {
            sensitive::mask_arguments(&mut self.record, &self.learned.beyond(&self.declared).mask());
        }
        if !self.declared.is_empty() {
            self.declared.note_shown(&self.record.arguments);
        }
        self.is_masked_by_position = true;
    }

    /// Takes the arguments of the first call under its key, whose record knows better what to mask: the schema may be
    /// gone, or a call below that one may have shown an argument to be sensitive.
    pub fn take_masked_arguments(&mut self, first: &mut Record) {
        (self.record.arguments, self.record.normalized) = (first.arguments.take(), first.normalized.take());
        self.is_masked_by_position = true;
    }

    /// Takes in the values that calls below it have declared.
    pub fn learn(&mut self, below: &Sensitive) {
        if !below.is_empty() {
            let new = below.beyond(&self.declared);
            sensitive::mask_arguments(&mut self.record, &new.mask());
            self.learned.add(&new);
        }
    }

    pub fn all_sensitive(&self) -> Sensitive {
        let mut all = self.declared.clone();
        all.add(&self.learned);
        all
    }

    /// `limit`, or the caller's deadline if that comes first.
    pub fn by(&self, limit: Instant) -> Instant {
        self.deadline.map_or(limit, |deadline| deadline.min(limit))
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
            || self.origin.parent.as_ref().is_some_and(|parent| parent.has_ended())
    }

    pub fn conclude(&mut self, result: Result<Value, Failure>, telemetry: &Telemetry) {
        self.record.duration_ms = Some(self.started.elapsed().as_micros() as f64 / 1000.0);
        if let (Ok(data), false) = (&result, self.sensitive_result.is_empty()) {
            let mut envelope = serde_json::json!({"data": data, "extra": self.record.extra});
            let mut fed = Sensitive::default();
            fed.values.extend(self.sensitive_result.iter().flat_map(|passage| passage.mask(&mut envelope)));
            self.learned.add(&fed);
            // The calls below this one may have given it the value.
            let trail = Trail { sensitive: fed, ..Trail::default() };
            self.origin.parent.iter().for_each(|parent| parent.follow(&trail));
        }
        self.record.conclude(result);
        if let Some(parent) = &self.origin.parent {
            parent
                .add_descendant(Descendant { id: self.record.id.clone(), marks_arguments: !self.declared.is_empty() });
        }
        telemetry.end(&self.record, self.skill.as_deref(), self.span.as_ref());
    }

    /// The record as it may be stored.
    pub fn storable(&self) -> Cow<'_, Record> {
        if self.declared.is_empty() && self.learned.is_empty() {
            return Cow::Borrowed(&self.record);
        }
        let (mask, mut record) = (self.all_sensitive().mask(), self.record.clone());
        if !self.is_masked_by_position {
            sensitive::mask_arguments(&mut record, &mask);
        }
        sensitive::mask_outcome(&mut record, &mask);
        Cow::Owned(record)
    }

    /// Only the first reply counts: a call that was answered `in_progress` still runs to its end.
    pub fn reply(&mut self, mut envelope: Envelope) {
        (envelope.meta.result_chars, envelope.meta.has_output_schema) =
            (self.result_chars, self.skill.as_ref().is_some_and(|skill| skill.output.is_some()));
        envelope.meta.dry_run = self.is_dry_run;
        if let Some(reply) = self.reply.take() {
            _ = reply.send(envelope);
        }
    }
}
