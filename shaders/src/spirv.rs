//! Compiles a kernel that uses cooperative matrices to SPIR-V, and adds what WGSL cannot say.
//!
//! - Matrices need the Vulkan memory model, in which a barrier orders only accesses that are marked as shared between
//!   lanes, and only if it makes them available and visible. naga marks nothing.
//! - Intel's matrices have 8 rows and 16 columns, and WGSL has only squares.
//! - WGSL cannot convert a matrix. A call of a function from one matrix to another stands for the conversion.
//! - WGSL loads a matrix of halves only from an array of halves, which a driver may store a half at a time.

use std::collections::{HashMap, HashSet};

use naga::back::spv::{self, ZeroInitializeWorkgroupMemoryMode};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use spirv::{CooperativeMatrixUse, MemoryAccess, MemorySemantics, Op, StorageClass};

use crate::Matrices;

/// The words before the first instruction, and the one of them that is above every id.
const HEADER: usize = 5;
const BOUND: usize = 3;

/// The SPIR-V 1.6 for `source`, with no bounds checks, no loop counters and no zeroing of workgroup memory.
pub fn compile(source: &str, entry_point: &str, matrices: Matrices) -> Vec<u32> {
    let faulty = |error: String| -> ! { panic!("a kernel's file is faulty: {error}") };
    let mut module = naga::front::wgsl::parse_str(source).unwrap_or_else(|error| faulty(error.emit_to_string(source)));
    module.entry_points[0].name = entry_point.into();
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.unwrap_or_else(|error| faulty(error.emit_to_string(source)));
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None).unwrap_or_else(|error| faulty(error.to_string()));
    amend(&if matrices.stages_words { halves_as_words(&words) } else { words }, matrices.height)
}

/// Each instruction's opcode and operands.
fn instructions(module: &[u32]) -> impl Iterator<Item = (Op, &[u32])> {
    let mut rest = &module[HEADER..];
    std::iter::from_fn(move || {
        let words = rest.split_off(..(rest.first()? >> 16) as usize)?;
        Some((Op::from_u32(words[0] & 0xffff).expect("naga writes known opcodes"), &words[1..]))
    })
}

fn write(module: &mut Vec<u32>, op: Op, operands: &[u32]) {
    module.push((operands.len() as u32 + 1) << 16 | op as u32);
    module.extend(operands);
}

/// Makes each `vec4<f16>` in workgroup memory a `vec2<u32>`, which a matrix loads just as well. The kernels store them
/// whole, and only matrices read them.
fn halves_as_words(module: &[u32]) -> Vec<u32> {
    let id_of = |wanted: Op, rest: &[u32]| {
        instructions(module).find_map(|(op, operands)| (op == wanted && operands[1..] == *rest).then(|| operands[0]))
    };
    let unsigned = id_of(Op::TypeInt, &[32, 0]).expect("every kernel has a u32");
    let quad = id_of(Op::TypeFloat, &[16]).and_then(|half| id_of(Op::TypeVector, &[half, 4]));
    let mut fresh_ids = module[BOUND]..;
    let mut fresh_id = || fresh_ids.next().expect("the range has no end");
    let words = id_of(Op::TypeVector, &[unsigned, 2]).unwrap_or_else(&mut fresh_id);

    // `packed` gives the type that takes the place of a quad or an array of them, and `pointers` has all that point to one.
    let (mut packed, mut pointers) = (HashMap::<u32, u32>::from_iter(quad.zip(Some(words))), HashSet::new());
    let mut amended = module[..HEADER].to_vec();
    for (op, operands) in instructions(module) {
        let mut operands = operands.to_vec();
        match (op, &mut operands[..]) {
            // It is declared below, ahead of every use.
            (Op::TypeVector, &mut [id, ..]) if id == words => continue,
            (Op::TypeArray, &mut [id, element, length]) if Some(element) == quad => {
                write(&mut amended, op, &[*packed.entry(id).or_insert_with(&mut fresh_id), words, length]);
            }
            (Op::TypePointer, [id, class, kind])
                if *class == StorageClass::Workgroup as u32 && packed.contains_key(kind) =>
            {
                pointers.insert(*id);
                *kind = packed[kind];
            }
            (Op::AccessChain, &mut [kind, id, ..]) if pointers.contains(&kind) => _ = pointers.insert(id),
            (Op::Store, [pointer, value]) if pointers.contains(pointer) => {
                let halves = std::mem::replace(value, fresh_id());
                write(&mut amended, Op::Bitcast, &[words, *value, halves]);
            }
            _ => {}
        }
        write(&mut amended, op, &operands);
        if op == Op::TypeInt && operands[0] == unsigned {
            write(&mut amended, Op::TypeVector, &[words, unsigned, 2]);
        }
    }
    amended[BOUND] = fresh_id();
    amended
}

fn amend(module: &[u32], height: u32) -> Vec<u32> {
    let mut amended = module[..HEADER].to_vec();
    let (height_id, semantics_id) = (module[BOUND], module[BOUND] + 1);
    amended[BOUND] += 2;
    let semantics = MemorySemantics::ACQUIRE_RELEASE
        | MemorySemantics::WORKGROUP_MEMORY
        | MemorySemantics::MAKE_AVAILABLE
        | MemorySemantics::MAKE_VISIBLE;

    // `shared` has the ids of pointers to workgroup memory, and of their types.
    let (mut shared, mut matrix_types, mut constants) = (HashSet::new(), HashSet::new(), HashMap::new());
    for (mut op, operands) in instructions(module) {
        let mut operands = operands.to_vec();
        match (op, &mut operands[..]) {
            (Op::TypePointer, &mut [id, class, _]) if class == StorageClass::Workgroup as u32 => _ = shared.insert(id),
            (Op::Variable | Op::AccessChain, &mut [kind, id, ..]) if shared.contains(&kind) => _ = shared.insert(id),
            (Op::Constant, &mut [_, id, value]) => _ = constants.insert(id, value),
            (Op::TypeCooperativeMatrixKHR, [id, _, _, rows, _, role]) => {
                matrix_types.insert(*id);
                if constants[role] != CooperativeMatrixUse::MatrixBKHR as u32 {
                    *rows = height_id;
                }
            }
            (Op::FunctionCall, &mut [kind, id, _, matrix]) if matrix_types.contains(&kind) => {
                (op, operands) = (Op::FConvert, vec![kind, id, matrix]);
            }
            // The kernels' only barrier is `workgroupBarrier`.
            (Op::ControlBarrier, [_, _, old]) => *old = semantics_id,
            (Op::Load, [_, _, pointer])
            | (Op::Store, [pointer, _])
            | (Op::CooperativeMatrixLoadKHR, [_, _, pointer, _, _])
            | (Op::CooperativeMatrixStoreKHR, [pointer, _, _, _])
                if shared.contains(pointer) =>
            {
                operands.push(MemoryAccess::NON_PRIVATE_POINTER.bits());
            }
            _ => {}
        }
        write(&mut amended, op, &operands);
        if let (Op::TypeInt, &[unsigned, 32, 0]) = (op, &operands[..]) {
            write(&mut amended, Op::Constant, &[unsigned, height_id, height]);
            write(&mut amended, Op::Constant, &[unsigned, semantics_id, semantics.bits()]);
        }
    }
    amended
}

#[cfg(test)]
mod tests {
    use super::*;

    const MATRICES: Matrices = Matrices { height: 16, side: 16, subgroup: 32, stages_words: true };
    const SOURCE: &str = "
        enable f16;
        enable wgpu_cooperative_matrix;
        @group(0) @binding(0) var<storage, read_write> buffer: array<f16>;
        var<workgroup> halves: array<vec4<f16>, 64>;
        var<workgroup> floats: array<f32, 256>;
        fn widened(sums: coop_mat16x16<f16, C>) -> coop_mat16x16<f32, C> { return coop_mat16x16<f32, C>(); }
        @compute @workgroup_size(64)
        fn main(@builtin(local_invocation_index) local: u32) {
            halves[local] = vec4(buffer[local]);
            workgroupBarrier();
            let left = coopLoad<coop_mat16x16<f16, A>>(&halves[0], 4u);
            let right = coopLoad<coop_mat16x16<f16, B>>(&buffer[0], 16u);
            coopStore(widened(coopMultiplyAdd(left, right, coop_mat16x16<f16, C>())), &floats[0], 16u);
            workgroupBarrier();
            buffer[local] = f16(floats[local]);
        }";

    fn all(module: &[u32], wanted: Op) -> Vec<&[u32]> {
        instructions(module).filter(|(op, _)| *op == wanted).map(|(_, operands)| operands).collect()
    }

    fn constant(module: &[u32], id: u32) -> u32 {
        all(module, Op::Constant).into_iter().find(|operands| operands[1] == id).unwrap()[2]
    }

    /// The numbers are those of the SPIR-V specification.
    #[test]
    fn barriers_order_all_of_workgroup_memory_and_nothing_else() {
        let module = &compile(SOURCE, "main", MATRICES);
        let marks = |op, at: usize| Vec::from_iter(all(module, op).iter().map(|operands| operands.get(at).copied()));
        // The first load is of the lane's index.
        assert_eq!(marks(Op::Load, 3), [None, None, Some(0x20)]);
        assert_eq!(marks(Op::Store, 2), [Some(0x20), None]);
        assert_eq!(marks(Op::CooperativeMatrixLoadKHR, 5), [Some(0x20), None]);
        assert_eq!(marks(Op::CooperativeMatrixStoreKHR, 4), [Some(0x20)]);
        let semantics = all(module, Op::ControlBarrier).into_iter().map(|operands| constant(module, operands[2]));
        assert_eq!(Vec::from_iter(semantics), [0x8 | 0x100 | 0x2000 | 0x4000; 2]);
    }

    #[test]
    fn halves_are_stored_to_workgroup_memory_as_words() {
        for (stages_words, scalar, components) in [(false, Op::TypeFloat, 4), (true, Op::TypeInt, 2)] {
            let module = &compile(SOURCE, "main", Matrices { stages_words, ..MATRICES });
            let find = |op, at: usize, id| all(module, op).into_iter().find(|operands| operands[at] == id);
            let pointer = find(Op::AccessChain, 1, all(module, Op::Store)[0][0]).unwrap();
            let vector = find(Op::TypeVector, 0, find(Op::TypePointer, 0, pointer[0]).unwrap()[2]).unwrap();
            assert!(find(scalar, 0, vector[1]).is_some() && vector[2] == components);
        }
    }

    #[test]
    fn only_the_right_factor_stays_square_and_the_call_becomes_a_conversion() {
        let module = &compile(SOURCE, "main", Matrices { height: 8, ..MATRICES });
        let shape = |operands: &[u32]| [5, 3, 4].map(|at| constant(module, operands[at]));
        let mut shapes = Vec::from_iter(all(module, Op::TypeCooperativeMatrixKHR).into_iter().map(shape));
        shapes.sort_unstable();
        assert_eq!(shapes, [[0, 8, 16], [1, 16, 16], [2, 8, 16], [2, 8, 16]]);
        assert_eq!([Op::FunctionCall, Op::FConvert].map(|op| all(module, op).len()), [0, 2]);
    }
}
