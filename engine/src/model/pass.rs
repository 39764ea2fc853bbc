//! Takes some tokens through every executor in turn. A pass can be left between any two of them, and taken up again.

use std::ops::Range;
use std::task::{Poll, ready};

use crate::gpu::{self, Feed, Fetch, Ticket};
use crate::plan::Target;
use crate::program::{MAX_LOGIT_ROWS, Sequence};
use crate::runtime::caches::Caches;
use crate::runtime::runner::Runner;
use crate::sample::Draw;
use crate::{Error, Result, Sampling};

/// What a pass is for, beside filling the caches.
pub enum Goal {
    /// The logits of these rows, of which there may be none.
    Logits(Vec<usize>),
    /// The token after the last row. Only if the output stage [is on a GPU](Runner::samples_on_gpu).
    Token { rules: Sampling, recent: Vec<u32>, noise: [u32; 2] },
    /// Every row's hidden state.
    Hidden,
}

impl Goal {
    pub fn token(draw: &Draw<'_>) -> Self {
        Self::Token { rules: *draw.rules, recent: draw.recent.to_vec(), noise: draw.noise }
    }
}

pub enum Output {
    /// Logits of up to `MAX_LOGIT_ROWS` rows, or every hidden state. They may not be finite.
    Rows(Vec<f32>),
    Token(u32),
}

pub struct Pass {
    number: u64,
    /// None if the one token is still being picked, on the GPU.
    pub tokens: Vec<u32>,
    goal: Goal,
    /// The first that has not been run or queued.
    stage: usize,
    /// The residual stream while it is on the host.
    residual: Vec<f32>,
    queued: Queued,
}

/// What a GPU is doing for a pass, with that GPU's index.
type Queued = Option<(usize, Ticket)>;

impl Pass {
    /// Whether [`Runner::collect`] has more logits to give. The runner must do nothing else meanwhile.
    pub fn has_more(&self) -> bool {
        matches!(&self.goal, Goal::Logits(rows) if !rows.is_empty())
    }
}

impl Runner {
    /// Whether a GPU has the output stage, and so can pick a token.
    pub fn samples_on_gpu(&self) -> bool {
        self.output().0 != Target::Cpu
    }

    /// Whether a pass can be queued on a token that the host has not seen, which takes the whole model on one GPU.
    pub fn can_run_ahead(&self) -> bool {
        matches!(self.segments[..], [(Target::Gpu(_), _)])
    }

    /// The output stage, and where it is.
    fn output(&self) -> (Target, usize) {
        self.segments.last().map(|(target, stages)| (*target, stages.end - 1)).expect("there is an output stage")
    }

    pub fn new_pass(&mut self, tokens: Vec<u32>, goal: Goal) -> Pass {
        self.passes += 1;
        Pass { number: self.passes, tokens, goal, stage: 0, residual: Vec::new(), queued: None }
    }

    /// Ready once all that writes to the caches has been run or queued.
    pub fn launch(&mut self, pass: &mut Pass, sequences: &mut [Sequence<'_, Caches>]) -> Poll<Result<()>> {
        let (_, output) = self.output();
        let end =
            output + usize::from(self.samples_on_gpu() && (pass.has_more() || matches!(pass.goal, Goal::Token { .. })));
        while pass.stage < end {
            ready!(self.receive(&mut pass.queued, &mut pass.residual))?;
            let (target, run) = &self.segments[self.segments.partition_point(|(_, run)| run.end <= pass.stage)];
            let (target, mut stages) = (*target, pass.stage..run.end.min(end));
            if std::mem::replace(&mut self.tables_of, pass.number) != pass.number && pass.stage > 0 {
                self.cpu.look_up_tables(&pass.tokens).inspect_err(|_| self.tables_of = 0)?;
            }
            match target {
                Target::Cpu => {
                    ready!(self.turn_of_the_cpu());
                    stages.end = if self.allowance.is_some() { stages.start + 1 } else { stages.end };
                    pass.residual.resize(pass.tokens.len() * self.width, 0.0);
                    let mut sequences = narrow(sequences, |caches| &mut caches.cpu);
                    self.cpu.run(stages.clone(), &pass.tokens, &mut sequences, &mut pass.residual)?;
                }
                Target::Gpu(index) => self.enqueue(pass, index, stages.clone(), stages.end == end, sequences)?,
            }
            pass.stage = stages.end;
        }
        Poll::Ready(Ok(()))
    }

    fn enqueue(
        &mut self,
        pass: &mut Pass,
        index: usize,
        stages: Range<usize>,
        is_last: bool,
        sequences: &mut [Sequence<'_, Caches>],
    ) -> Result<()> {
        let draw;
        let fetch = match &pass.goal {
            _ if !is_last => Fetch::Residual,
            Goal::Logits(rows) if rows.is_empty() => Fetch::Nothing,
            Goal::Logits(rows) if self.samples_on_gpu() => Fetch::Logits(&rows[..rows.len().min(MAX_LOGIT_ROWS)]),
            Goal::Logits(_) | Goal::Hidden => Fetch::Residual,
            Goal::Token { rules, recent, noise } => {
                draw = Draw { rules, recent, noise: *noise };
                Fetch::Token(&draw)
            }
        };
        let tables = self.cpu.tables(pass.tokens.len());
        let feed = match stages.start {
            0 if pass.tokens.is_empty() => Feed::Sampled,
            0 => Feed::Tokens(&pass.tokens),
            _ => Feed::Residual(&pass.residual, &tables),
        };
        let sequences = narrow(sequences, |caches| caches.gpus[index].as_mut().expect("a GPU with stages has a cache"));
        pass.queued = Some((index, on(&mut self.gpus, index).enqueue(stages, feed, &sequences, fetch)?));
        let fetched = if matches!(fetch, Fetch::Residual) { pass.tokens.len() * self.width } else { 0 };
        pass.residual.resize(fetched, 0.0);
        Ok(())
    }

    /// What a pass that has been launched was for.
    pub fn collect(&mut self, pass: &mut Pass) -> Poll<Result<Output>> {
        let Pass { goal, residual, queued, .. } = pass;
        let rows = match goal {
            Goal::Token { .. } => {
                let mut token = [0];
                ready!(self.receive(queued, &mut token))?;
                let is_known = (token[0] as usize) < self.vocabulary;
                return Poll::Ready(is_known.then_some(Output::Token(token[0])).ok_or(Error::NonFiniteLogits));
            }
            Goal::Hidden => {
                ready!(self.receive(queued, residual))?;
                residual.chunks_exact_mut(self.width).for_each(|row| self.final_norm.apply(row));
                std::mem::take(residual)
            }
            Goal::Logits(wanted) => {
                let rows = ..wanted.len().min(MAX_LOGIT_ROWS);
                let logits = ready!(self.collect_logits(&wanted[rows], residual, queued))?;
                wanted.drain(rows);
                logits
            }
        };
        Poll::Ready(Ok(Output::Rows(rows)))
    }

    /// `[rows, vocabulary]`. They are megabytes and a frame asks many times, so they are allocated only once ready.
    fn collect_logits(&mut self, rows: &[usize], residual: &mut [f32], queued: &mut Queued) -> Poll<Result<Vec<f32>>> {
        let (mut logits, count) = (Vec::new(), rows.len() * self.vocabulary);
        match self.output() {
            _ if rows.is_empty() => ready!(self.receive(queued, &mut logits))?,
            (Target::Gpu(index), output) => {
                if queued.is_none() {
                    let gpu = on(&mut self.gpus, index);
                    *queued = Some((index, gpu.enqueue(output..output + 1, Feed::Kept, &[], Fetch::Logits(rows))?));
                }
                ready!(self.status(queued))?;
                logits = vec![0.0; count];
                ready!(self.receive(queued, &mut logits))?;
            }
            (Target::Cpu, _) => {
                ready!(self.receive(queued, residual))?;
                ready!(self.turn_of_the_cpu());
                let states = rows.iter().flat_map(|row| &residual[row * self.width..][..self.width]);
                logits = vec![0.0; count];
                self.cpu.logits(&states.copied().collect::<Vec<_>>(), &mut logits)?;
            }
        }
        Poll::Ready(Ok(logits))
    }

    /// Ready once what is `queued` is done, if anything is.
    fn status(&mut self, queued: &Queued) -> Poll<Result<()>> {
        queued.as_ref().map_or(Poll::Ready(Ok(())), |(index, ticket)| on(&mut self.gpus, *index).status(ticket))
    }

    /// The same, and fills `into` with its result.
    fn receive<T: bytemuck::Pod>(&mut self, queued: &mut Queued, into: &mut [T]) -> Poll<Result<()>> {
        ready!(self.status(queued))?;
        Poll::Ready(queued.take().map_or(Ok(()), |(index, ticket)| on(&mut self.gpus, index).receive(ticket, into)))
    }

    fn turn_of_the_cpu(&mut self) -> Poll<()> {
        let has_computed = std::mem::replace(&mut self.has_computed, true);
        match self.allowance {
            Some(allowance) if allowance.time.is_zero() || has_computed && allowance.is_spent() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }
}

fn on(gpus: &mut [Option<gpu::Executor>], index: usize) -> &mut gpu::Executor {
    gpus[index].as_mut().expect("a GPU with stages has an executor")
}

fn narrow<'a, Cache>(
    sequences: &'a mut [Sequence<'_, Caches>],
    pick: impl Fn(&mut Caches) -> &mut Cache,
) -> Vec<Sequence<'a, Cache>> {
    sequences
        .iter_mut()
        .map(|all| Sequence { cache: pick(all.cache), position: all.position, tokens: all.tokens, bank: all.bank })
        .collect()
}
