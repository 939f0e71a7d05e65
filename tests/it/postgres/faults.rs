//! Writes under faults: two gateways, Postgres, clients that retry, and effects counted in a file.
//!
//! `FAULT_WRITES`, `FAULT_COUNT`, `FAULT_CLIENTS` and `FAULT_SEED` make a longer run.

mod cluster;
mod connection;
mod mix;
mod report;
mod writer;

use std::{
    collections::{BTreeMap, HashSet},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Instant,
};

use cluster::{Cluster, Fault};
use fastrand::Rng;
use mix::{Kind, Write};
use report::{Report, Violation};
use writer::{Answer, Outcome, Writer};

use crate::support::*;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(20);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

/// Writes until all the faults have come and there have been this many writes, besides those that a budget refused.
/// Returns when no call is left running.
fn run(cluster: &Cluster, writes: u64, faults: &[Fault], seed: u64) -> Vec<Answer> {
    let clients = setting("FAULT_CLIENTS", 12);
    let (sent, refused, goal) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(u64::MAX));
    let client = |number: usize| {
        let (mut writer, mut answers) = (Writer::new(cluster, seed + 1 + number as u64), Vec::new());
        while sent.load(SeqCst).saturating_sub(refused.load(SeqCst)) < goal.load(SeqCst) {
            // One request in ten repeats the newest write, as an impatient client would.
            let is_repeat = writer.rng.u8(..10) == 0;
            let answer =
                writer.settle(Write(if is_repeat { sent.load(SeqCst) } else { sent.fetch_add(1, SeqCst) + 1 }));
            refused.fetch_add(matches!(answer.outcome, Outcome::OverBudget { .. }).into(), SeqCst);
            answers.push(answer);
        }
        answers
    };
    let inflict_all = || {
        let (mut rng, started, mut printed) = (Rng::with_seed(seed), Instant::now(), Instant::now());
        for (number, fault) in (1..).zip(faults) {
            // The faults are spread over the writes, so that each meets a cluster at work.
            let due = (writes * number / (faults.len() as u64 + 1)).max(sent.load(SeqCst) + 2 * clients);
            while let Some(seen) = Some(sent.load(SeqCst)).filter(|seen| *seen < due) {
                eventually("writes go on", || sent.load(SeqCst) > seen);
            }
            cluster.inflict(*fault, &mut rng);
            if printed.elapsed() > PROGRESS_INTERVAL {
                println!("{:.0?}: {} writes, {number} faults", started.elapsed(), sent.load(SeqCst));
                printed = Instant::now();
            }
        }
    };
    let answers = thread::scope(|scope| {
        let load = scope.spawn(|| together(clients as usize, client).into_iter().flatten().collect());
        let inflicted = scope.spawn(inflict_all).join();
        // A fault that failed may leave the cluster broken, so the clients then stop at once.
        goal.store(if inflicted.is_ok() { writes } else { 0 }, SeqCst);
        inflicted.and(load.join()).unwrap()
    });
    let unfinished = "SELECT id FROM invocations WHERE status = 'running' UNION ALL SELECT skill FROM locks";
    eventually("no record is left running, and no lock held", || cluster.site.sql(unfinished).is_empty());
    (0..2).for_each(|number| eventually("it is ready", || cluster.client(number).get("/readyz").status == 200));
    answers
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn no_write_runs_twice_and_none_goes_unrecorded() {
    use Fault::*;
    let kinds = [Kill, Freeze, CrashPostgres, CrashUpstreams, CutDatabase, CutClients, CutUpstream, Reload];
    let (writes, seed) = (setting("FAULT_WRITES", 1000), setting("FAULT_SEED", 1));
    let mut faults: Vec<_> = kinds.into_iter().cycle().take(setting("FAULT_COUNT", 16) as usize).collect();
    Rng::with_seed(seed).shuffle(&mut faults);

    let (cluster, started) = (Cluster::start(), Instant::now());
    let answers = run(&cluster, writes, &faults, seed);
    let counts: BTreeMap<_, _> = kinds.map(|kind| (kind, faults.iter().filter(|it| **it == kind).count())).into();
    println!("Seed {seed}, {:.0?}, {} faults: {counts:?}", started.elapsed(), faults.len());
    let report = Report::of(&cluster, &answers);
    let size = cluster.site.sql("SELECT pg_size_pretty(pg_database_size(current_database()))").remove(0);
    println!("{report}The database has {size}. With the checks, the run took {:.0?}.", started.elapsed());

    assert!(report.is_sound());
    assert!(report.total.writes as u64 >= writes && report.retries > 0);
    assert!(Kind::ALL.iter().all(|kind| report.kinds[kind].took_effect > 0 && report.kinds[kind].keyless > 0));
    assert!(report.files_checked > 0 && report.budgets_run_out > 0);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn the_suite_fails_when_the_database_forgets_keys_and_spending_and_damages_files() {
    let cluster = Cluster::start();
    cluster.site.sql(
        "CREATE FUNCTION scatter() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := NEW.id || random(); RETURN NEW; END';
         CREATE TRIGGER scatter BEFORE INSERT ON idempotency_keys FOR EACH ROW EXECUTE FUNCTION scatter();
         CREATE FUNCTION forget() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.spent := 0; RETURN NEW; END';
         CREATE TRIGGER forget BEFORE INSERT OR UPDATE ON budget_accounts FOR EACH ROW EXECUTE FUNCTION forget()",
    );
    let answers = run(&cluster, 400, &[Fault::CutClients], 1);
    cluster.site.sql("UPDATE file_chunks SET content = set_byte(content, 0, 255 - get_byte(content, 0))");
    let report = Report::of(&cluster, &answers);
    for violation in [Violation::WrongFile, Violation::Overspent, Violation::WrongSpending] {
        assert!(!report.violations[&violation].is_empty(), "{report}");
    }
    let repeated = report.violations[&Violation::EffectRepeated].iter();
    let keyless: HashSet<_> = repeated.map(|number| Write::parse(number).is_keyless()).collect();
    assert!(!report.is_sound() && keyless.len() == 2, "{report}");
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_rolling_restart_fails_no_retried_call() {
    let cluster = Cluster::start();
    let report = Report::of(&cluster, &run(&cluster, 300, &[Fault::Restart; 4], 1));
    assert!(report.is_sound() && report.in_doubt.iter().all(|write| write.overruns()), "{report}");
}
