//! Lays out the ops that have a workgroup for each token.

use onecopy_shaders as kernels;

use super::{LayoutBuilder, LoweredOp, MAX_GRID};
use crate::Result;
use crate::gpu::lower::fused::{Formula, Route, ScratchSlot, Term};
use crate::gpu::lower::pack::Pack;
use crate::gpu::lower::styles::MatmulStyle;
use crate::program::Router;

impl LayoutBuilder<'_> {
    pub(super) fn route(&mut self, op: Route) -> Result<LoweredOp> {
        // Cooperative matrices have the most padding.
        let grouping = op.routing.grouping(MatmulStyle::Cooperative.expert_tile());
        let rows = grouping.rows(self.capacity.batch as u32) as usize;
        if rows > MAX_GRID {
            return Err(self.batch_too_large(format_args!("{} experts a token", grouping.used)));
        }
        self.reserve_rows(ScratchSlot::Choices, 2 * op.routing.used);
        self.reserve(ScratchSlot::Groups, 8 * rows);
        let mut pack = Pack::default();
        let [bias_at, scales_at] =
            [&op.choice_bias, &op.scales].map(|own| own.as_ref().map(|own| pack.push_vector(own)));
        let Router { is_sigmoid, normalizes, factor, groups, used_groups } = op.router;
        let kernel = kernels::Route {
            experts: grouping.experts,
            used: grouping.used,
            scores: op.scores.columns(),
            is_sigmoid,
            bias_at,
            groups: groups as u32,
            used_groups: used_groups as u32,
            normalizes,
            factor: (factor != 1.0).then_some(factor.into()),
            scales_at,
        };
        Ok(LoweredOp::Route { op, pack: self.add_pack(pack), kernel })
    }

    pub(super) fn formula(&mut self, op: Formula) -> LoweredOp {
        self.reserve_rows(op.output.slot, op.output.width);
        let (slots, mut pack) = (op.slots(), Pack::default());
        let buffer = |slot| slots.iter().position(|&known| known == slot).expect("it lists its slots") as u32;
        let term = |term: &Term| match *term {
            Term::Row(place) => kernels::Term::Row { buffer: buffer(place.slot), at: place.columns() },
            Term::Number(place) => kernels::Term::Number { buffer: buffer(place.slot), at: place.columns() },
            Term::Mixture { slot, used } => kernels::Term::Mixture {
                buffer: buffer(slot),
                choices: buffer(ScratchSlot::Choices),
                used: used as u32,
            },
            Term::Norm(of, ref norm) => kernels::Term::Norm { of: of as u32, norm: pack.push_norm(norm) },
            Term::Centred(of) => kernels::Term::Centred { of: of as u32 },
            Term::Vector(ref vector) => kernels::Term::Vector { at: pack.push_vector(vector) },
            Term::Sum(left, right) => kernels::Term::Sum { left: left as u32, right: right as u32 },
            Term::Gated { gate, up, activation } => {
                kernels::Term::Gated { gate: gate as u32, up: up as u32, activation }
            }
            Term::Clamped(of, ref limits) => {
                let [least_at, most_at] = limits.each_ref().map(|limit| pack.push_vector(limit));
                kernels::Term::Clamped { of: of as u32, least_at, most_at }
            }
            Term::Scaled(of, ref factor) => {
                kernels::Term::Scaled { of: of as u32, factor_at: pack.push_vector(factor) }
            }
        };
        let terms = op.terms.iter().map(term).collect();
        let kernel =
            kernels::Rowwise { width: op.width as u32, to: op.output.columns(), buffers: slots.len() as u32, terms };
        LoweredOp::Formula { op, pack: self.add_pack(pack), kernel }
    }
}
