//! One pass over the weights, for some of a scheduler's slots.

use std::task::{Poll, ready};
use std::time::Instant;

use super::job::{Outcome, Task};
use super::sharing::Sharing;
use super::slots::Slot;
use crate::Result;
use crate::model::completion::SampleOn;
use crate::model::draft::{Lane, Round};
use crate::model::pass::{Goal, Output};
use crate::model::step::{Cut, Step};
use crate::program::MAX_STEP_SEQUENCES;
use crate::runtime::runner::Runner;

/// What a slot needs next. Only slots that need the same share a turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Need {
    /// The token of a pass that was queued ahead.
    Collect,
    Decode,
    Prefill,
    Embed,
}

impl Need {
    fn of(slot: &Slot) -> Option<Self> {
        Some(match &slot.job.as_ref()?.task {
            Task::Generate(text) if text.completion.is_ahead() => Self::Collect,
            Task::Generate(text) if text.completion.is_prefilling(&slot.session) => Self::Prefill,
            Task::Generate(_) => Self::Decode,
            Task::Embed { .. } => Self::Embed,
        })
    }

    fn reads(self) -> bool {
        matches!(self, Self::Prefill | Self::Embed)
    }
}

enum Work {
    Writing(Round),
    Embedding(Step),
}

pub struct Turn {
    /// In the order of their rows. They keep their jobs until it ends.
    pub slots: Vec<usize>,
    /// Those of them whose outcome nobody wants.
    pub cancelled: Vec<usize>,
    need: Need,
    most_tokens: usize,
    /// No other request is there, so the GPU may run ahead.
    is_alone: bool,
    /// It reads while others could decode.
    holds_up: bool,
    work: Option<Work>,
    started: Instant,
}

impl Turn {
    /// The next turn, if any slot has a job. Those that have waited the longest come first.
    pub fn choose(slots: &[Slot], sharing: &mut Sharing, others_wait: bool) -> Option<Self> {
        let mut busy: Vec<_> = (0..slots.len()).filter_map(|slot| Some((slot, Need::of(&slots[slot])?))).collect();
        busy.sort_by_key(|&(slot, need)| {
            (need != Need::Collect, slots[slot].last_round, slots[slot].job.as_ref().map(|job| job.id))
        });
        let [has_decoders, has_readers] = [false, true].map(|reads| busy.iter().any(|(_, need)| need.reads() == reads));
        let decodes = busy.first()?.1 == Need::Collect || sharing.decodes(has_decoders, has_readers);
        let &(_, need) = busy.iter().find(|(_, need)| need.reads() != decodes)?;
        let alike = busy.iter().filter(|(_, own)| *own == need).map(|&(slot, _)| slot);
        Some(Self {
            slots: alike.take(if need == Need::Collect { 1 } else { MAX_STEP_SEQUENCES }).collect(),
            cancelled: Vec::new(),
            need,
            most_tokens: sharing.chunk_tokens(has_decoders || others_wait),
            is_alone: busy.len() == 1,
            holds_up: has_decoders,
            work: None,
            started: Instant::now(),
        })
    }

    /// Its own among `all`.
    pub fn pick_from<'a>(&self, all: &'a mut [Slot]) -> Vec<&'a mut Slot> {
        let mut all: Vec<_> = all.iter_mut().map(Some).collect();
        self.slots.iter().filter_map(|&slot| all[slot].take()).collect()
    }

    /// Ready with the outcome for each slot. Those for which the step has no room leave the turn.
    pub fn poll(&mut self, runner: &mut Runner, all: &mut [Slot]) -> Poll<Result<Vec<Outcome>>> {
        let (mut lanes, mut sample_on_each, mut embedders) = (Vec::new(), Vec::new(), Vec::new());
        for Slot { session, job, .. } in self.pick_from(all) {
            match &mut job.as_mut().expect("it keeps its job until the turn ends").task {
                Task::Generate(text) => {
                    sample_on_each.push(text.sample_on());
                    lanes.push(Lane { session, completion: &mut text.completion });
                }
                Task::Embed { tokens, .. } => embedders.push((session, &tokens[..])),
            }
        }
        let work = match (self.work.take(), sample_on_each.first()) {
            (Some(work), _) => work,
            (None, Some(&sample_on)) => {
                let sample_on =
                    if sample_on == SampleOn::AnyAndAhead && !self.is_alone { SampleOn::Any } else { sample_on };
                Work::Writing(Round::new(runner, &mut lanes, self.most_tokens, sample_on)?)
            }
            (None, None) => {
                let unread = embedders.iter().map(|(session, tokens)| (session.tokens().len(), *tokens));
                let feeds: Vec<_> = unread.map(|(read, tokens)| (read, &tokens[read..])).collect();
                Work::Embedding(Cut::new(runner, &feeds, self.most_tokens)?.toward(Goal::Hidden, runner))
            }
        };
        self.slots.truncate(work.step().counts.len());
        Poll::Ready(Ok(match self.work.insert(work) {
            Work::Writing(round) => {
                ready!(round.poll(runner, &mut lanes))?.into_iter().map(Outcome::NextToken).collect()
            }
            Work::Embedding(step) => {
                let mut sessions: Vec<_> = embedders.into_iter().map(|(session, _)| session).collect();
                let Output::Rows(states) = ready!(step.poll(runner, &mut sessions))? else {
                    unreachable!("its goal is rows")
                };
                let mut states = states.into_iter();
                let own = |count: &usize| Outcome::States(states.by_ref().take(count * runner.width).collect());
                step.counts.iter().map(own).collect()
            }
        }))
    }

    /// Tells `sharing` how long it took.
    pub fn account(&self, sharing: &mut Sharing) {
        match &self.work {
            Some(work) if self.need.reads() => {
                sharing.prefilled(work.step().counts.iter().sum(), self.started.elapsed(), self.holds_up);
            }
            _ => sharing.decoded(self.started.elapsed()),
        }
    }
}

impl Work {
    fn step(&self) -> &Step {
        match self {
            Self::Writing(round) => &round.step,
            Self::Embedding(step) => step,
        }
    }
}
