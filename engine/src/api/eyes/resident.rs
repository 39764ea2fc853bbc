//! A tower's memory. It is taken when an image comes, and is spare between images: a model that needs it takes it.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use crate::device::Gate;
use crate::plan::{Amounts, Plan, TowerPlan};
use crate::platform::Instant;
use crate::program::{Features, Tower};
use crate::runtime::planner::Planner;
use crate::runtime::{Executors, Looking, tower_plan};
use crate::state::{Account, Holder, IDLE, Ledger};
use crate::vision::{Crop, ViewName};
use crate::{Error, Gguf, Options, Result};

/// The bytes of features that are kept for an image that comes again after another prefix. The last view's always are.
const KEPT_BYTES: usize = 64 << 20;
/// A model gives memory back between two steps, and a step takes up to about two seconds.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Resident {
    pub tower: Arc<Tower>,
    pub options: Options,
    /// On an app's own device, the tower submits only while a scheduler holds this open.
    pub gate: Arc<Gate>,
    file: Arc<Gguf>,
    ledger: Arc<Ledger>,
    /// This is locked while a view is encoded.
    loaded: Mutex<Option<Loaded>>,
    /// Where it was last loaded, and the bytes that it holds now on GPUs and on the CPU.
    status: Mutex<(Option<TowerPlan>, [u64; 2])>,
}

struct Loaded {
    executors: Executors,
    /// The latest features, oldest first, each with its request's salt.
    kept: VecDeque<((ViewName, Option<String>), Features)>,
    used: Instant,
    /// It is dropped last, so that the ledger counts the memory until that is free.
    account: Account,
    devices: usize,
}

impl Resident {
    pub fn new(tower: Arc<Tower>, file: Arc<Gguf>, mut options: Options, ledger: Arc<Ledger>) -> Self {
        let gate = Arc::<Gate>::default();
        options.gpus.iter_mut().filter(|gpu| gpu.adopted.is_some()).for_each(|gpu| gpu.gate = Some(gate.clone()));
        Self { tower, options, gate, file, ledger, loaded: Mutex::default(), status: Mutex::default() }
    }

    pub fn status(&self) -> MutexGuard<'_, (Option<TowerPlan>, [u64; 2])> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The features of `crop`, and whether the tower ran for them.
    pub(super) fn features(
        self: &Arc<Self>,
        crop: &Crop,
        salt: Option<String>,
        is_cancelled: &(dyn Fn() -> bool + Sync),
    ) -> Result<(Features, bool)> {
        let (key, mut place) = ((crop.name, salt), self.loaded.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some((_, features)) = place.iter().flat_map(|loaded| &loaded.kept).find(|(own, _)| *own == key) {
            return Ok((features.clone(), false));
        } else if is_cancelled() {
            return Err(Error::Cancelled);
        }
        let patches = crop.patches(&self.tower.design.layout, self.tower.program.stages[0].stream_width())?;
        place.take_if(|loaded| loaded.used.elapsed() > IDLE && self.could_return_to_a_gpu());
        // It is out of its place meanwhile, so after a failure or a panic the next image loads it anew.
        let mut loaded = place.take().map_or_else(|| self.load(is_cancelled), Ok)?;
        let mut looking =
            Looking { tower: &self.tower, file: &self.file, executors: &mut loaded.executors, is_cancelled };
        let features = looking.features(crop.tokens, patches);
        if matches!(features, Ok(_) | Err(Error::Cancelled)) {
            loaded.kept.extend(features.iter().map(|features| (key.clone(), features.clone())));
            while loaded.kept.len() > 1
                && loaded.kept.iter().map(|(_, own)| size_of_val(&**own)).sum::<usize>() > KEPT_BYTES
            {
                loaded.kept.pop_front();
            }
            *place = Some(Loaded { used: Instant::now(), ..loaded });
        } else {
            self.status().1 = [0; 2];
        }
        Ok((features?, true))
    }

    fn could_return_to_a_gpu(&self) -> bool {
        let has_spilled = self.status().0.as_ref().is_some_and(|plan| plan.on_cpu_because.is_some());
        has_spilled && self.place().is_ok_and(|(plan, _)| plan.on_cpu_because.is_none())
    }

    fn place(&self) -> Result<(TowerPlan, Options)> {
        tower_plan::place(&self.tower, &self.options, &[], |options| self.planner(options))
    }

    fn load(self: &Arc<Self>, is_cancelled: &(dyn Fn() -> bool + Sync)) -> Result<Loaded> {
        self.status().1 = [0; 2];
        let (mut own, options) = self.place()?;
        let events =
            |_: crate::LoadEvent<'_>| if is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let mut contexts = vec![None; options.gpus.len()];
        let (plan, account, executors) = self.planner(&options)?.load_executors(&mut contexts, &self.file, &events)?;
        if !options.gpus.is_empty() {
            own = tower_plan::describe(&self.tower, &plan, &options);
        }
        let bytes = plan.reserved_by_device();
        account.settle(&bytes, &bytes, false);
        account.owe_nothing();
        account.belongs_to(Arc::<Self>::downgrade(self));
        let (&on_cpu, on_gpus) = bytes.split_last().expect("the CPU is the last device");
        *self.status() = (Some(own), [on_gpus.iter().sum(), on_cpu]);
        Ok(Loaded { executors, kept: VecDeque::new(), used: Instant::now(), account, devices: bytes.len() })
    }

    fn planner<'a>(&self, options: &'a Options) -> Result<Planner<'a>> {
        let mut planner = Planner::of_program(self.tower.program.clone(), options, &self.ledger, &[])?;
        planner.patience = PATIENCE;
        Ok(planner)
    }

    /// What it holds, unless a view is being encoded.
    fn idle(&self) -> Option<MutexGuard<'_, Option<Loaded>>> {
        match self.loaded.try_lock() {
            Ok(loaded) => Some(loaded),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Frees its memory if it is idle, and `should` given when it was last used. Returns whether it has.
    pub fn unload(&self, should: impl FnOnce(Instant) -> bool) -> bool {
        let Some(mut place) = self.idle() else { return false };
        let has_gone = place.take_if(|loaded| should(loaded.used)).is_some();
        if place.is_none() {
            self.status().1 = [0; 2];
        }
        has_gone
    }
}

impl Holder for Resident {
    fn spare(&self) -> (Amounts, Option<Instant>) {
        let spare = |loaded: &Loaded| (loaded.account.surplus(&vec![0; loaded.devices], 0), Some(loaded.used));
        self.idle().and_then(|place| place.as_ref().map(spare)).unwrap_or_default()
    }

    fn give_back(&self, _: f64) -> bool {
        self.unload(|_| true)
    }

    /// An app that has stopped its request may never open the gate again, so nobody is to wait for that.
    fn is_working(&self) -> bool {
        self.idle().is_none() && !self.gate.has_held_for(IDLE)
    }

    fn has_plan(&self, _: &Plan) -> bool {
        false
    }
}
