//! Reads a process's output as it comes, and keeps as much of it as a limit allows.

use std::{collections::VecDeque, future, io, os::fd::OwnedFd};

use tokio::net::unix::pipe::Receiver;

const CHUNK_BYTES: usize = 16 * 1024;
/// The most that an unprivileged process can make a pipe hold. One drain reads no more than this.
const PIPE_CAPACITY: usize = 1024 * 1024;
/// The part of the limit that is left free for the note that says how much was cut.
const NOTE_BYTES: usize = 96;

/// The start and the end of a stream. The end is kept because a traceback comes last.
pub struct Excerpt {
    limit: usize,
    /// The name of the setting that gave the limit, for the note in a text that was cut.
    setting: &'static str,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// How many bytes the stream has had, including those that were dropped.
    total: u64,
}

impl Excerpt {
    pub fn new(limit: u64, setting: &'static str) -> Self {
        Self { limit: limit as usize, setting, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    pub fn of_logs(limit: u64) -> Self {
        Self::new(limit, "limits.logs")
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let half = self.limit / 2;
        let (first, rest) = bytes.split_at(bytes.len().min(self.limit - half - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        self.tail.drain(..self.tail.len().saturating_sub(half));
    }

    pub fn kept_bytes(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    pub fn is_cut(&self) -> bool {
        self.total > self.limit as u64
    }

    /// All that has been kept, in one piece. The excerpt must get no more bytes afterwards.
    pub fn bytes(&mut self) -> &[u8] {
        self.head.extend(std::mem::take(&mut self.tail));
        &self.head
    }

    pub fn take_bytes(&mut self) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.head);
        bytes.extend(std::mem::take(&mut self.tail));
        self.total = 0;
        bytes
    }

    /// Empties the excerpt into a text within the limit, with a note in the middle if anything was cut.
    pub fn take_text(&mut self) -> String {
        let (total, is_cut) = (self.total, self.is_cut());
        let bytes = self.take_bytes();
        let text = String::from_utf8_lossy(&bytes);
        if !is_cut && text.len() <= self.limit {
            return text.into_owned();
        }
        // Making room for the note also drops any character that was split where head and tail meet.
        let kept = self.limit.saturating_sub(NOTE_BYTES) / 2;
        let (head, tail) = (text.floor_char_boundary(kept), text.ceil_char_boundary(text.len() - kept));
        format!("{}\n[output cut: {total} bytes is more than `{}`]\n{}", &text[..head], self.setting, &text[tail..])
    }
}

/// The reading end of a pipe that a process writes to, and what has been read from it.
pub struct Capture {
    pipe: Receiver,
    is_open: bool,
    pub excerpt: Excerpt,
}

impl Capture {
    /// Makes a pipe, and returns its capture and the end to give to the process.
    pub fn new(excerpt: Excerpt) -> io::Result<(Self, OwnedFd)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self { pipe: Receiver::from_owned_fd(reader.into())?, is_open: true, excerpt }, writer.into()))
    }

    /// Reads one chunk. It never returns once the pipe has closed, so that it can sit in a `select!` loop.
    pub async fn read(&mut self) {
        if !self.is_open || self.pipe.readable().await.is_err() {
            return future::pending().await;
        }
        self.try_read();
        // A flood keeps the pipe readable, and must not keep this thread from other calls.
        tokio::task::yield_now().await;
    }

    fn try_read(&mut self) {
        let mut chunk = [0; CHUNK_BYTES];
        match self.pipe.try_read(&mut chunk) {
            Ok(0) => self.is_open = false,
            Ok(count) => self.excerpt.push(&chunk[..count]),
            Err(_) => {}
        }
    }

    /// Reads what is in the pipe at this moment. It asks the kernel, because tokio may not know of those bytes yet.
    pub fn drain(&mut self) {
        let waiting = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0) as usize;
        if waiting > 0 {
            let mut bytes = vec![0; waiting.min(PIPE_CAPACITY)];
            let count = rustix::io::read(&self.pipe, &mut bytes[..]).unwrap_or(0);
            self.excerpt.push(&bytes[..count]);
        }
    }

    /// Forgets what has been written. A pipe that has always been silent costs no system call.
    pub fn discard(&mut self) {
        if self.pipe.try_io(|| Ok(())).is_ok() {
            self.drain();
        }
        self.excerpt.take_bytes();
    }

    pub fn take_text(&mut self) -> String {
        self.drain();
        self.excerpt.take_text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_both_ends_within_the_limit_and_splits_no_character() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let limit = random.usize(128..400);
            let whole: String = (0..random.usize(0..300)).map(|_| ['a', 'é', '库', '😀'][random.usize(..4)]).collect();
            let mut excerpt = Excerpt::of_logs(limit as u64);
            whole.as_bytes().chunks(random.usize(1..500)).for_each(|chunk| excerpt.push(chunk));
            let text = excerpt.take_text();
            if whole.len() <= limit {
                assert_eq!(text, whole);
                continue;
            }
            let [head, note, tail] = text.split('\n').collect::<Vec<_>>()[..] else { panic!("no note in {text}") };
            assert!(text.len() <= limit && note.contains(&whole.len().to_string()), "{text}");
            assert!(!tail.is_empty() && whole.starts_with(head) && whole.ends_with(tail), "{text}");
        }
    }

    #[test]
    fn binary_output_stays_within_the_limit_as_text() {
        let mut excerpt = Excerpt::of_logs(200);
        excerpt.push(&[0xff; 150]);
        assert!(excerpt.take_text().len() <= 200);
    }
}
