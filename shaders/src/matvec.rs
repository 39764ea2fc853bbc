//! The kernel of decode, and the steps that its inner loop is unrolled into.

use minijinja::{Value, context};

use crate::projection::Stream;
use crate::unroll::{Element, SpanRead, value};
use crate::{Norm, Projection};

/// Mat-vec converts half of a span to floats at a time, which is this many quads of four weights.
const HALF_QUADS: u32 = 8;

/// A projection of a few tokens.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct MatVec {
    /// The matrices that it multiplies by, and what becomes of the products.
    pub projection: Projection,
    /// The RMS norm that is applied to the input first.
    pub norm: Option<Norm>,
    /// Whether it reads the rows whose logits are wanted, and not the step's first rows.
    pub gather: bool,
    /// The tokens in a tile, up to 8, which share one pass over the weights. With 1, a step has just one tile.
    pub tokens: u32,
    /// The lanes of a workgroup that have a row each.
    pub lanes: u32,
    /// The lanes that share a row, each taking its own spans of it.
    pub slices: u32,
    /// The spans that a lane takes in one round, a power of two.
    pub spans: u32,
    /// Whether it multiplies with packed dot products, for which every format must dequantize to bytes.
    pub dot4: bool,
}

impl MatVec {
    /// The workgroups that cover all rows.
    pub fn groups(&self) -> u32 {
        self.projection.groups(self.lanes)
    }

    /// The workgroup memory that it declares.
    pub fn shared_bytes(&self) -> u32 {
        let (threads, spans) = (self.lanes * self.slices, self.slices * self.spans);
        let streams = self.projection.part_matrices();
        let span_bytes = if self.dot4 { 2 * (80 + 4) } else { 17 * 16 + 2 * 16 };
        self.tokens * (spans * span_bytes + threads * streams * 4) + self.projection.shared_bytes()
    }

    pub(crate) fn constants(&self) -> Value {
        let Self { gather, tokens, slices, spans, dot4, .. } = *self;
        let shared = self.projection.constants(self.lanes, 1, |streams| self.round(streams));
        let item_quads = if dot4 { HALF_QUADS } else { 4 };
        context! { gather, tokens, slices, spans, dot4, item_quads, signed_bytes => dot4, norm => value(self.norm), ..shared }
    }

    /// What a lane does in one round: the `reads` of all its spans, and then each of their `halves`.
    fn round(&self, streams: &[Stream]) -> Value {
        let reads = |span| Vec::from_iter(streams.iter().map(|stream| self.read(stream, span)));
        let spans = Vec::from_iter((0..self.spans).map(reads));
        let halves = (0..).zip(&spans).flat_map(|(span, reads)| [0, 1].map(|half| self.half(span, half, reads)));
        context! { reads => value(spans.concat()), halves => halves.collect::<Value>() }
    }

    /// Finds span `span` of the lane's `run`. Units past the row's end repeat its last one.
    fn read(&self, stream: &Stream, span: u32) -> SpanRead {
        let (matrix, unit_spans) = (stream.matrix, stream.matrix.format.unit_spans);
        let (unit, index) = if self.spans < unit_spans {
            let unit_runs = unit_spans / self.spans;
            (format!("run / {unit_runs}u"), format!("run % {unit_runs}u * SPANS + {span}u"))
        } else {
            (format!("run * {}u + {}u", self.spans / unit_spans, span / unit_spans), format!("{}u", span % unit_spans))
        };
        let (id, row) = (format!("{}_{span}", stream.index), "expert_row + row".to_owned());
        SpanRead {
            id,
            stream: stream.index,
            matrix,
            at: format!("{}u", matrix.at),
            row,
            unit: format!("min({unit}, {}u)", matrix.row_units - 1),
            index,
        }
    }

    /// The argument of the template's `multiply_half`. The first half of a span also `dequantizes` it.
    fn half(&self, span: u32, half: u32, reads: &[SpanRead]) -> Value {
        let quads = half * HALF_QUADS..(half + 1) * HALF_QUADS;
        let weights = reads.iter().flat_map(|read| quads.clone().map(move |quad| (read, quad))).map(|(read, quad)| {
            context! { name => weights(read, quad), read => value(read), quad => Value::from_object(Element(quad)) }
        });
        let tokens = Vec::from_iter(0..self.tokens);
        let bunches = tokens.chunks(if self.tokens <= 4 { 4 } else { 2 }).map(|bunch| {
            let is_present = if bunch[0] == 0 { "true".into() } else { format!("{}u < token_count()", bunch[0]) };
            let inputs = quads.clone().flat_map(|quad| bunch.iter().map(move |&token| input(token, quad, reads)));
            match self.dot4 {
                true => context! { is_present, tokens => bunch.iter().map(|&token| planes(token, reads)).collect::<Value>() },
                false => context! { is_present, inputs => inputs.collect::<Value>() },
            }
        });
        let dequantizes = value(if half == 0 { reads } else { &[] });
        context! { span, index => half, a => 2 * half, b => 2 * half + 1, dequantizes, weights => weights.collect::<Value>(), bunches => bunches.collect::<Value>() }
    }
}

/// The variable that holds one quad of a span as floats.
fn weights(read: &SpanRead, quad: u32) -> String {
    format!("w_{}_{}", read.stream, quad % HALF_QUADS)
}

/// The argument of the template's `multiply_quad`: one quad of a token's input, and its product with each stream.
fn input(token: u32, quad: u32, reads: &[SpanRead]) -> Value {
    let products = reads.iter().map(|read| {
        let format = read.matrix.format;
        let scale_quads = HALF_QUADS.min(format.scale_weights / 4);
        context! {
            dot => format!("dots[{token}][{}]", read.stream),
            sum => format!("sums[{token}][{}]", read.stream),
            span => format!("span_{}", read.id),
            weights => weights(read, quad),
            starts_scale => quad.is_multiple_of(scale_quads),
            ends_scale => (quad + 1).is_multiple_of(scale_quads),
            ends_bias => format.biased && quad % 4 == 3,
        }
    });
    let name = format!("x_{token}_{}", quad % HALF_QUADS);
    context! { name, token, quad, quarter => quad / 4, products => products.collect::<Value>() }
}

/// The argument of the template's `multiply_token`: a token, and where each stream's product goes.
fn planes(token: u32, reads: &[SpanRead]) -> Value {
    let product = |read: &SpanRead| {
        let (sum, span) = (format!("sums[{token}][{}]", read.stream), format!("span_{}", read.id));
        context! { sum, span, format => value(read.matrix.format) }
    };
    context! { index => token, products => reads.iter().map(product).collect::<Value>() }
}
