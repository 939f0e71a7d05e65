//! `skillgate migrate`: moves a stopped gateway's store to another database.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{print, settings::SettingsFlags};
use crate::store::copy::{self, Progress, Report};

const SHOW_PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct MigrateCommand {
    /// The empty database: postgres://... or sqlite:PATH. Give its password in PGPASSWORD or a password file
    #[arg(long, value_name = "URL", required_unless_present = "reopen")]
    to: Option<String>,
    /// Let gateways go on using the source, as after a rehearsal. Real calls must then never reach the copy
    #[arg(long)]
    keep_source: bool,
    /// Let gateways start again on a source that has been moved. It knows nothing of the calls since then
    #[arg(long, conflicts_with_all = ["to", "keep_source"])]
    reopen: bool,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl MigrateCommand {
    pub async fn run(self) -> Result<()> {
        let config = self.settings.load(Vec::new(), None)?;
        let Some(url) = &self.to else {
            let copy = print::plain(&copy::reopen(&config).await?);
            print::line(&format!("Gateways can start on this store again. Let none use {copy} any more."));
            return Ok(());
        };
        let last_shown = Cell::new(None::<Instant>);
        let show_progress = |Progress { step, table, rows, total_rows }: Progress| {
            if last_shown.get().is_none_or(|last| last.elapsed() >= SHOW_PROGRESS_EVERY) {
                eprintln!("{step} {table}: {rows} of {total_rows} rows");
                last_shown.set(Some(Instant::now()));
            }
        };
        self.print_report(&copy::migrate(&config, url, self.keep_source, show_progress).await?);
        Ok(())
    }

    fn print_report(&self, Report { source, target, tables, notes }: &Report) {
        let filled = tables.iter().filter(|(_, rows)| *rows > 0);
        print::table(
            &["table", "rows"],
            &Vec::from_iter(filled.map(|(table, rows)| json!({"table": table, "rows": rows}))),
        );
        let rows: u64 = tables.iter().map(|(_, rows)| rows).sum();
        let copied = format!("Copied {rows} rows from {source} to {target}, and compared them: the two match.");
        let next = match self.keep_source {
            true => "The source is still open. Send real calls to only one of the two, or a write could run twice.",
            false => "Set `database_url` to the new database and start the gateway. None can start on the old one now.",
        };
        for line in notes.iter().map(String::as_str).chain([&*copied, next]) {
            print::line(&print::plain(line));
        }
    }
}
