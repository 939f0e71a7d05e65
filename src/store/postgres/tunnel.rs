//! Carries sqlx's connections to Postgres over TLS that the gateway sets up itself.
//!
//! sqlx adds `sslrootcert` to every public authority, and cannot be told to leave those out. With
//! `sslmode=verify-ca`, any web site's certificate would then pass for the database's. It takes no socket from its
//! caller either. So it connects in plain text to a Unix socket that only this process may use, and a task copies the
//! bytes to and from the server.

use std::{
    collections::HashMap,
    io,
    net::IpAddr,
    path::PathBuf,
    process,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use sqlx::{
    ConnectOptions, PgConnection,
    postgres::{PgConnectOptions, PgSslMode},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    net::{TcpStream, UnixListener, UnixStream},
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{ClientConfig, pki_types::ServerName},
};

/// The message with which a client asks Postgres for TLS: its length, and then the code 80877103.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// The server at the far end of a tunnel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    /// The host name, which the certificate may have to match.
    pub name: String,
    /// Where to connect. Without it, the name is looked up for each connection.
    pub address: Option<IpAddr>,
    pub port: u16,
}

/// One tunnel for each server that has been tried. A tunnel is never closed, because a pool may still have its
/// address, and another process could then listen there and be sent the password.
pub struct Tunnels {
    open: Mutex<HashMap<Destination, Arc<Tunnel>>>,
    connect_timeout: Duration,
}

struct Tunnel {
    destination: Destination,
    /// The directory of the socket, as sqlx takes it.
    socket_dir: PathBuf,
    tls: ArcSwap<ClientConfig>,
    connect_timeout: Duration,
    /// Why a connection last failed. sqlx only sees that its socket was closed.
    failure: Mutex<Option<sqlx::Error>>,
    /// Whether the latest connection was made. Only the first failure after one is logged.
    is_reachable: AtomicBool,
}

impl Tunnels {
    pub fn new(connect_timeout: Duration) -> Self {
        Self { open: Mutex::default(), connect_timeout }
    }

    /// A connection to the server, and the options that open more like it.
    pub async fn connect(
        &self,
        destination: Destination,
        tls: &Arc<ClientConfig>,
        options: &PgConnectOptions,
    ) -> sqlx::Result<(PgConnection, PgConnectOptions)> {
        let tunnel = self.tunnel_to(destination, tls)?;
        let options = options.clone().socket(&tunnel.socket_dir).ssl_mode(PgSslMode::Disable);
        tunnel.take_failure();
        match options.connect().await {
            Ok(connection) => Ok((connection, options)),
            Err(closed @ sqlx::Error::Io(_)) => Err(tunnel.take_failure().unwrap_or(closed)),
            Err(refusal) => Err(refusal),
        }
    }

    fn tunnel_to(&self, destination: Destination, tls: &Arc<ClientConfig>) -> io::Result<Arc<Tunnel>> {
        let mut open = self.open.lock().unwrap();
        if let Some(tunnel) = open.get(&destination) {
            // The certificate files may have been renewed.
            tunnel.tls.store(tls.clone());
            return Ok(tunnel.clone());
        }
        let socket_dir = new_socket_dir()?;
        let listener = UnixListener::bind(socket_dir.join(format!(".s.PGSQL.{}", destination.port)))?;
        let tunnel = Arc::new(Tunnel {
            destination: destination.clone(),
            socket_dir,
            tls: ArcSwap::new(tls.clone()),
            connect_timeout: self.connect_timeout,
            failure: Mutex::default(),
            is_reachable: AtomicBool::new(false),
        });
        tokio::spawn(tunnel.clone().serve(listener));
        open.insert(destination, tunnel.clone());
        Ok(tunnel)
    }
}

/// On Linux this is an abstract name, which needs no disk and which no cleaner of temporary files can delete.
fn new_socket_dir() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") {
        Ok(format!("\0skillgate-postgres-{}-{}", process::id(), uuid::Uuid::now_v7()).into())
    } else {
        Ok(tempfile::tempdir()?.keep())
    }
}

impl Tunnel {
    async fn serve(self: Arc<Self>, listener: UnixListener) {
        loop {
            let Ok((mut local, _)) = listener.accept().await else {
                // The process is out of descriptors, and an immediate retry would only spin.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            // Any other process would reach the database with the gateway's client certificate.
            if local.peer_cred().ok().and_then(|peer| peer.pid()) != Some(process::id().cast_signed()) {
                continue;
            }
            let tunnel = self.clone();
            tokio::spawn(async move {
                // The cause is stored while `local` is still open, so that it is there when sqlx fails.
                if let Err(failure) = tunnel.carry(&mut local).await {
                    *tunnel.failure.lock().unwrap() = Some(failure);
                }
            });
        }
    }

    /// Copies bytes until one direction ends. It does not wait for the other, since a frozen server would never close.
    async fn carry(&self, local: &mut UnixStream) -> sqlx::Result<()> {
        let dialed =
            timeout(self.connect_timeout, self.dial()).await.unwrap_or_else(|late| Err(io::Error::from(late).into()));
        // A pool connects to the socket by itself, so nothing else would say that a certificate has expired.
        if let (true, Err(error)) = (self.is_reachable.swap(dialed.is_ok(), Relaxed), &dialed) {
            let Destination { name, port, .. } = &self.destination;
            tracing::warn!(host = name, port, %error, "cannot open a new connection to Postgres");
        }
        let remote = dialed?;
        let ((mut from_sqlx, mut to_sqlx), (mut from_server, mut to_server)) = (local.split(), split(remote));
        tokio::select! {
            biased;
            copied = copy(&mut from_server, &mut to_sqlx) => copied?,
            copied = copy(&mut from_sqlx, &mut to_server) => copied?,
        };
        Ok(())
    }

    async fn dial(&self) -> sqlx::Result<TlsStream<TcpStream>> {
        let Destination { name, address, port } = &self.destination;
        let mut stream = match address {
            Some(address) => TcpStream::connect((*address, *port)).await?,
            None => TcpStream::connect((name.as_str(), *port)).await?,
        };
        stream.set_nodelay(true)?;
        stream.write_all(&SSL_REQUEST).await?;
        // Exactly one byte is read, so nothing that was sent before the handshake can pass for the server's.
        if stream.read_u8().await? != b'S' {
            return Err(sqlx::Error::Tls("server does not support TLS".into()));
        }
        let name = ServerName::try_from(name.clone()).map_err(|error| sqlx::Error::Tls(error.into()))?;
        Ok(TlsConnector::from(self.tls.load_full()).connect(name, stream).await?)
    }

    fn take_failure(&self) -> Option<sqlx::Error> {
        self.failure.lock().unwrap().take()
    }
}
