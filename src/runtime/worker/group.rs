//! Several quick reads in one message, which spares each of them the two context switches of its own trip.
//!
//! The worker still runs them one at a time, and answers each at once. It goes on only after a short result, with
//! nothing printed and no nested call, and starts no call after the deadline. So the first call without a `more` has the
//! worker to itself, with its own logs and timeout, and those after it have certainly not started.

use std::{io, time::Duration};

use rustix::{
    buffer::spare_capacity,
    time::{ClockId, clock_gettime},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{Attempt, Calling, Message, Worker};

/// Together they fit a socket's buffer, so sending never waits.
pub const MAX_CALLS: usize = 32;
const CALL_BYTES: usize = 2048;
/// The longest that a call waits behind another of its group.
const PATIENCE: Duration = Duration::from_millis(10);
const READ_BYTES: usize = 16 * 1024;

const MORE: &[u8] = b"more ";
pub(super) const SKIPPED: &[u8] = b"skipped 0 null\n";

impl Calling {
    /// `None` if the call is too large for a group.
    pub fn for_group(&self, attempt: &Attempt) -> Option<Vec<u8>> {
        let mut call = Vec::with_capacity(128);
        self.write(attempt, &mut call);
        (call.len() <= CALL_BYTES).then_some(call)
    }
}

impl Worker {
    /// The results of the first calls. The one after those must end its attempt with `call`.
    pub async fn call_group(&mut self, calls: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let deadline = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default() + PATIENCE;
        self.begin(format!("group {}\t", deadline.as_nanos()).as_bytes());
        self.buffer.extend(calls.join(&b'\t'));
        self.buffer.push(b'\n');
        // If the worker is gone before it has read them, `call` sends the first again and finds that out.
        self.is_sent = self.channel.write_all(&self.buffer).await.is_ok();
        self.buffer.clear();

        let mut results = Vec::with_capacity(calls.len());
        let read = async {
            while self.is_sent && self.take_results(&mut results, calls.len()) {
                let read = self.channel.read_buf(&mut self.buffer).await;
                if !self.has_read(read, &results) {
                    break;
                }
            }
        };
        if timeout(PATIENCE, read).await.is_err() {
            // The reactor may not have heard of all that was written before the deadline.
            while self.take_results(&mut results, calls.len()) {
                let read = rustix::io::read(&self.channel, spare_capacity(&mut self.buffer));
                if !self.has_read(read.map_err(Into::into), &results) {
                    break;
                }
            }
        }
        results
    }

    /// A reset is reported only once, and proves that the worker never read the group.
    fn has_read(&mut self, read: io::Result<usize>, results: &[Vec<u8>]) -> bool {
        let is_reset = read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset);
        self.is_sent = !(is_reset && results.is_empty() && self.buffer.is_empty());
        read.is_ok_and(|read| read > 0)
    }

    /// Moves each whole `more` out of the buffer. False once the group has ended.
    fn take_results(&mut self, results: &mut Vec<Vec<u8>>, calls: usize) -> bool {
        let mut taken = 0;
        for line in self.buffer.split_inclusive(|byte| *byte == b'\n').take(calls - 1 - results.len()) {
            let Some((Message::Result(json), _)) = Message::parse(line).filter(|_| line.starts_with(MORE)) else {
                break;
            };
            results.push(json.into());
            taken += line.len();
        }
        self.buffer.drain(..taken);
        self.buffer.reserve(READ_BYTES);
        let is_open = results.len() + 1 < calls && self.buffer.len() < MAX_CALLS * READ_BYTES;
        is_open && self.buffer.iter().zip(MORE).all(|(byte, expected)| byte == expected)
    }
}

/// Whether the buffer holds a `more` that came after the deadline, without the `skipped` that has to follow it.
pub(super) fn goes_on(buffer: &[u8]) -> bool {
    buffer.starts_with(MORE) && !buffer.ends_with(SKIPPED)
}
