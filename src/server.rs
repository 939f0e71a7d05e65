//! Accepts HTTP connections up to the configured limit, and drains them when the process is told to stop.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::Router;
use hyper::{Request, body::Incoming, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    time::{Instant, sleep, sleep_until, timeout},
};
use tower::ServiceExt;

use crate::{config::Config, console, gateway::Gateway, http, mcp, runtime::peer, task::blocking, trust::Sender};

/// How many connections the kernel may queue before they are accepted.
const LISTEN_BACKLOG: u32 = 4096;
/// The size limit of a connection's buffer, and so of a request's line and headers together. Every
/// connection may fill it, before any key is checked.
const MAX_HEAD_BYTES: usize = 32 * 1024;
/// Each lookup of a connection's process takes a thread, and lists that process's descriptors.
static SENDER_LOOKUPS: Semaphore = Semaphore::const_new(16);

fn router(gateway: &Arc<Gateway>) -> Result<Router> {
    http::router(gateway, console::router(gateway).merge(mcp::router(gateway)?))
}

/// Runs a gateway until SIGTERM or SIGINT. A second signal ends the wait for running calls.
pub async fn serve(config: Arc<Config>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    // This handler is installed before the start, because SIGHUP would otherwise end the process at once.
    let mut hangup = signal(SignalKind::hangup())?;
    // The socket is bound first, because its port is part of the replica's name. It starts to listen only when the
    // gateway has started and can check requests.
    let socket = bind(&config).with_context(|| format!("cannot listen on {}", config.listen))?;
    let address = socket.local_addr()?;
    let gateway = Gateway::start(config.clone(), address).await?;
    tokio::spawn(gateway.stopping.clone().run_until_cancelled_owned(gateway.reconfigurer.clone().watch_file()));
    let reconfigurer = gateway.reconfigurer.clone();
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            tracing::info!("SIGHUP: reading the configuration file again, if there is one; SIGTERM stops the gateway");
            reconfigurer.reload_soon();
        }
    });
    let router = router(&gateway)?;
    let listener = socket.listen(LISTEN_BACKLOG).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(%address, open = gateway.is_open(), "listening on http://{address}");

    let connections = GracefulShutdown::new();
    tokio::select! {
        () = accept(listener, router, &gateway, &connections) => {}
        () = async {
            stop_signal().await;
            tracing::info!("stopping: running calls may finish");
            gateway.stopping.cancel();
            sleep(config.http.shutdown_delay).await;
        } => {}
    }

    let deadline = Instant::now() + config.http.drain_timeout;
    let mut closed = tokio::spawn(connections.shutdown());
    tokio::select! {
        // Both waits are needed: a call can outlive its connection, and an open connection can still send a call.
        () = async { _ = (&mut closed).await; gateway.calls.idle().await } => {}
        () = sleep_until(deadline) => {}
        () = stop_signal() => {}
    }
    gateway.calls.interrupt().await;
    // The replies to the interrupted calls get a moment to be sent.
    if !closed.is_finished() {
        _ = timeout(Duration::from_millis(500), closed).await;
    }
    gateway.stop().await;
    Ok(())
}

/// Starts a gateway for a command such as `skillgate eval`. It accepts connections until the process ends.
pub async fn serve_in_background(config: Arc<Config>) -> Result<(Arc<Gateway>, SocketAddr)> {
    let listener = bind(&config)?.listen(LISTEN_BACKLOG)?;
    let address = listener.local_addr()?;
    let gateway = Gateway::start(config, address).await?;
    let (router, served) = (router(&gateway)?, gateway.clone());
    tokio::spawn(async move { accept(listener, router, &served, &GracefulShutdown::new()).await });
    Ok((gateway, address))
}

fn bind(config: &Config) -> std::io::Result<TcpSocket> {
    let socket = if config.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(config.listen)?;
    Ok(socket)
}

/// Serves each connection on a task of its own. It never returns: dropping the future closes the listener.
async fn accept(listener: TcpListener, router: Router, gateway: &Gateway, connections: &GracefulShutdown) {
    let config = &gateway.config;
    let permits = Arc::new(Semaphore::new(config.http.max_connections));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(config.http.idle_timeout).max_buf_size(MAX_HEAD_BYTES);
    loop {
        let permit = permits.clone().acquire_owned().await;
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                // The likeliest cause is a lack of file descriptors, so wait for some to be closed.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        _ = stream.set_nodelay(true);
        // This timeout closes the connection of a client that leaves its reply unread.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(config.http.idle_timeout));
        // With megabytes waiting in the kernel, a client that reads slowly would seem to have stopped.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(128 * 1024);
        let (builder, router, watcher) = (builder.clone(), router.clone(), connections.watcher());
        // An open gateway, which has no keys, must refuse requests from its own skills, so it looks up the process
        // behind each connection. A gateway with keys never becomes open again, and can skip that.
        let is_open = gateway.is_open();
        let memory = gateway.memory.charge_connection();
        tokio::spawn(async move {
            let sender = match is_open.then(|| stream.local_addr()) {
                Some(Ok(local)) => {
                    let _turn = SENDER_LOOKUPS.acquire().await;
                    blocking(move || peer::sender(peer, local)).await
                }
                Some(Err(_)) => Some(Sender::Unknown),
                None => None,
            };
            let service = router.map_request(move |mut request: Request<Incoming>| {
                if let Some(sender) = sender {
                    sender.label(request.headers_mut());
                }
                http::drop_stray_slashes(request.uri_mut());
                request
            });
            _ = watcher.watch(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))).await;
            drop((permit, memory));
        });
    }
}
