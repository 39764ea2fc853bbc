//! naga accepts every variant of every kernel, and each declares what its Rust description says. No GPU is needed.
//!
//! With `ONECOPY_TEST_SPIRV_VAL` naming Khronos's `spirv-val`, that must accept what naga makes of each, too.
//! With `ONECOPY_TEST_SAVE_WGSL` naming a folder, those that a browser can have are saved there for it to check.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{AddressSpace, Module, StorageAccess};
use onecopy_shaders::*;

/// naga can write invalid SPIR-V for valid WGSL, and a driver may do anything with that.
fn check_spirv(kernel: &Kernel, module: &Module, info: &ModuleInfo) {
    let amended = kernel.spirv();
    let Some(program) = std::env::var_os("ONECOPY_TEST_SPIRV_VAL") else { return };
    let options = spv::Options { lang_version: (1, 6), ..Default::default() };
    let words = amended.unwrap_or_else(|| spv::write_vec(module, info, &options, None).unwrap());
    let bytes = Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes));
    let mut command = Command::new(program);
    command.args(["--target-env", "vulkan1.3", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut validator = command.spawn().unwrap();
    validator.stdin.take().unwrap().write_all(&bytes).unwrap();
    let verdict = validator.wait_with_output().unwrap();
    assert!(verdict.status.success(), "{kernel:?}\n{}", String::from_utf8_lossy(&verdict.stderr));
}

/// Translates for Metal and Direct3D 12, in old and new versions of their languages. The old ones lack dot products.
fn check_msl_and_hlsl(kernel: &Kernel, module: &Module, info: &ModuleInfo, capabilities: Capabilities) {
    assert!((msl::supported_capabilities() & hlsl::supported_capabilities()).contains(capabilities), "{kernel:?}");
    // wgpu offers coherent buffers only from Metal 3.2 on.
    let versions = if capabilities.is_empty() { &[(2, 0), (3, 2)][..] } else { &[(3, 2)] };
    for &lang_version in versions {
        let options = msl::Options { lang_version, fake_missing_bindings: true, ..Default::default() };
        let written = msl::write_string(module, info, &options, &Default::default());
        let (_, names) = written.unwrap_or_else(|error| panic!("{kernel:?}\n{error}"));
        assert!(matches!(names.entry_point_names[..], [Ok(_)]), "{kernel:?}\n{:?}", names.entry_point_names);
    }
    for shader_model in [hlsl::ShaderModel::V5_1, hlsl::ShaderModel::V6_6] {
        let options = hlsl::Options { shader_model, ..Default::default() };
        let written = hlsl::Writer::new(String::new(), &options, &Default::default()).write(module, info, None);
        let names = written.unwrap_or_else(|error| panic!("{kernel:?}\n{error}")).entry_point_names;
        assert!(matches!(names[..], [Ok(_)]), "{kernel:?}\n{names:?}");
    }
}

fn save_for_a_browser(kernel: &Kernel, source: &str) {
    let Some(folder) = std::env::var_os("ONECOPY_TEST_SAVE_WGSL") else { return };
    let name = format!("{:016x}.wgsl", BuildHasherDefault::<DefaultHasher>::default().hash_one(source));
    std::fs::write(Path::new(&folder).join(name), format!("// {kernel}\n{source}")).unwrap();
}

/// Validates with the capabilities of a device that has no optional feature, unless the kernel is meant to need one.
/// Returns the workgroup memory that it declares.
fn check(kernel: Kernel) -> u32 {
    let source = kernel.source();
    let module = naga::front::wgsl::parse_str(&source);
    let module = module.unwrap_or_else(|error| panic!("{kernel:?}\n{}", error.emit_to_string(&source)));
    let mut capabilities = Capabilities::empty();
    if kernel.matrices().is_some() {
        capabilities |= Capabilities::COOPERATIVE_MATRIX | Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP;
    }
    if matches!(kernel, Kernel::Attention(Attention { coherent: true, .. })) {
        capabilities |= Capabilities::MEMORY_DECORATION_COHERENT;
    }
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{kernel:?}\n{}", error.emit_to_string(&source)));
    check_spirv(&kernel, &module, &info);
    // Cooperative kernels are only for Vulkan, which takes them as SPIR-V.
    if kernel.matrices().is_none() {
        check_msl_and_hlsl(&kernel, &module, &info, capabilities);
    }
    if capabilities.is_empty() {
        save_for_a_browser(&kernel, &source);
    }

    let mut shared_bytes = 0;
    for (_, variable) in module.global_variables.iter() {
        let declared = match variable.space {
            AddressSpace::WorkGroup => {
                shared_bytes += module.types[variable.ty].inner.size(module.to_ctx());
                continue;
            }
            AddressSpace::Private => continue,
            AddressSpace::Uniform => Binding::Uniform,
            AddressSpace::Storage { access } if access.contains(StorageAccess::STORE) => Binding::Write,
            _ => Binding::Read,
        };
        let place = variable.binding.expect("a buffer has a binding");
        let described = kernel.bind_groups()[place.group as usize][place.binding as usize];
        assert_eq!(declared, described, "{:?} in {kernel:?}", variable.name);
    }
    shared_bytes
}

/// The matrices of lavapipe, Intel, NVIDIA and AMD.
fn matrices() -> [Matrices; 4] {
    [(8, 8, 8), (8, 16, 16), (16, 16, 32), (16, 16, 64)].map(|(height, side, subgroup)| Matrices {
        height,
        side,
        subgroup,
        stages_words: subgroup == 32,
    })
}

/// Tilings of 64 tokens: with slices, with a staged input, and with both kinds of sums.
fn tilings() -> [Tiling; 4] {
    let [lavapipe, intel, nvidia, amd] = matrices();
    let plain = Tiling {
        matrices: amd,
        rows: 128,
        slices: 1,
        share_rows: 64,
        share_tokens: 32,
        stages_input: false,
        half_sums: false,
    };
    [
        Tiling { matrices: lavapipe, rows: 32, slices: 4, share_rows: 16, ..plain },
        Tiling { matrices: intel, rows: 64, share_rows: 16, ..plain },
        Tiling { matrices: nvidia, stages_input: true, half_sums: true, ..plain },
        plain,
    ]
}

fn norms() -> [Option<Norm>; 2] {
    [None, Some(Norm { gain_at: 0, epsilon: 1e-5.into() })]
}

fn matrix(format: &'static Decoder, bias_at: Option<u32>) -> PackedMatrix {
    PackedMatrix { format, at: 128, row_units: 512 / 64 / format.unit_spans, bias_at }
}

/// Each epilogue, with `format` beside another.
fn projections(format: &'static Decoder) -> [Projection; 3] {
    let (own, other) = (matrix(format, None), matrix(Decoder::named("q6_k").unwrap(), Some(64)));
    let part = |matrices, output_column| Part { matrices, rows: 70, output_column };
    [
        (Epilogue::Store, vec![part(vec![own], 0), part(vec![other], 70)]),
        (Epilogue::Accumulate, vec![part(vec![own], 0)]),
        (Epilogue::Gated(Activation::Silu), vec![part(vec![own, other], 0)]),
    ]
    .map(|(epilogue, parts)| Projection {
        columns: 512,
        tile_rows: 32,
        parts,
        epilogue,
        output_width: 140,
        experts: None,
        stages_codebooks: epilogue != Epilogue::Accumulate,
    })
}

#[test]
fn embed() {
    for format in Decoder::ALL {
        check(Kernel::Embed(Embed {
            table: matrix(format, None),
            columns: 512,
            tile_rows: 8,
            first_row: 32,
            rows: 70,
            scale: 2.0.into(),
        }));
    }
}

#[test]
fn matvec() {
    for projection in Decoder::ALL.iter().flat_map(projections) {
        for (norm, gather, tokens, lanes, slices, spans) in [
            (norms()[0], false, 1, 32, 8, 4),
            (norms()[1], false, 1, 64, 1, 2),
            (norms()[1], true, 8, 16, 4, 1),
            (norms()[1], false, 8, 128, 1, 1),
        ] {
            let (dot4, projection) = (projection.is_integer() && lanes <= 32, projection.clone());
            let matvec = MatVec { projection, norm, gather, tokens, lanes, slices, spans, dot4 };
            assert_eq!(matvec.shared_bytes(), check(Kernel::MatVec(matvec)));
        }
    }
}

#[test]
fn matmul() {
    for (turn, projection) in Decoder::ALL.iter().flat_map(projections).enumerate() {
        let matmul = |tier, tokens| check(Kernel::Matmul(Matmul { projection: projection.clone(), tier, tokens }));
        assert_eq!(projection.shared_bytes(), matmul(Tier::Portable { rows_per_lane: 2 }, 4));
        projection.is_integer().then(|| matmul(Tier::Int8 { rows_per_lane: 2 }, 4));
        let tiling = tilings()[turn % 4];
        assert_eq!(tiling.shared_bytes(64) + projection.shared_bytes(), matmul(Tier::Cooperative(tiling), 64));
    }
}

#[test]
fn prepare() {
    for operand in [Operand::F32, Operand::Int8, Operand::F16 { side: 8, top: 3 }, Operand::F16 { side: 16, top: 14 }] {
        let orders = [RowOrder::ByToken, RowOrder::ByExpert { choices_per_input: 3 }];
        for (norm, order) in norms().into_iter().flat_map(|norm| orders.map(|order| (norm, order))) {
            check(Kernel::Prepare(Prepare { columns: 96, norm, operand, order }));
        }
        let order = RowOrder::ByHead(Grouping { experts: 20, used: 20, tile: 16, is_by_head: true });
        check(Kernel::Prepare(Prepare { columns: 96, norm: None, operand, order }));
    }
}

#[test]
fn experts_and_every_epilogue() {
    use Activation::*;
    let gated = [Gelu, Sigmoid, ClampedSilu].map(|activation| (Epilogue::Gated(activation), 2));
    for (epilogue, matrices) in
        gated.into_iter().chain([(Epilogue::Softcap(30.0.into()), 1), (Epilogue::Gelu, 1), (Epilogue::TanhGelu, 1)])
    {
        let heads = (matrices == 1).then_some(20);
        let matrices = vec![matrix(Decoder::named("q4_k").unwrap(), Some(64)); matrices];
        let parts = vec![Part { matrices, rows: 96, output_column: 0 }];
        let experts = Some(ExpertStack { first: 4, count: 6, choices_per_input: 3, heads });
        let projection = Projection {
            columns: 512,
            tile_rows: 32,
            parts,
            epilogue,
            output_width: 96,
            experts,
            stages_codebooks: false,
        };
        for tier in
            [Tier::Portable { rows_per_lane: 1 }, Tier::Int8 { rows_per_lane: 1 }, Tier::Cooperative(tilings()[3])]
        {
            check(Kernel::Matmul(Matmul { projection: projection.clone(), tier, tokens: 32 }));
        }
        check(Kernel::MatVec(MatVec {
            projection,
            norm: norms()[1],
            gather: false,
            tokens: 1,
            lanes: 32,
            slices: 2,
            spans: 4,
            dot4: false,
        }));
    }
    for (is_sigmoid, normalizes, groups) in [(false, true, 1), (false, false, 8), (true, true, 8), (true, false, 1)] {
        let (scores, bias_at, factor) =
            (Columns { width: 1028, column: 4 }, is_sigmoid.then_some(0), is_sigmoid.then_some(2.5.into()));
        let (used_groups, scales_at) = (groups / 2 + 1, (groups == 1).then_some(256));
        check(Kernel::Route(Route {
            experts: 1024,
            used: 10,
            scores,
            is_sigmoid,
            bias_at,
            groups,
            used_groups,
            normalizes,
            factor,
            scales_at,
        }));
    }
    check(Kernel::Group(Grouping { experts: 1024, used: 10, tile: 16, is_by_head: false }));
}

#[test]
fn attention() {
    for (head_size, rope_dimensions, queries, threads) in [(32, 32, 1, 64), (96, 48, 7, 128), (512, 128, 16, 128)] {
        // Whether it has every option, and whether it fills its own cache.
        for (q8_0, half_split, rich, own) in [
            (false, false, true, true),
            (false, true, true, false),
            (true, false, false, true),
            (true, true, true, true),
            (false, false, false, true),
        ] {
            let (norm, is_latent) = (norms()[usize::from(rich)], !rich && rope_dimensions % 32 == 0);
            let inputs = HeadInputs {
                width: 64 * head_size,
                query: 0,
                key: own.then_some(28 * head_size),
                value: own.then_some(32 * head_size),
                gate: rich.then_some(36 * head_size),
                query_norm: norm,
                key_norm: norms()[usize::from(rich || is_latent)],
                value_norm: norm.map(|norm| norm.epsilon),
                rope_dimensions,
                rope_axes: if q8_0 { 3 } else { 1 },
                rope_magnitude: 1.25.into(),
                half_split,
                query_growth: rich.then_some((8192, 0.1.into())),
                score_cap: rich.then_some(50.0.into()),
                sinks_at: rich.then_some(64),
                latent: is_latent.then_some(Latent { key_width: 1024, rotating: Columns { width: 2048, column: 64 } }),
            };
            let heads = Heads {
                head_size,
                group: 7,
                kv_heads: 4,
                window: rich.then_some(13),
                is_bidirectional: q8_0,
                q8_0,
                inputs,
            };
            own.then(|| check(Kernel::Append(heads)));
            check(Kernel::Merge(Merge { heads, is_parallel: rich }));
            let scale = 0.125.into();
            for attention in [false, true].map(|coherent| Attention { heads, scale, coherent, queries, threads }) {
                assert_eq!(attention.shared_bytes(), check(Kernel::Attention(attention)));
            }
            let portable = TiledAttention { heads, scale, queries: 8, positions: threads, matrices: None };
            let matrices = Some(matrices()[usize::from(q8_0) * 2 + usize::from(half_split)]);
            for tiled in [portable, TiledAttention { queries: 32, positions: 64, matrices, ..portable }] {
                check(Kernel::Rotate(tiled.rotation()));
                assert_eq!(tiled.shared_bytes(), check(Kernel::TiledAttention(tiled)));
            }
        }
    }
}

#[test]
fn delta_net() {
    for (size, tiled, chunk, strips) in [(32, false, 8, 1), (128, true, 4, 1), (128, false, 4, 4)] {
        let net = DeltaNet {
            key_heads: 2,
            value_heads: 6,
            size,
            tiled,
            width: 16 * size + 16,
            mixed: 0,
            gate: 10 * size,
            alpha: 16 * size,
            beta: 16 * size + 8,
            taps_at: 64,
            decay_at: 32,
            alpha_bias_at: 48,
            norm: norms()[1].unwrap(),
            chunk,
            strips,
            kept_rows: 16,
        };
        check(Kernel::DeltaGate(net));
        assert!(net.shared_bytes() == check(Kernel::DeltaNet(net)) && net.shared_bytes() <= 16 << 10);
    }
}

#[test]
fn rowwise() {
    let at = Columns { width: 96, column: 0 };
    let terms = vec![
        Term::Row { buffer: 0, at },
        Term::Number { buffer: 1, at },
        Term::Mixture { buffer: 2, choices: 6, used: 3 },
        Term::Norm { of: 2, norm: norms()[1].unwrap() },
        Term::Gated { gate: 1, up: 3, activation: Activation::Sigmoid },
        Term::Sum { left: 0, right: 4 },
        Term::Scaled { of: 5, factor_at: 32 },
        Term::Clamped { of: 6, least_at: 48, most_at: 64 },
    ];
    check(Kernel::Rowwise(Rowwise {
        width: 96,
        to: Columns { width: 128, column: 32 },
        buffers: Rowwise::MAX_BUFFERS as u32,
        terms,
    }));
}

#[test]
fn probes() {
    check(Kernel::Halves);
    for task in [ProbeTask::Fill, ProbeTask::Read, ProbeTask::Multiply] {
        check(Kernel::Probe(Probe { task, tile_rows: 32 }));
    }
}

#[test]
fn sampling() {
    check(Kernel::Scan { vocabulary: 1000 });
    check(Kernel::Sample { vocabulary: 1000 });
    check(Kernel::Logprobs { vocabulary: 1000 });
}

/// The built-in function may flush a subnormal to zero.
#[test]
fn no_scale_is_unpacked_by_the_driver_alone() {
    let uses = sources().into_iter().flat_map(str::lines).filter(|line| line.contains("pack2x16float"));
    let others = ["(word | raised)", "(pair.x)", "(halves.x)"];
    assert_eq!(Vec::from_iter(uses.filter(|line| !others.iter().any(|known| line.contains(known)))), [""; 0]);
}
