//! Accepts connections within the limits, and drains them when the process is told to stop.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{Extension, Router, routing::any};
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

const BACKLOG: u32 = 4096;
const MAX_HEAD_BYTES: usize = 128 * 1024;

fn router(gateway: &Arc<Gateway>) -> Result<Router> {
    let mcp = any(mcp::handle).layer(Extension(mcp::transport(gateway)));
    http::router(gateway, console::router(gateway).route("/mcp", mcp))
}

/// Runs a gateway until SIGTERM or SIGINT. A second signal ends the wait for running calls.
pub async fn serve(config: Arc<Config>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut told_to_stop = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    // A terminal that closes and a log rotation both send this signal, which would otherwise end the process at once.
    let mut hangup = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            tracing::info!("ignoring SIGHUP; SIGTERM stops the gateway");
        }
    });
    // Bound first, since the port names the replica. It takes no connection until the guards are up.
    let socket = bind(&config).with_context(|| format!("cannot listen on {}", config.listen))?;
    let address = socket.local_addr()?;
    let gateway = Gateway::start(config.clone(), address).await?;
    let router = router(&gateway)?;
    let listener = socket.listen(BACKLOG).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!(%address, open = gateway.authenticator.is_open(), "listening on http://{address}");

    let connections = GracefulShutdown::new();
    tokio::select! {
        () = accept(listener, router, &gateway, &connections) => {}
        () = async {
            told_to_stop().await;
            tracing::info!("stopping: running calls may finish");
            gateway.stopping.cancel();
            sleep(config.http.shutdown_delay).await;
        } => {}
    }

    let deadline = Instant::now() + config.http.drain_timeout;
    let mut closed = tokio::spawn(connections.shutdown());
    tokio::select! {
        // A call can outlive its connection, and a connection can still be sending a call.
        () = async { _ = (&mut closed).await; gateway.calls.idle().await } => {}
        () = sleep_until(deadline) => {}
        () = told_to_stop() => {}
    }
    gateway.calls.interrupt().await;
    if !closed.is_finished() {
        _ = timeout(Duration::from_millis(500), closed).await;
    }
    gateway.stop().await;
    Ok(())
}

/// A gateway for one command, which ends with the process.
pub async fn serve_in_background(config: Arc<Config>) -> Result<(Arc<Gateway>, SocketAddr)> {
    let listener = bind(&config)?.listen(BACKLOG)?;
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

async fn accept(listener: TcpListener, router: Router, gateway: &Gateway, connections: &GracefulShutdown) {
    let config = &gateway.config;
    let places = Arc::new(Semaphore::new(config.http.max_connections));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(config.http.idle_timeout).max_buf_size(MAX_HEAD_BYTES);
    loop {
        let place = places.clone().acquire_owned().await;
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Most likely out of descriptors, which only time can mend.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        _ = stream.set_nodelay(true);
        // Closes the connection of a client that leaves its reply unread.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(config.http.idle_timeout));
        let (http, router, watcher) = (http.clone(), router.clone(), connections.watcher());
        // A gateway never reopens, so one with keys has no need to know who is connecting.
        let is_open = gateway.authenticator.is_open();
        tokio::spawn(async move {
            let sender = match is_open.then(|| stream.local_addr()) {
                Some(Ok(local)) => blocking(move || peer::sender(peer, local)).await,
                Some(Err(_)) => Some(Sender::Unknown),
                None => None,
            };
            let labelled = router.map_request(move |mut request: Request<Incoming>| {
                if let Some(sender) = sender {
                    sender.label(request.headers_mut());
                }
                request
            });
            _ = watcher.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(labelled))).await;
            drop(place);
        });
    }
}
