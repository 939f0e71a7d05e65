//! Reads a response's body, decompressed, within the attempt's time and the budget of memory.

use bytes::Bytes;
use reqwest::Response;
use tokio::time::{Instant, timeout_at};

use super::decompress::{DecodeError, Decompressor, Step};
use crate::memory::{Deadline, Intake, Memory, Reservation};

/// Why a request got no complete response.
pub enum Interruption {
    Transport(reqwest::Error),
    TimedOut,
}

pub enum ReadError {
    Interrupted(Interruption),
    Undecodable(DecodeError),
}

const TIMED_OUT: ReadError = ReadError::Interrupted(Interruption::TimedOut);

pub struct BodyReader {
    pub response: Response,
    /// Whether any of the body has arrived. One that has no bytes needs no decoding, whatever its headers say.
    has_begun: bool,
    decompressor: Option<Decompressor>,
    intake: Intake,
    deadline: Deadline,
    /// The `Content-Length`, which the response itself counts down as it is read.
    stated_size: Option<u64>,
}

impl BodyReader {
    pub fn new(response: Response, deadline: Deadline, memory: &Memory) -> Self {
        let (stated_size, intake) = (response.content_length(), Intake::new(memory));
        Self { response, has_begun: false, decompressor: None, intake, deadline, stated_size }
    }

    /// The size that the headers promise, or else zero. For a compressed body it is the size before decoding, which
    /// decoding makes smaller by a few bytes at most.
    pub fn stated_size(&self) -> u64 {
        self.stated_size.unwrap_or_default()
    }

    /// The next decoded bytes, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, ReadError> {
        loop {
            let step = self.decompressor.as_mut().map_or(Ok(Step::NeedsInput), Decompressor::step);
            match step.map_err(ReadError::Undecodable)? {
                Step::End => return Ok(None),
                Step::Decoded(_) if Instant::now() >= self.deadline.at => return Err(TIMED_OUT),
                Step::Decoded(bytes) => {
                    // A few bytes of input can be much work, with no wait in it at which other calls would run.
                    tokio::task::yield_now().await;
                    return Ok(Some(bytes));
                }
                Step::NeedsInput => {}
            }
            let chunk = timeout_at(self.deadline.at, self.response.chunk()).await.map_err(|_| TIMED_OUT)?;
            let chunk = chunk.map_err(|error| ReadError::Interrupted(Interruption::Transport(error)))?;
            if !self.has_begun && chunk.as_ref().is_some_and(|chunk| !chunk.is_empty()) {
                self.has_begun = true;
                self.decompressor =
                    Decompressor::for_headers(self.response.headers()).map_err(ReadError::Undecodable)?;
            }
            match &mut self.decompressor {
                Some(decompressor) => decompressor.feed(chunk.as_deref()),
                None => return Ok(chunk),
            }
        }
    }

    /// Reads into `body` until that is longer than `limit`. Returns whether it has reached the end, and so all fitted.
    pub async fn read_within(&mut self, limit: u64, body: &mut Vec<u8>) -> Result<bool, ReadError> {
        while body.len() as u64 <= limit {
            self.make_room_for(body.len()).await?;
            let Some(chunk) = self.next().await? else { return Ok(true) };
            body.extend_from_slice(&chunk);
        }
        Ok(false)
    }

    /// Reserves memory for what the decoders keep, once `size` bytes have been passed on rather than held.
    pub async fn make_room_for_window(&mut self, size: u64) -> Result<(), ReadError> {
        let window = self.decompressor.as_ref().map_or(0, Decompressor::window_bytes);
        self.make_room_for(size.min(window as u64) as usize).await
    }

    pub async fn make_room_for(&mut self, bytes: usize) -> Result<(), ReadError> {
        if self.intake.make_room_before(bytes, &mut self.deadline).await { Ok(()) } else { Err(TIMED_OUT) }
    }

    /// Hands over the memory for `bytes` that have been read, to be kept with the result.
    pub fn take_memory(&mut self, bytes: usize) -> Reservation {
        self.intake.take(bytes)
    }
}
