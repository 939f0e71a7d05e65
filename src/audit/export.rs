//! Exports all the records of a search as one stream, reading them a page at a time.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};

use super::{AuditLog, AuditResult, format::ExportFormat, search::AuditSearch};
use crate::{gateway::Gateway, memory::Reservation, store::Record, task::compute, trust::Caller};

const PAGE_SIZE: usize = 1000;

pub struct ExportedPage {
    pub content: Vec<u8>,
    _memory: Reservation,
}

/// Streams the export, one chunk for each page.
///
/// The first page is read before this returns, so that a failure there can still be an ordinary error reply. A failure
/// on a later page breaks the stream off.
pub async fn stream(
    gateway: Arc<Gateway>,
    caller: Caller,
    search: AuditSearch,
    format: ExportFormat,
) -> AuditResult<impl Stream<Item = AuditResult<ExportedPage>>> {
    let remaining = search.limit.unwrap_or(usize::MAX);
    let pages = stream::try_unfold(
        (gateway, caller, Some(search.filter), remaining, true),
        move |(gateway, caller, filter, remaining, is_first)| async move {
            let Some(mut filter) = filter.filter(|_| remaining > 0) else { return Ok(None) };
            let page = AuditLog::for_caller(&gateway, &caller)?.search(&filter, remaining.min(PAGE_SIZE)).await?;
            filter.cursor = page.next_cursor;
            let (next, remaining) = (filter.cursor.is_some().then_some(filter), remaining - page.items.len());
            let size = page.items.iter().map(Record::size).sum();
            let content = compute(size, || format.encode(&page.items, is_first)).await;
            let page = ExportedPage { _memory: gateway.memory.charge(content.len()), content };
            Ok(Some((page, (gateway, caller, next, remaining, false))))
        },
    );
    let mut pages = Box::pin(pages);
    let first = pages.next().await.transpose()?;
    Ok(stream::iter(first.map(Ok)).chain(pages))
}
