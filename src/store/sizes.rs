//! Keeps the store's reads and writes of large content within the memory budget.

use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Result, Store};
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
/// A page ends early once its rows are this large, whatever its limit.
pub(super) const PAGE_BYTES: usize = 8 << 20;

pub struct LargeWrites(Semaphore);

/// The right to write large content now.
pub(super) struct WriteTurn<'a> {
    _permit: SemaphorePermit<'a>,
    _memory: Reservation,
}

/// How a read gets the memory for large content.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WhenFull {
    Refuse,
    Wait,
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

    /// Reserves what a page of rows can take at most, if that is free: `PAGE_BYTES`, and then one more row and the one
    /// after it, which shows that there are more. `row_bytes` is the size of the largest row.
    pub(super) fn try_reserve_any_page(&self, row_bytes: usize) -> Option<Reservation> {
        self.0.memory.try_reserve(PAGE_BYTES + row_bytes * (READ_COPIES + 1))
    }

    /// Reserves what a page takes whose rows have these sizes, so that small pages are served when memory is short.
    pub(super) async fn reserve_page(&self, sizes: &[i64]) -> Result<Reservation> {
        let (mut bytes, mut largest) = (0, 0);
        for size in sizes.iter().map(|size| *size as usize) {
            let is_past_page = bytes > PAGE_BYTES;
            (bytes, largest) = (bytes + size, largest.max(size));
            if is_past_page {
                break;
            }
        }
        Ok(self.0.memory.reserve(bytes + largest * (READ_COPIES - 1)).await?)
    }

    /// Adds what reading content of this size takes to a record's memory.
    pub(super) async fn make_room(&self, memory: &mut Reservation, bytes: i64, when_full: WhenFull) -> Result<()> {
        let bytes = bytes as usize * READ_COPIES;
        // Large records that each waited for more could keep each other waiting, unless they grow.
        if when_full == WhenFull::Wait || memory.bytes() > SMALL_ROW_BYTES {
            self.0.memory.grow(memory, bytes).await;
        } else {
            memory.absorb(self.0.memory.reserve(bytes).await?);
        }
        Ok(())
    }
}
