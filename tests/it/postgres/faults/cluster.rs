//! Two gateways, their Postgres, a remote MCP server, and the faults that they suffer.

use std::{
    net::TcpStream,
    process::{Command, Stdio},
    sync::{
        Mutex, RwLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use fastrand::Rng;
use rustix::process::Signal;

use super::mix::{self, Kind};
use crate::support::{programs::Background, *};

const LEASE: Duration = Duration::from_secs(2);
/// Postgres starts its vacuums a minute apart by default, and in a long run it never stays up for that long.
const POSTGRES_SETTINGS: &str = "-c autovacuum_naptime=3s";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Freeze,
    CrashPostgres,
    CrashUpstreams,
    CutDatabase,
    CutClients,
    CutUpstream,
    Reload,
    Restart,
}

pub struct Cluster {
    pub site: Site,
    gateways: Mutex<Vec<Gateway>>,
    /// The clients' way to each gateway.
    networks: RwLock<Vec<Proxy>>,
    is_away: [AtomicBool; 2],
    server: Postgres,
    database_network: Proxy,
    upstream: Mutex<Option<Background>>,
    upstream_port: u16,
    upstream_network: Proxy,
}

impl Cluster {
    pub fn start() -> Self {
        let (server, upstream_port) = (Postgres::start(), free_port());
        let site = server.site();
        let (database_network, upstream_network) = (Proxy::to(server.port), Proxy::to(upstream_port));
        mix::install(&site, upstream_network.port);
        site.set(json!({
            "database_url": database::through(&site.setting("database_url"), database_network.port),
            "calls": {"lease": LEASE.as_secs()},
            "database": {"timeout": "5s"},
            "scan": {"interval": "1s"},
            "log": {"level": "skillgate=warn,skillgate::server=info"},
        }));
        let (gateways, networks, is_away, upstream) = Default::default();
        let cluster = Self {
            site,
            gateways,
            networks,
            is_away,
            server,
            database_network,
            upstream,
            upstream_port,
            upstream_network,
        };
        cluster.restart_upstream();
        (0..2).for_each(|number| cluster.launch(number));
        cluster
    }

    /// Chooses a gateway for a request. As behind a load balancer, few requests go to one that is dead or frozen.
    /// Otherwise every client would soon be waiting for it, and the other gateway would have nothing to do.
    pub fn choose_gateway(&self, rng: &mut Rng) -> usize {
        let number = rng.usize(..2);
        if self.is_away[number].load(SeqCst) && rng.u8(..50) > 0 { 1 - number } else { number }
    }

    pub fn port(&self, gateway: usize) -> u16 {
        self.networks.read().unwrap()[gateway].port
    }

    pub fn client(&self, gateway: usize) -> Client {
        Client::clone(&self.gateways.lock().unwrap()[gateway])
    }

    pub fn inflict(&self, fault: Fault, rng: &mut Rng) {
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
                self.while_away(number, || self.launch(number));
            }
            Fault::Freeze => {
                self.site.write("out/frozen", "");
                signal(Signal::STOP);
                self.while_away(number, || thread::sleep(LEASE + Duration::from_secs(1)));
                signal(Signal::CONT);
                fs::remove_file(self.site.path("out/frozen")).unwrap();
            }
            Fault::CrashPostgres => {
                self.server.crash();
                self.server.resume(POSTGRES_SETTINGS);
            }
            Fault::CrashUpstreams => {
                self.site.write("out/crash", "");
                self.restart_upstream();
            }
            Fault::CutDatabase => self.database_network.cut(),
            Fault::CutClients => self.networks.read().unwrap()[number].cut(),
            Fault::CutUpstream => self.upstream_network.cut(),
            Fault::Reload => mix::edit(&self.site, rng.u32(..)),
        }
    }

    fn while_away(&self, gateway: usize, work: impl FnOnce()) {
        self.is_away[gateway].store(true, SeqCst);
        work();
        self.is_away[gateway].store(false, SeqCst);
    }

    fn launch(&self, number: usize) {
        let gateway = self.site.replica(&format!("r{number}"));
        for kind in [Kind::LocalMcp, Kind::RemoteMcp] {
            gateway.until(kind.skill(), "ready");
        }
        let network = Proxy::to(gateway.address().rsplit(':').next().unwrap().parse().unwrap());
        self.gateways.lock().unwrap().insert(number, gateway);
        let mut networks = self.networks.write().unwrap();
        if number < networks.len() {
            std::mem::replace(&mut networks[number], network).set_down(true);
        } else {
            networks.push(network);
        }
    }

    /// Kills the remote MCP server if it runs, and starts one that knows none of its sessions.
    fn restart_upstream(&self) {
        let mut upstream = self.upstream.lock().unwrap();
        *upstream = None;
        let mut command = Command::new(programs::bare_python());
        command.args(["-c", mix::UPSTREAM]).arg(self.site.path("out")).arg(self.upstream_port.to_string());
        *upstream = Some(Background(command.stderr(Stdio::null()).spawn().unwrap()));
        eventually("the MCP server listens", || TcpStream::connect(("127.0.0.1", self.upstream_port)).is_ok());
    }
}
