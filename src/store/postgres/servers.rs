//! Finds the server that takes writes, among the hosts of a URL.

use std::{
    env, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::utf8_percent_encode;
use sqlx::{ConnectOptions, PgConnection, postgres::PgConnectOptions};
use tokio::{net::lookup_host, time::timeout};

use super::{
    parameters::LibpqParameters,
    passfile,
    tls::{self, Attempt},
    tunnel::{Destination, Tunnels},
};
use crate::text::RESERVED;

/// Postgres's code for a server that is starting up or shutting down.
const CANNOT_CONNECT_NOW: &str = "57P03";

/// The hosts that a URL names, and the parameters for connecting to them.
pub struct Servers {
    parameters: LibpqParameters,
    hosts: Vec<Host>,
    /// How long each address has to answer.
    connect_timeout: Duration,
    tunnels: Tunnels,
}

struct Host {
    /// A name, an address, or the directory of a socket.
    name: String,
    /// The value of `hostaddr`. With it, the name only serves to check the certificate and to look up the password.
    address: Option<IpAddr>,
    port: u16,
}

impl Servers {
    pub fn from_url(url: &str, default_timeout: Duration) -> Result<Self> {
        let parameters = LibpqParameters::read(url)?;
        let seconds = parameters.get("connect_timeout").map_or(Ok(0), |seconds| seconds.trim().parse::<i32>());
        let connect_timeout =
            match seconds.ok().context("`connect_timeout` (or PGCONNECT_TIMEOUT) must be whole seconds")? {
                ..=0 => default_timeout,
                seconds => Duration::from_secs(seconds.unsigned_abs().into()),
            };
        Ok(Self { hosts: hosts(&parameters)?, parameters, connect_timeout, tunnels: Tunnels::new(connect_timeout) })
    }

    /// A connection to the first server that takes writes, and the options that open more like it.
    pub async fn connect(&self) -> Result<(PgConnection, PgConnectOptions)> {
        let mut failures = Vec::new();
        'hosts: for host in self.shuffled_if_balancing(self.hosts.iter().collect()) {
            let attempts = self.attempts(host)?;
            let mut note = |error: &anyhow::Error| failures.push(format!("{} port {}: {error}", host.name, host.port));
            for address in self.addresses(host).await.inspect_err(&mut note).unwrap_or_default() {
                let error = match timeout(self.connect_timeout, self.open(&attempts, host, address)).await {
                    Ok(Ok(opened)) => return Ok(opened),
                    Ok(Err(error)) => error,
                    Err(_) => anyhow!("no answer within `connect_timeout` or `database.timeout`"),
                };
                note(&error);
                // As in libpq, the password is offered to no further host once a server has turned it away.
                let refusal = error.downcast_ref().and_then(sqlx::Error::as_database_error);
                if refusal.is_some_and(|refusal| refusal.code().is_none_or(|code| code != CANNOT_CONNECT_NOW)) {
                    break 'hosts;
                }
            }
        }
        failures.dedup();
        bail!("{}", failures.join("; "))
    }

    fn shuffled_if_balancing<T>(&self, mut items: Vec<T>) -> Vec<T> {
        if self.parameters.get("load_balance_hosts") == Some("random") {
            fastrand::shuffle(&mut items);
        }
        items
    }

    /// The addresses to try for a host. A name with one address gives `None`, so that each new connection looks it up
    /// again.
    async fn addresses(&self, host: &Host) -> Result<Vec<Option<IpAddr>>> {
        if host.address.is_some() || host.is_socket() {
            return Ok(vec![host.address]);
        }
        let found = timeout(self.connect_timeout, lookup_host((&*host.name, host.port))).await;
        let found: Vec<_> = found.context("its name was not resolved in time")??.map(|it| Some(it.ip())).collect();
        Ok(if found.len() == 1 { vec![None] } else { self.shuffled_if_balancing(found) })
    }

    /// The ways to connect to a host, with and without TLS, in the order in which to try them.
    fn attempts(&self, host: &Host) -> Result<Vec<Attempt>> {
        let parameters = &self.parameters;
        // sqlx takes `options` only from a URL or from PGOPTIONS. The empty password keeps it out of the password file.
        let mut url = "postgres://?password=".to_owned();
        if let Some(options) = parameters.get("options").filter(|it| env::var("PGOPTIONS").as_deref() != Ok(it)) {
            url += &format!("&options={}", utf8_percent_encode(options, RESERVED));
        }
        // PgBouncer refuses the `extra_float_digits` that sqlx would send.
        let mut options = url.parse::<PgConnectOptions>()?.extra_float_digits(None).disable_statement_logging();
        if let Some(name) = parameters.get("application_name").or(parameters.get("fallback_application_name")) {
            options = options.application_name(name);
        }
        let user = parameters.get("user").unwrap_or(options.get_username()).to_owned();
        let database = parameters.get("dbname").unwrap_or(&user);
        let password = parameters.get("password").map(String::from).or_else(|| {
            let file = parameters.get("passfile").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".pgpass")));
            let name = if host.name == default_socket_dir() { "localhost" } else { &host.name };
            passfile::look_up(&file?, [name, &host.port.to_string(), database, &user])
        });
        let options = options.host(&host.name).port(host.port).username(&user).database(database);
        let options = options.password(&password.unwrap_or_default());
        if host.is_socket() { Ok(vec![Attempt::plain(&options)]) } else { tls::attempts(parameters, &options) }
    }

    /// Connects to one address. It goes on to the next attempt when the server refuses one, or when TLS fails.
    async fn open(
        &self,
        attempts: &[Attempt],
        host: &Host,
        address: Option<IpAddr>,
    ) -> Result<(PgConnection, PgConnectOptions)> {
        let mut failure = None;
        for attempt in attempts {
            let opened = match attempt {
                Attempt::Direct(options) => {
                    let options = address.into_iter().fold(options.clone(), PgConnectOptions::hostaddr);
                    options.connect().await.map(|connection| (connection, options))
                }
                Attempt::Verified(options, tls) => {
                    let destination = Destination { name: host.name.clone(), address, port: host.port };
                    self.tunnels.connect(destination, tls, options).await
                }
            };
            match opened {
                Ok((mut connection, options)) => {
                    let mode: String =
                        sqlx::query_scalar("SHOW transaction_read_only").fetch_one(&mut connection).await?;
                    ensure!(mode == "off", "it is read-only, and the gateway has to write");
                    return Ok((connection, options));
                }
                Err(error) if may_depend_on_tls(&error) => {
                    // Of two failures, a server's refusal says more than its lack of TLS.
                    failure = failure.filter(|first| matches!(first, sqlx::Error::Database(_))).or(Some(error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(failure.expect("there is at least one attempt").into())
    }
}

impl Host {
    fn is_socket(&self) -> bool {
        self.name.starts_with('/')
    }
}

fn hosts(parameters: &LibpqParameters) -> Result<Vec<Host>> {
    let [names, addresses, ports] = ["host", "hostaddr", "port"].map(|name| parameters.list(name));
    let count = names.len().max(addresses.len()).max(1);
    ensure!(
        [names.len(), addresses.len()].iter().all(|length| [0, count].contains(length)),
        "`host` and `hostaddr` must have as many items as each other"
    );
    ensure!(ports.len() <= 1 || ports.len() == count, "there must be one `port`, or one for each host");
    let checks_name =
        parameters.get("sslmode") == Some("verify-full") || parameters.get("sslrootcert") == Some("system");
    let host = |index: usize| {
        let item = |list: &[&str], index: usize| list.get(index).filter(|it| !it.is_empty()).map(|it| (*it).to_owned());
        let port = item(&ports, if ports.len() == 1 { 0 } else { index }).map_or(Ok(5432), |it| it.trim().parse());
        let port = port.ok().filter(|port| *port > 0).context("`port` (or PGPORT) must be from 1 to 65535")?;
        let address = item(&addresses, index).map(|address| address.parse::<IpAddr>()).transpose();
        let address = address.ok().context("`hostaddr` (or PGHOSTADDR) must be an IP address")?;
        let name = match (item(&names, index), address) {
            (Some(name), _) if name.starts_with('@') => bail!("the gateway cannot use an abstract socket as `host`"),
            (Some(name), _) if address.is_none() || !name.starts_with('/') => name,
            (_, Some(_)) if checks_name => bail!("`sslmode=verify-full` needs a `host` beside `hostaddr`"),
            (_, Some(address)) => address.to_string(),
            (_, None) => default_socket_dir().into(),
        };
        Ok(Host { name, address, port })
    };
    (0..count).map(host).collect()
}

/// Guesses the directory that is compiled into libpq: `/var/run/postgresql` on most Linux distributions, or else
/// `/tmp`.
fn default_socket_dir() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() { "/var/run/postgresql" } else { "/tmp" }
}

fn may_depend_on_tls(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Tls(_) => true,
        // That is how rustls reports a failed handshake.
        sqlx::Error::Io(error) => error.kind() == io::ErrorKind::InvalidData,
        // Class 28 is a refused authorization.
        other => other.as_database_error().and_then(|error| error.code()).is_some_and(|code| code.starts_with("28")),
    }
}
