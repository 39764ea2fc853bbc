use std::fmt;
use std::hash::{Hash, Hasher};

use serde::Serialize;

/// What kernels need to know about the format in `wgsl/quant/<name>.wgsl`.
#[derive(Serialize)]
pub struct Decoder {
    /// The format's name, in lower case.
    pub name: &'static str,
    /// What its values are before scaling.
    pub kind: DecoderKind,
    /// The spans of 64 weights in one packed unit.
    pub unit_spans: u32,
    /// The bytes in one packed unit.
    pub unit_bytes: u32,
    /// How many consecutive weights share a scale.
    pub scale_weights: u32,
    /// Whether a span has biases as well as scales.
    pub biased: bool,
    /// The signed byte whose weight is about zero.
    pub middle: u32,
    /// The words in its codebook, or 0 if it has none.
    pub codebook_words: u32,
    #[serde(skip)]
    pub(crate) source: &'static str,
}

// A name identifies a decoder, and spares comparing or printing its source.
impl PartialEq for Decoder {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Decoder {}

impl Hash for Decoder {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// What a decoder yields.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum DecoderKind {
    /// The weights themselves.
    Float,
    /// Bytes from 0 to 255, or from -128 to 127 for a kernel that needs them signed.
    Unsigned,
    /// Bytes from -128 to 127.
    Signed,
}

macro_rules! decoders {
    ($($name:literal, $kind:ident, $unit_spans:literal, $unit_bytes:literal, $scale_weights:literal, $biased:literal, $middle:literal, $codebook_words:literal;)*) => {
        &[$(Decoder {
            name: $name,
            kind: DecoderKind::$kind,
            unit_spans: $unit_spans,
            unit_bytes: $unit_bytes,
            scale_weights: $scale_weights,
            biased: $biased,
            middle: $middle,
            codebook_words: $codebook_words,
            source: include_str!(concat!("../wgsl/quant/", $name, ".wgsl")),
        }),*]
    };
}

impl Decoder {
    /// Every format that the kernels read.
    pub const ALL: &[Self] = decoders! {
        // name, kind, unit_spans, unit_bytes, scale_weights, biased, middle, codebook_words
        "f32",     Float,    1, 256, 32, false,  0,    0;
        "f16",     Float,    1, 128, 32, false,  0,    0;
        "bf16",    Float,    1, 128, 32, false,  0,    0;
        "q4_0",    Unsigned, 1,  36, 32, true,   8,    0;
        "q4_1",    Unsigned, 1,  40, 32, true,   8,    0;
        "q5_0",    Unsigned, 1,  44, 32, true,  16,    0;
        "q5_1",    Unsigned, 1,  48, 32, true,  16,    0;
        "q8_0",    Signed,   1,  68, 32, false,  0,    0;
        "q2_k",    Unsigned, 4,  84, 16, true,   2,    0;
        "q3_k",    Unsigned, 4, 110, 16, true,   4,    0;
        "q4_k",    Unsigned, 4, 144, 32, true,   8,    0;
        "q5_k",    Unsigned, 4, 176, 32, true,  16,    0;
        "q6_k",    Unsigned, 4, 210, 16, true,  32,    0;
        "iq4_nl",  Unsigned, 1,  36, 32, true,   0,    0;
        "iq4_xs",  Unsigned, 4, 136, 32, true,   0,    0;
        "mxfp4",   Unsigned, 1,  34, 32, true,  19,    0;
        "iq3_s",   Unsigned, 4, 110, 32, true,   8,  512;
        "iq3_xxs", Unsigned, 4,  98, 32, true,  64,  256;
        "iq2_s",   Unsigned, 4,  82, 16, true,  64, 1024;
        "iq2_xs",  Unsigned, 4,  74, 16, true,  64,  512;
        "iq2_xxs", Unsigned, 4,  66, 32, true,  64,  256;
        "iq1_m",   Unsigned, 4,  56, 16, true,   4, 2048;
        "iq1_s",   Unsigned, 4,  50, 32, true,   4, 2048;
    };

    /// The decoder of this format, in any letter case.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|decoder| decoder.name.eq_ignore_ascii_case(name))
    }
}
