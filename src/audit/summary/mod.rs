//! A conversation's summary: what its calls did and what is still open, as text for a prompt.
//!
//! `scan` counts every call and keeps those that matter most, `line` words each of those, and `fit` chooses what fits
//! the size and says what it has left out.

mod fit;
mod kind;
mod line;
mod scan;

use fit::Line;
use line::Details;
use scan::{Entry, Reader};

use super::{AuditLog, AuditResult};
use crate::{envelope::Failure, file_info::distinct_ids, memory::Reservation, task::compute};

pub const DEFAULT_CHARS: usize = 4000;
/// A larger size is taken as this one.
const MAX_CHARS: usize = 100_000;
/// No line is shorter, since each has a state, a skill and an id.
const MIN_LINE_CHARS: usize = 50;
/// Once this much of arguments and results has been read, the remaining lines go without.
const MAX_CONTENT_BYTES: usize = 64 << 20;

impl AuditLog<'_> {
    /// Summarizes a conversation in at most `chars` characters. `end_user` is the one whom the request is for.
    pub async fn summary(self, conversation_id: &str, end_user: Option<&str>, chars: usize) -> AuditResult<String> {
        if chars < fit::MIN_CHARS {
            let least = fit::MIN_CHARS;
            return Err(Failure::invalid(format!("`chars` must be at least {least}, to say what is left out.")));
        }
        let chars = chars.min(MAX_CHARS);
        let scan = Reader { log: self, conversation_id, end_user }.scan(chars / MIN_LINE_CHARS).await?;
        let (mut lines, mut memory, mut content_bytes) = (Vec::new(), Reservation::default(), 0);
        for entry in scan.entries {
            let has_budget = content_bytes < MAX_CONTENT_BYTES;
            let details = if has_budget { self.details(&entry).await? } else { Details::Unread };
            content_bytes += details.size();
            let forms = compute(details.size(), || line::forms(&entry, &details)).await;
            memory.absorb(self.gateway.memory.charge(forms.iter().map(String::len).sum()));
            lines.push(Line { kind: entry.state.kind(), id: entry.id, forms });
        }
        Ok(fit::write(&lines, &scan.totals, chars))
    }

    async fn details(self, entry: &Entry) -> AuditResult<Details> {
        let store = &self.gateway.store;
        if entry.state.is_approval() {
            return Ok(store.approval(&entry.id).await?.map_or(Details::Unread, |it| Details::Approval(it.into())));
        }
        let Some(mut record) = store.find(&entry.id).await? else { return Ok(Details::Unread) };
        let has_lost_result = record.result_is_digest && !store.has_whole_result(&record).await?;
        let files = record.files.len();
        if files > 0 {
            let kept = store.files(&distinct_ids(&record.files)).await?;
            record.files.retain(|file| kept.iter().any(|kept| kept.info.id == file.id));
        }
        Ok(Details::Call { lost_files: files - record.files.len(), has_lost_result, record: record.into() })
    }
}
