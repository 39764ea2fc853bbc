//! What the host tells the kernels at each step. Tests compare these layouts with the WGSL's.

use bytemuck::{Pod, Zeroable};

use crate::program::MAX_LOGIT_ROWS;
use crate::sample::Draw;

/// `Step` in `common/step.wgsl`.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StepUniform {
    pub output_rows: [u32; MAX_LOGIT_ROWS],
    pub outputs: u32,
    pub tokens: u32,
}

/// `Sequence` in `common/sequence.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SequenceUniform {
    pub first_row: u32,
    pub tokens: u32,
    pub position: u32,
    pub bank: u32,
    pub is_long: u32,
}

/// `Sampler` in `common/sampling.wgsl`, up to the recent tokens that follow it.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SamplerHeader {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub log_min_p: f32,
    pub seed: [u32; 2],
    pub filters: u32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub recent_count: u32,
}

impl SamplerHeader {
    /// The header for one draw. `unseen` counts recent tokens that only the device knows yet.
    pub fn new(draw: &Draw<'_>, unseen: usize, vocabulary: usize) -> Self {
        let rules = draw.rules;
        Self {
            temperature: rules.temperature,
            top_k: rules.kept_by_top_k(vocabulary) as u32,
            top_p: rules.top_p,
            log_min_p: rules.log_min_p(),
            seed: draw.noise,
            filters: rules.filters(vocabulary).into(),
            repeat_penalty: rules.repeat_penalty,
            presence_penalty: rules.presence_penalty,
            frequency_penalty: rules.frequency_penalty,
            recent_count: (draw.recent.len() + unseen) as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use onecopy_shaders::Kernel;
    use wgpu::naga;

    use super::*;

    /// Each member's name and offset.
    fn members(source: &str, name: &str) -> Vec<(String, usize)> {
        let module = naga::front::wgsl::parse_str(source).unwrap();
        let (_, found) = module.types.iter().find(|(_, kind)| kind.name.as_deref() == Some(name)).unwrap();
        let naga::TypeInner::Struct { members, .. } = &found.inner else { panic!("{name} is no struct") };
        members.iter().map(|member| (member.name.clone().unwrap(), member.offset as usize)).collect()
    }

    fn declaration(name: &str) -> &'static str {
        let file = onecopy_shaders::sources()
            .into_iter()
            .find_map(|file| Some(&file[file.find(&format!("struct {name} {{"))?..]));
        file.unwrap().split_inclusive('}').next().unwrap()
    }

    macro_rules! offsets {
        ($kind:ty: $($field:ident),*) => { vec![$((stringify!($field).to_owned(), offset_of!($kind, $field))),*] };
    }

    #[test]
    fn rust_and_wgsl_lay_them_out_alike() {
        assert_eq!(members(declaration("Step"), "Step"), offsets!(StepUniform: output_rows, outputs, tokens));
        assert_eq!(
            members(declaration("Sequence"), "Sequence"),
            offsets!(SequenceUniform: first_row, tokens, position, bank, is_long)
        );
        let mut sampler = offsets!(SamplerHeader: temperature, top_k, top_p, log_min_p, seed, filters, repeat_penalty,
            presence_penalty, frequency_penalty, recent_count);
        sampler.push(("recent".into(), size_of::<SamplerHeader>()));
        assert_eq!(members(&Kernel::Scan { vocabulary: 9 }.source(), "Sampler"), sampler);
    }
}
