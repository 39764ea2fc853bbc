//! What the host tells the kernels at each step. Tests compare these layouts with the WGSL's.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::program::MAX_LOGIT_ROWS;
use crate::sample::Draw;

/// The words that `logprobs.wgsl` has for each draw.
pub const LOGPROB_WORDS: usize = 2 * onecopy_shaders::LOGPROBS as usize;

/// `Step` in `common/step.wgsl`.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct StepUniform {
    pub output_rows: [u32; MAX_LOGIT_ROWS],
    pub outputs: u32,
    pub first_output: u32,
    pub tokens: u32,
}

/// `Draw` in `common/sampling.wgsl`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DrawRecord {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub log_min_p: f32,
    pub seed: [u32; 2],
    pub filters: u32,
    pub repeat_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub first_recent: u32,
    pub recent_count: u32,
    pub likeliest: u32,
    pub given: u32,
}

impl DrawRecord {
    /// `recent` is where the draw's recent tokens are among those of the whole batch.
    pub fn new(draw: &Draw, recent: Range<usize>, vocabulary: usize) -> Self {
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
            first_recent: recent.start as u32,
            recent_count: recent.len() as u32,
            likeliest: draw.scoring.map_or(0, |scoring| scoring.likeliest as u32),
            given: draw.scoring.and_then(|scoring| scoring.given).unwrap_or(u32::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::mem::offset_of;

    use wgpu::naga;

    use super::*;
    use crate::gpu::lower::work::{AttentionItem, MergeItem, RecurrenceItem, Rotation, TokenItem};

    /// Each member's name and offset in a WGSL struct, and its size.
    fn layout(name: &str) -> (Vec<(String, usize)>, usize) {
        let declared = |name: &str| {
            let mut files = onecopy_shaders::sources().into_iter();
            let from_there = files.find_map(|file| Some(&file[file.find(&format!("struct {name} {{"))?..])).unwrap();
            from_there.split_inclusive('}').next().unwrap()
        };
        let both = BTreeSet::from([name, "Rotation"].map(declared));
        let module = naga::front::wgsl::parse_str(&String::from_iter(both)).unwrap();
        let (_, found) = module.types.iter().find(|(_, kind)| kind.name.as_deref() == Some(name)).unwrap();
        let naga::TypeInner::Struct { members, span } = &found.inner else { panic!("{name} is no struct") };
        (members.iter().map(|member| (member.name.clone().unwrap(), member.offset as usize)).collect(), *span as usize)
    }

    macro_rules! layout {
        ($kind:ty: $($field:ident),*) => {
            (vec![$((stringify!($field).to_owned(), offset_of!($kind, $field))),*], size_of::<$kind>())
        };
    }

    #[test]
    fn rust_and_wgsl_lay_them_out_alike() {
        // A step is not in an array, so the padding at its end need not be sent.
        assert_eq!(layout("Step").0, layout!(StepUniform: output_rows, outputs, first_output, tokens).0);
        let draw = layout!(DrawRecord: temperature, top_k, top_p, log_min_p, seed, filters, repeat_penalty,
            presence_penalty, frequency_penalty, first_recent, recent_count, likeliest, given);
        assert_eq!(layout("Draw"), draw);
        assert_eq!(layout("Rotation"), layout!(Rotation: is_long, time, cell));
        assert_eq!(layout("TokenItem"), layout!(TokenItem: row, position, page, rotation));
        let item = layout!(AttentionItem: row, position, rotation, ahead, first_query, last_query, start, end,
            table, slot, splits);
        assert_eq!(layout("AttentionItem"), item);
        let stride = format!("let at = index * {}u;", size_of::<AttentionItem>() / 4);
        assert!(onecopy_shaders::sources().iter().any(|file| file.contains(&stride)));
        assert_eq!(layout("MergeItem"), layout!(MergeItem: row, first_slot, slots));
        let item = layout!(RecurrenceItem: first_row, tokens, source, unfolded, destination, is_guess);
        assert_eq!(layout("RecurrenceItem"), item);
    }
}
