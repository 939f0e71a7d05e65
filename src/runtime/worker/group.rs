//! Sends a worker several quick reads in one message, which spares each of them the two context switches of its own
//! trip.
//!
//! The worker still runs them one at a time, and answers each at once. It answers with `more` and goes on only after a
//! short result, with nothing printed and no nested call, and it starts no call after the group's deadline. So the
//! first call without a `more` has the worker to itself, with its own logs and timeout, and those after it have
//! certainly not started.

use std::{io, time::Duration};

use rustix::{
    buffer::spare_capacity,
    time::{ClockId, clock_gettime},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::{
    handle::Worker,
    protocol::{CallEncoder, MORE, WorkerReply},
};
use crate::executor::Attempt;

/// The most calls in a group. This many of `MAX_CALL_BYTES` each fit a socket's buffer, so sending never waits.
pub const MAX_CALLS: usize = 32;
const MAX_CALL_BYTES: usize = 2048;
/// The longest that a call waits behind another of its group.
const MAX_WAIT: Duration = Duration::from_millis(10);
const READ_BYTES: usize = 16 * 1024;

impl CallEncoder {
    /// Returns `None` if the call is too large for a group.
    pub fn encode_for_group(&self, attempt: &Attempt) -> Option<Vec<u8>> {
        let mut call = Vec::with_capacity(128);
        self.encode(attempt, &mut call);
        (call.len() <= MAX_CALL_BYTES).then_some(call)
    }
}

impl Worker {
    /// Sends a group, and returns the results of the calls that were answered with `more`. The next call of the group
    /// must then get this worker and read its reply with `call`.
    pub async fn call_group(&mut self, calls: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let deadline = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default() + MAX_WAIT;
        self.begin_message(format!("group {}\t", deadline.as_nanos()).as_bytes());
        self.buffer.extend(calls.join(&b'\t'));
        self.buffer.push(b'\n');
        // If the worker is gone before it has read them, `call` sends the first again and finds that out.
        self.is_call_sent = self.channel.write_all(&self.buffer).await.is_ok();
        self.buffer.clear();

        let mut results = Vec::with_capacity(calls.len());
        let read = async {
            while self.is_call_sent && self.take_results(&mut results, calls.len()) {
                let read = self.channel.read_buf(&mut self.buffer).await;
                if !self.check_read(read, &results) {
                    break;
                }
            }
        };
        if timeout(MAX_WAIT, read).await.is_err() {
            // The kernel is asked directly, because tokio may not know yet of all that came before the deadline.
            while self.take_results(&mut results, calls.len()) {
                let read = rustix::io::read(&self.channel, spare_capacity(&mut self.buffer));
                if !self.check_read(read.map_err(Into::into), &results) {
                    break;
                }
            }
        }
        results
    }

    /// Whether a read got any bytes. A reset before the first reply proves that the worker never read the group. The
    /// kernel reports it only once, so it is remembered here.
    fn check_read(&mut self, read: io::Result<usize>, results: &[Vec<u8>]) -> bool {
        let is_reset = read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionReset);
        self.is_call_sent = !(is_reset && results.is_empty() && self.buffer.is_empty());
        read.is_ok_and(|read| read > 0)
    }

    /// Moves each whole `more` from the buffer to `results`, and returns whether another may follow.
    fn take_results(&mut self, results: &mut Vec<Vec<u8>>, calls: usize) -> bool {
        let mut taken = 0;
        for line in self.buffer.split_inclusive(|byte| *byte == b'\n').take(calls - 1 - results.len()) {
            let Some((WorkerReply::Result(json), _)) = WorkerReply::parse(line).filter(|_| line.starts_with(MORE))
            else {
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
