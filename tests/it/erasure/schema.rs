//! What an erasure does with each table and column, and a search of all of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

/// Each table that has rows about an end user: its columns that can hold what the user sent or got, and then the rest.
const USERS_TABLES: [(&str, &str, &str); 9] = [
    (
        "invocations",
        "reason arguments arguments_exact repairs normalized result result_exact extra error files progress logs approval
         resolution",
        "id started_at asked_at_ms skill version revision caller project on_behalf_of conversation_id parent_id
         request_id replica idempotency_key forwarded_key key_id business_key_id status executed cached in_doubt erased
         replay_of attempts duration_ms result_is_digest result_is_masked result_of arguments_are_cut extra_is_cut
         possible_write lease_ms lease_ends_ms write_number policies budgets usage",
    ),
    ("attachments", "content", "invocation_id name expires"),
    (
        "approvals",
        "arguments reason note files",
        "id binding open_binding status caller project skill version revision risk conversation_id on_behalf_of
         created_at_ms expires_at_ms decided_by decided_at_ms invocation_id policies erased expiry_is_announced",
    ),
    ("questions", "query", "id caller project on_behalf_of conversation_id mode candidates asked_at_ms was_learned objection_id objected_skill"),
    // An embedding cannot hold a marker. Its row goes with its question, which `learning::` tests.
    ("learned_examples", "", "id question_id invocation_id project skill caller on_behalf_of checksum model embedding"),
    ("feedback", "note", "id invocation_id given_by given_at_ms rating expected_skill"),
    (
        "files",
        "name",
        "id caller project on_behalf_of invocation_id skill media_type size sha256 is_masked is_utf8 is_complete
         expires_at_ms is_held",
    ),
    ("events", "", "id write_number at_ms type done_by project skill caller on_behalf_of details"),
    ("file_chunks", "content", "file_id position chars_before"),
];

/// The tables that hold only ids, names, hashes, numbers and operators' own texts.
const OTHER_TABLES: &str =
    "_sqlx_migrations api_keys api_keys_stamp approval_files archive_parts archives budget_accounts
    budget_spends cancel_requests clock_steps console_sessions disabled_skills erasures file_shares file_usage idempotency_keys
    last_good_revisions locks pinned_collections pinned_revisions pins plainly_forwarded_keys replicas revision_history shared_values
    unspent_forwarded_keys upstream_writes webhook_retries write_files";

pub fn is_sqlite(site: &Site) -> bool {
    site.database_url().starts_with("sqlite:")
}

/// Every table's columns, as the database itself lists them.
fn tables(site: &Site) -> BTreeMap<String, Vec<String>> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for line in site.sql(match is_sqlite(site) {
        true => "SELECT t.name || ' ' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'",
        false => {
            "SELECT table_name || ' ' || column_name FROM information_schema.columns NATURAL JOIN information_schema.tables
             WHERE table_schema = current_schema() AND table_type = 'BASE TABLE'"
        }
    }) {
        let (table, column) = line.split_once(' ').unwrap();
        tables.entry(table.into()).or_default().push(column.into());
    }
    tables
}

/// The columns that can hold a user's data, as `table.column`. It fails for a table or a column that is not listed here.
pub fn columns_to_erase(site: &Site) -> BTreeSet<String> {
    let (mut to_erase, is_in) =
        (BTreeSet::new(), |list: &str, name: &str| list.split_whitespace().any(|it| it == name));
    for (table, columns) in tables(site).into_iter().filter(|(table, _)| !is_in(OTHER_TABLES, table)) {
        let (_, erased, kept) = USERS_TABLES.iter().find(|(name, ..)| *name == table).unwrap_or(&("", "", ""));
        for column in columns.iter().filter(|column| !is_in(kept, column)) {
            assert!(
                is_in(erased, column),
                "Decide whether {table}.{column} can hold an end user's data. If so, erase it in src/store/erasure or in \
                 the triggers of migration 0018, and plant the marker in it. Then list it in this file."
            );
            to_erase.insert(format!("{table}.{column}"));
        }
    }
    to_erase
}

/// The columns, of all tables, in which some row holds the marker.
pub fn columns_with(site: &Site, marker: &str) -> BTreeSet<String> {
    let hex: String = marker.bytes().map(|byte| format!("{byte:02x}")).collect();
    let search = |table: &String, column: &String| {
        let holds = match is_sqlite(site) {
            true => format!("instr(CAST(\"{column}\" AS blob), x'{hex}') > 0"),
            false => format!("CAST(\"{column}\" AS text) ~ '{marker}|{hex}'"),
        };
        format!("SELECT DISTINCT '{table}.{column}' FROM {table} WHERE {holds};")
    };
    let tables = tables(site);
    let searches = tables.iter().flat_map(|(table, columns)| columns.iter().map(|column| search(table, column)));
    site.sql(&searches.collect::<String>()).into_iter().collect()
}

/// The files of the site that hold the marker in their names or their bytes. They include SQLite's, every state
/// directory and the gateways' logs.
pub fn files_with(site: &Site, marker: &str) -> Vec<String> {
    let (mut pending, mut found) = (vec![site.path("")], Vec::new());
    while let Some(path) = pending.pop() {
        let (name, content) = (path.display().to_string(), fs::read(&path).unwrap_or_default());
        pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
        if name.contains(marker) || memchr::memmem::find(&content, marker.as_bytes()).is_some() {
            found.push(name);
        }
    }
    found
}

#[track_caller]
pub fn assert_gone(site: &Site, marker: &str) {
    assert_eq!((files_with(site, marker), columns_with(site, marker)), Default::default());
}
