//! Drafts with a small model that has the same vocabulary. It has executors and pages of its own.

use std::task::{Poll, ready};
use std::time::Duration;

use super::Model;
use crate::program::FIRST_VIEW_TOKEN;
use crate::runtime::{Allowance, Runner};
use crate::schedule::draft::{Acceptance, Drafter, Drafters};
use crate::schedule::{Batcher, Completion, Goal, Lane, Masked, Report};
use crate::state::{Author, Reservation, SequenceState, common_len};
use crate::{RequestId, Result, gpu};

/// It catches up with a long text for about this long before each of the model's steps.
const CATCHING_UP: Duration = Duration::from_millis(250);
/// A short answer would not repay that. So it drafts only if it lacks at most this many tokens, and so many more for each that
/// has been generated.
const MOST_BEHIND: (usize, usize) = (256, 16);

/// One completion's use of the small model.
pub struct ModelDrafter {
    model: Model,
    reservation: Reservation,
    author: Author,
    acceptance: Acceptance,
    batcher: Batcher,
    /// The length of the text when it was first asked, and its sequence. That is gone once it has had to give its memory back.
    first_len: Option<usize>,
    state: Option<SequenceState>,
    /// The text and the draft so far, while that is under way.
    drafting: Option<Completion>,
    /// Recurrent state cannot be taken back, so a fork stays at the end of the text.
    before_draft: Option<SequenceState>,
}

impl ModelDrafter {
    pub fn new(model: &Model, reservation: &Reservation, author: &Author) -> Self {
        Self {
            model: model.clone(),
            reservation: reservation.clone(),
            author: author.clone(),
            acceptance: Acceptance::default(),
            batcher: Batcher::new(Some(CATCHING_UP)),
            state: None,
            first_len: None,
            drafting: None,
            before_draft: None,
        }
    }
}

/// One of the small model's batches. Within a frame's `allowance` it never waits.
fn step(model: &Model, batcher: &mut Batcher, lane: Lane<'_>, allowance: Option<Allowance>) -> Poll<Vec<Report>> {
    let lanes = &mut [lane];
    let Some(allowance) = allowance else {
        return Poll::Ready(model.runner().block_on(|runner| batcher.poll(runner, model, lanes, false)));
    };
    let Some(mut runner) = model.runner_within(allowance) else { return Poll::Pending };
    runner.devices.gpus().for_each(gpu::Executor::look);
    let progress = batcher.poll(&mut *runner, model, lanes, false);
    if progress.is_pending() {
        runner.devices.gpus().for_each(|gpu| gpu.release(allowance.time));
    }
    progress
}

impl Drafter for ModelDrafter {
    fn forecast(&mut self, text: &[u32]) -> Vec<f64> {
        let first_len = *self.first_len.get_or_insert_with(|| {
            // It has no tower, so it drafts nothing for a prompt with images.
            let found = || self.reservation.pools().prefixes().find(text, &self.author, &self.reservation).0;
            self.state = text.iter().all(|&token| token < FIRST_VIEW_TOKEN).then(found);
            text.len()
        });
        let most_behind = MOST_BEHIND.0 + MOST_BEHIND.1 * (text.len() - first_len);
        let is_near = self.state.as_ref().is_some_and(|state| text.len() <= state.cached() + most_behind);
        let room = if is_near { (self.model.0.limits.context + 1).saturating_sub(text.len()) } else { 0 };
        self.acceptance.forecast(text).into_iter().take(room).collect()
    }

    fn draft(
        &mut self,
        runner: &mut dyn Runner,
        _: &SequenceState,
        completion: &Completion,
        depth: usize,
    ) -> Poll<Result<Vec<u32>>> {
        let (text, model) = (completion.tokens(), &self.model);
        let state = self.state.as_mut().expect("it has made an offer");
        let own = match &mut self.drafting {
            Some(own) => own,
            None => {
                state.go_back(common_len(state.tokens(), text).min(text.len() - 1));
                self.drafting.insert(Completion::new(&model.0.limits, text.to_vec(), completion.rules, depth)?)
            }
        };
        while !own.is_at_limit() {
            let goal = Goal::Generate { completion: own, masked: Masked::Never, drafters: &mut Drafters::default() };
            let lane = Lane { id: RequestId(0), state, goal };
            let mut report = ready!(step(model, &mut self.batcher, lane, runner.allowance())).remove(0);
            let Some(outcome) = report.outcomes.pop() else { break };
            own.accept(outcome?, state, None, &[])?;
            if state.is_recurrent() && own.generated().len() == 1 {
                self.before_draft = Some(state.clone());
            }
        }
        let draft = own.generated().to_vec();
        (self.state, self.drafting) = (self.before_draft.take().or(self.state.take()), None);
        self.acceptance.drafted(&draft);
        Poll::Ready(Ok(draft))
    }

    /// Its pages are left to the small model's later requests, or to whoever wants their memory.
    fn release(&mut self) {
        if let Some(mut state) = self.before_draft.take().or(self.state.take()) {
            let len = state.cached();
            self.reservation.pools().prefixes().keep(&mut state, &self.author, len, false);
        }
    }
}

impl Drop for ModelDrafter {
    fn drop(&mut self) {
        self.release();
    }
}
