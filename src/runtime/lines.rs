//! Splits what a process sends into lines, and keeps only the two ends of a line that is too long.
//!
//! One of them says which call the line is for, so a result that is too large fails its own call and no other.

use bytes::BytesMut;

/// This is enough for a message's kind, id and number.
const KEPT_END_BYTES: usize = 64;
/// An empty buffer that has grown beyond this size is let go.
const KEPT_BUFFER_BYTES: usize = 64 * 1024;
const READ_BYTES: usize = 4096;

pub struct Lines {
    max_bytes: usize,
    buffer: BytesMut,
    /// How many bytes at the start of the buffer are known to hold no line break.
    searched: usize,
    /// Whether the middle of the line in the buffer has been dropped.
    is_cut: bool,
    has_grown: bool,
}

/// A line without its line break.
pub struct Line {
    pub bytes: BytesMut,
    /// If this is false, the line was too long, and only its two ends can be trusted.
    pub is_whole: bool,
}

impl Lines {
    pub fn new(max_bytes: usize) -> Self {
        let max_bytes = max_bytes.max(2 * KEPT_END_BYTES);
        Self { max_bytes, buffer: BytesMut::new(), searched: 0, is_cut: false, has_grown: false }
    }

    /// How many bytes of a line that has not ended are kept.
    pub fn unfinished_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The buffer to read into. Take all the lines with `next` before reading again.
    pub fn buffer(&mut self) -> &mut BytesMut {
        if self.has_grown && self.buffer.is_empty() {
            (self.buffer, self.has_grown) = (BytesMut::new(), false);
        }
        self.buffer.reserve(READ_BYTES);
        self.has_grown |= self.buffer.capacity() > KEPT_BUFFER_BYTES;
        &mut self.buffer
    }
}

impl Iterator for Lines {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        let Some(found) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
            if self.is_cut || self.buffer.len() > self.max_bytes {
                let length = self.buffer.len();
                self.buffer.copy_within(length - KEPT_END_BYTES.., KEPT_END_BYTES);
                self.buffer.truncate(2 * KEPT_END_BYTES);
                self.is_cut = true;
            }
            self.searched = self.buffer.len();
            return None;
        };
        let length = std::mem::take(&mut self.searched) + found;
        let mut bytes = self.buffer.split_to(length + 1);
        bytes.truncate(length);
        if length > KEPT_BUFFER_BYTES {
            // What follows a long line would otherwise keep that line's memory alive.
            self.buffer = self.buffer[..].into();
        }
        Some(Line { bytes, is_whole: !std::mem::take(&mut self.is_cut) && length <= self.max_bytes })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn however_the_bytes_arrive_a_long_line_keeps_its_ends_and_spoils_no_other(
            sent in vec("[a-z ]{0,200}", 0..10),
            chunk_bytes in 1..300_usize,
        ) {
            const MAX: usize = 140;
            let (mut lines, mut received) = (Lines::new(MAX), Vec::new());
            for chunk in String::from_iter(sent.iter().flat_map(|line| [line, "\n"])).as_bytes().chunks(chunk_bytes) {
                lines.buffer().extend_from_slice(chunk);
                received.extend(&mut lines);
                prop_assert!(lines.buffer.len() <= MAX);
            }
            prop_assert_eq!(received.len(), sent.len());
            for (line, sent) in received.iter().zip(&sent) {
                prop_assert_eq!(line.is_whole, sent.len() <= MAX);
                if line.is_whole {
                    prop_assert_eq!(&line.bytes, sent);
                } else {
                    prop_assert!(line.bytes.starts_with(&sent.as_bytes()[..KEPT_END_BYTES]));
                    prop_assert!(line.bytes.ends_with(&sent.as_bytes()[sent.len() - KEPT_END_BYTES..]));
                }
            }
        }
    }
}
