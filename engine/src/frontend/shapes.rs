//! The published models whose shapes `bench` and `plan` take by name.

use std::fmt;
use std::str::FromStr;

use crate::synthetic::Shape;
use crate::{Format, Gguf, Header, Options, Result};

/// Smallest first.
pub const SHAPES: [(&str, Shape); 7] = [
    ("1b", Shape::LLAMA_1B),
    ("7b", Shape::LLAMA_2_7B),
    ("8b", Shape::LLAMA_8B),
    ("14b", Shape::QWEN_14B),
    ("32b", Shape::QWEN_32B),
    ("35b-a3b", Shape::QWEN_35B_A3B),
    ("70b", Shape::LLAMA_70B),
];
/// The contexts of the published files, where they are not a random model's. Only a plan heeds them, so that any depth can be timed.
const CONTEXTS: [(&str, u32); 4] = [("7b", 4096), ("14b", 32_768), ("32b", 32_768), ("35b-a3b", 262_144)];
/// The model of llama.cpp's public scoreboard.
const REFERENCE: &str = "7b";
const MIX: &str = "Q4_K_M";

/// llama.cpp's mix Q4_K_M, or else one format for every matrix.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Quant(Option<Format>);

impl FromStr for Quant {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = [None].into_iter().chain(Format::ALL.iter().copied().map(Some)).map(Self);
        let found = all.clone().find(|quant| quant.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("choose from {}", Vec::from_iter(all.map(Self::name)).join(", ")))
    }
}

impl Quant {
    fn name(self) -> &'static str {
        self.0.map_or(MIX, Format::name)
    }
}

/// One of the [`SHAPES`] in some quant, with random weights.
#[derive(Debug, Clone)]
pub struct RandomModel {
    /// The name of its shape.
    pub shape_name: &'static str,
    /// The name of its quant.
    pub quant_name: &'static str,
    shape: Shape,
}

impl RandomModel {
    /// With no `quant`, it has the shape's own. `None` if no shape has this name.
    pub fn new(name: &str, quant: Option<Quant>) -> Option<Self> {
        let (shape_name, mut shape) = SHAPES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        let own = Quant((!shape.has_richer_layers).then_some(shape.format));
        let quant = quant.unwrap_or(own);
        if quant != own {
            (shape.format, shape.richer_format) = quant.0.map_or((Format::Q4_K, Format::Q6_K), |only| (only, only));
            shape.has_richer_layers = true;
        }
        Some(Self { shape_name, quant_name: quant.name(), shape })
    }

    /// The name of the reference shape, if a hardware GPU holds that in all these `quants` and under each of `options`, so
    /// that results can be compared. Or else that of the smallest, and why.
    pub fn usual_shape(quants: &[Option<Quant>], options: &[Options]) -> (&'static str, Option<String>) {
        let fits = |quant: &Option<Quant>, options: &Options| {
            let file = Self::new(REFERENCE, *quant).and_then(|model| model.build().ok());
            file.is_some_and(|file| crate::plan(file.header(), options).is_ok_and(|plan| plan.overflow.is_none()))
        };
        let obstacle = |options: &Options| match options.gpus.first().filter(|gpu| gpu.info.is_hardware()) {
            None => Some("would take long on a CPU".to_owned()),
            Some(gpu) => {
                quants.iter().any(|quant| !fits(quant, options)).then(|| format!("does not fit {}", gpu.info.name))
            }
        };
        match options.iter().find_map(obstacle) {
            Some(why) => (SHAPES[0].0, Some(format!("the reference shape, {REFERENCE}, {why}"))),
            None => (REFERENCE, None),
        }
    }

    /// The header to plan the published model with.
    pub fn published_header(&self) -> Result<Header> {
        let context =
            CONTEXTS.into_iter().find(|(name, _)| *name == self.shape_name).map_or(self.shape.context, |(_, own)| own);
        Ok(Shape { context, ..self.shape.clone() }.build()?.into_header())
    }

    /// The model, whose weights are made as they are read.
    pub fn build(&self) -> Result<Gguf> {
        self.shape.build()
    }
}

impl fmt::Display for RandomModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}, random weights", self.shape_name, self.quant_name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes are what llama-bench prints for the published files.
    #[test]
    fn shapes_have_their_published_sizes() {
        for (name, quant, expected) in [
            ("7b", None, "Q4_0 3.56 GiB 6.74 B"),
            ("7b", Some("q4_0"), "Q4_0 3.56 GiB 6.74 B"),
            ("7b", Some("Q4_K_M"), "Q4_K_M 3.80 GiB 6.74 B"),
            ("7B", Some("Q8_0"), "Q8_0 6.67 GiB 6.74 B"),
            ("8b", None, "Q4_K_M 4.58 GiB 8.03 B"),
            ("32b", None, "Q4_K_M 18.48 GiB 32.76 B"),
        ] {
            let model = RandomModel::new(name, quant.map(|quant| quant.parse().unwrap())).unwrap();
            let header = model.build().unwrap().into_header();
            let bytes: u64 = header.tensors().iter().map(|tensor| tensor.bytes).sum();
            let (size, count) = (bytes as f64 / f64::from(1 << 30), header.parameters() as f64 / 1e9);
            assert_eq!(format!("{} {size:.2} GiB {count:.2} B", model.quant_name), expected);
        }
    }
}
