//! Heap layouts are from vulkan.gpuinfo.org (CC BY 4.0); budgets and free RAM are plausible values.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::place::place;
use super::*;
use crate::device::DeviceKind::{self, Discrete, Integrated};
use crate::device::{DeviceInfo, Heap, HostMemory};
use crate::families;
use crate::gpu::Profile;
use crate::program::{CHECKPOINTS, StageBytes};
use crate::runtime::footprint::footprint;
use crate::synthetic::Shape;

const MIB: u64 = 1 << 20;
const DEMANDS: Demands = Demands {
    context: None,
    outgrows_context: false,
    model_context: 32_768,
    is_encoder: false,
    batch: 512,
    cache_type: CacheType::F16,
    gpu_layers: None,
    cpu_expert_layers: 0,
    spill: true,
};
const AT_4096: Demands = Demands { context: Some(4096), ..DEMANDS };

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

fn plan_on(shape: &Shape, gpus: &[DeviceInfo], free_ram: u64, demands: Demands) -> Result<Plan> {
    let program = families::build(shape.build()?.header())?;
    let profile = Profile::example();
    let machine = Machine::new(HostMemory { total: 16_000 * MIB, available: free_ram * MIB }, gpus.iter(), 0.03);
    plan(&|capacity| footprint(&program, capacity, &vec![profile; gpus.len()], None), &machine, &demands)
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
        ("780M, small shared heap", vec![carve_out(243, 7778)], 14_000, vec![42], 8900..9300),
        ("680M, RADV", vec![radv(5200, 10_400, 0)], 14_000, vec![48], 9330..9450),
        ("Strix Halo, RADV", vec![radv(42_863, 85_729, 85_729)], 2000, vec![48], 0..1),
        ("Iris Xe, ANV", vec![iris(10_600)], 14_000, vec![48], 9330..9450),
        ("Iris Xe, Windows", vec![iris(8034)], 14_000, vec![44], 8900..9300),
        ("7900 XTX", vec![card(23_900)], 1000, vec![48], 0..1),
        ("RTX 4060", vec![card(7066)], 14_000, vec![38], 2300..2600),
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
fn a_slow_second_gpu_is_used_only_for_what_the_cpu_cannot_take() {
    let program = families::build(Shape::QWEN_14B.build().unwrap().header()).unwrap();
    let sizer = |capacity| footprint(&program, capacity, &[Profile::example(); 2], None);
    for (is_slow, free_ram, demands, is_used) in [
        (false, 14_000, AT_4096, true),
        (true, 14_000, AT_4096, false),
        (true, 1000, AT_4096, true),
        (true, 14_000, Demands { spill: false, ..AT_4096 }, true),
        (true, 14_000, Demands { gpu_layers: Some(99), ..AT_4096 }, true),
    ] {
        let host = HostMemory { total: 16_000 * MIB, available: free_ram * MIB };
        let machine = Machine::new(host, [card(7066), card(4000)].iter(), 0.03);
        let plan = plan_without_slow_gpus(&sizer, machine, &demands, |_| is_slow).unwrap();
        assert_eq!((layers_on_gpus(&plan).len() == 2, plan.slower_than_cpu.is_empty()), (is_used, is_used));
        // The file has 8,566 MiB, of which a token reads neither the embedding's 418 nor the 3 in vectors.
        assert!((8144..8149).contains(&(plan.token_bytes.iter().sum::<u64>() / MIB)), "{:?}", plan.token_bytes);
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
fn the_default_context_is_the_models_or_what_fits_and_costs_the_gpu_no_layer() {
    let plan = |mib, demands| plan_on(&Shape::QWEN_14B, &[card(mib)], 14_000, demands).unwrap();
    let chosen =
        |mib, demands| Some(plan(mib, demands)).map(|plan| (plan.context, plan.reserved_context, plan.context_choice));
    assert_eq!(chosen(23_900, DEMANDS), Some((32_768, 1024, ContextChoice::ModelLimit)));
    assert_eq!(chosen(23_900, Demands { model_context: 512, ..DEMANDS }), Some((512, 512, ContextChoice::ModelLimit)));
    // 97% of it is 9,506 MiB: 8,148 of weights, under 100 of scratch, and 49 for every 256 positions, with one layer twice.
    assert_eq!(chosen(9800, DEMANDS), Some((6400, 1024, ContextChoice::Shortened)));
    // 97% of it is 13,580 MiB, and the embedding takes 418 more.
    assert_eq!(chosen(14_000, DEMANDS), Some((25_600, 1024, ContextChoice::Default)));
    let asked = Demands { context: Some(9000), ..DEMANDS };
    assert_eq!(chosen(9800, asked), Some((9000, 9000, ContextChoice::Asked)));
    assert_eq!(chosen(14_000, Demands { outgrows_context: true, ..asked }), Some((25_600, 9000, ContextChoice::Asked)));
    for mib in (3000..12_000).step_by(900) {
        let (grown, short) = (plan(mib, DEMANDS), plan(mib, AT_4096));
        assert!(layers_on_gpus(&grown) == layers_on_gpus(&short) && grown.context >= 4096, "{mib}: {grown:?}");
    }
}

#[test]
fn a_second_card_that_would_hold_it_all_is_named_and_costs_no_context() {
    let plan =
        plan_on(&Shape::QWEN_14B, &[card(7066), DeviceInfo { index: 1, ..card(23_900) }], 14_000, DEMANDS).unwrap();
    assert!(plan.context >= 8192 && plan.overflow.unwrap().device_that_fits == Some(1), "{plan:?}");
}

#[test]
fn what_is_said_to_fit_does() {
    let overflow = |mib, demands| plan_on(&Shape::QWEN_14B, &[card(mib)], 14_000, demands).unwrap().overflow;
    let short = overflow(9100, AT_4096).unwrap();
    let context = short.context_that_fits.unwrap();
    assert_eq!(overflow(9100, Demands { context: Some(context), ..DEMANDS }), None);
    assert_ne!(overflow(9100, Demands { context: Some(context + 256), ..DEMANDS }), None);
    assert!(short.q8_0_cache_fits && overflow(9100, Demands { cache_type: CacheType::Q8_0, ..AT_4096 }).is_none());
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
    // Every layer takes about 8,400 MiB with its cache and the scratch, and the output 609 more. A ring takes a layer's room.
    assert_eq!([7066, 8680, 9150].map(on_gpu), [(38, false), (48, false), (46, true)]);
}

#[test]
fn a_ring_is_small_whatever_the_model_and_gives_way_to_layers_that_were_asked_for() {
    let streaming = |shape, demands| plan_on(shape, &[card(7066)], 30_000, demands).unwrap().streaming;
    let [dense, mixture] = [&Shape::QWEN_14B, &Shape::QWEN_35B_A3B].map(|shape| streaming(shape, AT_4096).unwrap());
    // A window of 64 MiB, 48 of staging, and for attention 16 of pages and 3 to read them back.
    assert_eq!((dense.ring_bytes.div_ceil(MIB), dense.layer_tokens, dense.expert_tokens), (131, Some(16), None));
    // A token uses 8 of 256 experts.
    assert_eq!((mixture.ring_bytes.div_ceil(MIB), mixture.layer_tokens, mixture.expert_tokens), (113, None, Some(512)));
    assert_eq!(streaming(&Shape::QWEN_35B_A3B, Demands { batch: 256, ..AT_4096 }), None);
    for layers in [0, 39] {
        assert_eq!(streaming(&Shape::QWEN_14B, Demands { gpu_layers: Some(layers), ..AT_4096 }), None);
    }
}

#[test]
fn overrides_are_obeyed_or_refused() {
    let on_4060 = |demands| plan_on(&Shape::QWEN_14B, &[card(7066)], 14_000, demands);
    assert_eq!(layers_on_gpus(&on_4060(Demands { gpu_layers: Some(10), ..AT_4096 }).unwrap()), [10]);
    assert!(layers_on_gpus(&on_4060(Demands { gpu_layers: Some(0), ..AT_4096 }).unwrap()).is_empty());
    let error = on_4060(Demands { gpu_layers: Some(99), ..AT_4096 }).unwrap_err().to_string();
    assert!(error.contains("48 layers") && error.contains("it does with 39"), "{error}");
    let error = on_4060(Demands { spill: false, ..AT_4096 }).unwrap_err().to_string();
    assert!(error.contains("may not spill") && error.contains("MiB short"), "{error}");
}

/// Qwen3.5 35B-A3B in Q4_K_M: about 19,000 MiB of experts, 700 of attention and 400 of output.
#[test]
fn a_mixture_gives_up_its_experts_first() {
    let parts = |gpus: &[DeviceInfo]| {
        let plan = plan_on(&Shape::QWEN_35B_A3B, gpus, 30_000, AT_4096).unwrap();
        let working = plan.devices.into_iter().filter(DevicePlan::computes);
        working.map(|device| (device.layers, device.experts, device.output)).collect::<Vec<_>>()
    };
    assert_eq!(parts(&[card(23_900)]), [(0..40, 0..40, true)]);
    assert_eq!(parts(&[card(7066)]), [(0..40, 30..40, true), (0..0, 0..30, false)]);
    assert_eq!(
        parts(&[card(7066), gpu(Integrated, &[(8034, 0, true)])]),
        [(0..40, 30..40, true), (0..0, 14..30, false), (0..0, 0..14, false)]
    );
    assert_eq!(parts(&[card(1850)]), [(0..40, 0..0, true), (0..0, 0..40, false)]);
    let [(on_gpu, none, _), (on_cpu, experts, _)] = &parts(&[card(700)])[..] else { panic!("not two devices") };
    assert!(!on_cpu.is_empty() && on_cpu.end == on_gpu.start && none.is_empty() && *experts == (0..40));
}

#[test]
fn a_mixtures_overrides_are_obeyed_or_refused() {
    let on = |mib, ram, demands| {
        let plan = plan_on(&Shape::QWEN_35B_A3B, &[card(mib)], ram, demands).map_err(|error| error.to_string())?;
        Ok::<_, String>((plan.devices[0].layers.clone(), plan.devices[0].experts.clone()))
    };
    let asking = |gpu_layers, cpu_expert_layers| Demands { gpu_layers, cpu_expert_layers, ..AT_4096 };
    assert_eq!(on(7066, 30_000, asking(Some(10), 0)), Ok((30..40, 30..40)));
    assert_eq!(on(7066, 30_000, asking(Some(99), 35)), Ok((0..40, 35..40)));
    assert_eq!(on(23_900, 30_000, asking(None, 5)), Ok((0..40, 5..40)));
    assert_eq!(on(23_900, 30_000, asking(None, usize::MAX)), Ok((0..40, 0..0)));
    for (mib, ram, demands, says) in [
        (7066, 30_000, asking(Some(99), 0), ["with 40 layers on GPUs", "experts of 29 layers"]),
        (23_900, 8000, asking(None, 99), ["with the experts of 40 layers on the CPU at", "experts of 0 layers"]),
        (7066, 30_000, Demands { spill: false, ..AT_4096 }, ["experts may not spill", "MiB short"]),
        (23_900, 30_000, Demands { spill: false, ..asking(None, 1) }, ["may not spill", "experts were asked for"]),
    ] {
        let error = on(mib, ram, demands).unwrap_err();
        assert!(says.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn checkpoints_are_counted_in_ram_wherever_the_layers_are() {
    // 30 DeltaNet layers, each with 32 states of 128 by 128 and three earlier inputs of 8,192 channels, in f32,
    // and room for the inputs and rates of 16 guessed tokens.
    let expected = CHECKPOINTS as u64 * 30 * (32 * 128 * 128 + 3 * 8192 + 16 * (8192 + 4 * 32)) * 4;
    for gpus in [&[][..], &[card(700)], &[card(23_900)]] {
        let plan = plan_on(&Shape::QWEN_35B_A3B, gpus, 30_000, AT_4096).unwrap();
        let (ram, others) = plan.pools.split_last().unwrap();
        assert!(
            ram.checkpoint_bytes == expected && others.iter().all(|pool| pool.checkpoint_bytes == 0),
            "{:?}",
            plan.pools
        );
        // Less the headroom and the program's own.
        assert_eq!(ram.bytes.total() + ram.checkpoint_bytes + ram.free, (30_000 - 480 - 128) * MIB);
    }
    let short = plan_on(&Shape::QWEN_35B_A3B, &[card(23_900)], 480 + 128 + 220, AT_4096).unwrap();
    assert_eq!((short.checkpoints, short.pools[1].checkpoint_bytes), (Some(2), expected / 3 * 2));
}

/// Like Gemma 4 E2B, whose layers 15 to 34 read the caches of layers 13 and 14.
fn sharing() -> Shape {
    let sizes = Shape { layers: 35, width: 1536, hidden: 6144, heads: 8, kv_heads: 1, ..Shape::LLAMA_1B };
    Shape { family: "gemma4", period: 5, window: 512, layer_input: 256, shared_layers: 20, ..sizes }
}

#[test]
fn layers_that_share_caches_stay_together() {
    let on_gpu = |mib, gpu_layers| {
        let plan = plan_on(&sharing(), &[card(mib)], 14_000, Demands { gpu_layers, ..AT_4096 })?;
        Ok::<usize, Error>(layers_on_gpus(&plan).iter().sum())
    };
    let mut counts: Vec<_> = (1..=20).map(|step| on_gpu(step * 60, None).unwrap()).collect();
    counts.dedup();
    assert!(counts[0] == 0 && counts.len() > 3 && counts[1..].iter().all(|&count| count >= 22), "{counts:?}");
    assert_eq!([0, 22, 23].map(|asked| on_gpu(8000, Some(asked)).unwrap()), [0, 22, 23]);
    for asked in [1, 21] {
        let error = on_gpu(8000, Some(asked)).unwrap_err().to_string();
        assert!(error.contains("layers 13 to 34 share") && error.contains("ask for 0 or 22"), "{error}");
    }
}

#[test]
fn tables_stay_in_the_file_and_the_embedding_is_still_held_once() {
    let file = sharing().build().unwrap();
    let held = file.header().tensors().iter().filter(|tensor| !tensor.name.starts_with("per_layer_token_embd"));
    let plan = plan_on(&sharing(), &[card(8000)], 14_000, AT_4096).unwrap();
    let [gpu, cpu] = &plan.devices[..] else { panic!("{:?}", plan.devices) };
    assert!(cpu.input && !cpu.computes() && cpu.bytes.weights == 0 && plan.overflow.is_none());
    assert!(gpu.bytes.weights.abs_diff(held.map(|tensor| tensor.bytes).sum()) < MIB, "{gpu:?}");
}

prop_compose! {
    /// A stage's sizes, and the bytes that a token reads of it. They are very unequal, which a greedy planner finds
    /// hardest.
    fn any_stage()(weights in 1..60_u64, cache in 0..20_u64, scratch in 0..30_u64, checkpoint in 0..3_u64, share in 1..9_u64) -> (StageBytes, u64) {
        (StageBytes { weights, cache, checkpoint, page: None, scratch: vec![scratch] }, weights.div_ceil(share))
    }
}

prop_compose! {
    /// Each layer is two stages. It may have experts, and may read the cache of a layer up to three before it.
    fn any_footprint(gpus: usize)(
        layers in prop::collection::vec((any_stage(), any_stage(), any::<bool>(), 0..12_usize), 1..6),
        output in any_stage(),
        (tied, input_on_cpu, mixture) in any::<(bool, bool, bool)>(),
        fixed in 0..10_u64,
    ) -> Footprint {
        let sizes = layers.iter().flat_map(|(first, second, ..)| [first, second]).chain([&output]);
        let (sizes, token_bytes): (Vec<_>, Vec<_>) = sizes.cloned().unzip();
        let stages = |input| [StageBytes { weights: input, ..StageBytes::default() }].into_iter().chain(sizes.clone()).collect();
        let layers = layers.iter().enumerate().map(|(index, &(_, _, experts, reach))| Layer {
            stages: 2 * index + 1..2 * index + 3,
            experts: (mixture && experts).then_some(2 * index + 2),
            cache_owner: index.saturating_sub(reach.saturating_sub(8)),
        });
        Footprint {
            head: Vec::new(),
            layers: layers.collect(),
            token_bytes: [0].into_iter().chain(token_bytes).collect(),
            tied,
            input_on_cpu,
            gpus: vec![DeviceFootprint { stages: stages(output.0.weights), fixed }; gpus],
            cpu: DeviceFootprint { stages: stages(0), fixed: 0 },
            streamable: Default::default(),
        }
    }
}

prop_compose! {
    /// Two cards and an integrated GPU, any of which may have no room.
    fn any_machine()(ram in 0..600_u64, dedicated in prop::array::uniform3(0..200_u64), shared in 0..300_u64) -> Machine {
        let gpu = |(index, dedicated)| {
            let (kind, shared) = if index == 2 { (Integrated, shared) } else { (Discrete, 0) };
            GpuMemory { id: GpuId::default(), name: String::new(), index, kind, dedicated, shared }
        };
        Machine { ram, gpus: dedicated.into_iter().enumerate().map(gpu).collect() }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_stage_is_placed_once_and_no_pool_is_exceeded(footprint in any_footprint(3), machine in any_machine()) {
        let Some(placement) = place(&footprint, &machine, &DEMANDS) else {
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
        let offloaded = |machine| place(&footprint, machine, &DEMANDS).map(|placement| placement.merit[0]);
        prop_assert!(offloaded(&larger) >= offloaded(&machine));
    }

    #[test]
    fn what_belongs_together_is_and_what_was_asked_is_done(
        footprint in any_footprint(3),
        machine in any_machine(),
        gpu_layers in prop::option::of(0..7_usize),
        cpu_expert_layers in 0..4_usize,
    ) {
        let demands = Demands { gpu_layers, cpu_expert_layers, ..DEMANDS };
        let placement = refusal::check_gpu_layers(&footprint, &demands).ok().and_then(|()| place(&footprint, &machine, &demands));
        let Some(Placement { targets, .. }) = placement else { return Ok(()) };
        prop_assert!(!footprint.input_on_cpu || targets[0] == Target::Cpu);
        for (index, layer) in footprint.layers.iter().enumerate() {
            let (attention, rest) = (targets[layer.stages.start], targets[layer.stages.end - 1]);
            prop_assert_eq!(attention, targets[footprint.layers[layer.cache_owner].stages.start]);
            prop_assert!(gpu_layers.is_none_or(|asked| (attention != Target::Cpu) == (index + asked >= footprint.layers.len())));
            if layer.experts.is_some() && index < cpu_expert_layers {
                prop_assert_eq!(rest, Target::Cpu);
            } else if layer.experts.is_none() || gpu_layers.is_some() {
                prop_assert_eq!(rest, attention);
            }
        }
    }

    #[test]
    fn no_experts_are_on_a_better_device_than_anything_else(footprint in any_footprint(3), machine in any_machine()) {
        let Some(placement) = place(&footprint, &machine, &DEMANDS) else { return Ok(()) };
        let rank = |&stage: &usize| match placement.targets[stage] { Target::Gpu(index) => index, Target::Cpu => 3 };
        let (experts, others): (Vec<_>, Vec<_>) =
            (1..=footprint.output_stage()).partition(|&stage| footprint.layers.iter().any(|layer| layer.experts == Some(stage)));
        prop_assert!(experts.iter().map(rank).all(|experts| others.iter().map(rank).all(|other| other <= experts)));
    }
}
