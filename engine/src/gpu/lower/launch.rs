//! The dispatches that run a lowered op, as plain data.

use onecopy_shaders::{Embed, Grouping, Heads, Kernel, Operand, Prepare, Projection};

use super::choose::{self, Styles};
use super::fused::{Attend, KeySource, Project, Routing, ScratchSlot};
use super::layout::LoweredOp;
use super::pack::ProjectionPiece;
use super::profile::Profile;
use crate::program::MAX_MATVEC_TOKENS;

/// Which kernels a step's tokens go through.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mode {
    /// A single token goes through mat-vec.
    One,
    /// Up to [`MAX_MATVEC_TOKENS`] tokens go through mat-vec together.
    Few,
    /// More tokens go through matmul.
    Many,
}

impl Mode {
    pub fn of(tokens: usize) -> Self {
        match tokens {
            ..=1 => Self::One,
            2..=MAX_MATVEC_TOKENS => Self::Few,
            _ => Self::Many,
        }
    }
}

/// A buffer in a kernel's first bind group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Pack { stage: usize, pack: usize },
    Scratch(ScratchSlot),
    Step,
    Tokens,
    Sampler,
    Sampled,
}

/// Names one piece of a session's cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheAt {
    pub stage: usize,
    pub piece: usize,
}

/// One dispatch. If it has a `cache` piece, it is repeated for each sequence that it applies to.
#[derive(Debug, Clone)]
pub struct Launch {
    pub kernel: Kernel,
    pub resources: Vec<Resource>,
    pub cache: Option<CacheAt>,
    /// Present if the kernel's rows are the tokens' choices of experts, and not the tokens.
    pub grouping: Option<Grouping>,
}

impl Launch {
    fn new(kernel: Kernel, resources: impl IntoIterator<Item = Resource>) -> Self {
        Self { kernel, resources: resources.into_iter().collect(), cache: None, grouping: None }
    }

    /// A launch that binds a pack of weights, and then these scratch buffers.
    fn on(kernel: Kernel, stage: usize, pack: usize, slots: &[ScratchSlot]) -> Self {
        Self::new(
            kernel,
            [Resource::Pack { stage, pack }].into_iter().chain(slots.iter().copied().map(Resource::Scratch)),
        )
    }
}

/// The launches for one lowered op of `stage`.
pub fn launches(lowered: &LoweredOp, stage: usize, mode: Mode, styles: Styles, profile: &Profile) -> Vec<Launch> {
    match *lowered {
        LoweredOp::Embed { ref table, owner, ref pieces } => {
            pieces.iter().map(|piece| embed(piece, table.scale, owner)).collect()
        }
        LoweredOp::Project { ref op, ref pieces } => {
            let mut prepared = None;
            let each = pieces.iter().map(|piece| project(op, piece, stage, mode, styles, profile, &mut prepared));
            each.flatten().collect()
        }
        LoweredOp::Attend { ref op, pack, ref pieces } => {
            let each = pieces.iter().enumerate();
            each.flat_map(|(piece, heads)| attend(op, CacheAt { stage, piece }, pack, *heads, mode, profile)).collect()
        }
        LoweredOp::Recur { ref op, pack, kernel } => {
            let launch = Launch::on(Kernel::DeltaNet(kernel), stage, pack, &[op.mixed.slot, op.output]);
            vec![Launch { cache: Some(CacheAt { stage, piece: 0 }), ..launch }]
        }
        LoweredOp::Route { ref op, pack, kernel } => {
            let route = Launch::on(Kernel::Route(kernel), stage, pack, &[op.scores.slot, ScratchSlot::Choices]);
            [route].into_iter().chain((mode == Mode::Many).then(|| group(op.routing, styles))).collect()
        }
        LoweredOp::Formula { ref op, pack, ref kernel } => {
            vec![Launch::on(Kernel::Rowwise(kernel.clone()), stage, pack, &op.slots())]
        }
    }
}

/// The launch that sorts the tokens' choices by expert, for the matmuls of `styles`.
pub fn group(routing: Routing, styles: Styles) -> Launch {
    let resources = [Resource::Scratch(ScratchSlot::Choices), Resource::Step, Resource::Scratch(ScratchSlot::Groups)];
    Launch::new(Kernel::Group(routing.grouping(styles.matmul.expert_tile())), resources)
}

/// The launches that sample a token from the first row of the logits.
pub fn sampling(vocabulary: u32) -> Vec<Launch> {
    let shared = [Resource::Sampler, Resource::Scratch(ScratchSlot::Logits), Resource::Scratch(ScratchSlot::Chunks)];
    let own = [Resource::Scratch(ScratchSlot::Candidates), Resource::Sampled];
    vec![
        Launch::new(Kernel::Scan { vocabulary }, shared),
        Launch::new(Kernel::Sample { vocabulary }, shared.into_iter().chain(own)),
    ]
}

fn embed(piece: &ProjectionPiece, scale: f32, stage: usize) -> Launch {
    let part = &piece.projection.parts[0];
    let Projection { columns, tile_rows, .. } = piece.projection;
    let (table, first_row, rows) = (part.matrices[0], part.output_column, part.rows);
    Launch::new(
        Kernel::Embed(Embed { table, columns, tile_rows, first_row, rows, scale: scale.into() }),
        [Resource::Pack { stage, pack: piece.pack }, Resource::Tokens, Resource::Scratch(ScratchSlot::Residual)],
    )
}

/// The launches for one piece of a projection. `prepared` is the form in which an earlier piece has left the input.
fn project(
    op: &Project,
    piece: &ProjectionPiece,
    stage: usize,
    mode: Mode,
    styles: Styles,
    profile: &Profile,
    prepared: &mut Option<Operand>,
) -> Vec<Launch> {
    let grouping = op.routed.map(|routed| routed.routing.grouping(styles.matmul.expert_tile()));
    let routes = grouping.map(|_| if mode == Mode::Many { ScratchSlot::Groups } else { ScratchSlot::Choices });
    let multiply = |kernel, input| {
        let slots = [input, op.output].into_iter().chain(routes).map(Resource::Scratch);
        let resources = [Resource::Pack { stage, pack: piece.pack }, Resource::Step].into_iter().chain(slots);
        Launch { grouping, ..Launch::new(kernel, resources) }
    };
    if mode != Mode::Many {
        // A few tokens seldom share an expert, so each choice has workgroups of its own.
        let tokens = if mode == Mode::One || grouping.is_some() { 1 } else { MAX_MATVEC_TOKENS as u32 };
        let kernel = choose::matvec(op, piece, tokens, styles.matvec, profile);
        return vec![multiply(Kernel::MatVec(kernel), op.input)];
    }
    let kernel = choose::matmul(piece, styles.matmul, profile);
    let operand = kernel.operand();
    if op.reads_in_place(operand) {
        return vec![multiply(Kernel::Matmul(kernel), op.input)];
    }
    let prepare = (prepared.replace(operand) != Some(operand)).then(|| {
        let choices_per_input = piece.projection.experts.map(|stack| stack.choices_per_input);
        let kernel = Prepare { columns: piece.projection.columns, norm: piece.norm, operand, choices_per_input };
        let slots: Vec<_> = [op.input, ScratchSlot::Operand].into_iter().chain(routes).collect();
        Launch { grouping, ..Launch::on(Kernel::Prepare(kernel), stage, piece.pack, &slots) }
    });
    prepare.into_iter().chain([multiply(Kernel::Matmul(kernel), ScratchSlot::Operand)]).collect()
}

/// The launches for one piece's heads. `own` names the piece in this stage's cache, even if it reads another stage's.
fn attend(op: &Attend, own: CacheAt, pack: usize, heads: Heads, mode: Mode, profile: &Profile) -> Vec<Launch> {
    let cache = match op.keys {
        KeySource::Columns { .. } => own,
        KeySource::CacheOf { stage } => CacheAt { stage, ..own },
    };
    let slots = [op.query.slot, op.output, ScratchSlot::Partials];
    let launch =
        |kernel, slots: &[ScratchSlot]| Launch { cache: Some(cache), ..Launch::on(kernel, own.stage, pack, slots) };
    let attention =
        |decode| launch(Kernel::Attention(choose::attention(heads, op.attention.scale, decode, profile)), &slots);
    let mut launches = vec![attention(true)];
    // A short window is never split.
    launches.extend((heads.splits(heads.positions - 1, 1) > 1).then(|| launch(Kernel::Merge(heads), &slots)));
    if mode != Mode::One {
        launches.extend((cache == own).then(|| launch(Kernel::Append(heads), &slots[..1])));
        launches.push(attention(false));
    }
    launches
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;
    use crate::gpu::lower::layout::StageLayout;
    use crate::gpu::lower::workload::Extent;
    use crate::program::{CacheType, Capacity};
    use crate::synthetic::Shape;

    /// The names of the kernels that decode and sample one token at `position`, in order.
    fn decode_kernels(shape: &Shape, position: usize, profile: &Profile) -> Vec<&'static str> {
        let program = families::build(shape.build().unwrap().header()).unwrap();
        let capacity = Capacity { context: 8192, batch: 512, cache_type: CacheType::F16 };
        let mut all = Vec::new();
        for stage in 0..program.stages.len() {
            for lowered in StageLayout::new(&program, stage, true, capacity, profile).unwrap().ops {
                all.extend(launches(&lowered, stage, Mode::One, Styles::by_rule(profile), profile));
            }
        }
        all.extend(sampling(shape.vocabulary));
        let dispatched = all.iter().filter(|launch| launch.workload(Extent { tokens: 1, position }).is_some());
        dispatched.map(|launch| launch.kernel.name()).collect()
    }

    #[test]
    fn a_decoded_token_takes_five_dispatches_a_layer_and_four_more() {
        // Norms, RoPE, the KV cache's append, activations and residual additions are all fused into these.
        let [qkv, attention_output, gate_up, down, logits] = ["matvec"; 5];
        let shallow = [qkv, "attention", attention_output, gate_up, down];
        // Deep in a context, attention is split among workgroups, whose results are then merged.
        let deep = [qkv, "attention", "merge", attention_output, gate_up, down];
        // The 1B's embedding, which is its output matrix too, takes 205 MiB: two bindings of the smallest size.
        let (large, small) = (Profile::example(), Profile { max_binding: 128 << 20, ..Profile::example() });
        for (shape, position, profile, layer, embedding_bindings) in [
            (Shape::LLAMA_1B, 0, large, &shallow[..], 1),
            (Shape::LLAMA_1B, 0, small, &shallow, 2),
            (Shape::LLAMA_1B, 4096, large, &deep, 1),
            (Shape::QWEN_14B, 0, large, &shallow, 1),
        ] {
            let expected = [
                vec!["embed"; embedding_bindings],
                layer.repeat(shape.layers as usize),
                vec![logits; embedding_bindings],
                vec!["scan", "pick"],
            ];
            assert_eq!(decode_kernels(&shape, position, &profile), expected.concat(), "{shape:?} at {position}");
        }
    }
}
