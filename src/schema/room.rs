//! Bounds how much normalizing may add to the tree of the arguments.

use serde_json::Value;

use super::work;
use crate::json::{JsonText, TreeSize};

/// Normalizing needed more room than it was given.
#[derive(Debug)]
pub struct NoRoom;

/// The values and bytes that may still be added.
#[derive(Clone, Copy)]
pub struct Room(pub TreeSize);

impl Room {
    /// Makes room for something of size `new` in place of something of size `old`.
    pub fn exchange(&mut self, old: TreeSize, new: TreeSize) -> Result<(), NoRoom> {
        let left = |room: usize, old, new| room.saturating_add(old).checked_sub(new).ok_or(NoRoom);
        self.0 = TreeSize {
            values: left(self.0.values, old.values, new.values)?,
            bytes: left(self.0.bytes, old.bytes, new.bytes)?,
        };
        work::allow_for(new.values.saturating_sub(old.values));
        Ok(())
    }

    pub fn take(&mut self, size: TreeSize) -> Result<(), NoRoom> {
        self.exchange(TreeSize::default(), size)
    }

    pub fn give_back(&mut self, size: TreeSize) {
        self.0.values = self.0.values.saturating_add(size.values);
        self.0.bytes = self.0.bytes.saturating_add(size.bytes);
    }
}

/// The size of a scalar, or of a value from the schema. It writes the value out, so it is not meant for large ones.
pub fn size_of(value: &Value) -> TreeSize {
    let text = JsonText::of(value);
    work::spend(8);
    work::spend_on(text.json());
    text.view().tree_size()
}

/// What an object grows by when it gets this entry.
pub fn size_of_entry(key: &str, value: &Value) -> TreeSize {
    let with = JsonText::object([(key, JsonText::of(value).view())]).view().tree_size();
    let without = JsonText::of(&serde_json::Map::new()).view().tree_size();
    work::spend(16);
    TreeSize { values: with.values - without.values, bytes: with.bytes - without.bytes + ",".len() }
}
