//! Gives the planner what it needs: a header's program, and this machine's memory as of now, less what the ledger has
//! promised to other models.

use std::sync::Arc;
use std::time::Duration;

use onecopy_loader::gguf::Header;

use super::bandwidths::is_slower_than_cpu;
use super::footprint::footprint;
use super::prompt_cache::transit_bytes;
use super::{drafter, tower};
use crate::device::{Gpu, HostMemory, host_memory};
use crate::gpu::{self, Profile};
use crate::plan::{Amounts, Demands, DrafterPlan, GpuId, GpuMemory, Machine, Memory, Plan};
use crate::platform::{Instant, unique_number};
use crate::program::{Program, Tower};
use crate::state::{Account, LEDGER, Ledger, Record, Terms};
use crate::{Error, Options, Result, families};

/// What the program itself may yet take of the RAM, as a request is read and answered.
const WORKING_BYTES: u64 = 32 << 20;
/// What a driver may take of a GPU's headroom, for kernels and commands, before that counts as another program's use.
const DRIVER_BYTES: u64 = 256 << 20;

/// Succeeds if the header's family, tensor types and shapes can be run, on a machine with the memory.
pub fn supports(header: &Header) -> Result<()> {
    families::build(header).map(drop)
}

/// Where a model would run, from its header alone. No device is opened and nothing is allocated.
///
/// What loaded models have been promised counts as taken, and what they keep only for later requests as free. A further
/// GPU is left out as [slower than the CPU](Plan::slower_than_cpu) only once a load has measured that.
pub fn plan(header: &Header, options: &Options) -> Result<Plan> {
    Planner::new(header, options)?.plan()
}

/// As [`plan`], if the models that have the plans `loaded` were dropped first. They count with all that they hold now,
/// however many `sessions` that is.
#[expect(unused_variables, reason = "the ledger knows each model's sessions")]
pub fn plan_without(header: &Header, options: &Options, loaded: &[Plan], sessions: usize) -> Result<Plan> {
    Planner::in_ledger(header, options, &LEDGER, loaded)?.plan()
}

pub struct Planner<'a> {
    pub program: Program,
    /// The drafter that has been found, before it has a place.
    pub drafter: Option<DrafterPlan>,
    pub tower: Option<tower::Found>,
    pub options: &'a Options,
    pub host: HostMemory,
    /// The bytes that a budget must leave for uploads and readback.
    pub transfer_bytes: u64,
    /// The memory that other models leave, whatever the budgets are.
    pub machine: Machine,
    pub profiles: Vec<Profile>,
    pub ledger: Arc<Ledger>,
    /// How long to wait for memory that is spare, but whose model is too busy to give it back at once.
    pub patience: Duration,
    dropped: Vec<Plan>,
    /// What other models keep, and what they have beside that and would give back.
    kept: Amounts,
    pub spare: Amounts,
    /// The number of each GPU's budget.
    pub(super) budgets: Vec<Option<u64>>,
    /// What is to stay free of each memory that can be measured.
    margins: Amounts,
}

impl<'a> Planner<'a> {
    pub fn new(header: &Header, options: &'a Options) -> Result<Self> {
        Self::in_ledger(header, options, &LEDGER, &[])
    }

    /// Plans beside the models of `ledger`, but for those that have the `dropped` plans.
    pub fn in_ledger(header: &Header, options: &'a Options, ledger: &Arc<Ledger>, dropped: &[Plan]) -> Result<Self> {
        options.validate()?;
        let mut program = families::build(header)?;
        if let Some(context) = options.context.filter(|&context| program.encoder.is_some() && context > program.context)
        {
            let most = program.context;
            return Err(Error::InvalidOption(format!(
                "the context is {context}, and this encoder reads at most {most} tokens"
            )));
        }
        let drafter = drafter::find(header, &mut program, options)?;
        let tower = tower::find(header, &mut program, options)?;
        Ok(Self { drafter, tower, ..Self::of_program(program, options, ledger, dropped)? })
    }

    /// As [`Self::in_ledger`], for a program alone.
    pub fn of_program(program: Program, options: &'a Options, ledger: &Arc<Ledger>, dropped: &[Plan]) -> Result<Self> {
        let (host, records) = (host_memory()?, ledger.records());
        let visible: Amounts = records.iter().map(Record::visible).sum();
        let mut staying = records;
        for plan in dropped.iter().flat_map(|plan| [plan].into_iter().chain(plan.drafters_plan())) {
            let is_its = |record: &Record| record.holder().is_some_and(|holder| holder.has_plan(plan));
            // Two models may be alike. The one that is meant is under the caller's budget, if either is.
            let budgets = || options.gpus.iter().filter_map(|gpu| gpu.budget?.number.map(Memory::Budget));
            let shares_budget = |record: &Record| budgets().any(|budget| record.promised().of(budget) > 0);
            let place = staying.iter().position(|record| is_its(record) && shares_budget(record));
            place.or_else(|| staying.iter().position(is_its)).map(|place| staying.swap_remove(place));
        }
        let spare: Amounts = staying.iter().map(Record::spare).sum();
        let kept = staying.iter().map(Record::promised).sum::<Amounts>() - &spare;

        // The headroom is a share of what there would be with no model loaded, so that it holds for all of them together.
        let mut gpus = Vec::from_iter(options.gpus.iter().map(|gpu| without_models(gpu, &visible)));
        gpus.iter_mut().for_each(|gpu| gpu.limit(gpu.room(u64::MAX).saturating_sub(options.gpu_overhead)));
        let in_transit = options.prompt_cache.as_ref().map_or(0, |_| transit_bytes(&program, options.cache_type));
        let available = (host.available + visible.of(Memory::Ram)).saturating_sub(in_transit);
        let mut machine = Machine::new(HostMemory { available, ..host }, gpus.iter().cloned(), options.headroom);
        machine.set_aside(&kept);
        let share = |bytes: u64| (bytes as f64 * options.headroom) as u64;
        let to_leave = |gpu: &GpuMemory| share(gpu.room(u64::MAX)).saturating_add(options.gpu_overhead);
        let margin = |gpu: &GpuMemory| (Memory::Gpu(gpu.id), to_leave(gpu).saturating_sub(DRIVER_BYTES));
        let margins =
            gpus.iter().map(margin).chain([(Memory::Ram, share(host.total) + WORKING_BYTES + in_transit)]).collect();

        let longest = options.context.filter(|_| !options.outgrows_context).unwrap_or(usize::MAX);
        let batch = if program.encoder.is_some() { program.context } else { options.batch.max(program.least_batch) };
        let transfer_bytes = gpu::transfer_bytes(&program, batch.min(longest));
        let number = |gpu: &Gpu| gpu.budget.map(|budget| budget.number.unwrap_or_else(unique_number));
        let budgets = options.gpus.iter().map(number).collect();
        let (profiles, ledger) = (options.gpus.iter().map(Profile::of).collect(), ledger.clone());
        let dropped = dropped.to_vec();
        Ok(Self {
            program,
            drafter: None,
            tower: None,
            options,
            host,
            transfer_bytes,
            machine,
            profiles,
            ledger,
            patience: Duration::ZERO,
            dropped,
            kept,
            spare,
            budgets,
            margins,
        })
    }

    /// A planner for the model's drafter, beside the same other models.
    pub fn for_drafter<'b>(&self, header: &Header, options: &'b Options) -> Result<Planner<'b>> {
        Planner::in_ledger(header, options, &self.ledger, &self.dropped)
    }

    /// A planner for the model's tower, beside the same other models.
    pub fn for_tower<'b>(&self, tower: &Tower, options: &'b Options) -> Result<Planner<'b>> {
        Planner::of_program(tower.program.clone(), options, &self.ledger, &self.dropped)
    }

    pub fn plan(&self) -> Result<Plan> {
        self.plan_with_drafter().map(|plan| Plan { tower: self.plan_tower(&plan), ..plan })
    }

    /// Each GPU's budget, if it has one, with its bytes.
    fn budgets(&self) -> impl Iterator<Item = Option<(Memory, u64)>> {
        let each = self.budgets.iter().zip(&self.options.gpus);
        each.map(|(&number, gpu)| Some((Memory::Budget(number?), gpu.budget?.bytes)))
    }

    /// Plans `program` beside what a drafter takes on the first few GPUs, and then on the CPU.
    pub(super) fn plan_on(&self, program: &Program, beside: &[u64]) -> Result<Plan> {
        let Options { context, outgrows_context, batch, cache_type, gpu_layers, cpu_expert_layers, spill, .. } =
            *self.options;
        let demands = Demands {
            context,
            outgrows_context,
            model_context: program.context,
            is_encoder: program.encoder.is_some(),
            batch: batch.max(program.least_batch),
            cache_type,
            gpu_layers,
            cpu_expert_layers,
            spill,
        };
        let mut machine = self.machine.clone();
        for (memory, budget) in machine.gpus.iter_mut().zip(self.budgets()) {
            let left =
                |(budget, bytes): (Memory, u64)| bytes.saturating_sub(self.kept.of(budget) + self.transfer_bytes);
            memory.limit(budget.map_or(u64::MAX, left));
        }
        machine.take(beside);
        let sizer = |capacity| footprint(program, capacity, &self.profiles, self.options.stream_tokens);
        crate::plan::plan_without_slow_gpus(&sizer, machine, &demands, |place| is_slower_than_cpu(place, self.options))
    }

    /// A plan, and an account that has been promised what its load takes. Other models give back what that needs.
    pub fn plan_and_account(&mut self) -> Result<(Plan, Account)> {
        let started = Instant::now();
        loop {
            let (plan, account) = (self.plan()?, self.ledger.open(self.terms()));
            let bytes = plan.reserved_by_device();
            if self.spare.iter().all(|(_, bytes)| bytes == 0) || account.clear_room_for(&bytes) {
                account.begin(&bytes);
                return Ok((plan, account));
            } else if started.elapsed() < self.patience {
                std::thread::sleep(self.patience / 500);
                continue;
            }
            // What was spare has been put to use since.
            let spare = std::mem::take(&mut self.spare);
            self.machine.set_aside(&spare);
            self.kept = spare + &self.kept;
        }
    }

    fn terms(&self) -> Terms {
        let ceiling = self.machine.amounts();
        let ceiling = ceiling.iter().map(|(memory, bytes)| (memory, bytes + self.kept.of(memory)));
        let of_gpu = |(gpu, number): (&GpuMemory, &Option<u64>)| (gpu.id, number.zip(Some(self.transfer_bytes)));
        let gpus = self.options.gpus.clone();
        let gauge = move || {
            let on_gpus = gpus.iter().filter_map(|gpu| Some((Memory::Gpu(GpuId::of(&gpu.info)), gpu.free_bytes()?)));
            let in_ram = host_memory().ok().map(|host| (Memory::Ram, host.available));
            on_gpus.chain(in_ram).collect()
        };
        Terms {
            ceiling: ceiling.chain(self.budgets().flatten()).collect(),
            gpus: self.machine.gpus.iter().zip(&self.budgets).map(of_gpu).collect(),
            gauge: Box::new(gauge),
            margins: self.margins.clone(),
        }
    }
}

/// A GPU's memory if the models that hold the `visible` bytes were dropped.
fn without_models(gpu: &Gpu, visible: &Amounts) -> GpuMemory {
    let mut memory = GpuMemory::from(&gpu.info);
    // A driver that does not say what is in use has not counted them. And they may have been loaded since it was asked.
    if let Some(free) = gpu.free_bytes().filter(|_| visible.of(Memory::Gpu(memory.id)) > 0) {
        memory.limit(free);
        memory.take_back(visible);
    }
    memory
}
