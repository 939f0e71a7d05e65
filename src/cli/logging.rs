//! The gateway's log, on standard error.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::config::{Log, LogFormat};

/// Past this many unwritten lines, new ones are dropped: a reader that stalls must not stall calls.
const BACKLOG: usize = 4096;

pub fn start(settings: &Log) -> Result<WorkerGuard> {
    // A bare level is the gateway's own. Libraries say a line or two per request at `info`, and quote what was sent.
    let directives = match settings.level.parse::<LevelFilter>() {
        Ok(level) => format!("{},rmcp=error,skillgate={level}", level.min(LevelFilter::WARN)),
        Err(error) if !settings.level.contains('=') => return Err(error).context("`log.level` is wrong"),
        Err(_) => settings.level.clone(),
    };
    let filter = EnvFilter::try_new(directives).context("`log.level` is wrong")?;
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(stderr());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer).with_target(false);
    if settings.format == LogFormat::Text || settings.format == LogFormat::Auto && stderr().is_terminal() {
        log.init();
    } else {
        log.json().flatten_event(true).init();
    }
    Ok(guard)
}
