//! The skills, and the writes that go to them. A write's number decides all about it, so the checks need no list.

use fastrand::Rng;

use crate::support::*;

pub const UPSTREAM: &str = include_str!("upstream.py");
/// What each end user may spend, in tenths. A user's writes ask for about 80.
pub const BUDGET: u64 = 64;

/// In each skill the effect comes in the middle, so that a fault can land on either side of it.
const PAY: &str = "time.sleep(0.002); effect(params['id']); time.sleep(0.002); return {'id': params['id']}";
const ASYNC_PAY: &str = "
    import asyncio
    async def run(params):
        await asyncio.sleep(0.002)
        with open('$OUT/effects', 'a') as effects: effects.write(f\"{params['id']}\\n\")
        await asyncio.sleep(0.002)
        return {'id': params['id']}";
/// A call holds a lock on its account's file, which the system frees however its process ends.
const ACCOUNT_PAY: &str = "
    import fcntl
    with open(f\"{OUT}/account {params['account']}\", 'w') as account:
        try: fcntl.flock(account, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            name = '/overlaps-while-frozen' if os.path.exists(OUT + '/frozen') else '/overlaps'
            open(OUT + name, 'a').write(f\"{params['id']}\\n\")
        time.sleep(1.5 if params['overruns'] else 0.002); effect(params['id']); time.sleep(0.002)
    return {'id': params['id']}";
const FILE_PAY: &str = "
    with open(params['document'], 'rb') as document: content = document.read()
    time.sleep(0.002); effect(params['id']); time.sleep(0.002)
    return {'id': params['id'], 'file': context.attach(content[::-1], 'receipt.bin')}";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// An async skill in shared workers.
    Async,
    /// Threads in shared workers, one call at a time for each account.
    ByAccount,
    /// Threads in shared workers, under each end user's budget.
    Budgeted,
    LocalMcp,
    RemoteMcp,
    /// Takes an upload, and attaches its bytes in reverse.
    File,
    /// One call at a time, in a worker of its own.
    Serial,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Async, Self::ByAccount, Self::Budgeted, Self::LocalMcp, Self::RemoteMcp, Self::File, Self::Serial];

    pub fn skill(self) -> &'static str {
        match self {
            Self::Async => "pay",
            Self::ByAccount => "by_account",
            Self::Budgeted => "credit",
            Self::LocalMcp => "local:pay",
            Self::RemoteMcp => "remote:pay",
            Self::File => "receipt",
            Self::Serial => "serial",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Write(pub u64);

impl Write {
    pub fn parse(number: &str) -> Self {
        Self(number.parse().unwrap_or_else(|_| panic!("not the number of a write: {number:?}")))
    }

    /// Each hundred writes have every remainder once, and the factor scatters the kinds among them.
    pub fn kind(self) -> Kind {
        match self.0 * 37 % 100 {
            0..55 => Kind::Async,
            55..80 => Kind::ByAccount,
            80..85 => Kind::Budgeted,
            85..91 => Kind::LocalMcp,
            91..97 => Kind::RemoteMcp,
            97..99 => Kind::File,
            _ => Kind::Serial,
        }
    }

    /// One write in three goes over MCP, with no key.
    pub fn is_keyless(self) -> bool {
        self.0 % 3 == 1
    }

    /// One write in a thousand runs on past its timeout. All of those are `ByAccount`.
    pub fn overruns(self) -> bool {
        self.0 % 1000 == 499
    }

    /// The writes around one that overruns contend for three accounts. The others are spread over many, so that the
    /// accounts do not bound the rate of the whole run.
    fn account(self) -> u64 {
        if (470..560).contains(&(self.0 % 1000)) { self.0 % 3 } else { 3 + self.0 % 197 }
    }

    /// The end user changes every 400 writes, so that budgets keep running out for as long as faults come.
    pub fn user(self) -> String {
        format!("user-{}", self.0 / 400)
    }

    /// What a `Budgeted` write spends.
    pub fn tenths(self) -> u64 {
        self.0 % 7 + 1
    }

    /// The upload of a `File` write. One in 47 is larger than the chunks in which files are stored.
    pub fn document(self) -> Vec<u8> {
        let mut rng = Rng::with_seed(self.0);
        let mut content = vec![0; if self.0.is_multiple_of(47) { 300_000 } else { rng.usize(100..2000) }];
        rng.fill(&mut content);
        content
    }

    /// The arguments, apart from the upload of a `File` write.
    pub fn arguments(self) -> Value {
        match self.kind() {
            Kind::ByAccount => json!({"id": self.0, "account": self.account(), "overruns": self.overruns()}),
            Kind::Budgeted => json!({"id": self.0, "amount": self.tenths() as f64 / 10.0}),
            _ => json!({"id": self.0}),
        }
    }
}

/// Writes the skills and the budget. `upstream_port` leads to the remote MCP server.
pub fn install(site: &Site, upstream_port: u16) {
    let shared = "readonly: false\nconcurrency: 32\ncalls_per_worker: 16";
    let by_account = "readonly: false\nconcurrency: {by: [account]}\ncalls_per_worker: 16\ntimeout: 1s";
    let taking = |keys: &str, others: &str| format!("{keys}\nparameters: [{{name: id, type: integer}}, {others}]");
    let expose = "expose: {pay: {readonly: false, concurrency: 32}}";
    let local = "from: {mcp: {command: [python, upstream.py, $OUT]}}\npermissions: {write: [$OUT]}";
    site.manifest("pay", shared)
        .manifest("by_account", &taking(by_account, "{name: account, type: integer}, {name: overruns, type: boolean}"))
        .python("credit", &taking(shared, "{name: amount, type: number}"), PAY)
        .python("receipt", &taking(shared, "{name: document, type: file}"), FILE_PAY)
        .python("serial", "readonly: false", PAY)
        .file("local/skill.yaml", &format!("{local}\n{expose}"))
        .file("remote.yaml", &format!("from: {{mcp: {{url: 'http://127.0.0.1:{upstream_port}/mcp'}}}}\n{expose}"));
    edit(site, 0);
    let max = BUDGET as f64 / 10.0;
    site.set(json!({"budgets": [
        {"name": "daily", "skills": "credit", "sum": "params.amount", "max": max, "every": "24h", "per": "user"},
    ]}));
}

/// Gives three of the skills a new revision that does the same.
pub fn edit(site: &Site, mark: u32) {
    site.file("pay/run.py", &format!("{ASYNC_PAY}  # {mark}"))
        .code("by_account", &format!("{ACCOUNT_PAY}  # {mark}"))
        .file("local/upstream.py", &format!("{UPSTREAM}# {mark}"));
}
