//! The rounds that take one or more completions a step further.

use std::task::{Poll, ready};

use super::Session;
use super::completion::{Completion, NextToken, SampleOn};
use super::pass::{Goal, Output};
use super::step::{Cut, Step};
use crate::Result;
use crate::runtime::runner::Runner;

/// A completion with its session.
pub struct Lane<'a> {
    pub session: &'a mut Session,
    pub completion: &'a mut Completion,
}

/// A step for some lanes, which must be the same until it is ready.
pub struct Round {
    /// Its counts say how many of the lanes are in it.
    pub step: Step,
    runs_ahead: bool,
}

impl Round {
    /// Takes up to `most` tokens of the first of `lanes`, which are at most `MAX_STEP_SEQUENCES`. `sample_on` is the first's.
    pub fn new(runner: &mut Runner, lanes: &mut [Lane<'_>], most: usize, sample_on: SampleOn) -> Result<Self> {
        let runs_ahead = lanes.len() == 1 && sample_on == SampleOn::AnyAndAhead && runner.can_run_ahead();
        let Lane { session, completion } = &mut lanes[0];
        if let Some(pass) = completion.ahead.take() {
            session.commit(&completion.tokens[completion.tokens.len() - 1..]);
            return Ok(Self { step: Step::queued_ahead(pass), runs_ahead });
        }
        lanes.iter_mut().for_each(|lane| lane.session.aim_at(lane.completion.tokens.len()));
        let unread: Vec<_> = lanes.iter().map(|lane| lane.completion.tokens.len() - lane.session.cached()).collect();
        let feeds = lanes.iter_mut().map(|lane| (lane.session.cached(), lane.completion.unfed(lane.session)));
        let cut = Cut::new(runner, &feeds.collect::<Vec<_>>(), most)?;
        let rows = cut.last_rows(|lane, count| count == unread[lane]);
        let is_sampled =
            cut.counts.len() == 1 && rows.len() == 1 && sample_on != SampleOn::Host && runner.samples_on_gpu();
        let goal = if is_sampled { Goal::token(&lanes[0].completion.draw(0)) } else { Goal::Logits(rows) };
        Ok(Self { step: cut.toward(goal, runner), runs_ahead: runs_ahead && is_sampled })
    }

    /// For each lane in it, what its next token comes from, or nothing if it has more to read.
    pub fn poll(&mut self, runner: &mut Runner, lanes: &mut [Lane<'_>]) -> Poll<Result<Vec<Option<NextToken>>>> {
        let lanes = &mut lanes[..self.step.counts.len()];
        let mut sessions: Vec<_> = lanes.iter_mut().map(|lane| &mut *lane.session).collect();
        ready!(self.step.launch(runner, &mut sessions))?;
        if self.runs_ahead {
            ready!(lanes[0].run_ahead(runner))?;
            self.runs_ahead = false;
        }
        Poll::Ready(Ok(match ready!(runner.collect(&mut self.step.pass))? {
            Output::Token(token) => vec![Some(NextToken::Token(token))],
            Output::Rows(all) => {
                let mut rows = all.chunks_exact(runner.vocabulary).map(|logits| NextToken::Logits(logits.to_vec()));
                let is_read = |lane: &Lane<'_>| lane.session.cached() == lane.completion.tokens.len();
                lanes.iter().map(|lane| is_read(lane).then(|| rows.next()).flatten()).collect()
            }
        }))
    }
}

impl Lane<'_> {
    /// Queues a pass on the token that is still being picked, if another is to follow that.
    fn run_ahead(&mut self, runner: &mut Runner) -> Poll<Result<()>> {
        let Self { session, completion } = self;
        let len = completion.tokens.len();
        let is_served = len < session.model.plan().context && session.cached_for(len + 1) == len;
        if completion.generated().len() + 1 < completion.limit && is_served {
            let sequence = ready!(session.begin(runner, 1))?;
            let mut pass = runner.new_pass(Vec::new(), Goal::token(&completion.draw(1)));
            ready!(runner.launch(&mut pass, &mut [sequence]))?;
            completion.ahead = Some(pass);
        }
        Poll::Ready(Ok(()))
    }
}
