//! Chooses which sequences are in each batch, and keeps the next decode step queued behind the present one.

use std::task::{Poll, ready};
use std::time::Duration;

use super::feed::{Feed, cut, submit};
use super::sharing::Sharing;
use super::{Completion, Host, RequestId};
use crate::Result;
use crate::platform::Instant;
use crate::program::{Arithmetic, Input, Outcome, Wanted};
use crate::runtime::{Runner, Ticket};
use crate::state::SequenceState;

/// A sequence that is being worked on.
pub struct Lane<'a> {
    pub id: RequestId,
    pub state: &'a mut SequenceState,
    pub goal: Goal<'a>,
}

pub enum Goal<'a> {
    Generate(&'a mut Completion, Masked),
    /// The hidden states of these tokens.
    Embed(&'a [u32]),
}

/// Whether a mask must see a completion's logits, in which case the host samples from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Masked {
    Never,
    /// Not for the next token, but perhaps for the one after it.
    Later,
    Now,
}

/// What a batch has done for one lane: its outcome, or `None` if it only prefilled.
pub type Report = (RequestId, Result<Option<Outcome>>);

/// What a lane needs next. Only lanes that need the same share a batch, since matmul rounds and mat-vec does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Need {
    Decode,
    Prefill(Arithmetic),
    Embed(Arithmetic),
}

impl Need {
    fn arithmetic(self) -> Arithmetic {
        match self {
            Self::Decode => Arithmetic::MatVec,
            Self::Prefill(arithmetic) | Self::Embed(arithmetic) => arithmetic,
        }
    }
}

struct Submitted {
    ticket: Ticket,
    /// A report for each of its sequences, as far as that is known.
    reports: Vec<Report>,
    /// The lanes that it samples a token for, in order.
    sampled: Vec<RequestId>,
    /// If it prefills, its rows, and whether other lanes could have decoded meanwhile.
    prefill: Option<(usize, bool)>,
    started: Instant,
}

pub struct Batcher {
    sharing: Sharing,
    present: Option<Submitted>,
    /// A tentative decode step on the tokens that the batch before it samples.
    ahead: Option<Submitted>,
}

impl Batcher {
    /// A batch of prefill that holds up nothing takes about `chunk`, or with none is as long as the runner allows.
    pub fn new(chunk: Option<Duration>) -> Self {
        Self { sharing: Sharing::new(chunk), present: None, ahead: None }
    }

    /// Forgets every batch. The tokens of one that was queued ahead are thus never committed.
    pub fn abandon(&mut self) {
        (self.present, self.ahead) = (None, None);
    }

    /// Takes the present batch further, or the next. Ready with a report for each of its lanes, whose outcomes must be
    /// accepted before the next call.
    ///
    /// The `lanes` that have waited the longest come first. Any may come or go between two calls.
    pub fn poll(
        &mut self,
        runner: &mut impl Runner,
        host: &impl Host,
        lanes: &mut [Lane<'_>],
        others_wait: bool,
    ) -> Poll<Vec<Report>> {
        let is_wanted = |batch: &Submitted| batch.reports.iter().any(|(id, _)| lanes.iter().any(|lane| lane.id == *id));
        let (present, ahead) = (self.present.take().filter(is_wanted), self.ahead.take().filter(is_wanted));
        let mut present = match (present, ahead) {
            (Some(present), ahead) => {
                self.ahead = ahead;
                present
            }
            (None, Some(ahead)) => confirm(ahead, lanes, host),
            (None, None) => match ready!(self.begin(runner, host, lanes, others_wait)) {
                Ok(present) => present,
                Err(reports) => return Poll::Ready(reports),
            },
        };
        if self.ahead.is_none() && runner.can_follow(&present.ticket) {
            self.ahead = self.run_ahead(&present.sampled, runner, host, lanes);
        }
        let reports = &mut present.reports;
        match runner.poll(&present.ticket, |index, outcome| reports[index].1 = outcome.map(Some)) {
            Poll::Pending => {
                self.present = Some(present);
                return Poll::Pending;
            }
            Poll::Ready(Err(error)) => reports.iter_mut().for_each(|(_, report)| *report = Err(error.clone())),
            Poll::Ready(Ok(())) => {}
        }
        match present.prefill {
            Some((rows, holds_up)) => self.sharing.prefilled(rows, host.now() - present.started, holds_up),
            None => self.sharing.decoded(host.now() - present.started),
        }
        Poll::Ready(present.reports)
    }

    /// Submits the next batch. If there is no lane, or the batch is refused, this gives the reports in its place.
    fn begin(
        &mut self,
        runner: &mut impl Runner,
        host: &impl Host,
        lanes: &mut [Lane<'_>],
        others_wait: bool,
    ) -> Poll<Result<Submitted, Vec<Report>>> {
        let needs: Vec<_> = lanes.iter_mut().map(Lane::need).collect();
        let has_decodes = needs.contains(&Need::Decode);
        let decodes = self.sharing.decodes(has_decodes, needs.iter().any(|&need| need != Need::Decode));
        let need = *needs.iter().find(|&&need| (need == Need::Decode) == decodes).ok_or(Vec::new())?;
        let mut lanes: Vec<_> =
            lanes.iter_mut().zip(needs).filter(|(_, own)| *own == need).map(|(lane, _)| lane).collect();

        // Chunks that were sized by the clock could stay too short for streaming to pay, and so never get faster.
        let is_shared = has_decodes || others_wait;
        let is_whole = decodes || runner.streams() && !is_shared;
        let most = if is_whole { usize::MAX } else { self.sharing.chunk_tokens(is_shared) };
        let unfed: Vec<_> = lanes.iter().map(|lane| lane.state.next_positions(lane.unfed().len())).collect();
        let failed = |lanes: &[&mut Lane<'_>], error: crate::Error| {
            lanes.iter().map(|lane| (lane.id, Err(error.clone()))).collect::<Vec<_>>()
        };
        let (counts, arithmetic) =
            cut(runner, &unfed, most, need.arithmetic()).map_err(|error| failed(&lanes, error))?;
        lanes.truncate(counts.len());

        let (started, ids) = (host.now(), Vec::from_iter(lanes.iter().map(|lane| lane.id)));
        let feeds: Vec<_> = lanes.iter_mut().zip(&counts).map(|(lane, &count)| lane.feed(count)).collect();
        let is_sampled = |(_, feed): &(&RequestId, &Feed<'_>)| matches!(feed.wanted, Wanted::Tokens(_));
        let sampled = ids.iter().zip(&feeds).filter(is_sampled).map(|(&id, _)| id).collect();
        let ticket = ready!(submit(runner, feeds, arithmetic)).map_err(|error| failed(&lanes, error))?;
        let prefill = (!decodes).then(|| (counts.iter().sum(), has_decodes));
        Poll::Ready(Ok(Submitted { ticket, reports: unreported(&ids), sampled, prefill, started }))
    }

    /// Queues a decode step on the tokens that are being `sampled`, if that is just what would be chosen next.
    fn run_ahead(
        &mut self,
        sampled: &[RequestId],
        runner: &mut impl Runner,
        host: &impl Host,
        lanes: &mut [Lane<'_>],
    ) -> Option<Submitted> {
        let (mut following, mut has_prefills) = (Vec::new(), false);
        for Lane { id, state, goal } in lanes {
            match (goal, sampled.iter().position(|own| own == id)) {
                (Goal::Generate(completion, _), Some(_)) if completion.is_one_from_its_end() => {}
                (Goal::Generate(completion, Masked::Never), Some(index)) if completion.can_run_ahead(state) => {
                    let wanted = Wanted::Tokens(vec![completion.draw(1)]);
                    following.push((index, Feed { state, input: Input::Sampled(index), wanted, is_tentative: true }));
                }
                (Goal::Generate(completion, _), None) if completion.is_prefilling(state) => has_prefills = true,
                (Goal::Embed(_), _) => has_prefills = true,
                // This lane is to decode too, but cannot before the host has its token.
                (Goal::Generate(..), _) => return None,
            }
        }
        if following.is_empty() || !self.sharing.decodes(true, has_prefills) {
            return None;
        }
        following.sort_by_key(|&(index, _)| index);
        let (ids, feeds): (Vec<_>, Vec<_>) = following.into_iter().map(|(index, feed)| (sampled[index], feed)).unzip();
        // Whatever is wrong or pending here is met again, and told, when the step is submitted in its own time.
        let unfed: Vec<_> = feeds.iter().map(|feed| feed.state.next_positions(1)).collect();
        let (_, arithmetic) =
            cut(runner, &unfed, usize::MAX, Arithmetic::MatVec).ok().filter(|(counts, _)| counts.len() == ids.len())?;
        let Poll::Ready(Ok(ticket)) = submit(runner, feeds, arithmetic) else { return None };
        Some(Submitted { ticket, reports: unreported(&ids), sampled: ids, prefill: None, started: host.now() })
    }
}

fn unreported(ids: &[RequestId]) -> Vec<Report> {
    ids.iter().map(|&id| (id, Ok(None))).collect()
}

/// Commits the step that was queued ahead, for each of its lanes that has accepted its token and goes on.
fn confirm(ahead: Submitted, lanes: &mut [Lane<'_>], host: &impl Host) -> Submitted {
    for Lane { id, state, goal } in lanes {
        if let (Goal::Generate(completion, _), true) = (goal, ahead.sampled.contains(id)) {
            state.commit(completion.unfed(state));
        }
    }
    Submitted { started: host.now(), ..ahead }
}

impl Lane<'_> {
    /// Readies its sequence for the next batch, and says which kind that must be.
    fn need(&mut self) -> Need {
        match &mut self.goal {
            Goal::Generate(completion, _) => {
                self.state.aim_at(completion.len());
                let arithmetic = Arithmetic::for_tokens(completion.unfed(self.state).len());
                if completion.is_prefilling(self.state) { Need::Prefill(arithmetic) } else { Need::Decode }
            }
            Goal::Embed(_) => Need::Embed(Arithmetic::for_tokens(self.unfed().len())),
        }
    }

    /// The tokens that the next batch may take.
    fn unfed(&self) -> &[u32] {
        match &self.goal {
            Goal::Generate(completion, _) => completion.unfed(self.state),
            Goal::Embed(tokens) => &tokens[self.state.cached()..],
        }
    }

    fn feed(&mut self, count: usize) -> Feed<'_> {
        let wanted = match &self.goal {
            Goal::Generate(completion, _) if self.state.cached() + count < completion.len() => Wanted::Nothing,
            Goal::Generate(_, Masked::Now) => Wanted::Logits(1),
            Goal::Generate(completion, _) => Wanted::Tokens(vec![completion.draw(0)]),
            Goal::Embed(_) => Wanted::Hidden,
        };
        let input = Input::Tokens(self.unfed()[..count].to_vec());
        Feed { state: self.state, input, wanted, is_tentative: false }
    }
}
