//! Text that is being written, and the rounds that take one or more such texts a step further.

use std::task::{Poll, ready};

use super::pass::{Goal, Output, Pass};
use super::step::{Cut, Step};
use super::{Model, Session};
use crate::program::MAX_MATVEC_TOKENS;
use crate::runtime::runner::Runner;
use crate::sample::{Draw, Masking, require_finite};
use crate::{Error, Result, Sampling};

/// How far before a prompt's end its checkpoint is. A chat template may rewrite the opening of the last answer, which is
/// a few tokens, and this many take just one more pass of the decoding kernels.
pub const REWRITTEN: usize = MAX_MATVEC_TOKENS;

/// A prompt and what has been written after it. Its session has a beginning of that.
pub struct Draft {
    tokens: Vec<u32>,
    prompt_len: usize,
    limit: usize,
    rules: Sampling,
    /// The length at which its session is to get a checkpoint, until that has been asked for.
    mark: Option<usize>,
    /// The pass on the last token, if it was queued before the host knew that token.
    ahead: Option<Pass>,
}

/// Who may pick a draft's next token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Picker {
    /// A mask must see the logits.
    Host,
    Any,
    /// And the token after it too, so that the GPU need never wait for the host.
    AnyAndAhead,
}

/// What a round gives a draft that it has read to the end.
pub enum Choice {
    Token(u32),
    Logits(Vec<f32>),
}

impl Draft {
    pub fn new(model: &Model, prompt: Vec<u32>, rules: Sampling, limit: usize) -> Result<Self> {
        if model.pooling().is_some() {
            return Err(Error::Unsupported("use of the model: it makes embeddings and not text".into()));
        }
        rules.validate()?;
        model.admit(0, &prompt)?;
        Ok(Self { prompt_len: prompt.len(), tokens: prompt, limit, rules, mark: None, ahead: None })
    }

    /// `session` has some of the prompt's beginning, and not its last token. The checkpoint is at a multiple of `block`,
    /// where a later request can use it.
    pub fn start_on(&mut self, session: &mut Session, block: usize) {
        session.aim_at(self.prompt_len);
        let (had, unchanging) = (session.cached(), self.prompt_len.saturating_sub(REWRITTEN));
        self.mark = (self.prompt_len > had + 1).then(|| had.max(unchanging / block * block));
    }

    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    pub fn written(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    pub fn is_at_limit(&self) -> bool {
        self.written().len() == self.limit
    }

    /// Fails if the last token has no place in the context, so that no other can follow.
    pub fn check_room(&self, model: &Model) -> Result<()> {
        let (needed, context) = (self.tokens.len(), model.plan().context);
        if needed > context { Err(Error::ContextFull { needed, context }) } else { Ok(()) }
    }

    /// Then it must have the next round to itself.
    pub fn is_ahead(&self) -> bool {
        self.ahead.is_some()
    }

    /// The pass that was queued ahead counts for nothing.
    pub fn forget_ahead(&mut self) {
        self.ahead = None;
    }

    /// Whether more than one token is left for `session` to read.
    pub fn is_prefilling(&self, session: &Session) -> bool {
        self.tokens.len() > session.cached_for(self.tokens.len()) + 1
    }

    /// Writes the next token. A mask has no say in the `spared` ones.
    pub fn accept(&mut self, choice: Choice, masking: Option<&mut Masking<'_>>, spared: &[u32]) -> Result<u32> {
        if let Choice::Logits(logits) = &choice {
            require_finite(logits)?;
        }
        let token = match (choice, masking) {
            (Choice::Token(token), _) => token,
            (Choice::Logits(mut logits), None) => self.draw(0).pick(&mut logits),
            (Choice::Logits(mut logits), Some(masking)) => masking.pick(&self.draw(0), &mut logits, spared)?,
        };
        self.tokens.push(token);
        Ok(token)
    }

    /// For the token after its own and `unseen` more.
    fn draw(&self, unseen: usize) -> Draw<'_> {
        let known = self.rules.penalty_window().saturating_sub(unseen).min(self.tokens.len());
        let recent = &self.tokens[self.tokens.len() - known..];
        Draw { rules: &self.rules, recent, noise: self.rules.noise(self.tokens.len() + unseen) }
    }

    /// What the next step may read. Recurrent state exists only between steps, so a step stops at its checkpoint.
    fn unfed(&mut self, session: &mut Session) -> &[u32] {
        let (len, is_recurrent) = (session.cached(), session.model.0.reach.recurrent);
        if let Some(mark) = self.mark.take_if(|mark| *mark == len || !is_recurrent) {
            session.checkpoints.want(mark);
        }
        &self.tokens[len..self.mark.unwrap_or(self.tokens.len())]
    }
}

/// A draft with its session.
pub struct Lane<'a> {
    pub session: &'a mut Session,
    pub draft: &'a mut Draft,
}

/// A step for some lanes, which must be the same until it is ready.
pub struct Round {
    /// Its counts say how many of the lanes are in it.
    pub step: Step,
    runs_ahead: bool,
}

impl Round {
    /// Takes up to `most` tokens of the first of `lanes`, which are at most `MAX_STEP_SEQUENCES`. `picker` is the first's.
    pub fn new(runner: &mut Runner, lanes: &mut [Lane<'_>], most: usize, picker: Picker) -> Result<Self> {
        let runs_ahead = lanes.len() == 1 && picker == Picker::AnyAndAhead && runner.can_run_ahead();
        let Lane { session, draft } = &mut lanes[0];
        if let Some(pass) = draft.ahead.take() {
            session.commit(&draft.tokens[draft.tokens.len() - 1..]);
            return Ok(Self { step: Step::queued_ahead(pass), runs_ahead });
        }
        lanes.iter_mut().for_each(|lane| lane.session.aim_at(lane.draft.tokens.len()));
        let unread: Vec<_> = lanes.iter().map(|lane| lane.draft.tokens.len() - lane.session.cached()).collect();
        let feeds = lanes.iter_mut().map(|lane| (lane.session.cached(), lane.draft.unfed(lane.session)));
        let cut = Cut::new(runner, &feeds.collect::<Vec<_>>(), most)?;
        let rows = cut.last_rows(|lane, count| count == unread[lane]);
        let is_picked = cut.counts.len() == 1 && rows.len() == 1 && picker != Picker::Host && runner.picks();
        let goal = if is_picked { Goal::token(&lanes[0].draft.draw(0)) } else { Goal::Logits(rows) };
        Ok(Self { step: cut.toward(goal, runner), runs_ahead: runs_ahead && is_picked })
    }

    /// For each lane in it, what its next token comes from, or nothing if it has more to read.
    pub fn poll(&mut self, runner: &mut Runner, lanes: &mut [Lane<'_>]) -> Poll<Result<Vec<Option<Choice>>>> {
        let lanes = &mut lanes[..self.step.counts.len()];
        let mut sessions: Vec<_> = lanes.iter_mut().map(|lane| &mut *lane.session).collect();
        ready!(self.step.launch(runner, &mut sessions))?;
        if self.runs_ahead {
            ready!(lanes[0].run_ahead(runner))?;
            self.runs_ahead = false;
        }
        Poll::Ready(Ok(match ready!(runner.collect(&mut self.step.pass))? {
            Output::Token(token) => vec![Some(Choice::Token(token))],
            Output::Rows(all) => {
                let mut rows = all.chunks_exact(runner.vocabulary).map(|logits| Choice::Logits(logits.to_vec()));
                let is_read = |lane: &Lane<'_>| lane.session.cached() == lane.draft.tokens.len();
                lanes.iter().map(|lane| is_read(lane).then(|| rows.next()).flatten()).collect()
            }
        }))
    }
}

impl Lane<'_> {
    /// Queues a pass on the token that is still being picked, if another is to follow that.
    fn run_ahead(&mut self, runner: &mut Runner) -> Poll<Result<()>> {
        let Self { session, draft } = self;
        let len = draft.tokens.len();
        let is_served = len < session.model.plan().context && session.cached_for(len + 1) == len;
        if draft.written().len() + 1 < draft.limit && is_served {
            let sequence = ready!(session.begin(runner, 1))?;
            let mut pass = runner.new_pass(Vec::new(), Goal::token(&draft.draw(1)));
            ready!(runner.launch(&mut pass, &mut [sequence]))?;
            draft.ahead = Some(pass);
        }
        Poll::Ready(Ok(()))
    }
}
