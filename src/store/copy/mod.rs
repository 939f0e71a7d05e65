//! Moves a store to another database, for `skillgate migrate`.
//!
//! A write that ran on one of two live copies could run again on the other, so at no moment can a gateway start on both.
//! Three commits see to that, and a run that ends between any two of them can be run again:
//!
//! 1. The target gets its tables, and the mark of an unfinished copy.
//! 2. Once the rows have been copied and compared, the source gets the mark that it has moved.
//! 3. The target's rows are committed, together with the removal of its mark.

mod checksum;
mod database;
mod marks;
mod rows;
mod schema;
mod table;
mod triggers;
mod value;
mod write_numbers;

use anyhow::{Context, Result, bail, ensure};
use database::{Database, file_identity, quote};
use marks::Mark;
use schema::{CopyPlan, MIGRATIONS_TABLE};
use triggers::SuspendedTriggers;

use super::{
    connect::Location,
    migrations::{MOVED_AWAY, UNFINISHED_COPY},
};
use crate::{config::Config, text::is_in};

/// A gateway fills these tables by merely starting. A target that has rows in no other is empty, and loses these.
const FILLED_AT_START: &str =
    "shared_values replicas clock_steps last_good_revisions revision_history archives archive_parts events";

/// How far the work on one table has come.
pub struct Progress<'a> {
    /// `Copying` or `Comparing`.
    pub step: &'static str,
    pub table: &'a str,
    pub rows: u64,
    pub total_rows: u64,
}

#[derive(Default)]
pub struct Report {
    pub source: String,
    pub target: String,
    /// Each table's name, and the number of rows that both sides have.
    pub tables: Vec<(String, u64)>,
    /// Sentences about whatever did not arrive as it was.
    pub notes: Vec<String>,
}

/// Copies the store that the settings name to the database at `url`, compares the two, and then closes the source to
/// gateways unless `keeps_source`.
pub async fn migrate(config: &Config, url: &str, keeps_source: bool, on_progress: impl Fn(Progress)) -> Result<Report> {
    let location = Location::parse(url, "--to")?;
    let (mut source, moved) = open_source(config).await?;
    let outcome = async {
        let mut target = connect_to_target(location, &source, config).await?;
        let outcome = move_store(&mut source, &mut target, moved, keeps_source, on_progress).await;
        target.close().await;
        outcome
    };
    let outcome = outcome.await;
    source.close().await;
    outcome
}

/// Lets gateways start again on a store that has moved away, and returns where it had moved to.
pub async fn reopen(config: &Config) -> Result<String> {
    let (mut source, moved) = open_source(config).await?;
    let moved = moved.with_context(|| format!("{} has not been moved, so it is open", source.name))?;
    // Only the mark's removal is to be kept, and not the upgrade.
    source.roll_back_savepoint().await?;
    Mark::take(&mut source, MOVED_AWAY).await?;
    source.commit().await?;
    source.close().await;
    Ok(moved.other)
}

/// Locks the source, and returns it with its mark if it has moved. It is upgraded after a savepoint, so that it reads as
/// today's schema and can still be left as it was.
async fn open_source(config: &Config) -> Result<(Database, Option<Mark>)> {
    let connecting = Database::connect(Location::of(config)?, false, config.database.timeout);
    let mut source = connecting.await.context("cannot open the source")?;
    let prepared = async {
        source.begin_alone(false).await?;
        ensure!(source.has_store().await?, "it holds no store. Give the gateway's own settings");
        source.begin_savepoint().await?;
        let moved = Mark::take(&mut source, MOVED_AWAY).await?;
        source.upgrade().await.map(|()| moved)
    };
    let moved = prepared.await.with_context(|| format!("cannot use the source, {}", source.name))?;
    Ok((source, moved))
}

async fn connect_to_target(location: Location<'_>, source: &Database, config: &Config) -> Result<Database> {
    let is_source = format!("the target is the source itself, {}", source.name);
    // The source's file is locked, so a connection to it would only find it in use.
    if let Location::Sqlite(options) = &location {
        ensure!(file_identity(options.get_filename()).as_ref() != Some(&source.identity), is_source);
    }
    let target = Database::connect(location, true, config.database.timeout).await.context("cannot open the target")?;
    ensure!(target.identity != source.identity, is_source);
    Ok(target)
}

async fn move_store(
    source: &mut Database,
    target: &mut Database,
    moved: Option<Mark>,
    keeps_source: bool,
    on_progress: impl Fn(Progress),
) -> Result<Report> {
    let unusable = format!("cannot use the target, {}", target.name);
    let unfinished = open_target(target).await;
    // If the target still has the mark of the move that closed the source, that move's last commit never happened.
    let move_id = unfinished.as_ref().ok().and_then(|mark| Some(mark.as_ref()?.move_id.clone()));
    if let Some(moved) = moved.filter(|moved| Some(&moved.move_id) != move_id.as_ref()) {
        return Err(moved.refusal().context(format!("cannot use the source, {}", source.name)));
    }
    unfinished.context(unusable.clone())?;
    let move_id = move_id.unwrap_or_else(|| uuid::Uuid::now_v7().as_bytes().into());
    Mark { version: UNFINISHED_COPY, other: source.name.clone(), move_id: move_id.clone() }.put(target).await?;
    target.commit().await.context(unusable.clone())?;

    open_target(target).await.context(unusable)?;
    let copied = copy_tables(source, target, on_progress).await;
    let report = copied.context("nothing was moved, and the source is as it was")?;

    let finished = async {
        source.roll_back_savepoint().await?;
        if !keeps_source {
            Mark { version: MOVED_AWAY, other: target.name.clone(), move_id }.put(source).await?;
        }
        // This also proves that the source's locks have held until now.
        source.commit().await?;
        target.commit().await
    };
    finished.await.context("the move may be unfinished, so run the same command again")?;
    Ok(report)
}

/// Locks the target, checks that it is empty, and gives it its tables. It takes the mark of an unfinished copy, if any.
async fn open_target(target: &mut Database) -> Result<Option<Mark>> {
    target.begin_alone(true).await?;
    for table in target.table_names().await? {
        if table != MIGRATIONS_TABLE && !is_in(FILLED_AT_START, &table) && target.count(&table).await? > 0 {
            bail!("it is not empty: `{table}` has rows. Give a new database");
        }
    }
    let unfinished = Mark::take(target, UNFINISHED_COPY).await?;
    target.upgrade().await.map(|()| unfinished)
}

async fn copy_tables(source: &mut Database, target: &mut Database, on_progress: impl Fn(Progress)) -> Result<Report> {
    let mut report = Report { source: source.name.clone(), target: target.name.clone(), ..Report::default() };
    let plan = CopyPlan::new(source, target).await?;
    report
        .notes
        .extend(plan.left_behind.iter().map(|name| format!("`{name}` is not the gateway's, and was not copied.")));
    report.notes.extend(drop_orphans(source).await?);
    write_numbers::adapt_shared_values(source, target).await?;
    let triggers = SuspendedTriggers::suspend(target).await?;
    for table in plan.tables.iter().rev() {
        target.execute(&format!("DELETE FROM {}", quote(&table.name))).await?;
    }
    let mut copies = Vec::new();
    for table in &plan.tables {
        let total_rows = source.count(&table.name).await?;
        let on_rows = |rows| on_progress(Progress { step: "Copying", table: &table.name, rows, total_rows });
        let copied = table::copy(source, target, table, &on_rows).await;
        copies.push((table, total_rows, copied.with_context(|| format!("cannot copy `{}`", table.name))?));
    }
    triggers.resume(target).await?;
    for (table, total_rows, copied) in copies {
        let on_rows = |rows| on_progress(Progress { step: "Comparing", table: &table.name, rows, total_rows });
        let compared = table::compare(target, table, &copied, total_rows, &on_rows).await;
        compared.with_context(|| format!("the copy of `{}` is wrong", table.name))?;
        if target.is_postgres() {
            // Without statistics, the first searches would read whole tables.
            target.execute(&format!("ANALYZE {}", quote(&table.name))).await?;
        }
        if copied.altered_values > 0 {
            report.notes.push(format!(
                "`{}` had values that the target cannot hold, such as a NUL, and has the nearest ones in their place ({}).",
                table.name, copied.altered_values
            ));
        }
        report.tables.push((table.name.clone(), total_rows));
    }
    Ok(report)
}

/// SQLite's own shell ignores foreign keys, so deleting records there leaves their attachments and feedback, which the
/// target would refuse. This deletes such rows until the savepoint is rolled back, and returns a note for each table.
async fn drop_orphans(source: &mut Database) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    if !source.is_postgres() {
        for table in source.texts("SELECT DISTINCT \"table\" FROM pragma_foreign_key_check").await? {
            let orphans = format!("SELECT rowid FROM pragma_foreign_key_check('{}')", table.replace('\'', "''"));
            let count = source.execute(&format!("DELETE FROM {} WHERE rowid IN ({orphans})", quote(&table))).await?;
            notes.push(format!("`{table}` had rows that belong to deleted ones, which were not copied ({count})."));
        }
    }
    Ok(notes)
}
