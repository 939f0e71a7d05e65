//! What a way in needs to know of a skill in order to show one of its results to a model.

use crate::{envelope::Envelope, skill::Skill, text::MASK};

/// Notes in the envelope past how many characters a model gets a digest, and how its data stands to the output schema
/// that MCP clients know. `is_stored` says that the data comes from a record, and so perhaps from an earlier revision.
pub fn annotate(envelope: &mut Envelope, skill: Option<&Skill>, result_chars: usize, is_stored: bool) {
    let Envelope { success, data, meta, .. } = envelope;
    let schema = skill.and_then(Skill::listed_output);
    // Any other data has just passed its schema, or is so long that only its digest is shown.
    let needs_check = || {
        let may_be_shown = *success && data.size() <= result_chars.saturating_mul(char::MAX_LEN_UTF8);
        may_be_shown && (is_stored || data.json().contains(MASK))
    };
    meta.result_chars = Some(result_chars);
    meta.lists_output_schema = schema.is_some();
    meta.breaks_output_schema = schema.is_some_and(|schema| needs_check() && schema.check(data.view()).is_err());
}
