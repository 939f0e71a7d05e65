//! Writes under faults: two gateways, Postgres, clients that retry, and effects counted in a file.
//!
//! `FAULT_WRITES`, `FAULT_COUNT` and `FAULT_SEED` make a longer run.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Mutex, RwLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use fastrand::Rng;
use rustix::process::Signal;

use crate::support::*;

const LEASE: Duration = Duration::from_secs(2);
const CLIENTS: usize = 12;
/// The effect comes in the middle, so that a fault can land on either side of it.
const PAY: &str = "time.sleep(0.002); effect(params['id']); time.sleep(0.002); return params['id']";
const ASYNC_PAY: &str = "
    import asyncio
    async def run(params):
        await asyncio.sleep(0.002)
        with open('$OUT/effects', 'a') as effects: effects.write(f\"{params['id']}\\n\")
        await asyncio.sleep(0.002)
        return params['id']";
/// A call holds a lock on its account's file, which the system frees however its process ends. One write in 500 runs
/// on past its timeout.
const ACCOUNT_PAY: &str = "
    import fcntl
    with open(f\"{OUT}/account {params['account']}\", 'w') as account:
        try: fcntl.flock(account, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError: open(OUT + '/overlaps', 'a').write(f\"{params['id']}\\n\")
        time.sleep(1.5 if params['id'] % 500 == 499 else 0.002); effect(params['id']); time.sleep(0.002)
    return params['id']";
const BY_ACCOUNT: &str = "readonly: false\nconcurrency: {by: [account]}\ncalls_per_worker: 8\ntimeout: 1s
parameters: [{name: id, type: integer}, {name: account, type: integer}]";
const ACCOUNTS: u64 = 13;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Freeze,
    CrashPostgres,
    CutDatabase,
    CutClients,
    Reload,
    Restart,
}

struct Cluster {
    site: Site,
    server: Postgres,
    database_network: Proxy,
    gateways: Mutex<Vec<Gateway>>,
    /// The clients' way to each gateway.
    networks: RwLock<Vec<Proxy>>,
}

#[derive(Debug, Default)]
struct Report {
    writes: usize,
    keyless_writes: usize,
    in_doubt: usize,
    retries: u64,
    twice: Vec<String>,
    /// The writes that ran while another did for the same account.
    overlaps: Vec<String>,
    unrecorded_replies: Vec<String>,
    unrecorded_effects: Vec<String>,
    successes_without_effect: Vec<String>,
}

impl Cluster {
    fn start() -> Self {
        let server = Postgres::start();
        let (site, database_network) = (server.site(), Proxy::to(server.port));
        site.file("pay/run.py", ASYNC_PAY).manifest("pay", "readonly: false\nconcurrency: 8\ncalls_per_worker: 8");
        site.python("by_account", BY_ACCOUNT, ACCOUNT_PAY).python("serial", "readonly: false", PAY).set(json!({
            "database_url": database::through(&site.setting("database_url"), database_network.port),
            "calls": {"lease": LEASE.as_secs()},
            "database": {"timeout": "5s"},
            "log": {"level": "skillgate=warn,skillgate::server=info"},
        }));
        let cluster = Self { site, server, database_network, gateways: Mutex::default(), networks: RwLock::default() };
        (0..2).for_each(|number| cluster.launch(number));
        cluster
    }

    fn launch(&self, number: usize) {
        let gateway = self.site.replica(&format!("r{number}"));
        let network = Proxy::to(gateway.address().rsplit(':').next().unwrap().parse().unwrap());
        self.gateways.lock().unwrap().insert(number, gateway);
        let mut networks = self.networks.write().unwrap();
        if number < networks.len() { networks[number] = network } else { networks.push(network) }
    }

    fn inflict(&self, fault: Fault, rng: &mut Rng) {
        let number = rng.usize(..2);
        let signal = |signal| self.gateways.lock().unwrap()[number].signal(signal);
        match fault {
            Fault::Kill | Fault::Restart => {
                let gateway = self.gateways.lock().unwrap().remove(number);
                if fault == Fault::Kill {
                    drop(gateway)
                } else {
                    gateway.stop()
                }
                self.launch(number);
            }
            Fault::Freeze => {
                signal(Signal::STOP);
                thread::sleep(LEASE + Duration::from_secs(1));
                signal(Signal::CONT);
            }
            Fault::CrashPostgres => {
                self.server.crash();
                self.server.resume("");
            }
            Fault::CutDatabase => self.database_network.cut(),
            Fault::CutClients => self.networks.read().unwrap()[number].cut(),
            Fault::Reload => {
                self.site.file("pay/run.py", &format!("{ASYNC_PAY}  # {}", rng.u32(..)));
                self.site.code("by_account", &format!("{ACCOUNT_PAY}  # {}", rng.u32(..)));
            }
        }
    }

    /// Repeats a write, on either gateway, until the answer is final. Returns its invocation id, and whether it
    /// succeeded.
    fn write(&self, id: u64, rng: &mut Rng, retries: &AtomicU64) -> (String, bool) {
        let started = std::time::Instant::now();
        loop {
            let mut client =
                Client::new(format!("http://127.0.0.1:{}", self.networks.read().unwrap()[rng.usize(..2)].port));
            client.patience = Duration::from_secs(1);
            let skill = if id.is_multiple_of(50) { "serial" } else { ["pay", "by_account"][id as usize % 2] };
            let arguments = json!({"id": id, "account": id % ACCOUNTS});
            let answer = match is_keyless(id) {
                true => write_over_mcp(&client, skill, arguments),
                false => client.key(&id.to_string()).try_call(skill, arguments).map(|reply| reply.body),
            };
            match answer {
                Ok(envelope) if envelope["error"]["retryable"] != true => {
                    assert!(
                        envelope["data"] == id || envelope["error"]["details"]["may_have_run"] == true,
                        "{envelope}"
                    );
                    return (text(&envelope["meta"]["invocation_id"]).into(), envelope["data"] == id);
                }
                last => assert!(started.elapsed() < Duration::from_secs(90), "write {id} never settled: {last:?}"),
            }
            retries.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(rng.u64(5..50)));
        }
    }

    /// Writes until there have been enough writes and all the faults, then compares replies, records and effects.
    fn run(&self, writes: u64, faults: &[Fault], seed: u64) -> Report {
        let (next, retries, is_calm) = (AtomicU64::new(0), AtomicU64::new(0), AtomicBool::new(false));
        let client = |number: usize| {
            let (mut rng, mut answers) = (Rng::with_seed(seed + 1 + number as u64), Vec::new());
            while !is_calm.load(SeqCst) || next.load(SeqCst) < writes {
                // One request in five repeats the newest write, as an impatient client would.
                let id = if rng.u8(..5) == 0 { next.load(SeqCst) } else { next.fetch_add(1, SeqCst) + 1 };
                let (invocation_id, succeeded) = self.write(id, &mut rng, &retries);
                answers.push((id.to_string(), invocation_id, succeeded));
            }
            answers
        };
        let answers = thread::scope(|scope| {
            let load = scope.spawn(|| together(CLIENTS, client).concat());
            let inflicted = scope.spawn(|| {
                let mut rng = Rng::with_seed(seed);
                for (number, fault) in (1..).zip(faults) {
                    // Spread over the writes, so that each fault meets a cluster at work.
                    let due = (writes * number / (faults.len() as u64 + 1)).max(next.load(SeqCst) + 2 * CLIENTS as u64);
                    eventually("writes go on", || next.load(SeqCst) >= due);
                    self.inflict(*fault, &mut rng);
                }
            });
            let inflicted = inflicted.join();
            is_calm.store(true, SeqCst);
            inflicted.and(load.join()).unwrap()
        });
        eventually("no record is left running, and no lock held", || {
            self.site
                .sql("SELECT id FROM invocations WHERE status = 'running' UNION ALL SELECT skill FROM locks")
                .is_empty()
        });
        Report { retries: retries.into_inner(), ..self.compare(&answers) }
    }

    fn compare(&self, answers: &[(String, String, bool)]) -> Report {
        let select = |column: &str, condition: &str| -> HashSet<String> {
            self.site.sql(&format!("SELECT {column} FROM invocations WHERE {condition}")).into_iter().collect()
        };
        let (recorded, succeeded) = (select("id", "TRUE"), select("id", "status = 'success'"));
        let [applied, in_doubt] =
            ["executed AND status = 'success'", "in_doubt"].map(|it| select("arguments ->> 'id'", it));
        let mut effects = HashMap::<_, u32>::new();
        self.site.effects().into_iter().for_each(|id| *effects.entry(id).or_default() += 1);
        let lost =
            answers.iter().filter(|(_, id, success)| !if *success { &succeeded } else { &recorded }.contains(id));
        let writes: HashSet<_> = answers.iter().map(|(write, ..)| write).collect();
        Report {
            writes: writes.len(),
            keyless_writes: writes.iter().filter(|write| is_keyless(write.parse().unwrap())).count(),
            in_doubt: in_doubt.len(),
            retries: 0,
            twice: effects.iter().filter(|(_, count)| **count > 1).map(|(id, _)| id.clone()).collect(),
            overlaps: fs::read_to_string(self.site.path("out/overlaps"))
                .unwrap_or_default()
                .lines()
                .map(String::from)
                .collect(),
            unrecorded_replies: lost.map(|(write, ..)| write.clone()).collect(),
            unrecorded_effects: effects
                .keys()
                .filter(|id| !applied.contains(*id) && !in_doubt.contains(*id))
                .cloned()
                .collect(),
            successes_without_effect: applied.into_iter().filter(|id| !effects.contains_key(id)).collect(),
        }
    }
}

impl Report {
    fn is_sound(&self) -> bool {
        [
            &self.twice,
            &self.overlaps,
            &self.unrecorded_replies,
            &self.unrecorded_effects,
            &self.successes_without_effect,
        ]
        .iter()
        .all(|it| it.is_empty())
    }
}

/// One write in three goes over MCP, with no key.
fn is_keyless(id: u64) -> bool {
    id % 3 == 1
}

/// The answer as an envelope. A `repeated_call` stands for the success that it reports.
fn write_over_mcp(client: &Client, skill: &str, arguments: Value) -> reqwest::Result<Value> {
    let reply = client.try_mcp("tools/call", json!({"name": skill, "arguments": arguments}))?;
    // An error of the gateway's, such as a database that is down, can come before the protocol is spoken.
    let Some(shown) = reply["result"]["content"][0]["text"].as_str().map(parse) else { return Ok(reply.body) };
    let (error, meta) =
        (&shown["error"], json!({"invocation_id": reply["result"]["_meta"]["skillgate/invocation-id"]}));
    Ok(match error["code"].as_str() {
        None => json!({"data": shown, "meta": meta}),
        Some("repeated_call") => json!({"data": error["first_result"], "meta": error}),
        Some(_) => json!({"error": {"retryable": error["retryable"], "details": error}, "meta": meta}),
    })
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn no_write_runs_twice_and_none_goes_unrecorded() {
    use Fault::*;
    let cluster = Cluster::start();
    let (kinds, seed) = ([Kill, Freeze, CrashPostgres, CutDatabase, CutClients, Reload], setting("FAULT_SEED", 1));
    let mut faults: Vec<_> = kinds.into_iter().cycle().take(setting("FAULT_COUNT", 12) as usize).collect();
    Rng::with_seed(seed).shuffle(&mut faults);
    let writes = setting("FAULT_WRITES", 1000);
    let report = cluster.run(writes, &faults, seed);
    let counts: BTreeMap<_, _> = kinds.map(|kind| (kind, faults.iter().filter(|it| **it == kind).count())).into();
    println!("seed {seed}: {counts:?}\n{report:?}");
    assert!(report.is_sound() && report.retries > 0 && report.keyless_writes > 0 && report.writes as u64 >= writes);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn the_suite_fails_when_the_key_claim_is_disabled() {
    let cluster = Cluster::start();
    cluster.site.sql(
        "CREATE FUNCTION scatter() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id := NEW.id || random(); RETURN NEW; END';
         CREATE TRIGGER scatter BEFORE INSERT ON idempotency_keys FOR EACH ROW EXECUTE FUNCTION scatter()",
    );
    let report = cluster.run(300, &[Fault::CutClients], 1);
    let keyless: HashSet<_> = report.twice.iter().map(|write| is_keyless(write.parse().unwrap())).collect();
    assert!(!report.is_sound() && keyless.len() == 2, "{report:?}");
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_rolling_restart_fails_no_retried_call() {
    let report = Cluster::start().run(300, &[Fault::Restart; 4], 1);
    assert!(report.is_sound() && report.in_doubt == 0, "{report:?}");
}
