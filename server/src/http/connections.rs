//! Accepts connections until it is told to stop, and then lets their requests end.

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::socket::Socket;

/// The most that a connection buffers each way, and so the most that a request's headers may take.
const BUFFER_BYTES: usize = 64 << 10;
/// The wait after a failure to accept, which nearly always means that the process is out of file handles.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Limits {
    /// Connections beyond this many wait in the system's backlog.
    pub connections: usize,
    pub client: Duration,
    pub drain: Duration,
}

pub async fn serve(listener: std::net::TcpListener, router: Router, limits: Limits, stop: &Notify) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.client).max_buf_size(BUFFER_BYTES);
    let (graceful, mut open) = (GracefulShutdown::new(), JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept(), if open.len() < limits.connections => match accepted {
                Ok((stream, _)) => {
                    let socket = TokioIo::new(Socket::new(stream, limits.client));
                    open.spawn(graceful.watch(http.serve_connection(socket, TowerToHyperService::new(router.clone()))));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    sleep(PAUSE).await;
                }
            },
            // How a connection ended is its client's affair.
            Some(_) = open.join_next() => {}
            () = stop.notified() => break,
        }
    }

    drop(listener);
    log::info!("stopping; requests in progress have {} s, or until a second signal", limits.drain.as_secs());
    tokio::select! {
        () = graceful.shutdown() => return Ok(()),
        () = sleep(limits.drain) => {}
        () = stop.notified() => {}
    }
    while open.try_join_next().is_some() {}
    let cut = open.len();
    open.shutdown().await;
    if cut > 0 {
        bail!("stopped with connections still in use: {cut} cut off");
    }
    Ok(())
}
