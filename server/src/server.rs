//! A server's life, from taking its port to its last request.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use onecopy_store::Environment;
use onecopy_store::model::LocalModel;
use tokio::runtime::{self, Runtime};
use tokio::sync::Notify;

use crate::http::connections::{self, Limits};
use crate::http::guard::Guard;
use crate::pool::ModelLoader;
use crate::routes;
use crate::service::Service;
use crate::settings::Settings;

/// These threads read stores, parse, tokenize, load and pull.
const BLOCKING_THREADS: usize = 16;
/// Connections beyond one for each request that may be in progress, so that a full queue can still say so.
const SPARE_CONNECTIONS: usize = 256;

/// A server that has its port, and answers once it is [run](Self::run).
pub struct Server {
    settings: Settings,
    listener: TcpListener,
    address: SocketAddr,
    guard: Guard,
    service: Service,
    runtime: Runtime,
    stopper: Stopper,
}

/// Stops a server from any thread.
#[derive(Clone, Default)]
pub struct Stopper(Arc<Notify>);

impl Stopper {
    /// A first call lets the requests in progress end, and a second cuts them off.
    pub fn stop(&self) {
        self.0.notify_one();
    }
}

impl Server {
    /// Fails now if the port is taken, or if no model could be loaded with the `loader`'s options.
    pub fn bind(settings: Settings, environment: Environment, loader: impl ModelLoader) -> Result<Self> {
        let listener = settings.address.bind()?;
        let address = listener.local_addr()?;
        let guard = Guard::new(settings.access.clone(), address.ip())?;
        let service = Service::new(&settings, environment, Box::new(loader))?;
        let mut runtime = runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).build().context("cannot start")?;
        Ok(Self { settings, listener, address, guard, service, runtime, stopper: Stopper::default() })
    }

    /// Offers a model beside those of the stores, under `NAME` or `NAME:TAG`. Clients cannot delete it.
    pub fn offer(&mut self, name: &str, model: LocalModel) -> Result<()> {
        self.service.catalog.add(name, model, None)
    }

    /// As [`Self::offer`], for a model that a store has under the name `stored`. An update there is followed.
    pub fn offer_stored(&mut self, name: &str, model: LocalModel, stored: &str) -> Result<()> {
        self.service.catalog.add(name, model, Some(stored))
    }

    /// Notes a model that a store has under this name as one of the operator's. Clients cannot replace it, and if it is
    /// the only one they need not name it.
    pub fn feature(&mut self, stored: &str, model: &LocalModel) {
        self.service.catalog.feature(stored, model);
    }

    /// Has the model that a store has under this name see with `projector`, however its name is spelt.
    pub fn pair(&mut self, stored: &str, projector: &Path) -> Result<()> {
        self.service.catalog.pair(stored, projector)
    }

    /// Where it listens, with the port that the system chose if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What ends [`Self::run`].
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Has Ctrl-C and SIGTERM, or on Windows Ctrl-Break, [stop](Stopper::stop) it.
    pub fn stop_on_signals(&self) -> io::Result<()> {
        let (_in_runtime, stopper) = (self.runtime.enter(), self.stopper());
        #[cfg(unix)]
        let (mut interrupt, mut terminate) = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let (mut interrupt, mut terminate) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => stopper.stop(),
                    _ = terminate.recv() => stopper.stop(),
                }
            }
        });
        Ok(())
    }

    /// Answers requests until it is stopped, and then unloads its models. It fails if it had to cut a request off.
    pub fn run(self) -> Result<()> {
        let Self { settings, listener, address, guard, service, runtime, stopper } = self;
        let limits = Limits {
            connections: service.queue_length + SPARE_CONNECTIONS,
            client: settings.client_timeout,
            drain: settings.drain_timeout,
        };
        let pool = service.pool.clone();
        let router = routes::router(Arc::new(service), guard, settings.verbose);
        let served = runtime.block_on(async {
            pool.start();
            log::info!("listening on http://{address}");
            let served = connections::serve(listener, router, limits, &stopper.0).await;
            pool.close().await;
            served
        });
        // A download may be waiting on its server. What has arrived of it is kept.
        runtime.shutdown_background();
        served
    }
}
