//! Splits a stream of server-sent events into their data.

use std::time::Duration;

use crate::runtime::lines::Lines;

pub struct Events {
    lines: Lines,
    max_bytes: usize,
    /// The data of the event that has not ended yet.
    data: Vec<u8>,
    is_too_large: bool,
    /// What the stream can be resumed from, if the server numbers its events.
    pub last_id: Option<String>,
    /// The pause that the server asks for before that.
    pub retry: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub struct TooLarge;

impl Events {
    pub fn new(max_bytes: usize) -> Self {
        let lines = Lines::new(max_bytes + "data: \r".len());
        Self { lines, max_bytes, data: Vec::new(), is_too_large: false, last_id: None, retry: None }
    }

    /// Take all the events with `next` before pushing again.
    pub fn push(&mut self, bytes: &[u8]) {
        self.lines.buffer().extend_from_slice(bytes);
    }

    pub fn unfinished_bytes(&self) -> usize {
        self.lines.unfinished_bytes() + self.data.len()
    }

    /// Drops the part of an event that a broken stream has left.
    pub fn restart(&mut self) {
        *self = Self { last_id: self.last_id.take(), retry: self.retry, ..Self::new(self.max_bytes) };
    }
}

impl Iterator for Events {
    type Item = Result<Vec<u8>, TooLarge>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let line = self.lines.next()?;
            let bytes = line.bytes.strip_suffix(b"\r").unwrap_or(&line.bytes);
            let (field, value) =
                memchr::memchr(b':', bytes).map_or((bytes, &[][..]), |at| (&bytes[..at], &bytes[at + 1..]));
            let value = value.strip_prefix(b" ").unwrap_or(value);
            match field {
                b"" if bytes.is_empty() && std::mem::take(&mut self.is_too_large) => return Some(Err(TooLarge)),
                b"" if bytes.is_empty() && !self.data.is_empty() => return Some(Ok(std::mem::take(&mut self.data))),
                b"data" if self.is_too_large || !line.is_whole || self.data.len() + value.len() > self.max_bytes => {
                    (self.data, self.is_too_large) = (Vec::new(), true);
                }
                b"data" => {
                    self.data.extend((!self.data.is_empty()).then_some(b'\n'));
                    self.data.extend_from_slice(value);
                }
                b"id" => self.last_id = str::from_utf8(value).ok().filter(|id| !id.is_empty()).map(String::from),
                b"retry" => {
                    self.retry = str::from_utf8(value).ok().and_then(|ms| ms.parse().ok()).map(Duration::from_millis)
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn however_a_stream_is_cut_each_event_is_whole_and_a_large_one_spoils_no_other(
            sent in vec(vec("[a-z:{}][a-z :{}]{0,130}", 1..3), 0..6),
            end in select(vec!["\n", "\r\n"]),
            chunk_bytes in 1..200_usize,
        ) {
            const MAX: usize = 200;
            let event = |(id, lines): (usize, &Vec<String>)| {
                let data = String::from_iter(lines.iter().map(|line| format!("data: {line}{end}")));
                format!(": a comment{end}{end}event: message{end}id: {id}{end}{data}{end}")
            };
            let (mut events, mut received) = (Events::new(MAX), Vec::new());
            for chunk in String::from_iter(sent.iter().enumerate().map(event)).as_bytes().chunks(chunk_bytes) {
                events.push(chunk);
                received.extend(&mut events);
            }
            let expected = sent.iter().map(|lines| {
                if lines.concat().len() > MAX { Err(TooLarge) } else { Ok(lines.join("\n").into_bytes()) }
            });
            prop_assert_eq!(received, expected.collect::<Vec<_>>());
            prop_assert_eq!(events.last_id, sent.len().checked_sub(1).map(|id| id.to_string()));
        }
    }
}
