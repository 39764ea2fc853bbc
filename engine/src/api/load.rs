//! From a file to a [`Model`].

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use onecopy_loader::gguf::Gguf;

use super::{Model, Origin, Shared};
use crate::gpu::Context;
use crate::plan::DrafterPlan;
use crate::program::{Op, Program};
use crate::runtime::load::{Events, tell};
use crate::runtime::planner::Planner;
use crate::runtime::prompt_cache;
use crate::sample::suppressed_tokens;
use crate::schedule::Limits;
use crate::schedule::draft::StepTimes;
use crate::state::{Pools, Reservation, Rules, is_shortage};
use crate::{Draft, LoadEvent, Options, Plan, Result};

impl Planner<'_> {
    pub fn load(self, file: Gguf, events: &Events<'_>) -> Result<Model> {
        let contexts = vec![None; self.profiles.len()];
        self.load_on(contexts, file, events)
    }

    /// As [`Self::load`], where `contexts` has each GPU that is open already.
    pub(super) fn load_on(
        mut self,
        contexts: Vec<Option<Arc<Context>>>,
        mut file: Gguf,
        events: &Events<'_>,
    ) -> Result<Model> {
        match &self.options.draft {
            Draft::Model(drafter) if self.program.head.is_some() => file.attach(drafter.clone()),
            // A head reads rows of the embedding from the file, which would keep a second copy of every weight.
            Draft::Auto if file.path().as_os_str().is_empty() && !self.options.gpus.is_empty() => {
                self.drafter = self.drafter.map(|drafter| drafter.left_out("the model is not a file"));
            }
            _ => {}
        }
        self.load_shared(contexts, Arc::new(file), events)
    }

    /// Loads the small model that `plan` has found room for, if any. `best` is the best GPU, if the model has opened that.
    fn load_small_model(
        &self,
        plan: &Plan,
        best: Option<Arc<Context>>,
        events: &Events<'_>,
    ) -> Result<Option<(Model, Reservation)>> {
        let (Draft::Model(file), Some(own)) = (&self.options.draft, plan.drafters_plan()) else { return Ok(None) };
        let options = self.options_for_drafter(own.placement.targets[1]);
        // The caller has been told of one plan and one total, which are the model's.
        let events = |event: LoadEvent<'_>| match event {
            LoadEvent::Planned(_) | LoadEvent::Progress { .. } => ControlFlow::Continue(()),
            event => events(event),
        };
        let contexts = vec![best; options.gpus.len()];
        let model = self.for_drafter(file.header(), &options)?.load_shared(contexts, file.clone(), &events)?;
        let reservation = model.session()?.state.reservation().clone();
        Ok(Some((model, reservation)))
    }

    fn load_shared(
        mut self,
        mut contexts: Vec<Option<Arc<Context>>>,
        file: Arc<Gguf>,
        events: &Events<'_>,
    ) -> Result<Model> {
        let suppressed = suppressed_tokens(file.header().metadata(), self.program.vocabulary)?;
        let (mut plan, account, executors) = self.load_executors(&mut contexts, &file, events)?;
        let program @ &Program { width, vocabulary, pooling, .. } = &self.program;
        let rules = Rules {
            capacity: plan.capacity(),
            reserves: self.options.context.is_some(),
            checkpoints: plan.checkpoints.unwrap_or(0),
            longest_short_text: program.longest_short_text(),
        };
        let disk = prompt_cache::open(self.options, &file, program, &plan)?;
        let pools = Pools::new(rules, plan.costs.clone(), account, disk);
        let small_model = match self.load_small_model(&plan, contexts.first().cloned().flatten(), events) {
            Err(error) if is_shortage(&error) => {
                plan.drafter = plan.drafter.map(|drafter| drafter.left_out(DrafterPlan::no_room()));
                tell(events, LoadEvent::Planned(&plan)).map(|()| None)?
            }
            loaded => loaded?,
        };
        let model = Model(Arc::new(Shared {
            origin: Arc::try_unwrap(file).map_or_else(Origin::File, |file| Origin::Header(file.into_header())),
            tokenizer: Default::default(),
            #[cfg(feature = "constraints")]
            parser_factory: Default::default(),
            limits: Limits { context: plan.context, vocabulary, suppressed, width, pooling },
            token_bytes: program.stages.iter().flat_map(|stage| &stage.ops).map(Op::token_bytes).sum(),
            speculates: !matches!(self.options.draft, Draft::Off),
            small_model,
            step_times: StepTimes::new(self.options.tune).into(),
            pools: Arc::new(pools),
            runner: Mutex::new(executors),
            turnstile: Mutex::default(),
            gpus: self
                .options
                .gpus
                .iter()
                .zip(contexts)
                .filter_map(|(gpu, context)| Some((gpu.clone(), context?)))
                .collect(),
            plan,
            has_lost_a_tenant: false.into(),
            demand: Mutex::default(),
        }));
        model.0.pools.account.belongs_to(Arc::<Shared>::downgrade(&model.0));
        if model.0.gpus.iter().any(|(gpu, _)| gpu.adopted.is_some()) {
            model.warm_up_while(|| tell(events, LoadEvent::WarmingUp))?;
        }
        Ok(model)
    }
}

impl Model {
    /// Loads the GGUF file at `path`, or the shards that it is one of.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::load(Gguf::open(path)?, options, |_| ControlFlow::Continue(()))
    }

    /// Loads `file` as [`plan`](crate::plan()) would place it. `events` can cancel the load by breaking.
    ///
    /// ```no_run
    /// # fn load(bytes: Vec<u8>, stop: &std::sync::atomic::AtomicBool) -> onecopy::Result<()> {
    /// use std::ops::ControlFlow;
    /// use std::sync::atomic::Ordering;
    /// use onecopy::{Gguf, LoadEvent, Model, Options};
    ///
    /// let model = Model::load(Gguf::from_bytes(bytes)?, &Options::on("auto")?, |event| {
    ///     if let LoadEvent::Progress { done, total, .. } = event {
    ///         eprint!("\r{}%", 100 * done / total);
    ///     }
    ///     if stop.load(Ordering::Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn load(
        file: Gguf,
        options: &Options,
        events: impl Fn(LoadEvent<'_>) -> ControlFlow<()> + Sync,
    ) -> Result<Self> {
        Planner::new(file.header(), options)?.load(file, &events)
    }
}
