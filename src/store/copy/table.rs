//! Copies one table, and compares the copy with it.

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use tokio::sync::mpsc;

use super::{checksum::Checksum, database::Database, rows, schema::TablePlan, value::Value};

/// A batch ends with the row that takes it past this size. One is read while one waits and one is written.
const BATCH_BYTES: usize = 2 << 20;

pub struct CopiedTable {
    /// Of the source's rows, as they were converted for the target.
    pub checksum: Checksum,
    /// How many values the target could not hold as they were.
    pub altered_values: u64,
}

/// `on_rows` is told how many rows have been written so far.
pub async fn copy(
    source: &mut Database,
    target: &mut Database,
    table: &TablePlan,
    on_rows: &impl Fn(u64),
) -> Result<CopiedTable> {
    let (from, to): (Vec<_>, Vec<_>) = table.columns.iter().map(|column| (&column.from, &column.to)).unzip();
    let (batches, mut queued) = mpsc::channel(1);
    let reading = async move {
        let mut copied = CopiedTable { checksum: Checksum::default(), altered_values: 0 };
        let (mut rows, mut batch, mut bytes) = (rows::read(source, &table.name, &from), Vec::new(), 0);
        while let Some(mut row) = rows.try_next().await.context("cannot read the source")? {
            copied.altered_values += convert(table, &mut row)?;
            copied.checksum.add(&row);
            bytes += row.iter().map(Value::size).sum::<usize>();
            batch.push(row);
            if bytes >= BATCH_BYTES {
                batches.send(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        batches.send(batch).await?;
        anyhow::Ok(copied)
    };
    let writing = async {
        let mut written = 0;
        while let Some(batch) = queued.recv().await.filter(|batch: &Vec<_>| !batch.is_empty()) {
            written += batch.len() as u64;
            rows::write(target, &table.name, &to, batch).await.context("cannot write to the target")?;
            on_rows(written);
        }
        Ok(())
    };
    Ok(tokio::try_join!(reading, writing)?.0)
}

/// Converts a row for the target, and returns how many of its values that has altered.
fn convert(table: &TablePlan, row: &mut [Value]) -> Result<u64> {
    let mut altered_values = 0;
    for (at, column) in table.columns.iter().enumerate() {
        let converted = std::mem::replace(&mut row[at], Value::Null).convert(column.to.kind);
        let (value, is_altered) = converted.with_context(|| match &row[0] {
            Value::Text(key) => format!("the source has a damaged `{}` in the row `{key}`", column.from.name),
            _ => format!("the source has a damaged `{}`", column.from.name),
        })?;
        row[at] = value;
        altered_values += u64::from(is_altered && !column.has_exact_twin);
    }
    Ok(altered_values)
}

/// Reads the target's table back, and fails unless it has exactly the source's rows.
pub async fn compare(
    target: &mut Database,
    table: &TablePlan,
    copied: &CopiedTable,
    source_rows: u64,
    on_rows: &impl Fn(u64),
) -> Result<()> {
    let columns = Vec::from_iter(table.columns.iter().map(|column| &column.to));
    let (mut rows, mut found) = (rows::read(target, &table.name, &columns), Checksum::default());
    while let Some(row) = rows.try_next().await.context("cannot read the target")? {
        found.add(&row);
        on_rows(found.rows);
    }
    ensure!(found.rows == source_rows, "the source has {source_rows} rows, but the target has {}", found.rows);
    ensure!(found == copied.checksum, "the target's rows differ from the source's");
    Ok(())
}
