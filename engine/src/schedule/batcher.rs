//! Chooses which sequences are in each batch, and keeps the next decode step queued behind the present one.

use std::task::{Poll, ready};
use std::time::Duration;

use super::draft::{self, HeadUpdate};
use super::feed::{Feed, cut, submit};
use super::lane::Need;
use super::sharing::Sharing;
use super::{Goal, Host, Lane, Masked, RequestId};
use crate::platform::Instant;
use crate::program::{Arithmetic, Input, MAX_SEQUENCES, Outcome, Wanted};
use crate::runtime::{Runner, Ticket};
use crate::state::is_shortage;
use crate::{Error, Result};

/// What a batch has done for one lane.
pub struct Report {
    pub id: RequestId,
    /// An outcome for each row of a guess or of a prompt that is scored, or just one, or none if the lane only prefilled.
    pub outcomes: Vec<Result<Outcome>>,
    for_head: Option<Vec<Vec<f32>>>,
}

impl Report {
    fn of(id: RequestId, failure: Option<&Error>) -> Self {
        Self { id, outcomes: failure.cloned().map(Err).into_iter().collect(), for_head: None }
    }

    /// Why the lane has got nothing. A later row's error may yet turn out to follow a wrong guess.
    pub fn failure(&self) -> Option<&Error> {
        self.outcomes.first()?.as_ref().err()
    }
}

struct Submitted {
    ticket: Ticket,
    /// A report for each of its sequences, as far as that is known.
    reports: Vec<Report>,
    /// The lanes that it samples a token for, in order. There are none if it has a guess or scores a prompt, since nothing
    /// can follow those.
    sampled: Vec<RequestId>,
    rows: usize,
    /// If it prefills, whether other lanes could have decoded meanwhile.
    prefill: Option<bool>,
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
        let is_wanted = |batch: &Submitted| batch.reports.iter().any(|own| lanes.iter().any(|lane| lane.id == own.id));
        let (present, ahead) = (self.present.take().filter(is_wanted), self.ahead.take().filter(is_wanted));
        let mut present = match (present, ahead) {
            (Some(present), ahead) => {
                self.ahead = ahead;
                present
            }
            (None, Some(ahead)) => confirm(ahead, lanes),
            (None, None) => match ready!(self.begin_with_room(runner, host, lanes, others_wait)) {
                Ok(present) => present,
                Err(reports) => return Poll::Ready(reports),
            },
        };
        if self.ahead.is_none() && runner.can_follow(&present.ticket) {
            self.ahead = self.run_ahead(&present.sampled, runner, host, lanes);
        }
        let reports = &mut present.reports;
        let progress = runner.poll(&present.ticket, &mut |index, outcome| match outcome {
            Ok(Outcome::ForHead(states)) => reports[index].for_head = Some(states),
            outcome => reports[index].outcomes.push(outcome),
        });
        match progress {
            Poll::Pending => {
                self.present = Some(present);
                return Poll::Pending;
            }
            Poll::Ready(Err(error)) => reports.iter_mut().for_each(|own| *own = Report::of(own.id, Some(&error))),
            Poll::Ready(Ok(())) => update_head(reports, runner, lanes),
        }
        let (now, time) = (host.now(), host.now() - present.started);
        // A GPU goes on to the step that is queued ahead, whenever the caller comes back for it.
        self.ahead.iter_mut().for_each(|ahead| ahead.started = now);
        if let Some(holds_up) = present.prefill {
            self.sharing.prefilled(present.rows, time, holds_up);
        } else {
            self.sharing.decoded(time);
            host.step_times().decoded(present.rows, time);
        }
        Poll::Ready(present.reports)
    }

    /// As [`Self::begin`]. If memory is short, it tries once more without drafts and what their drafters hold.
    fn begin_with_room(
        &mut self,
        runner: &mut impl Runner,
        host: &impl Host,
        lanes: &mut [Lane<'_>],
        others_wait: bool,
    ) -> Poll<Result<Submitted, Vec<Report>>> {
        let mut begun = ready!(self.begin(runner, host, lanes, others_wait));
        if begun.as_ref().is_err_and(|reports| reports.iter().filter_map(Report::failure).any(is_shortage)) {
            let give_way = |lane: draft::Decoding<'_>| {
                lane.completion.set_draft(Vec::new());
                lane.drafters.give_way()
            };
            if lanes.iter_mut().filter_map(Lane::decoding).map(give_way).fold(false, |any, own| any | own) {
                begun = ready!(self.begin(runner, host, lanes, others_wait));
            }
        }
        for lane in lanes.iter_mut().filter_map(Lane::decoding) {
            lane.drafters.end_round();
            // A lane that the batch had no room for drafts anew.
            if !lane.completion.has_next_outcome() {
                lane.completion.set_draft(Vec::new());
            }
        }
        Poll::Ready(begun)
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
        let lanes = lanes.iter_mut().zip(needs).filter(|(_, own)| *own == need).map(|(lane, _)| lane);
        let mut lanes = Vec::from_iter(lanes.take(if let Need::View { .. } = need { 1 } else { MAX_SEQUENCES }));
        let failed = |lanes: &[&mut Lane<'_>], error: Error| {
            Vec::from_iter(lanes.iter().map(|lane| Report::of(lane.id, Some(&error))))
        };
        if decodes {
            let decoding = &mut Vec::from_iter(lanes.iter_mut().filter_map(|lane| lane.decoding()));
            ready!(draft::draft(decoding, runner, host)).map_err(|error| failed(&lanes, error))?;
        }

        // Chunks that were sized by the clock could stay too short for streaming to pay, and so never get faster.
        let is_shared = has_decodes || others_wait;
        let is_whole = decodes || runner.streams() && !is_shared;
        let most = if is_whole { usize::MAX } else { self.sharing.chunk_tokens(is_shared) };
        let unfed = lanes.iter().map(|lane| lane.state.next_positions(lane.unfed().map(<[u32]>::len).iter().sum()));
        let (counts, arithmetic) = match need {
            Need::View { arithmetic, is_whole: true } => (unfed.map(|positions| positions.len()).collect(), arithmetic),
            _ => cut(runner, &Vec::from_iter(unfed), most, need.arithmetic()).map_err(|error| failed(&lanes, error))?,
        };
        lanes.truncate(counts.len());

        let (started, reports) = (host.now(), Vec::from_iter(lanes.iter().map(|lane| Report::of(lane.id, None))));
        let scores_prompt =
            lanes.iter_mut().filter_map(|lane| lane.decoding()).any(|lane| lane.completion.is_scoring_prompt());
        let feeds: Vec<_> = lanes.iter_mut().zip(&counts).map(|(lane, &count)| lane.feed(count)).collect();
        let can_be_followed = !scores_prompt && !feeds.iter().any(|feed| feed.is_tentative);
        let is_sampled = |(_, feed): &(&Report, &Feed<'_>)| can_be_followed && matches!(feed.wanted, Wanted::Tokens(_));
        let sampled = reports.iter().zip(&feeds).filter(is_sampled).map(|(report, _)| report.id).collect();
        let ticket = ready!(submit(runner, feeds, arithmetic)).map_err(|error| failed(&lanes, error))?;
        for (lane, count) in lanes.iter_mut().filter_map(|lane| lane.decoding()).zip(&counts).filter(|_| decodes) {
            lane.completion.verify(count - 1);
        }
        let (rows, prefill) = (counts.iter().sum(), (!decodes).then_some(has_decodes));
        Poll::Ready(Ok(Submitted { ticket, reports, sampled, rows, prefill, started }))
    }

    /// Queues a decode step on the tokens that are being `sampled`, if that is just what would be chosen next.
    fn run_ahead(
        &mut self,
        sampled: &[RequestId],
        runner: &mut impl Runner,
        host: &impl Host,
        lanes: &mut [Lane<'_>],
    ) -> Option<Submitted> {
        let decoding = lanes.iter_mut().filter(|lane| sampled.contains(&lane.id)).filter_map(Lane::decoding);
        if draft::would_pay(&mut Vec::from_iter(decoding), host) {
            return None;
        }
        let (mut following, mut has_prefills) = (Vec::new(), false);
        for Lane { id, state, goal } in lanes {
            let Goal::Generate { completion, masked, .. } = goal else {
                has_prefills = true;
                continue;
            };
            match sampled.iter().position(|own| own == id) {
                Some(_) if completion.is_one_from_its_end() => {}
                Some(index) if *masked == Masked::Never && completion.can_run_ahead(state) => {
                    let wanted = Wanted::Tokens(vec![completion.draw(1)]);
                    following.push((index, Feed { state, input: Input::Sampled(index), wanted, is_tentative: true }));
                }
                None if completion.is_prefilling(state) => has_prefills = true,
                // This lane is to decode too, but cannot before the host has its token.
                _ => return None,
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
        let reports = ids.iter().map(|&id| Report::of(id, None)).collect();
        Some(Submitted { ticket, reports, rows: ids.len(), sampled: ids, prefill: None, started: host.now() })
    }
}

/// Commits the step that was queued ahead, for each of its lanes that has accepted its token and goes on.
fn confirm(ahead: Submitted, lanes: &mut [Lane<'_>]) -> Submitted {
    for lane in lanes.iter_mut().filter(|lane| ahead.sampled.contains(&lane.id)).filter_map(Lane::decoding) {
        lane.state.commit(lane.completion.unfed(lane.state));
    }
    ahead
}

fn update_head(reports: &mut [Report], runner: &mut impl Runner, lanes: &mut [Lane<'_>]) {
    let mut update = HeadUpdate::default();
    for (id, states) in reports.iter_mut().filter_map(|report| Some((report.id, report.for_head.take()?))) {
        let Some(lane) = lanes.iter_mut().find(|lane| lane.id == id).and_then(Lane::decoding) else { continue };
        let (text, draft) = (lane.completion.tokens(), lane.completion.draft());
        let known = if lane.completion.has_next_outcome() { text.len() } else { lane.state.cached() };
        let tokens = [&text[known.saturating_sub(states.len())..known], draft].concat();
        update.add(runner, lane.state, &tokens, known + draft.len(), states);
    }
    update.submit(runner);
}
