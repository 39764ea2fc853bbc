//! The dispatches that run a lowered op, as plain data.

use onecopy_shaders::{DeltaNet, Embed, Grouping, Heads, Kernel, Merge, Operand, Prepare, Projection, RowOrder};

use super::choose;
use super::fused::{Attend, KeySource, Project, Routing, ScratchSlot};
use super::layout::LoweredOp;
use super::pack::ProjectionPiece;
use super::profile::Profile;
use super::splits::{MOST_UNSPLIT, Sharing};
use super::styles::{MatVecStyle, MatmulStyle, Styles};
use super::tiles::{self, Length};
use super::work::WorkKind;
use crate::program::{Arithmetic, Keeping, MATVEC_TILE};

/// Which kernels a step's tokens go through.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mode {
    /// A single token goes through mat-vec.
    One,
    /// Several tokens go through mat-vec, [`MATVEC_TILE`] at a time.
    Few,
    /// The tokens go through matmul.
    Many(Length),
}

impl Mode {
    pub const ALL: [Self; 5] =
        [Self::One, Self::Few, Self::Many(Length::Short), Self::Many(Length::Medium), Self::Many(Length::Long)];

    pub fn new(arithmetic: Arithmetic, rows: usize) -> Self {
        match (arithmetic, rows) {
            (Arithmetic::MatVec, ..=1) => Self::One,
            (Arithmetic::MatVec, _) => Self::Few,
            (Arithmetic::Matmul, _) => Self::Many(Length::of(rows)),
        }
    }

    /// The mode for this many tokens of one sequence.
    pub fn of(tokens: usize) -> Self {
        Self::new(Arithmetic::for_tokens(tokens), tokens)
    }

    pub fn is_matmul(self) -> bool {
        matches!(self, Self::Many(_))
    }
}

/// A buffer in a kernel's first bind group.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Pack { stage: usize, pack: usize },
    Scratch(ScratchSlot),
    Step,
    Tokens,
    Work(WorkKind),
    Draws,
    Recent,
    Sampled,
    Logprobs,
}

/// One dispatch, or one for each piece of its pool.
#[derive(Debug, Clone)]
pub struct Launch {
    pub kernel: Kernel,
    pub resources: Vec<Resource>,
    /// The stage whose pool of pages it binds.
    pub pool: Option<usize>,
    /// Present if the kernel's rows are the tokens' choices of experts, and not the tokens.
    pub grouping: Option<Grouping>,
}

impl Launch {
    fn new(kernel: Kernel, resources: impl IntoIterator<Item = Resource>) -> Self {
        Self { kernel, resources: resources.into_iter().collect(), pool: None, grouping: None }
    }

    /// A launch that binds a pack of weights, and then these scratch buffers.
    fn on(kernel: Kernel, stage: usize, pack: usize, slots: &[ScratchSlot]) -> Self {
        Self::new(
            kernel,
            [Resource::Pack { stage, pack }].into_iter().chain(slots.iter().copied().map(Resource::Scratch)),
        )
    }

    /// A launch that binds a pack of weights, its input, a work list, and then its outputs.
    fn listed(kernel: Kernel, stage: usize, pack: usize, work: WorkKind, slots: &[ScratchSlot]) -> Self {
        let mut launch = Self::on(kernel, stage, pack, slots);
        launch.resources.insert(2, Resource::Work(work));
        launch
    }

    /// The kind of work list that it takes, if any.
    pub fn work(&self) -> Option<WorkKind> {
        self.resources.iter().find_map(|resource| if let Resource::Work(kind) = *resource { Some(kind) } else { None })
    }
}

/// The launches for one lowered op of `stage`.
pub fn launches(lowered: &LoweredOp, stage: usize, mode: Mode, styles: Styles, profile: &Profile) -> Vec<Launch> {
    match *lowered {
        LoweredOp::Embed { ref table, owner, ref pieces } => {
            pieces.iter().map(|piece| embed(piece, table.scale, owner)).collect()
        }
        LoweredOp::Project { ref op, lender, ref pieces } => {
            let (stage, mut prepared) = (lender.unwrap_or(stage), None);
            let each = pieces.iter().map(|piece| project(op, piece, stage, mode, styles, profile, &mut prepared));
            each.flatten().collect()
        }
        LoweredOp::Attend { ref op, pack, heads, keeping } => {
            attend(op, (stage, pack), heads, keeping, mode, styles, profile)
        }
        LoweredOp::Recur { ref op, pack, kernel } => {
            // A workgroup takes a long run of tokens one by one, so idle compute units get a strip of each head.
            let is_split = mode > Mode::Many(Length::Short)
                && kernel.size == 128
                && 2 * kernel.value_heads <= profile.compute_units;
            let (kernel, slots) =
                (DeltaNet { strips: if is_split { 4 } else { 1 }, ..kernel }, [op.mixed.slot, op.output]);
            let recurrence = Launch::listed(Kernel::DeltaNet(kernel), stage, pack, WorkKind::Recurrence, &slots);
            let gate = is_split.then(|| Launch::on(Kernel::DeltaGate(kernel), stage, pack, &slots));
            [Launch { pool: Some(stage), ..recurrence }].into_iter().chain(gate).collect()
        }
        LoweredOp::Route { ref op, pack, kernel } => {
            let route = Launch::on(Kernel::Route(kernel), stage, pack, &[op.scores.slot, ScratchSlot::Choices]);
            [route].into_iter().chain(mode.is_matmul().then(|| group(op.routing, styles))).collect()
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

/// The launches that sample a token from each of the first rows of the logits, and if it `scores`, find log-probabilities.
pub fn sampling(vocabulary: u32, scores: bool) -> Vec<Launch> {
    use Resource::{Draws, Logprobs, Recent, Sampled, Scratch, Step};
    let shared = [Draws, Step, Scratch(ScratchSlot::Logits), Scratch(ScratchSlot::Chunks)];
    let launch = |kernel, own: &[Resource]| Launch::new(kernel, shared.iter().chain(own).copied());
    let mut launches = vec![
        launch(Kernel::Scan { vocabulary }, &[Recent]),
        launch(Kernel::Sample { vocabulary }, &[Scratch(ScratchSlot::Candidates), Sampled]),
    ];
    launches.extend(scores.then(|| launch(Kernel::Logprobs { vocabulary }, &[Sampled, Logprobs])));
    launches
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
    let routes = piece.projection.has_routes().then_some(if mode.is_matmul() {
        ScratchSlot::Groups
    } else {
        ScratchSlot::Choices
    });
    let multiply = |kernel, input| {
        let slots = [input, op.output].into_iter().chain(routes).map(Resource::Scratch);
        let resources = [Resource::Pack { stage, pack: piece.pack }, Resource::Step].into_iter().chain(slots);
        Launch { grouping, ..Launch::new(kernel, resources) }
    };
    let matvec = |style, profile: &Profile| {
        // A few tokens seldom share an expert, so each choice has workgroups of its own.
        let tokens = if mode == Mode::One || grouping.is_some() { 1 } else { MATVEC_TILE as u32 };
        vec![multiply(Kernel::MatVec(choose::matvec(op, piece, tokens, style, profile)), op.input)]
    };
    let Mode::Many(length) = mode else { return matvec(styles.matvec, profile) };
    let Some(kernel) = tiles::matmul(&piece.projection, length, styles.matmul, profile) else {
        // It rounds its input only in place of a matmul that does.
        return matvec(MatVecStyle::Sliced, &Profile { fast_dot4: styles.matmul == MatmulStyle::Int8, ..*profile });
    };
    let operand = kernel.operand();
    if op.reads_in_place(operand) {
        return vec![multiply(Kernel::Matmul(kernel), op.input)];
    }
    // Heads take turns by the kernel's own tiles.
    let by_head = grouping.filter(|own| own.is_by_head).map(|own| Grouping { tile: kernel.tokens, ..own });
    let grouping = by_head.or(grouping);
    let prepare = (prepared.replace(operand) != Some(operand)).then(|| {
        let order = match (by_head, routes.and(piece.projection.experts)) {
            (Some(heads), _) => RowOrder::ByHead(heads),
            (None, Some(stack)) => RowOrder::ByExpert { choices_per_input: stack.choices_per_input },
            (None, None) => RowOrder::ByToken,
        };
        let kernel = Prepare { columns: piece.projection.columns, norm: piece.norm, operand, order };
        let slots: Vec<_> = [op.input, ScratchSlot::Operand].into_iter().chain(routes).collect();
        Launch { grouping, ..Launch::on(Kernel::Prepare(kernel), stage, piece.pack, &slots) }
    });
    prepare.into_iter().chain([Launch { grouping, ..multiply(Kernel::Matmul(kernel), ScratchSlot::Operand) }]).collect()
}

/// Sequences of one token have a kernel of their own. A launch whose work list is empty is not dispatched.
fn attend(
    op: &Attend,
    (stage, pack): (usize, usize),
    heads: Heads,
    keeping: Keeping,
    mode: Mode,
    styles: Styles,
    profile: &Profile,
) -> Vec<Launch> {
    use ScratchSlot::{Operand, Partials};
    let (input, scale) = (op.query.slot, op.attention.scale);
    let owner = match op.keys {
        KeySource::Columns { .. } => stage,
        KeySource::CacheOf { stage } => stage,
    };
    let listed = |kernel, work, slots: &[_]| Launch::listed(kernel, stage, pack, work, slots);
    let in_pool = |launch| Launch { pool: Some(owner), ..launch };
    let merge = |sharing, is_parallel| {
        listed(Kernel::Merge(Merge { heads, is_parallel }), WorkKind::Merge(sharing), &[input, Partials, op.output])
    };

    let decode = choose::attention(heads, scale, profile);
    let (with_decode, sharing) = (!decode.appends(), Sharing::of_decode(&decode));
    let mut launches = Vec::new();
    if owner == stage && (with_decode || mode != Mode::One) {
        launches.push(in_pool(listed(
            Kernel::Append(heads),
            WorkKind::Tokens { keeping, with_decode },
            &[op.key_buffer().slot],
        )));
    }
    let work = WorkKind::Attention { keeping, sharing };
    let rotating = op.latent.map(|latent| latent.rotating.slot);
    let slots = Vec::from_iter([input, Partials, op.output].into_iter().chain(rotating));
    launches.push(in_pool(listed(Kernel::Attention(decode), work, &slots)));
    if heads.window.is_none_or(|window| window as usize > MOST_UNSPLIT) {
        launches.push(merge(sharing, true));
    }
    if mode != Mode::One {
        let tiled = tiles::attention(heads, scale, mode == Mode::Few, styles.attention, profile);
        let (sharing, work) = (Sharing::of_tiles(&tiled, profile), WorkKind::Tokens { keeping, with_decode: false });
        let mut rotate = listed(Kernel::Rotate(tiled.rotation()), work, &[input, Operand]);
        rotate.resources.extend([Resource::Step].into_iter().chain(rotating.map(Resource::Scratch)));
        let work = Resource::Work(WorkKind::Attention { keeping, sharing });
        let resources = [Resource::Scratch(Operand), Resource::Step, work, Resource::Scratch(Partials)];
        let attention = in_pool(Launch::new(Kernel::TiledAttention(tiled), resources));
        launches.extend([rotate, attention, merge(sharing, mode <= Mode::Many(Length::Short))]);
    }
    launches
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;
    use crate::gpu::lower::layout::StageLayout;
    use crate::gpu::lower::work::WorkLists;
    use crate::program::{Batch, CacheType, Capacity, MAX_SEQUENCES, Sequence};
    use crate::synthetic::Shape;

    fn all_launches(shape: &Shape, context: usize, mode: Mode, profile: &Profile) -> Vec<Launch> {
        let program = families::build(shape.build().unwrap().header()).unwrap();
        let capacity = Capacity::whole(context, 512.min(context), CacheType::F16);
        let mut all = Vec::new();
        for stage in 0..program.stages.len() {
            for lowered in StageLayout::new(&program, stage, true, capacity, profile).unwrap().ops {
                all.extend(launches(&lowered, stage, mode, Styles::by_rule(profile), profile));
            }
        }
        [all, sampling(shape.vocabulary, false)].concat()
    }

    /// The names of the kernels that decode and sample a token for sequences at `positions`, in order.
    fn decode_kernels(shape: &Shape, positions: &[usize], profile: &Profile) -> Vec<&'static str> {
        let sequences = positions.iter().map(|&at| Sequence::in_first_pages(at..at + 1, [Keeping::Everything]));
        let batch = Batch { sequences: sequences.collect(), arithmetic: Arithmetic::MatVec, uncut: None };
        let (rows, lists) = (batch.rows(), &mut WorkLists::new(&batch));
        let all = all_launches(shape, 8192, Mode::new(batch.arithmetic, rows), profile).into_iter();
        all.filter(|launch| launch.workload(rows, 8, lists).is_some()).map(|launch| launch.kernel.name()).collect()
    }

    #[test]
    fn no_kernel_depends_on_the_context() {
        for shape in crate::synthetic::KINDS.iter().map(|kind| Shape::small(kind)).chain([Shape::LLAMA_8B]) {
            for mode in Mode::ALL {
                let [short, others @ ..] = [12, 300, 8192, 1 << 20].map(|context| {
                    let all = all_launches(&shape, context, mode, &Profile::example());
                    Vec::from_iter(all.into_iter().map(|launch| launch.kernel))
                });
                assert!(others.iter().all(|kernels| *kernels == short), "{shape:?}");
            }
        }
    }

    #[test]
    fn many_sequences_take_the_dispatches_of_one() {
        let positions = Vec::from_iter((0..MAX_SEQUENCES).map(|index| index * 200));
        let [many, one] = [&positions[..], &[4096]].map(|at| decode_kernels(&Shape::LLAMA_1B, at, &Profile::example()));
        assert_eq!(many.len(), one.len());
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
            assert_eq!(decode_kernels(&shape, &[position], &profile), expected.concat(), "{shape:?} at {position}");
        }
    }
}
