//! Keeps the store's reads and writes of large content within the memory budget.

use tokio::sync::{Semaphore, SemaphorePermit};

use super::Store;
use crate::memory::Reservation;

/// A row of up to this size is read or written with no reservation made beforehand. The number of connections bounds
/// how many of those there are at once.
pub(super) const SMALL_ROW_BYTES: usize = 128 * 1024;
/// What is read is held by the driver, and again as the gateway's own text.
pub(super) const READ_COPIES: usize = 2;
/// What is written is copied into the statement's arguments and into the driver's buffer, and on Postgres it is sent in
/// two forms.
const WRITE_COPIES: usize = 4;
/// How much large content is written at once. More would also keep small calls waiting for the connections.
const LARGE_WRITE_BYTES: usize = 8 << 20;

pub struct LargeWrites(Semaphore);

/// The right to write large content now.
pub(super) struct WriteTurn<'a> {
    _permit: SemaphorePermit<'a>,
    _memory: Reservation,
}

impl Default for LargeWrites {
    fn default() -> Self {
        Self(Semaphore::new(LARGE_WRITE_BYTES))
    }
}

impl Store {
    /// Waits until content of this size may be written. A write cannot wait for the budget, because it may be what
    /// frees the budget, so large ones take turns instead.
    pub(super) async fn turn_to_write(&self, bytes: usize) -> Option<WriteTurn<'_>> {
        // SQLite has one writer, so each large write that queued for it would keep small calls waiting too.
        let share = if self.is_sqlite() { LARGE_WRITE_BYTES } else { bytes.min(LARGE_WRITE_BYTES) };
        let share = (bytes > SMALL_ROW_BYTES).then_some(share as u32)?;
        let permit = self.0.large_writes.0.acquire_many(share).await.ok()?;
        Some(WriteTurn { _permit: permit, _memory: self.0.memory.charge(bytes * WRITE_COPIES) })
    }

    /// Reserves what a page of rows can take at most: `page_bytes`, and then one more row and the one after it, which
    /// shows that there are more. `row_bytes` is the size of the largest row.
    pub(super) async fn reserve_page(&self, page_bytes: usize, row_bytes: usize) -> super::Result<Reservation> {
        Ok(self.0.memory.reserve(page_bytes + row_bytes * (READ_COPIES + 1)).await?)
    }
}
