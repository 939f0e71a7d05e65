//! The gateway's log, on standard error.

use std::{
    io::{self, IsTerminal, Write, stderr},
    sync::{Condvar, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::config::{Log, LogFormat};

/// Past this many unwritten bytes, new lines are dropped: a reader that stalls must not stall calls.
const BACKLOG: usize = 1 << 20;
/// Lines gather for this long, since waking a thread for each one would cost a busy gateway a tenth of its calls.
const GATHER: Duration = Duration::from_millis(20);

static UNWRITTEN: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static ADDED: Condvar = Condvar::new();

struct Gathering;

impl Write for Gathering {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut unwritten = UNWRITTEN.lock().unwrap();
        if unwritten.is_empty() {
            ADDED.notify_one();
        }
        if unwritten.len() < BACKLOG {
            unwritten.extend_from_slice(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Dropping it gives the last lines time to be written.
pub struct Flush;

impl Drop for Flush {
    fn drop(&mut self) {
        (0..50).take_while(|_| !UNWRITTEN.lock().unwrap().is_empty()).for_each(|_| thread::sleep(GATHER));
        thread::sleep(GATHER);
    }
}

pub fn start(settings: &Log) -> Result<Flush> {
    // A bare level is the gateway's own. Libraries say a line or two per request at `info`, and quote what was sent.
    let directives = match settings.level.parse::<LevelFilter>() {
        Ok(level) => format!("{},rmcp=error,skillgate={level}", level.min(LevelFilter::WARN)),
        Err(error) if !settings.level.contains('=') => return Err(error).context("`log.level` is wrong"),
        Err(_) => settings.level.clone(),
    };
    let filter = EnvFilter::try_new(directives).context("`log.level` is wrong")?;
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Gathering).with_target(false);
    if settings.format == LogFormat::Text || settings.format == LogFormat::Auto && stderr().is_terminal() {
        log.init();
    } else {
        log.json().flatten_event(true).init();
    }
    thread::Builder::new().name("log".into()).spawn(|| {
        loop {
            let lines = std::mem::take(&mut *ADDED.wait_while(UNWRITTEN.lock().unwrap(), |it| it.is_empty()).unwrap());
            _ = stderr().write_all(&lines);
            thread::sleep(GATHER);
        }
    })?;
    Ok(Flush)
}
