//! What must hold inside the engine for any header. The `gguf` fuzz target calls this.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::device::{DeviceInfo, DeviceKind, Heap, HostMemory};
pub use crate::gpu::lower::layout::bounds::any_shape;
use crate::gpu::lower::layout::bounds::{any, any_profile, assert_in_range};
use crate::plan::{self, Demands, DevicePlan, Machine};
use crate::program::Program;
use crate::runtime::footprint::footprint;
use crate::synthetic::{self, Shape};
use crate::{CacheType, Header, Result, families};

/// The names that [`small_shape`] takes.
pub fn kinds() -> Vec<&'static str> {
    [synthetic::KINDS, synthetic::POOLED_KINDS].concat()
}

pub fn small_shape(kind: &str) -> Shape {
    Shape::small(kind)
}

/// Takes `header` to a program, to its layout on a GPU and to a plan, on a machine that `seed` chooses. It fails where
/// the engine refuses the model, and panics where the engine is wrong.
pub fn check_header(header: &Header, seed: u64) -> Result<()> {
    let mut program = families::build(header)?;
    program.head = families::own_head(header, &program).unwrap_or_default();
    if let Ok(tower) = families::towers::build(header, header, &program, None) {
        assert_within_tensors(&tower.program, seed);
    }
    assert_within_tensors(&program, seed);
    check_plan(&program, &mut ChaCha8Rng::seed_from_u64(seed))
}

/// No matrix passes the end of its tensors, and no kernel the end of its buffers.
pub(crate) fn assert_within_tensors(program: &Program, seed: u64) {
    for matrix in program.all_stages().flat_map(|stage| stage.matrices()) {
        let matrix = matrix.rearranged.as_ref().map_or(matrix, |rearranged| &rearranged.stored);
        let end = matrix.selection.end(matrix.rows) * matrix.row_bytes();
        assert!(end as u64 <= matrix.tensor.bytes * (1 + matrix.further.len() as u64));
    }
    assert_in_range(program, seed);
}

pub(crate) fn check_plan(program: &Program, random: &mut ChaCha8Rng) -> Result<()> {
    let memory = |random: &mut ChaCha8Rng| any(random, &[13, 14, 16, 20, 64, 140, 1 << 10, 1 << 14, 1 << 24]) << 20;
    let gpus = Vec::from_iter((0..any(random, &[0, 1, 2, 3])).map(|index| {
        let (kind, free) = (any(random, &[DeviceKind::Discrete, DeviceKind::Integrated]), memory(random));
        let dedicated = if kind == DeviceKind::Discrete { free } else { any(random, &[0, free / 2]) };
        let heap = Heap { size: free, free, dedicated, device_local: true, mappable: false };
        DeviceInfo { index, ..DeviceInfo::example("GPU", kind, vec![heap]) }
    }));
    let profiles = Vec::from_iter(gpus.iter().map(|_| any_profile(random)));
    let ram = (128 << 20) + memory(random);
    let machine = Machine::new(HostMemory { total: ram, available: ram }, gpus.iter(), 0.03);
    let is_encoder = program.encoder.is_some();
    let demands = Demands {
        is_encoder,
        context: any(random, &[None, None, Some(1), Some(300), Some(1 << 22)])
            .filter(|&context| !is_encoder || context <= program.context),
        outgrows_context: any(random, &[false, true]),
        model_context: program.context,
        batch: any(random, &[1, 65, 512, 4096]),
        cache_type: any(random, &[CacheType::F16, CacheType::Q8_0]),
        gpu_layers: any(random, &[None, None, None, Some(0), Some(1), Some(999)]),
        cpu_expert_layers: any(random, &[0, 0, 1, 999]),
        spill: any(random, &[true, true, true, false]),
    };
    let plan = plan::plan(&|capacity| footprint(program, capacity, &profiles, None), &machine, &demands)?;
    let count = |of: fn(&DevicePlan) -> usize| plan.devices.iter().map(of).sum::<usize>();
    assert_eq!(count(|device| device.layers.len()), plan.layers, "{plan:?}");
    assert_eq!([count(|device| device.input.into()), count(|device| device.output.into())], [1, 1], "{plan:?}");
    assert!(plan.devices.iter().all(|device| device.bytes.total() <= device.room), "{plan:?}");
    assert!(plan.devices.iter().map(|device| device.in_ram).sum::<u64>() <= machine.ram, "{plan:?}");
    Ok(())
}

#[test]
fn small_models_of_every_kind_are_planned_soundly_on_any_machine() {
    for kind in kinds() {
        let file = small_shape(kind).build().unwrap();
        let planned = (0..20).filter(|&seed| check_header(file.header(), seed).is_ok()).count();
        assert!(planned > 0, "{kind}");
    }
}
