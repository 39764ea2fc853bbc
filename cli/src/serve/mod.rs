//! `onecopy serve`: Ollama's and OpenAI's HTTP APIs.
//!
//! One thread does all the HTTP. A request passes `guard`, is read by `body`, and is understood by `ollama` or `openai`.
//! `answer` or `embedding` then leases its model from the `pool`, and hands tokens to that model's `worker` thread.

mod address;
mod allocator;
mod answer;
mod begun;
mod body;
mod catalog;
mod connections;
mod embedding;
mod failure;
mod guard;
mod keep_alive;
mod line;
mod loaded;
mod messages;
mod metrics;
mod ollama;
mod openai;
mod pool;
mod prompt;
mod routes;
mod schema;
mod socket;
mod worker;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::address::Address;
use self::catalog::Catalog;
use self::failure::{Failure, Outcome};
use self::guard::{Guard, GuardArgs};
use self::metrics::Metrics;
use self::pool::{Pool, PoolArgs};
use crate::loading::ModelArgs;
use crate::text::note;

/// For reading stores, parsing, tokenizing, loading and pulling.
const BLOCKING_THREADS: usize = 16;
/// Beyond one for each request that may be in progress, so that a full queue can still say so.
const SPARE_CONNECTIONS: usize = 256;
const PULLS_AT_ONCE: usize = 4;
const PREPARATIONS_AT_ONCE: usize = 4;

#[derive(Debug, clap::Args)]
#[command(mut_args(unless_empty))]
pub struct Args {
    /// Models to offer beside those of `onecopy list`: a GGUF file, under the name of its file unless NAME is given
    #[arg(value_name = "[NAME=]MODEL")]
    models: Vec<OsString>,
    /// Where to listen; 0.0.0.0 lets other machines in
    #[arg(long, env = "OLLAMA_HOST", value_name = "HOST[:PORT]", default_value = "127.0.0.1:11434")]
    host: Address,
    /// In place of the port in --host; 0 takes any that is free
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Requests that may wait, beyond --parallel; more get status 503
    #[arg(long, env = "OLLAMA_MAX_QUEUE", value_name = "N", default_value_t = 512)]
    max_queue: u16,
    /// How long a client may take to send a request, or go without reading its answer
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    client_timeout: u32,
    /// How long requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain_timeout: u32,
    /// Print a line for every request, and not only for those that fail here
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pool: PoolArgs,
    #[command(flatten)]
    guard: GuardArgs,
    #[command(flatten)]
    placement: ModelArgs,
}

/// To Ollama an empty variable is one that is not set, and Compose files leave many so.
fn unless_empty(flag: clap::Arg) -> clap::Arg {
    let ollamas = flag.get_env().filter(|name| name.to_string_lossy().starts_with("OLLAMA_"));
    if ollamas.and_then(std::env::var_os).is_some_and(|value| value.is_empty()) { flag.env(None) } else { flag }
}

/// What every request shares.
struct Server {
    catalog: Catalog,
    pool: Arc<Pool>,
    guard: Guard,
    metrics: Arc<Metrics>,
    /// A place for each request that is running or waiting.
    queue: Arc<Semaphore>,
    queue_length: usize,
    /// The bytes that request bodies may still take.
    body_room: Arc<Semaphore>,
    pulls: Arc<Semaphore>,
    /// Of prompts and schemas.
    preparations: Arc<Semaphore>,
    client_timeout: Duration,
    verbose: bool,
}

impl Server {
    fn join_queue(&self) -> Outcome<OwnedSemaphorePermit> {
        let full = || format!("the server is busy with {} requests, its most; try again later", self.queue_length);
        self.queue.clone().try_acquire_owned().map_err(|_| Failure::unavailable(full()))
    }
}

pub fn run(args: Args) -> Result<()> {
    allocator::limit();
    let listener = args.host.with_port(args.port).bind()?;
    let address = listener.local_addr()?;
    let (metrics, queue_length) = (Arc::<Metrics>::default(), args.pool.parallel() + usize::from(args.max_queue));
    let server = Arc::new(Server {
        guard: Guard::new(args.guard, address.ip())?,
        pool: Pool::new(args.pool, args.placement, metrics.clone())?,
        catalog: Catalog::new(&args.models)?,
        metrics,
        queue: Arc::new(Semaphore::new(queue_length)),
        queue_length,
        body_room: Arc::new(Semaphore::new(body::ROOM)),
        pulls: Arc::new(Semaphore::new(PULLS_AT_ONCE)),
        preparations: Arc::new(Semaphore::new(PREPARATIONS_AT_ONCE)),
        client_timeout: Duration::from_secs(args.client_timeout.into()),
        verbose: args.verbose,
    });
    let limits = connections::Limits {
        connections: queue_length + SPARE_CONNECTIONS,
        client: server.client_timeout,
        drain: Duration::from_secs(args.drain_timeout.into()),
    };

    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).build().context("cannot start")?;
    let served = runtime.block_on(async {
        let mut signals = connections::Signals::catch().context("cannot catch signals")?;
        server.pool.start();
        note(format_args!("listening on http://{address}"));
        let served = connections::serve(listener, routes::router(server.clone()), limits, &mut signals).await;
        server.pool.close().await;
        served
    });
    // A download may be waiting on its server. What has arrived of it is kept.
    runtime.shutdown_background();
    served
}

/// Does `work` off the thread that serves connections.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await?
}
