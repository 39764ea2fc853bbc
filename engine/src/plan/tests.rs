//! Heap layouts are from vulkan.gpuinfo.org (CC BY 4.0); budgets and free RAM are plausible values.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::machine::GpuMemory;
use super::place::place;
use super::*;
use crate::device::DeviceKind::{self, Discrete, Integrated};
use crate::device::{DeviceInfo, Heap, HostMemory};
use crate::gpu::Profile;
use crate::program::StageBytes;
use crate::{Shape, models};

const MIB: u64 = 1 << 20;
const REQUEST: Request = Request {
    context: None,
    model_context: 32_768,
    batch: 512,
    cache_type: CacheType::F16,
    gpu_layers: None,
    spill: true,
};
const AT_4096: Request = Request { context: Some(4096), ..REQUEST };

/// Each heap is its free MiB, how many of those are dedicated, and whether it is device-local.
fn gpu(kind: DeviceKind, heaps: &[(u64, u64, bool)]) -> DeviceInfo {
    let heap = |&(free, dedicated, device_local): &(u64, u64, bool)| Heap {
        size: free * MIB,
        free: free * MIB,
        dedicated: dedicated * MIB,
        device_local,
        mappable: false,
    };
    DeviceInfo::example("GPU", kind, heaps.iter().map(heap).collect())
}

fn card(mib: u64) -> DeviceInfo {
    gpu(Discrete, &[(mib, mib, true), (15_200, 0, false), (200, 200, true)])
}

fn plan_on(shape: &Shape, gpus: &[DeviceInfo], free_ram: u64, request: Request) -> Result<Plan> {
    let program = models::build(shape.build()?.header())?;
    let profile = Profile::example();
    let machine = Machine::new(HostMemory { total: 16_000 * MIB, available: free_ram * MIB }, gpus.iter(), 0.03);
    plan(&|capacity| crate::model::footprint(&program, capacity, &vec![profile; gpus.len()]), &machine, &request)
}

fn layers_on_gpus(plan: &Plan) -> Vec<usize> {
    plan.devices.iter().filter(|device| device.index.is_some()).map(|device| device.layers.len()).collect()
}

/// Qwen2.5 14B in Q4_K_M: 8,566 MiB of tensors, of which the embedding is 418, and 768 MiB of cache at 4,096.
#[test]
fn the_14b_on_real_layouts() {
    let carve_out = |local, shared| gpu(Integrated, &[(local, local, true), (shared, 0, false), (243, 243, true)]);
    let radv = |shared, local, dedicated| gpu(Integrated, &[(shared, 0, false), (local, dedicated, true)]);
    let iris = |mib| gpu(Integrated, &[(mib, 0, true)]);
    // The layers on each GPU, and the MiB taken from the system's RAM.
    for (name, gpus, free_ram, layers, ram) in [
        ("680M, 16 GiB carve-out", vec![carve_out(15_300, 15_170)], 3000, vec![48], 0..1),
        ("680M, 4 GiB carve-out", vec![carve_out(3840, 13_939)], 12_000, vec![48], 5600..5750),
        ("680M, 256 MiB carve-out", vec![carve_out(243, 14_930)], 14_000, vec![48], 9330..9450),
        ("780M, small shared heap", vec![carve_out(243, 7778)], 14_000, vec![43], 8900..9200),
        ("680M, RADV", vec![radv(5200, 10_400, 0)], 14_000, vec![48], 9330..9450),
        ("Strix Halo, RADV", vec![radv(42_863, 85_729, 85_729)], 2000, vec![48], 0..1),
        ("Iris Xe, ANV", vec![iris(10_600)], 14_000, vec![48], 9330..9450),
        ("Iris Xe, Windows", vec![iris(8034)], 14_000, vec![44], 8900..9200),
        ("7900 XTX", vec![card(23_900)], 1000, vec![48], 0..1),
        ("RTX 4060", vec![card(7066)], 14_000, vec![39], 2100..2500),
        ("RTX 4060 and Iris Xe", vec![card(7066), iris(8034)], 14_000, vec![39, 9], 2100..2500),
        ("no GPU", vec![], 14_000, vec![], 8900..9100),
    ] {
        let plan = plan_on(&Shape::QWEN_14B, &gpus, free_ram, AT_4096).unwrap();
        let in_ram = plan.pools.last().unwrap().bytes.total() / MIB;
        assert!(layers_on_gpus(&plan) == layers && ram.contains(&in_ram), "{name}: {:?}", plan.devices);
        let by_pool: u64 = plan.pools.iter().map(|pool| pool.bytes.total()).sum();
        assert_eq!(by_pool, plan.devices.iter().map(|device| device.bytes.total()).sum::<u64>(), "{name}");
    }
}

#[test]
fn shared_heaps_count_only_as_far_as_there_is_ram() {
    let error = plan_on(&Shape::QWEN_14B, &[gpu(Integrated, &[(46_000, 0, true)])], 8000, AT_4096).unwrap_err();
    assert!(matches!(&error, Error::DoesNotFit(why) if why.contains("7392 MiB of RAM")), "{error}");
}

#[test]
fn an_embedding_is_held_once_or_left_in_the_file() {
    let weights = |plan: &Plan| plan.devices.iter().map(|device| device.bytes.weights / MIB).sum::<u64>();
    // Llama 3.2 1B has 762 MiB of tensors, and no output matrix among them.
    for mib in [8000, 700, 250] {
        assert!((761..=763).contains(&weights(&plan_on(&Shape::LLAMA_1B, &[card(mib)], 8000, AT_4096).unwrap())));
    }
    let roomy = plan_on(&Shape::QWEN_14B, &[card(12_000)], 8000, AT_4096).unwrap();
    let tight = plan_on(&Shape::QWEN_14B, &[card(9400)], 8000, AT_4096).unwrap();
    assert_eq!((layers_on_gpus(&tight), tight.overflow), (vec![48], None));
    assert!(roomy.devices[0].input && !tight.devices[0].input);
    assert!((417..=418).contains(&(weights(&roomy) - weights(&tight))));
}

#[test]
fn the_default_context_shrinks_only_to_keep_more_on_the_gpu() {
    let chosen = |mib, request| {
        plan_on(&Shape::QWEN_14B, &[card(mib)], 14_000, request).map(|plan| (plan.context, plan.context_choice))
    };
    assert_eq!(chosen(23_900, REQUEST).unwrap(), (8192, ContextChoice::Default));
    assert_eq!(chosen(23_900, Request { model_context: 2048, ..REQUEST }).unwrap(), (2048, ContextChoice::ModelLimit));
    // 97% of it is 9,506 MiB: 8,148 of weights, under 100 of scratch, and 192 of cache for every 1,024 positions.
    assert_eq!(chosen(9800, REQUEST).unwrap(), (6144, ContextChoice::Shortened));
    assert_eq!(chosen(100, REQUEST).unwrap(), (8192, ContextChoice::Default));
    assert_eq!(chosen(9800, Request { context: Some(9000), ..REQUEST }).unwrap(), (9000, ContextChoice::Asked));
}

#[test]
fn a_second_card_that_would_hold_it_all_is_named_and_costs_no_context() {
    let plan =
        plan_on(&Shape::QWEN_14B, &[card(7066), DeviceInfo { index: 1, ..card(23_900) }], 14_000, REQUEST).unwrap();
    assert_eq!((plan.context, plan.overflow.unwrap().device_that_fits), (8192, Some(1)));
}

#[test]
fn what_is_said_to_fit_does() {
    let overflow = |mib, request| plan_on(&Shape::QWEN_14B, &[card(mib)], 14_000, request).unwrap().overflow;
    let short = overflow(9100, AT_4096).unwrap();
    let context = short.context_that_fits.unwrap();
    assert_eq!(overflow(9100, Request { context: Some(context), ..REQUEST }), None);
    assert_ne!(overflow(9100, Request { context: Some(context + 256), ..REQUEST }), None);
    assert!(short.q8_0_cache_fits && overflow(9100, Request { cache_type: CacheType::Q8_0, ..AT_4096 }).is_none());
    assert_eq!(overflow(9100 + short.missing_bytes * 100 / 97 / MIB + 1, AT_4096), None);

    let hopeless = overflow(7066, AT_4096).unwrap();
    assert_eq!((hopeless.context_that_fits, hopeless.q8_0_cache_fits), (None, false));
    assert!((5980..6080).contains(&(hopeless.weight_bytes_that_fit / MIB)), "{hopeless}");
}

#[test]
fn the_output_displaces_a_layer_or_two_but_not_its_own_size() {
    let on_gpu = |mib| {
        let plan = plan_on(&Shape::QWEN_14B, &[card(mib)], 14_000, AT_4096).unwrap();
        (plan.devices[0].layers.len(), plan.devices[0].output)
    };
    // Every layer takes 8,381 MiB with its cache and the scratch, and the output 609 more.
    assert_eq!([7066, 8650, 9150].map(on_gpu), [(39, false), (48, false), (47, true)]);
}

#[test]
fn overrides_are_obeyed_or_refused() {
    let on_4060 = |request| plan_on(&Shape::QWEN_14B, &[card(7066)], 14_000, request);
    assert_eq!(layers_on_gpus(&on_4060(Request { gpu_layers: Some(10), ..AT_4096 }).unwrap()), [10]);
    assert!(layers_on_gpus(&on_4060(Request { gpu_layers: Some(0), ..AT_4096 }).unwrap()).is_empty());
    let error = on_4060(Request { gpu_layers: Some(99), ..AT_4096 }).unwrap_err().to_string();
    assert!(error.contains("48 layers") && error.contains("it does with 39"), "{error}");
    let error = on_4060(Request { spill: false, ..AT_4096 }).unwrap_err().to_string();
    assert!(error.contains("may not spill") && error.contains("MiB short"), "{error}");
}

prop_compose! {
    /// Stages of very unequal sizes, which a greedy planner finds hardest.
    fn any_footprint(gpus: usize)(sizes in prop::collection::vec((1..60_u64, 0..20_u64, 0..30_u64), 2..9), tied: bool, fixed in 0..10_u64) -> Footprint {
        let stage = |&(weights, cache, scratch): &(u64, u64, u64)| StageBytes { checkpoint: 0, weights, cache, scratch: vec![scratch] };
        let stages = |input| [StageBytes { weights: input, ..StageBytes::default() }].into_iter().chain(sizes.iter().map(stage)).collect();
        Footprint {
            layers: (1..sizes.len()).map(|stage| stage..stage + 1).collect(),
            tied,
            gpus: vec![DeviceFootprint { stages: stages(sizes[sizes.len() - 1].0), fixed }; gpus],
            cpu: DeviceFootprint { stages: stages(0), fixed: 0 },
        }
    }
}

prop_compose! {
    /// Two cards and an integrated GPU, any of which may have no room.
    fn any_machine()(ram in 0..600_u64, dedicated in prop::array::uniform3(0..200_u64), shared in 0..300_u64) -> Machine {
        let gpu = |(index, dedicated)| {
            let (kind, shared) = if index == 2 { (Integrated, shared) } else { (Discrete, 0) };
            GpuMemory { name: String::new(), index, kind, dedicated, shared }
        };
        Machine { ram, gpus: dedicated.into_iter().enumerate().map(gpu).collect() }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_stage_is_placed_once_and_no_pool_is_exceeded(footprint in any_footprint(3), machine in any_machine()) {
        let Some(placement) = place(&footprint, &machine, None) else {
            prop_assert!(footprint.whole_on(Target::Cpu).total() > machine.ram);
            return Ok(());
        };
        let (mut placed, mut ram) = (Vec::new(), 0);
        for (target, gpu) in machine.gpus.iter().enumerate().map(|(index, gpu)| (Target::Gpu(index), Some(gpu))).chain([(Target::Cpu, None)]) {
            let stages = placement.stages_on(target);
            let device = gpu.map_or(&footprint.cpu, |gpu| &footprint.gpus[gpu.index]);
            let shares_table = footprint.tied && stages.contains(&0) && stages.contains(&footprint.output_stage());
            let sizes = || stages.iter().skip(shares_table.into()).map(|&stage| &device.stages[stage]);
            let scratch = sizes().flat_map(|stage| &stage.scratch).max().map_or(0, |largest| largest + device.fixed);
            let bytes = sizes().map(|stage| stage.weights + stage.cache).sum::<u64>() + scratch;
            prop_assert!(gpu.is_none_or(|gpu| bytes <= gpu.dedicated + gpu.shared));
            ram += bytes.saturating_sub(gpu.map_or(0, |gpu| gpu.dedicated));
            placed.extend(stages);
        }
        placed.sort_unstable();
        prop_assert_eq!(placed, (0..=footprint.output_stage()).collect::<Vec<_>>());
        prop_assert!(ram <= machine.ram);
    }

    #[test]
    fn more_memory_never_offloads_less(footprint in any_footprint(3), machine in any_machine(), pool in 0..5_usize, more in 1..100_u64) {
        let mut larger = machine.clone();
        *match pool {
            0..3 => &mut larger.gpus[pool].dedicated,
            3 => &mut larger.gpus[2].shared,
            _ => &mut larger.ram,
        } += more;
        let offloaded = |machine| place(&footprint, machine, None).map(|placement| placement.merit[0]);
        prop_assert!(offloaded(&larger) >= offloaded(&machine));
    }
}
