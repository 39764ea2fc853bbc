//! Which models are loaded. Each is loaded when it is asked for, and unloaded when it is idle or in the way.
//!
//! Names that share a file share one copy of it.
//!
//! Loads take turns. Requests for a model that is loaded never wait for them, and nobody has the turn while it waits for
//! a busy model to go.

mod allocator;
mod companions;
mod context;
mod lease;
mod line;
mod loaded;
mod resident;
mod templates;
mod worker;

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use onecopy::{Header, Plan};
use onecopy_store::Environment;
use onecopy_store::catalog::Entry;
use onecopy_store::model::Preset;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub use self::allocator::limit_allocator;
pub use self::companions::Companions;
pub use self::context::{Context, Setting};
pub use self::lease::Lease;
use self::line::{Line, Place};
pub use self::loaded::{Loaded, ModelLoader, Placement};
use self::loaded::{Opened, Shortage, plan_alone, probe_gpus};
pub use self::resident::Wanted;
use self::resident::{Resident, spelling};
use self::worker::{Fault, Worker, is_fault};
pub use self::worker::{Submission, Update, Updates};
use crate::catalog::Weights;
use crate::failure::{Failure, Outcome, blocking};
use crate::keep_alive::KeepAlive;
use crate::metrics::Metrics;
use crate::settings::Settings;

/// After a lost device, a load balancer sends no request that would show it to be back. So it is tried this often.
const RETRY: Duration = Duration::from_secs(15);
/// How long the program's end waits for a step or a load to stop.
const CLOSING: Duration = Duration::from_secs(10);

pub struct ModelPool {
    pub settings: Settings,
    loader: Box<dyn ModelLoader>,
    /// The context that the operator asked for, with `--ctx`.
    context: Option<usize>,
    /// `OLLAMA_CONTEXT_LENGTH` does the same, but a context that is stored with a model comes first.
    ollamas_context: Option<usize>,
    /// What the operator asked to draft and to see with.
    pub companions: Companions,
    metrics: Arc<Metrics>,
    state: watch::Sender<State>,
    line: Line,
    turn_to_load: Arc<Mutex<()>>,
    is_closing: AtomicBool,
    next_id: AtomicU64,
    /// How many GPUs there were at the start.
    gpus: usize,
}

#[derive(Default)]
struct State {
    /// No two have the same weights and projector.
    residents: Vec<Resident>,
    /// Why a device failed, until the GPUs have worked since.
    fault: Option<String>,
}

/// A loaded model, as `/api/ps` and `/metrics` show it.
pub struct Status<'a> {
    pub entry: &'a Entry,
    pub loaded: &'a Loaded,
    /// How long it stays if no other request comes.
    pub time_left: Duration,
}

/// Holds a model's new requests back. If whoever wanted it gone leaves, it stays.
struct Eviction<'a>(&'a ModelPool, u64);

impl Drop for Eviction<'_> {
    fn drop(&mut self) {
        self.0.change(self.1, |resident| resident.evictions -= 1);
    }
}

impl ModelPool {
    /// Fails now if no model could be loaded with the loader's options.
    pub fn new(
        settings: Settings,
        loader: Box<dyn ModelLoader>,
        environment: &Environment,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        let (options, reason) = loader.options()?;
        options.validate()?;
        ensure!(
            options.spill || !options.gpus.is_empty(),
            "--no-spill needs a GPU, and only the CPU is in use, because {reason}"
        );
        let ollamas_context = environment.ollamas_count("OLLAMA_CONTEXT_LENGTH")?.map(|tokens| tokens as usize);
        let device = options.gpus.first().map_or("the CPU", |gpu| &gpu.info().name);
        log::info!("models go on {device}, because {reason}");
        let ((state, line, turn_to_load, is_closing, next_id), gpus) = (Default::default(), options.gpus.len());
        Ok(Arc::new(Self {
            settings,
            loader,
            context: options.context,
            ollamas_context,
            companions: Companions::of(&options),
            metrics,
            state,
            line,
            turn_to_load,
            is_closing,
            next_id,
            gpus,
        }))
    }

    pub fn start(self: &Arc<Self>) {
        tokio::spawn(self.clone().unload_expired());
        tokio::spawn(self.clone().recover());
    }

    pub fn parallel(&self) -> usize {
        self.settings.parallel
    }

    pub fn fault(&self) -> Option<String> {
        self.state.borrow().fault.clone()
    }

    pub fn survey<T>(&self, look: impl Fn(Status<'_>) -> T) -> Vec<T> {
        let status = |resident: &Resident| {
            let left = resident.expiry().map(|expiry| expiry.duration_since(Instant::now()));
            let time_left = left.unwrap_or(resident.keep_alive.0);
            Some(look(Status { entry: &resident.entry, loaded: resident.loaded.as_ref()?, time_left }))
        };
        self.state.borrow().residents.iter().filter_map(status).collect()
    }

    /// The context of a request that sets none, for a model that has these stored settings.
    pub fn usual_context(&self, preset: &Preset) -> Option<Setting> {
        let all =
            [(self.context, "--ctx"), (preset.context, "num_ctx"), (self.ollamas_context, "OLLAMA_CONTEXT_LENGTH")];
        all.into_iter().find_map(|(tokens, name)| Some(Setting { tokens: tokens?, name }))
    }

    fn plans(&self) -> Vec<Plan> {
        self.state.borrow().residents.iter().map(|resident| resident.plan.clone()).collect()
    }

    /// The context that the model of this name would have if it were loaded with no other. It blocks.
    pub fn context_alone(
        &self,
        name: &str,
        header: &Header,
        placement: Placement,
        companions: &Companions,
    ) -> Result<usize> {
        // What its memory would come to when free is an estimate, which must not cause reloads that change nothing.
        if let [only] = &self.state.borrow().residents[..]
            && let Some(loaded) =
                only.loaded.as_ref().filter(|_| only.came_alone && only.names.contains(&spelling(name)))
            && loaded.suits(placement)
        {
            return Ok(loaded.model.context_that_fits());
        }
        Ok(plan_alone(&*self.loader, header, placement, companions, &self.plans())?.context)
    }

    /// Loads the model if need be. A load that has begun is finished, even if this is dropped.
    pub async fn lease(self: &Arc<Self>, wanted: Wanted) -> Outcome<Lease> {
        if let Some(lease) = self.lease_loaded(&wanted) {
            return Ok(lease);
        }
        let (place, name, mut checked) = (self.line.join(&wanted.weights.path), wanted.entry.name.clone(), None);
        let failed =
            |failure: Failure| Failure::new(failure.status, format!("cannot load {name}: {}", failure.message));
        let (turn, opened) = loop {
            let turn = match self.wait_in_line(&wanted, &place).await {
                ControlFlow::Break(lease) => return Ok(lease),
                ControlFlow::Continue(turn) => turn,
            };
            let opened = match checked.take() {
                Some(opened) => opened,
                None => self.open(&wanted).await.map_err(failed)?,
            };
            let (opened, obstacle) = self.obstacle(&wanted, opened).await.map_err(failed)?;
            let Some((id, weights)) = obstacle else { break (turn, opened) };
            place.displace(&weights.path);
            checked = Some(opened);
            drop(turn);
            self.evict(id).await;
        };
        let pool = self.clone();
        blocking(move || {
            let _turn = turn;
            Ok(pool.load(opened, wanted)?)
        })
        .await
        .map_err(failed)
    }

    /// Waits for the turn to load, unless another request loads the model first.
    async fn wait_in_line(
        self: &Arc<Self>,
        wanted: &Wanted,
        place: &Place<'_>,
    ) -> ControlFlow<Lease, OwnedMutexGuard<()>> {
        let loaded = || self.lease_loaded(wanted).map_or(ControlFlow::Continue(()), ControlFlow::Break);
        let mut changes = self.state.subscribe();
        let mut waiting = pin!(async {
            place.reach_front().await;
            self.turn_to_load.clone().lock_owned().await
        });
        loop {
            loaded()?;
            tokio::select! {
                turn = &mut waiting => return loaded().map_continue(|()| turn),
                _ = changes.changed() => {}
            }
        }
    }

    fn lease_loaded(self: &Arc<Self>, wanted: &Wanted) -> Option<Lease> {
        let is_wanted = |resident: &&mut Resident| {
            resident.weights.matches(&wanted.weights)
                && !resident.is_leaving()
                && resident.loaded.as_ref().is_some_and(|loaded| loaded.suits(wanted.placement))
        };
        let mut found = None;
        self.state.send_if_modified(|state| {
            let Some(resident) = state.residents.iter_mut().find(is_wanted) else { return false };
            (resident.leases, resident.entry) = (resident.leases + 1, wanted.entry.clone());
            resident.keep_alive = wanted.keep_alive.unwrap_or(resident.keep_alive);
            resident.names.extend(wanted.names());
            found = resident.loaded.clone().zip(Some(resident.id));
            state.residents.iter_mut().for_each(|each| each.is_retired |= wanted.outdates(each));
            true
        });
        found.map(|(loaded, id)| Lease::new(self, id, loaded, wanted))
    }

    /// Fails for a model that would not load even alone, so that no other goes for it.
    async fn open(self: &Arc<Self>, wanted: &Wanted) -> Outcome<Opened> {
        let (pool, entry, placement) = (self.clone(), wanted.entry.clone(), wanted.placement);
        blocking(move || {
            let opened = Opened::new(&entry, placement, &pool.companions)?;
            opened.check(&*pool.loader, &pool.plans())?;
            Ok(opened)
        })
        .await
    }

    /// The next model to go, with its id: another copy of the wanted one, and then, for as long as the planner has a use
    /// for more memory, the idle and least recently used first.
    async fn obstacle(self: &Arc<Self>, wanted: &Wanted, opened: Opened) -> Outcome<(Opened, Option<(u64, Weights)>)> {
        let identity = |resident: &Resident| (resident.id, resident.weights.clone());
        let is_copy = |each: &&Resident| each.weights.matches(&wanted.weights) || wanted.outdates(each);
        if let Some(copy) = self.state.borrow().residents.iter().find(is_copy).map(identity) {
            return Ok((opened, Some(copy)));
        }
        let (pool, count) = (self.clone(), self.state.borrow().residents.len());
        let (shortage, opened) = match count {
            0 => (None, opened),
            _ if count >= self.settings.max_loaded_models => (Some(Shortage::AnyMemory), opened),
            _ => blocking(move || Ok((opened.shortage(&*pool.loader)?, opened))).await?,
        };
        let state = self.state.borrow();
        let helps = |each: &&Resident| shortage.is_some_and(|lack| each.uses_gpu() || lack == Shortage::AnyMemory);
        let victim = state
            .residents
            .iter()
            .filter(helps)
            .min_by_key(|each| (each.leases > 0, !each.is_leaving(), each.last_used));
        victim.inspect(|victim| log::info!("{} makes room for {}", victim.entry.name, wanted.entry.name));
        Ok((opened, victim.map(identity)))
    }

    fn load(self: &Arc<Self>, opened: Opened, wanted: Wanted) -> Result<Lease> {
        let (pool, id) = (self.clone(), self.next_id.fetch_add(1, Ordering::Relaxed));
        let on_fault = move |fault: &Fault| match fault {
            Fault::Device(cause) => pool.record_fault(cause),
            Fault::Crash => pool.change(id, |resident| resident.is_retired = true),
        };
        let start = |model: &_| Worker::start(model, self.parallel(), self.metrics.clone(), on_fault);
        let loaded = Arc::new(opened.load(&*self.loader, &self.is_closing, start).inspect_err(|error| {
            if error.downcast_ref().is_some_and(is_fault) {
                self.record_fault(&error.to_string());
            }
        })?);
        self.metrics.count(|totals| totals.loads += 1);
        let resident = Resident {
            id,
            names: wanted.names().into(),
            weights: wanted.weights.clone(),
            entry: wanted.entry.clone(),
            plan: loaded.model.plan().clone(),
            came_alone: self.state.borrow().residents.is_empty(),
            loaded: Some(loaded.clone()),
            leases: 1,
            keep_alive: wanted.keep_alive.unwrap_or(self.settings.keep_alive),
            last_used: Instant::now(),
            is_retired: self.is_closing.load(Ordering::Relaxed),
            evictions: 0,
        };
        self.state.send_modify(|state| {
            state.fault.take_if(|_| resident.uses_gpu());
            state.residents.push(resident);
        });
        Ok(Lease::new(self, id, loaded, &wanted))
    }

    /// A reset takes every program's work on the GPU with it, so all the models there go.
    fn record_fault(&self, cause: &str) {
        log::error!("{cause}");
        self.metrics.count(|totals| totals.faults += 1);
        self.state.send_modify(|state| {
            state.residents.iter_mut().for_each(|resident| resident.is_retired |= resident.uses_gpu());
            state.fault = Some(cause.to_owned());
        });
    }

    /// The id of the loaded model that has these `weights`, or else of the one that `name` led to when it was asked for.
    pub fn find(&self, name: &str, weights: Option<&Weights>) -> Option<u64> {
        let (state, name) = (self.state.borrow(), spelling(name));
        let same_file = state
            .residents
            .iter()
            .find(|each| weights.is_some_and(|own| own.replaces(&each.weights) || own.matches(&each.weights)));
        same_file.or_else(|| state.residents.iter().find(|each| each.names.contains(&name))).map(|each| each.id)
    }

    /// Unloads a model at once if it is idle, and otherwise as soon as it is.
    pub async fn release(&self, id: u64) {
        let mut is_idle = false;
        self.change(id, |resident| (resident.keep_alive, is_idle) = (KeepAlive::NOT_AT_ALL, resident.leases == 0));
        if is_idle {
            self.evict(id).await;
        }
    }

    /// Returns once the model's requests have ended and its memory is free.
    pub async fn evict(&self, id: u64) {
        self.change(id, |resident| resident.evictions += 1);
        let _eviction = Eviction(self, id);
        let _ = self.state.subscribe().wait_for(|state| state.residents.iter().all(|each| each.id != id)).await;
    }

    /// Drivers can crash if the program ends under a thread that is using them.
    pub async fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        self.state.send_modify(|state| state.residents.iter_mut().for_each(|resident| resident.is_retired = true));
        let closed = async {
            let _turn = self.turn_to_load.lock().await;
            let _ = self.state.subscribe().wait_for(|state| state.residents.is_empty()).await;
        };
        let _ = timeout(CLOSING, closed).await;
    }

    fn change(&self, id: u64, change: impl FnOnce(&mut Resident)) {
        self.state
            .send_if_modified(|state| state.residents.iter_mut().find(|each| each.id == id).map(change).is_some());
    }

    /// The only place where models are unloaded.
    async fn unload_expired(self: Arc<Self>) {
        let mut changes = self.state.subscribe();
        loop {
            let next = changes.borrow_and_update().residents.iter().filter_map(Resident::expiry).min();
            match next {
                Some(expiry) => drop(timeout_at(expiry, changes.changed()).await),
                None => drop(changes.changed().await),
            }
            let mut due = None;
            self.state.send_if_modified(|state| {
                let is_due = |each: &&mut Resident| each.expiry().is_some_and(|expiry| expiry <= Instant::now());
                let Some(resident) = state.residents.iter_mut().find(is_due) else { return false };
                resident.is_retired = true;
                due = Some((resident.id, resident.entry.name.clone(), resident.loaded.take()));
                true
            });
            let Some((id, name, loaded)) = due else { continue };
            let unload = move || {
                drop(loaded);
                allocator::release_unused();
            };
            let _ = tokio::task::spawn_blocking(unload).await;
            log::info!("unloaded {name}");
            self.state.send_modify(|state| state.residents.retain(|resident| resident.id != id));
        }
    }

    async fn recover(self: Arc<Self>) {
        while self.state.subscribe().wait_for(|state| state.fault.is_some()).await.is_ok() {
            sleep(RETRY).await;
            let (_turn, pool) = (self.turn_to_load.lock().await, self.clone());
            if self.fault().is_none() {
                continue;
            }
            match blocking(move || Ok(probe_gpus(&*pool.loader, pool.gpus)?)).await {
                Ok(()) => {
                    log::info!("the GPUs work again");
                    self.state.send_modify(|state| state.fault = None);
                }
                Err(failure) => log::error!("{}", failure.message),
            }
        }
    }
}
