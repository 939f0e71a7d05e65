//! Writes the gateway's log to standard error, in batches and from a thread of its own.
//!
//! The `non_blocking` writer of tracing-appender 0.2.5 is not used, because it would lose three behaviours:
//!
//! - Its backlog is bounded in lines and not in bytes, so long lines behind a stalled reader could take any amount of
//!   memory.
//! - It does not gather lines. Each is allocated and sent by itself, wakes the thread if that is idle, and is written
//!   at once. A `BufWriter` would join only the lines that are already queued.
//! - When its queue is full at exit, it reports that with `println!`. If standard output goes to the same stalled
//!   reader, the process then does not exit.

use std::{
    io::{self, IsTerminal, Write, stderr},
    sync::{Condvar, Mutex, OnceLock},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, Registry, prelude::*, reload};

use crate::config::{Log, LogFormat};

/// Past this many unwritten bytes, new lines are dropped, because a reader that stalls must not stall calls.
const MAX_BACKLOG_BYTES: usize = 1 << 20;
/// The thread pauses for this long after each write, while lines gather. Waking it for each line would cost a busy
/// gateway a tenth of its calls.
const BATCH_INTERVAL: Duration = Duration::from_millis(20);

static UNWRITTEN: Mutex<Vec<u8>> = Mutex::new(Vec::new());
/// Wakes the thread when `UNWRITTEN` gets its first line.
static HAS_LINES: Condvar = Condvar::new();
static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// Appends each line to `UNWRITTEN`, and never waits for standard error.
struct BatchWriter;

impl Write for BatchWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut unwritten = UNWRITTEN.lock().unwrap();
        if unwritten.is_empty() {
            HAS_LINES.notify_one();
        }
        if unwritten.len() < MAX_BACKLOG_BYTES {
            unwritten.extend_from_slice(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping this gives the last lines time to be written. It waits for about a second at most, so that a stalled reader
/// cannot hold up the exit.
pub struct FlushGuard;

impl Drop for FlushGuard {
    fn drop(&mut self) {
        (0..50).take_while(|_| !UNWRITTEN.lock().unwrap().is_empty()).for_each(|_| thread::sleep(BATCH_INTERVAL));
        // The thread empties the buffer before it writes, so its last batch may still be on the way.
        thread::sleep(BATCH_INTERVAL);
    }
}

pub fn filter(settings: &Log) -> Result<EnvFilter> {
    // A bare level such as `debug` applies to the gateway's own lines. Libraries are held to warnings, because at
    // `info` they log a line or two per request and quote what was sent.
    let directives = match settings.level.parse::<LevelFilter>() {
        Ok(level) => format!("{},rmcp=error,skillgate={level}", level.min(LevelFilter::WARN)),
        Err(error) if !settings.level.contains('=') => return Err(error).context("`log.level` is wrong"),
        Err(_) => settings.level.clone(),
    };
    EnvFilter::try_new(directives).context("`log.level` is wrong")
}

/// Replaces the filter of the logger that `start` has installed.
pub fn set_filter(filter: EnvFilter) {
    _ = FILTER.get().map(|handle| handle.reload(filter));
}

/// Installs the global logger and starts its thread. Keep the guard until the process ends.
pub fn start(settings: &Log) -> Result<FlushGuard> {
    let (filter, handle) = reload::Layer::new(filter(settings)?);
    _ = FILTER.set(handle);
    let log = tracing_subscriber::registry().with(filter);
    let lines = tracing_subscriber::fmt::layer().with_writer(|| BatchWriter).with_target(false);
    if settings.format == LogFormat::Text || settings.format == LogFormat::Auto && stderr().is_terminal() {
        log.with(lines).init();
    } else {
        log.with(lines.json().flatten_event(true)).init();
    }
    thread::Builder::new().name("log".into()).spawn(|| {
        loop {
            let lines =
                std::mem::take(&mut *HAS_LINES.wait_while(UNWRITTEN.lock().unwrap(), |it| it.is_empty()).unwrap());
            _ = stderr().write_all(&lines);
            thread::sleep(BATCH_INTERVAL);
        }
    })?;
    Ok(FlushGuard)
}
