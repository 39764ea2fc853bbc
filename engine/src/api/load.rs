//! From a file to a [`Model`].

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_io::AsyncRead;
use onecopy_loader::gguf::{Gguf, GgufStream};

use super::eyes::{Eyes, Resident};
use super::{Model, Origin, Shared};
use crate::gpu::{self, Context};
use crate::plan::DrafterPlan;
use crate::platform::CAN_WAIT;
use crate::program::{Op, Program};
use crate::runtime::load::{Events, tell};
use crate::runtime::planner::Planner;
use crate::runtime::{Executors, prompt_cache};
use crate::sample::suppressed_tokens;
use crate::schedule::Limits;
use crate::schedule::draft::StepTimes;
use crate::state::{Account, Pools, Reservation, Rules, is_shortage};
use crate::{Draft, Error, LoadEvent, Options, Plan, Projector, Result};

impl Planner<'_> {
    pub fn load(self, file: Gguf, events: &Events<'_>) -> Result<Model> {
        if !CAN_WAIT && !self.options.gpus.is_empty() {
            return Err(gpu::cannot_wait());
        }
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
            Draft::Auto if file.path().as_os_str().is_empty() && !self.options.gpus.is_empty() => self.leave_out_head(),
            _ => {}
        }
        if file.path().as_os_str().is_empty() && !self.options.gpus.is_empty() {
            self.leave_out_own_tower();
        }
        self.load_shared(contexts, Arc::new(file), events)
    }

    /// A head reads rows of the embedding from the file. With no file, that would keep a second copy of the weights.
    fn leave_out_head(&mut self) {
        self.drafter = self.drafter.take().map(|drafter| drafter.left_out("the model is not a file"));
    }

    /// A tower is read from the file when an image comes, so the same goes for one that is in the model's.
    fn leave_out_own_tower(&mut self) {
        if let (Projector::Auto, Some(found @ Ok(_))) = (&self.options.projector, &mut self.tower) {
            *found = Err("its tower is within a model that is not a file".into());
        }
    }

    /// What will load and run the tower, which is in the projector or else in the model's `file`.
    fn eyes(&self, file: &Arc<Gguf>) -> Option<Eyes> {
        let tower = self.tower.clone()?.ok()?;
        let file = if let Projector::File(projector) = &self.options.projector { projector } else { file };
        let options = self.options_for_tower(&tower);
        Some(Eyes::new(Resident::new(tower, file.clone(), options, self.ledger.clone())))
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
        let loaded = self.load_executors(&mut contexts, &file, events)?;
        let model = self.model(contexts, file, suppressed, loaded, events)?;
        if model.is_in_an_app() {
            model.warm_up_while(|| tell(events, LoadEvent::WarmingUp))?;
        }
        Ok(model)
    }

    /// Makes a model of what has been loaded, and loads its small model.
    fn model(
        self,
        contexts: Vec<Option<Arc<Context>>>,
        file: Arc<Gguf>,
        suppressed: Vec<u32>,
        (mut plan, account, executors): (Plan, Account, Executors),
        events: &Events<'_>,
    ) -> Result<Model> {
        let program @ &Program { vocabulary, pooling, .. } = &self.program;
        let (width, is_encoder, has_logits) =
            (program.embedding_width(), program.encoder.is_some(), program.readout.is_none());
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
            tower: self.tower.clone(),
            eyes: self.eyes(&file),
            origin: Arc::try_unwrap(file).map_or_else(Origin::File, |file| Origin::Header(file.into_header())),
            tokenizer: Default::default(),
            #[cfg(feature = "constraints")]
            parser_factory: Default::default(),
            limits: Limits {
                context: plan.context,
                vocabulary,
                suppressed,
                width,
                pooling,
                is_encoder,
                has_logits,
                admits_views: false,
            },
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
        let planner = Planner::new(file.header(), options)?;
        planner.measure_spare_gpus();
        planner.load(file, &events)
    }

    /// Loads a GGUF file as it is read, once from start to end, and holds only a few megabytes of it at a time. This is
    /// how a browser loads, and there it never waits. Elsewhere it blocks while kernels compile and the GPU works.
    ///
    /// Since nothing can be read twice:
    /// - every layer must fit on the GPUs;
    /// - kernels are chosen as if [`Options::tune`] were off;
    /// - only the lookup drafts, and images are refused;
    /// - a table that would stay in the file, such as Gemma 4's per-layer embedding, is held in RAM.
    ///
    /// `events` can cancel the load by breaking, as can dropping the future. Its progress counts the whole file's bytes.
    ///
    /// ```no_run
    /// # async fn load(download: impl futures_io::AsyncRead + Unpin, gpu: onecopy::device::Gpu) -> onecopy::Result<()> {
    /// let mut options = onecopy::Options::default();
    /// options.gpus = vec![gpu];
    /// let model = onecopy::Model::load_stream(download, &options, |_| std::ops::ControlFlow::Continue(())).await?;
    /// # Ok(()) }
    /// ```
    pub async fn load_stream(
        reader: impl AsyncRead + Unpin,
        options: &Options,
        mut events: impl FnMut(LoadEvent<'_>) -> ControlFlow<()>,
    ) -> Result<Self> {
        let has_second = matches!(options.draft, Draft::Model(_)) || matches!(options.projector, Projector::File(_));
        if options.gpus.is_empty() || has_second || options.prompt_cache.is_some() {
            return Err(Error::InvalidOption("a model from a stream needs a GPU, and takes no second file".into()));
        }
        let options = Options { spill: false, tune: false, ..options.clone() };
        let (stream, file) = GgufStream::open(reader).await?;
        let (mut contexts, file) = (vec![None; options.gpus.len()], Arc::new(file));
        let mut planner = Planner::new(file.header(), &options)?;
        planner.leave_out_head();
        planner.leave_out_own_tower();
        let suppressed = suppressed_tokens(file.header().metadata(), planner.program.vocabulary)?;
        let loaded = planner.stream_executors(&mut contexts, (stream, &file), &mut events).await?;
        // With no small model, there are no events to pass on.
        let model = planner.model(contexts, file, suppressed, loaded, &|_| ControlFlow::Continue(()))?;
        if model.is_in_an_app() {
            model.warming_up(|| tell(&mut events, LoadEvent::WarmingUp)).await?;
        }
        Ok(model)
    }
}
