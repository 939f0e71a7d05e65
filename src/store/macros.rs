//! The macros that let each statement be written once for both engines, and the pieces of SQL that several share.

/// SQL for the database's wall clock, in Unix milliseconds.
macro_rules! wall_clock_ms {
    (Postgres) => {
        "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)"
    };
    (Sqlite) => {
        "CAST(unixepoch('subsec') * 1000 AS integer)"
    };
}

/// SQL for the id that tells this database from any other, and from itself after it was emptied. On Postgres, the
/// table's object id also tells it from a restored dump.
macro_rules! database_id {
    (Postgres) => {
        "(SELECT value || ' ' || CAST(tableoid AS text) FROM shared_values WHERE name = 'database_id')"
    };
    (Sqlite) => {
        "(SELECT value FROM shared_values WHERE name = 'database_id')"
    };
}

/// SQL for a value that the replicas share and that is a number. It is null if there is none.
macro_rules! shared_number {
    ($name:literal) => {
        concat!("(SELECT CAST(value AS bigint) FROM shared_values WHERE name = '", $name, "')")
    };
}

/// SQL for one more than the highest `write_number` on SQLite, counting those of events that retention has deleted. No
/// number is below `FIRST_SQLITE_NUMBER`. The condition lets the planner use the partial index.
macro_rules! next_sqlite_write {
    () => {
        concat!(
            "max(coalesce((SELECT max(write_number) FROM invocations WHERE write_number IS NOT NULL), 0),
                 coalesce((SELECT max(write_number) FROM events), 0), coalesce(",
            shared_number!("feed_purged_number"),
            ", 0), 1000000000000000) + 1"
        )
    };
}

/// SQL for the `write_number` of what a statement writes. On SQLite, the clock keeps a number from coming round again
/// after the newest record has been deleted.
macro_rules! new_write_number {
    (Postgres) => {
        "txid_current()"
    };
    (Sqlite) => {
        concat!("(SELECT max(", next_sqlite_write!(), ", 1000 * ", wall_clock_ms!(Sqlite), "))")
    };
}

/// SQL for the latest time at which a gateway confirmed that `clock_steps` lists every step of the database's clock.
macro_rules! clock_vouched_ms {
    () => {
        shared_number!("clock_vouched_ms")
    };
}

/// Compiles `$body` once per engine, and runs it within `database.timeout`. The body is an async block's: it uses `?`
/// and ends in `Ok(..)`. In it `$pool` is the pool, `now_ms!()` is SQL for the database's clock, and
/// `write_number!()` is SQL for the place of a statement's writes in the order of all writes.
///
/// `$mode` names the pool: `read` for searches, `lookup` for the quick reads that calls wait on, or `write`. On SQLite
/// `write` has a single connection, so a body that holds it must not wait for another `write`.
macro_rules! with_pool {
    ($store:expr, $mode:ident, |$pool:ident| $body:expr) => {
        // An operation's future is large, and every caller's would hold several copies of it on the stack.
        $store
            .run_operation(Box::pin(async {
                match &$store.pools().$mode {
                    $crate::store::pools::EnginePool::Postgres($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                wall_clock_ms!(Postgres)
                            };
                        }
                        #[allow(unused_macros)]
                        macro_rules! write_number {
                            () => {
                                new_write_number!(Postgres)
                            };
                        }
                        $body
                    }
                    $crate::store::pools::EnginePool::Sqlite($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                wall_clock_ms!(Sqlite)
                            };
                        }
                        #[allow(unused_macros)]
                        macro_rules! write_number {
                            () => {
                                new_write_number!(Sqlite)
                            };
                        }
                        $body
                    }
                }
            }))
            .await
    };
}

/// SQL for the time by which the idempotency key in the row `$key` ages. Time that the clock skipped does not count:
/// neither the steps forwards since the key's call, nor one that no gateway has noticed yet. For the latter, a clock
/// that is more than ten seconds past its last confirmation is not believed.
#[rustfmt::skip]
macro_rules! key_now {
    ($key:literal, $now:expr) => {
        concat!(
            "(CASE WHEN ", $now, " > ", clock_vouched_ms!(), " + 10000 THEN ", clock_vouched_ms!(), " ELSE ", $now, " END
              - (SELECT CAST(coalesce(sum(size_ms), 0) AS bigint) FROM clock_steps
                 WHERE size_ms > 0 AND first_id > ", $key, ".invocation_id))"
        )
    };
}

/// SQL for whether the time of the key in the row `$key` is up. The plain comparison spares a live key the subqueries.
#[rustfmt::skip]
macro_rules! key_time_is_up {
    ($key:literal, $now:expr) => {
        concat!(
            "(", $key, ".expires_at_ms IS NOT NULL AND ", $key, ".expires_at_ms <= ", $now,
            " AND ", $key, ".expires_at_ms <= ", key_now!($key, $now), ")"
        )
    };
}

/// SQL for whether the idempotency key `k` has expired. A turn's keys expire together, or posting the turn again after
/// one of its calls was long in doubt would repeat the writes before that call.
macro_rules! key_expired {
    ($now:expr) => {
        concat!(
            "(",
            key_time_is_up!("k", $now),
            " AND NOT EXISTS (SELECT 1 FROM idempotency_keys s WHERE s.turn_id = k.turn_id AND NOT ",
            key_time_is_up!("s", $now),
            "))"
        )
    };
}
