//! The variants of the kernels, and which of them a device can run.

use serde::{Deserialize, Serialize};

use super::profile::Profile;
use crate::{Error, Result};

/// How mat-vec, the kernel of decoding, divides its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MatVecStyle {
    /// Several lanes share a row, in workgroups narrow enough to give every compute unit some.
    Sliced,
    /// The same, with twice the lanes on each row, and packed dot products where they are fast.
    Deep,
    /// A lane has a whole row: the least overhead, where there are rows enough.
    Whole,
}

/// The arithmetic of matmul, the kernel of prefill. A matrix that a style cannot take is done in `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MatmulStyle {
    /// Cooperative matrices: both factors are rounded to `f16`, and sums are `f32`.
    Cooperative,
    /// Packed dot products: activations are rounded to bytes, with a scale for every 32.
    Int8,
    /// `f32`, in register tiles of 16 tokens.
    Portable,
    /// `f32`, in tiles of 8 tokens, for devices with few registers.
    Narrow,
    /// As [`Self::Cooperative`], but each 64 products are summed in `f16`, which GeForce cards do twice as fast.
    Halves,
}

impl MatmulStyle {
    pub(in crate::gpu) fn is_cooperative(self) -> bool {
        matches!(self, Self::Cooperative | Self::Halves)
    }

    /// The tokens in a tile of an expert's matmul. An expert gets few, so this is no more than pays for decoding it.
    pub(in crate::gpu) fn expert_tile(self) -> u32 {
        match self {
            Self::Cooperative | Self::Halves => 32,
            Self::Int8 | Self::Portable => 16,
            Self::Narrow => 8,
        }
    }
}

/// The arithmetic of attention in prefill. Heads that are too large for a device's matrices are done in `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AttentionStyle {
    /// Cooperative matrices: queries and the softmax's weights are rounded to `f16`, and sums are `f32`.
    Cooperative,
    /// `f32`, in register tiles.
    #[default]
    Portable,
}

/// The kernels in use on one GPU.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelChoice {
    /// The GPU's name.
    pub device: String,
    /// The kernel for decode, and for a prompt of up to 8 tokens.
    pub matvec: MatVecStyle,
    /// The kernel for a longer prompt.
    pub matmul: MatmulStyle,
    /// The attention for a longer prompt.
    pub attention: AttentionStyle,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Styles {
    #[serde(with = "StoredMatVec")]
    pub matvec: MatVecStyle,
    #[serde(with = "StoredMatmul")]
    pub matmul: MatmulStyle,
    #[serde(default, with = "StoredAttention")]
    pub attention: AttentionStyle,
}

/// The styles as the tuning file has them. `Deserialize` on the public types would be a promise to read old names.
#[derive(Serialize, Deserialize)]
#[serde(remote = "MatVecStyle", rename_all = "snake_case")]
enum StoredMatVec {
    Sliced,
    Deep,
    Whole,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MatmulStyle", rename_all = "snake_case")]
enum StoredMatmul {
    Cooperative,
    Int8,
    Portable,
    Narrow,
    Halves,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "AttentionStyle", rename_all = "snake_case")]
enum StoredAttention {
    Cooperative,
    Portable,
}

impl Styles {
    /// The best choice that can be argued from the device's features alone.
    pub fn by_rule(profile: &Profile) -> Self {
        let (matvec, matmul) = match profile {
            // Its cooperative matrices and dot products are emulated.
            Profile { software: true, .. } => (MatVecStyle::Whole, MatmulStyle::Narrow),
            Profile { cooperative: Some(_), .. } => (MatVecStyle::Sliced, MatmulStyle::Cooperative),
            Profile { fast_dot4: true, .. } => (MatVecStyle::Sliced, MatmulStyle::Int8),
            _ => (MatVecStyle::Sliced, MatmulStyle::Portable),
        };
        Self::with_prefill(matvec, matmul)
    }

    /// The styles in which attention uses cooperative matrices just if `matmul` does.
    pub fn with_prefill(matvec: MatVecStyle, matmul: MatmulStyle) -> Self {
        let attention = if matmul.is_cooperative() { AttentionStyle::Cooperative } else { AttentionStyle::Portable };
        Self { matvec, matmul, attention }
    }

    /// These styles with `matmul` for all of prefill, or an error if the named `device` cannot run that.
    pub fn forcing(self, matmul: MatmulStyle, profile: &Profile, device: &str) -> Result<Self> {
        let styles = Self::with_prefill(self.matvec, matmul);
        if !styles.is_supported(profile) {
            return Err(Error::InvalidOption(format!("{device} has no cooperative matrices for that style")));
        }
        Ok(styles)
    }

    pub fn is_supported(&self, profile: &Profile) -> bool {
        let needs_matrices = self.matmul == MatmulStyle::Cooperative || self.attention == AttentionStyle::Cooperative;
        (profile.cooperative.is_some() || !needs_matrices) && (profile.half_sums || self.matmul != MatmulStyle::Halves)
    }

    /// The rule's choice with each style that the device can run: of mat-vec, of matmul and of attention. It comes first.
    pub fn supported(profile: &Profile) -> [Vec<Self>; 3] {
        use {MatVecStyle::*, MatmulStyle::*};
        let rule = Self::by_rule(profile);
        let matvecs = [Sliced, Deep, Whole].map(|matvec| Self { matvec, ..rule }).to_vec();
        let matmuls = [Cooperative, Halves, Int8, Portable, Narrow].map(|matmul| Self { matmul, ..rule }).to_vec();
        let attentions =
            [AttentionStyle::Cooperative, AttentionStyle::Portable].map(|attention| Self { attention, ..rule });
        [matvecs, matmuls, attentions.to_vec()].map(|mut styles| {
            styles.retain(|styles| styles.is_supported(profile));
            styles.sort_by_key(|&styles| styles != rule);
            styles
        })
    }

    /// The supported styles that could be the fastest. Emulated arithmetic cannot, nor can narrow tiles on hardware.
    pub fn worth_timing(profile: &Profile) -> [Vec<Self>; 3] {
        let [matvecs, mut matmuls, mut attentions] = Self::supported(profile);
        matmuls.retain(|styles| match styles.matmul {
            MatmulStyle::Cooperative | MatmulStyle::Halves => !profile.software,
            MatmulStyle::Int8 => profile.fast_dot4 && !profile.software,
            MatmulStyle::Portable => true,
            MatmulStyle::Narrow => profile.software,
        });
        attentions.retain(|styles| styles.attention == AttentionStyle::Portable || !profile.software);
        [matvecs, matmuls, attentions]
    }

    /// The matmul style that is not timed, but is checked and used if none of those that are timed is right.
    /// Narrow tiles need the fewest registers and the least code, so a driver that fails the others may manage them.
    pub fn last_resort(profile: &Profile) -> Option<Self> {
        (!profile.software).then(|| Self { matmul: MatmulStyle::Narrow, ..Self::by_rule(profile) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_tiles_are_timed_only_on_a_software_device() {
        use MatmulStyle::*;
        let matmuls = |[_, all, _]: [Vec<Styles>; 3]| Vec::from_iter(all.iter().map(|styles| styles.matmul));
        let (hardware, software) = (Profile::example(), Profile { software: true, ..Profile::example() });
        assert_eq!(matmuls(Styles::supported(&hardware)), [Int8, Portable, Narrow]);
        assert_eq!(matmuls(Styles::worth_timing(&hardware)), [Int8, Portable]);
        assert_eq!(matmuls(Styles::worth_timing(&software)), [Narrow, Portable]);
    }
}
