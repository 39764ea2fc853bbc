//! A request that has pages: what it starts from, and what it leaves for others.

use std::sync::Arc;
use std::task::{Poll, ready};

use super::Host;
use super::draft::Drafters;
use super::job::{Job, Reuse, Task};
use crate::Result;
use crate::platform::Instant;
use crate::state::{PageMemory, Prefill, Reservation, Restore, SequenceState, Text, whole_blocks};

/// The fewest tokens that are worth a wait for another request, or a checkpoint of their own.
const WORTH_SHARING: usize = 64;

pub struct Slot {
    pub job: Job,
    pub state: SequenceState,
    pub drafters: Drafters,
    /// Its entry among the model's prefills, until all its tokens are cached.
    prefill: Option<Arc<Prefill>>,
    /// The pages that are yet to come from the disk. Until they have, the sequence is not whole.
    restore: Option<Restore>,
    /// Whether its next tokens are a view's, whose features have not come.
    pub awaits_view: bool,
    /// The number of the last batch that it was in; 0 until it has had one.
    pub last_batch: u64,
}

/// What a job would start from.
pub struct Start {
    pub state: SequenceState,
    /// The most tokens that it has in common with any other text.
    common: usize,
    restore: Option<Restore>,
}

impl Start {
    /// The longest prefix of `job` that the model has. It is `None` if the job is to wait for a longer one, which another
    /// request is prefilling.
    pub fn find(job: &mut Job, reservation: &Reservation, now: Instant) -> Option<Self> {
        let (pools, len) = (reservation.pools(), job.tokens().len());
        if job.waits.last().is_some_and(|wait| !wait.is_over(now)) {
            return None;
        }
        if job.reuse == Reuse::Nothing {
            let mut state = SequenceState::new(reservation);
            state.aim_at(len);
            return Some(Self { state, common: 0, restore: None });
        }
        let (mut state, in_memory) = pools.prefixes().find(job.tokens(), &job.author, reservation);
        state.aim_at(len);
        let least = state.cached() + WORTH_SHARING;
        let disk = pools.disk.as_ref().filter(|_| job.reuse == Reuse::Any);
        let (restore, on_disk) = disk.map_or((None, 0), |disk| disk.find(job.tokens(), &job.author, least, &mut state));
        // Another's prefill is awaited even if it is only being read from the disk, so that the pages are held once.
        let closest = pools.prefills.closest((job.tokens(), pools.is_long(len)), &job.author, &job.waits);
        if let Some((prefill, shared)) =
            closest.filter(|&(_, shared)| shared >= least.max(whole_blocks(state.cached())))
        {
            job.waits.push(prefill.wait_for(shared));
            return None;
        }
        let common = job.waits.iter().map(|wait| wait.len()).fold(in_memory.max(on_disk), usize::max);
        Some(Self { state, common, restore })
    }
}

impl Slot {
    /// Its prompt is kept just before its end, after its preamble, after its last image, and where it parts from another.
    /// Anybody can use those lengths, unless it `is_one_clients`.
    pub fn new(
        mut job: Job,
        Start { mut state, common, restore }: Start,
        is_one_clients: bool,
        host: &impl Host,
    ) -> Self {
        let (now, drafters) = (host.now(), host.drafters(&job.author));
        job.start(state.cached(), now);
        if let Task::Generate(task) = &mut job.task {
            task.images.show(&mut state);
        }
        let prefill = if let Task::Generate(task) = &job.task {
            let (tokens, pools, author) = (job.tokens().to_vec(), state.pools(), job.author.clone());
            let is_long = pools.is_long(tokens.len());
            let text = Text::new(tokens, is_long, job.prompt().len(), author);
            let (prefill, unchanging) = (pools.prefills.begin(text, now), task.completion.unchanging_len());
            let end = if is_one_clients { unchanging } else { whole_blocks(unchanging) };
            if end > state.cached() {
                prefill.mark(end, false);
            }
            let partings = [common, task.preamble.min(unchanging)].map(whole_blocks).into_iter();
            partings.filter(|&len| len >= state.cached() + WORTH_SHARING).for_each(|len| prefill.mark(len, true));
            task.images.end().into_iter().filter(|&len| len > state.cached()).for_each(|len| prefill.mark(len, true));
            Some(prefill)
        } else {
            None
        };
        Self { job, state, drafters, prefill, restore, awaits_view: false, last_batch: 0 }
    }

    pub fn is_restoring(&self) -> bool {
        self.restore.is_some()
    }

    /// Reads one more page from the disk. It is false if that is not sound.
    pub fn restore(&mut self, memory: &mut impl PageMemory) -> Poll<Result<bool>> {
        let Some(restore) = &mut self.restore else { return Poll::Ready(Ok(true)) };
        let is_sound = ready!(restore.advance(&mut self.state, memory))?;
        if self.restore.take_if(|restore| restore.is_done()).is_some() {
            self.keep(false);
            self.pass_marks();
        }
        Poll::Ready(Ok(is_sound))
    }

    /// Gives its sequence the features that it needs next, if the tower has them.
    pub fn look(&mut self, host: &impl Host) -> Result<()> {
        if let (Task::Generate(task), Some(encoder)) = (&mut self.job.task, host.encoder()) {
            self.awaits_view = task.images.supply(&mut self.state, encoder, &self.job.author.salt)?.is_pending();
        }
        // It has no batch meanwhile, and others may wait for the text that it has read.
        if self.awaits_view && !self.is_restoring() {
            self.pass_marks();
        }
        Ok(())
    }

    /// Tells those who wait for its prefill that it goes on, and learns where the next of them needs a checkpoint.
    pub fn attend(&mut self, now: Instant) {
        if let (Some(prefill), Task::Generate(task)) = (&self.prefill, &mut self.job.task) {
            prefill.pulse.beat(now);
            task.completion.mark = prefill.next_mark(self.state.cached());
        }
    }

    /// Keeps its text if its last batch has reached a mark.
    pub fn pass_marks(&mut self) {
        let Some(prefill) = self.prefill.clone() else { return };
        prefill.pass_marks(self.state.cached(), |is_parting| self.keep(is_parting));
        self.prefill.take_if(|prefill| self.state.cached() >= prefill.len());
    }

    fn keep(&mut self, is_parting: bool) {
        if let (Task::Generate(_), None) = (&self.job.task, &self.restore) {
            let pools = self.state.pools().clone();
            pools.prefixes().keep(&mut self.state, &self.job.author, self.job.prompt().len(), is_parting);
        }
    }

    /// Leaves its pages to the model's prefixes.
    pub fn leave(mut self) -> Job {
        self.keep(false);
        self.job
    }
}
