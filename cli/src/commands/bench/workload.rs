//! The tests that each loaded model runs.

use anyhow::Result;
use clap::value_parser;
use onecopy::frontend::{Phase, Test};

use crate::arguments::wrong_usage;

const MAX_TESTS: usize = 10_000;
/// A plot needs several.
const PLOTTED_DEPTHS: [u32; 3] = [0, 2048, 4096];

#[derive(Debug, clap::Args)]
pub struct Workload {
    /// Tokens to prefill; 0 skips it
    #[arg(short, long = "n-prompt", value_name = "LIST", value_delimiter = ',', default_value = "512")]
    prompt: Vec<u32>,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n', long = "n-gen", value_name = "LIST", value_delimiter = ',', default_value = "128")]
    generate: Vec<u32>,
    /// Tokens that are already in the context [default: 0, or 0,2048,4096 with --plot]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    depth: Vec<u32>,
    /// Sequences that decode together, whose tokens are added up
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1", value_parser = value_parser!(u16).range(1..=256))]
    parallel: Vec<u16>,
    /// How many times to time each test
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    pub repetitions: u32,
    /// Only the timings: measure no ceilings, and do not check that the output is sane
    #[arg(long)]
    pub bare: bool,
    /// Also time each GPU kernel
    #[arg(long)]
    pub profile: bool,
}

/// The tests of one report, which are at one depth.
#[derive(Clone, Copy)]
pub struct Pair {
    pub depth: usize,
    pub prefill: Option<Test>,
    pub decode: Option<Test>,
}

impl Workload {
    /// Fills in the depths, and fails if the tests cannot be run within a `context`.
    pub fn settle(&mut self, context: Option<usize>, plots: bool) -> Result<()> {
        if self.depth.is_empty() {
            self.depth = PLOTTED_DEPTHS[..if plots { PLOTTED_DEPTHS.len() } else { 1 }].to_vec();
        }
        [&mut self.prompt, &mut self.generate].into_iter().for_each(|sizes| sizes.retain(|&size| size > 0));
        let tests = (self.prompt.len() + self.generate.len() * self.parallel.len()).saturating_mul(self.depth.len());
        Err(wrong_usage(match context {
            _ if tests == 0 => "-p and -n are both 0, so there is nothing to time".into(),
            _ if tests > MAX_TESTS => format!("the lists make more than {MAX_TESTS} tests"),
            Some(context) if context < self.positions() => {
                format!("the timings need {} positions and the context holds {context}; raise --ctx", self.positions())
            }
            _ => return Ok(()),
        }))
    }

    fn positions(&self) -> usize {
        self.deepest() + largest(&self.prompt).max(self.longest_decode())
    }

    /// With room for the warm-up and the sanity check.
    pub fn context(&self) -> usize {
        self.positions().next_multiple_of(256)
    }

    pub fn deepest(&self) -> usize {
        largest(&self.depth)
    }

    pub fn longest_decode(&self) -> usize {
        largest(&self.generate)
    }

    pub fn most_sequences(&self) -> usize {
        self.parallel.iter().copied().max().unwrap_or(1).into()
    }

    /// Every prefill, and then every decode.
    fn phases(&self) -> [Vec<Phase>; 2] {
        let decodes = |&tokens: &u32| {
            self.parallel.iter().map(move |&count| Phase::Decode { tokens: tokens as usize, sequences: count.into() })
        };
        [
            self.prompt.iter().map(|&tokens| Phase::Prefill { tokens: tokens as usize }).collect(),
            self.generate.iter().flat_map(decodes).collect(),
        ]
    }

    /// The tests in llama-bench's order. At each depth, the last prefill and the first decode share a report.
    pub fn pairs(&self) -> Vec<Pair> {
        let [prefills, decodes] = self.phases();
        let first_decode = prefills.len().saturating_sub(1);
        let pair = |(depth, index): (usize, usize)| {
            let at_depth = |phase: Option<&Phase>| phase.map(|&phase| Test { phase, depth });
            let decode = index.checked_sub(first_decode).and_then(|index| decodes.get(index));
            Pair { depth, prefill: at_depth(prefills.get(index)), decode: at_depth(decode) }
        };
        let count = prefills.len().max(first_decode + decodes.len());
        self.depth.iter().flat_map(|&depth| (0..count).map(move |index| (depth as usize, index))).map(pair).collect()
    }
}

fn largest(sizes: &[u32]) -> usize {
    sizes.iter().copied().max().unwrap_or(0) as usize
}
