//! `onecopy bench`.
use crate::loading::{self, ModelArgs};
use anyhow::Result;
use std::ffi::OsString;
use std::time::Instant;
#[derive(Debug, clap::Args)]
pub struct Args {
    model: OsString,
    #[arg(short, default_value_t = 512)]
    p: usize,
    #[arg(short, default_value_t = 128)]
    n: usize,
    #[arg(short, default_value_t = 3)]
    r: usize,
    #[arg(long)]
    json: bool,
    #[arg(long)]
    bare: bool,
    #[command(flatten)]
    placement: ModelArgs,
}
pub fn run(args: Args) -> Result<()> {
    let model = args.placement.load(loading::open(&args.model)?, args.p)?;
    let mut session = model.session()?;
    let mut time = |p: usize, n: usize| -> Result<f64> {
        session.rewind(0);
        let prompt: Vec<u32> = (0..p as u32).map(|i| (i * 7919 + 13) % model.vocabulary() as u32).collect();
        let start = Instant::now();
        for token in session.generate(&prompt, &onecopy::Sampling::greedy(), n)? {
            token?;
        }
        Ok(start.elapsed().as_secs_f64())
    };
    let (mut a, mut b) = (0f64, 0f64);
    if args.p > 0 {
        time(args.p.min(16), 1)?;
    }
    if args.n > 0 {
        time(1, 2)?;
    }
    for _ in 0..args.r {
        if args.p > 0 {
            a = a.max(args.p as f64 / time(args.p, 1)?);
        }
        if args.n > 0 {
            b = b.max(args.n as f64 / time(1, args.n)?);
        }
    }
    if !args.bare && !args.json {
        for (p, n) in [(args.p, 1), (1, args.n)] {
            if p * n == 0 {
                continue;
            }
            for k in model.profile(|| {
                time(p, n).unwrap();
                Ok(())
            })? {
                eprintln!(
                    "{:40} {:5} {:9.2} ms {:6.2} GB/s",
                    k.kernel,
                    k.dispatches,
                    k.seconds * 1e3 / n as f64,
                    k.bytes as f64 / k.seconds / 1e9
                );
            }
            eprintln!();
        }
    }
    println!("{}", serde_json::json!({"prefill": {"tokens_per_second": a}, "decode": {"tokens_per_second": b}}));
    Ok(())
}
