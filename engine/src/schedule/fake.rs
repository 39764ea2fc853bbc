//! A runner and a clock for tests. Its pages hold tokens in place of keys and values, so it sees any mistake in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, ready};
use std::time::Duration;

use super::draft::{Drafters, StepTimes};
use super::{Host, Limits};
use crate::plan::{Amounts, Costs, Memory};
use crate::platform::Instant;
use crate::program::{
    Arithmetic, Batch, CacheType, Capacity, Input, Keeping, MAX_SEQUENCES, Outcome, PAGE, Sequence, Wanted,
};
use crate::runtime::{Runner, Stub, Ticket};
use crate::sample::Draw;
use crate::state::{Author, Disk, Ledger, PageMemory, Pools, Reservation, Rules, SequenceState, StoredPage, Terms};
use crate::{Error, Result};

pub const CAPACITY: Capacity = Capacity::whole(2000, 200, CacheType::F16);
pub const LIMITS: Limits = Limits {
    context: CAPACITY.context,
    vocabulary: 333,
    suppressed: Vec::new(),
    width: 1,
    pooling: None,
    is_encoder: false,
    has_logits: true,
    admits_views: false,
};
pub const KEEPINGS: [Keeping; 3] = [Keeping::Everything, Keeping::Window(300), Keeping::Recurrent];
/// The time that a batch takes, and what each of its rows adds.
const BATCH_TIME: Duration = Duration::from_millis(10);
const ROW_TIME: Duration = Duration::from_millis(1);
/// A page is shared among this many layers.
const LAYERS: usize = 8;
pub const PAGE_BYTES: u64 = 4 * PAGE as u64;
const RUBBISH: [u32; PAGE] = [u32::MAX; PAGE];

fn digest(start: u32, tokens: &[u32]) -> u32 {
    tokens.iter().fold(start, |digest, token| (digest ^ token).wrapping_mul(0x0100_0193).wrapping_add(1))
}

/// The token that the fake model samples after `text`. It is never a control token.
pub fn next_token(text: &[u32], draw: &Draw) -> u32 {
    3 + (digest(draw.noise[0], text) >> 8) % 330
}

type MakeDrafters = dyn Fn(&Clock) -> Drafters + Send + Sync;

#[derive(Clone)]
pub struct Clock {
    now: Arc<Mutex<Instant>>,
    times: Arc<Mutex<StepTimes>>,
    /// There are no drafters, unless a test sets some.
    pub make_drafters: Arc<MakeDrafters>,
}

impl Clock {
    pub fn pass(&self, time: Duration) {
        *self.now.lock().unwrap() += time;
    }
}

impl Host for Clock {
    fn now(&self) -> Instant {
        *self.now.lock().unwrap()
    }

    fn others_are_working(&self) -> bool {
        false
    }

    fn drafters(&self, _: &Author) -> Drafters {
        (self.make_drafters)(self)
    }

    fn step_times(&self) -> MutexGuard<'_, StepTimes> {
        self.times.lock().unwrap()
    }
}

type Outcomes = Vec<(usize, Outcome)>;

pub struct Fake {
    pub clock: Clock,
    /// The time that a batch of so many rows takes.
    pub batch_time: fn(usize) -> Duration,
    pub pools: Arc<Pools>,
    /// A page of recurrent state is the digest of a text, and then a guess's tokens.
    pub pages: BTreeMap<Keeping, Vec<[u32; PAGE]>>,
    /// The most pages of a kind that it grants, whatever the ledger says.
    pub room: usize,
    ram: usize,
    /// Whether every other answer is pending, as in frames.
    pub stalls: bool,
    has_stalled: bool,
    /// Whether it keeps nothing and always samples one token, so that it takes no time.
    pub is_hollow: bool,
    /// Every batch so far, with the time at which it was submitted.
    pub log: Vec<(Instant, Batch)>,
    pub copies: usize,
    pub stores: usize,
    pub resizes: usize,
    sampled: Vec<u32>,
    outcomes: Vec<(Stub, Duration, Outcomes)>,
}

/// How a fake model is loaded.
pub struct Setup {
    pub capacity: Capacity,
    /// The pages that there is RAM for, of all kinds.
    pub ram: usize,
    pub disk: Option<Disk>,
}

impl Setup {
    /// A context that is taken as it fills.
    pub fn growing(ram: usize) -> Self {
        Self { capacity: Capacity { reserved: PAGE, ..CAPACITY }, ram, disk: None }
    }
}

impl Fake {
    /// It reserves whole contexts, and has all the memory that it wants.
    pub fn new(keepings: &[Keeping]) -> Self {
        Self::with(keepings, Setup { capacity: CAPACITY, ram: 1 << 20, disk: None })
    }

    /// The first of `keepings` must be [`Keeping::Everything`], from which it learns each text.
    pub fn with(keepings: &[Keeping], Setup { capacity, ram, disk }: Setup) -> Self {
        let pages = keepings.iter().map(|&keeping| (keeping, vec![PAGE_BYTES / LAYERS as u64; LAYERS]));
        let costs = Costs { pages: pages.collect(), ..Costs::default() };
        let ceiling = Amounts::from_iter([(Memory::Ram, ram as u64 * PAGE_BYTES)]);
        let terms = Terms { ceiling, gpus: Vec::new(), gauge: Box::new(Amounts::default), margins: Amounts::default() };
        let account = Arc::<Ledger>::default().open(terms);
        account.begin(&[costs.held(|keeping| keeping.least_pages(capacity))]);
        let rules = Rules {
            capacity,
            reserves: capacity.reserved == capacity.context,
            checkpoints: 3,
            longest_short_text: None,
        };
        Self {
            clock: Clock {
                now: Arc::new(Instant::now().into()),
                times: Arc::new(StepTimes::new(true).into()),
                make_drafters: Arc::new(|_| Drafters::default()),
            },
            batch_time: |rows| BATCH_TIME + ROW_TIME * rows as u32,
            pools: Arc::new(Pools::new(rules, vec![costs], account, disk)),
            pages: keepings.iter().map(|&keeping| (keeping, vec![RUBBISH; keeping.least_pages(capacity)])).collect(),
            ram,
            room: usize::MAX,
            stalls: false,
            has_stalled: false,
            is_hollow: false,
            log: Vec::new(),
            copies: 0,
            stores: 0,
            resizes: 0,
            sampled: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    pub fn block_on<T>(&mut self, mut work: impl FnMut(&mut Self) -> Poll<T>) -> T {
        loop {
            if let Poll::Ready(result) = work(self) {
                return result;
            }
        }
    }

    pub fn reservation(&mut self) -> Reservation {
        let pools = self.pools.clone();
        self.block_on(|fake| Reservation::new(&pools, fake)).unwrap()
    }

    pub fn sequence(&mut self) -> SequenceState {
        SequenceState::new(&self.reservation())
    }

    /// Lets `begin` shrink the pools.
    pub fn shrink(&mut self, begin: impl FnOnce(&Pools, &mut Self)) {
        let pools = self.pools.clone();
        self.block_on(|fake| pools.finish_resizes(fake)).unwrap();
        begin(&pools, self);
        self.block_on(|fake| pools.finish_resizes(fake)).unwrap();
    }

    fn assert_within_ram(&self) {
        let held =
            self.pages.values().map(Vec::len).sum::<usize>() + (self.pools.account.stored() / PAGE_BYTES) as usize;
        assert!(held <= self.ram, "{held} pages in RAM for {}", self.ram);
    }

    fn stall(&mut self) -> Poll<()> {
        self.has_stalled = self.stalls && !self.has_stalled;
        if self.has_stalled { Poll::Pending } else { Poll::Ready(()) }
    }

    fn page(&mut self, keeping: Keeping, page: u32) -> &mut [u32; PAGE] {
        &mut self.pages.get_mut(&keeping).unwrap()[page as usize]
    }

    /// Caches a sequence's `tokens`, and returns its whole text, on which all its kinds of state must agree.
    fn run(&mut self, sequence: &Sequence, tokens: &[u32]) -> Vec<u32> {
        let (positions, mut text) = (sequence.positions(), Vec::new());
        for table in &sequence.pages.tables {
            for (position, &token) in positions.clone().zip(tokens) {
                self.page(table.keeping, table.page(position / PAGE))[position % PAGE] = token;
            }
            let first = if let Keeping::Window(window) = table.keeping {
                (positions.start + 1).saturating_sub(window)
            } else {
                0
            };
            let pages = &self.pages[&table.keeping];
            let seen =
                Vec::from_iter((first..positions.end).map(|at| pages[table.page(at / PAGE) as usize][at % PAGE]));
            assert!(text.is_empty() || text[first..] == seen, "the window has other tokens");
            text = if text.is_empty() { seen } else { text };
        }
        if let Some(pages) = sequence.pages.recurrence {
            let source = pages.source.map_or([0; PAGE], |page| *self.page(Keeping::Recurrent, page));
            let before = digest(source[0], &source[1..][..pages.unfolded]);
            assert_eq!(before, digest(0, &text[..positions.start]), "the recurrent state is of other tokens");
            let written = if pages.is_guess { [&[before], tokens].concat() } else { vec![digest(before, tokens)] };
            let destination = self.page(Keeping::Recurrent, pages.destination);
            *destination = RUBBISH;
            destination[..written.len()].copy_from_slice(&written);
        }
        text
    }
}

/// No page that a sequence writes may be in another sequence of the batch, since a GPU runs them all at once.
fn assert_no_race(batch: &Batch) {
    let (mut written, mut read) = (BTreeSet::new(), BTreeSet::new());
    for sequence in &batch.sequences {
        for table in &sequence.pages.tables {
            let (earlier, own) = table.pages.split_at(sequence.position / PAGE - table.first);
            read.extend(earlier.iter().map(|&page| (table.keeping, page)));
            assert!(own.iter().all(|&page| written.insert((table.keeping, page))));
        }
        if let Some(pages) = sequence.pages.recurrence {
            assert!(written.insert((Keeping::Recurrent, pages.destination)));
            read.extend(pages.source.map(|page| (Keeping::Recurrent, page)));
        }
    }
    assert!(written.is_disjoint(&read));
}

impl Runner for Fake {
    fn batch_limit(&mut self, sequences: &[Range<usize>], most: usize, arithmetic: Arithmetic) -> Result<usize> {
        let rows: usize = sequences.iter().map(Range::len).sum();
        Ok(rows.min(most).min(if arithmetic == Arithmetic::MatVec { MAX_SEQUENCES } else { self.pools.capacity.batch }))
    }

    fn last_work(&self) -> Option<Instant> {
        None
    }

    fn can_follow(&self, ticket: &Ticket) -> bool {
        self.outcomes.last().is_some_and(|(stub, ..)| stub.is_of(ticket))
    }

    fn submit(&mut self, batch: Batch) -> Result<Ticket> {
        if self.is_hollow {
            let (ticket, outputs) = (Ticket::default(), batch.outputs());
            let outcomes = outputs.iter().map(|output| (output.sequence, Outcome::Token(3)));
            self.outcomes = vec![(ticket.stub(), BATCH_TIME, outcomes.collect())];
            return Ok(ticket);
        }
        assert_no_race(&batch);
        let mut outcomes = Vec::new();
        for (index, sequence) in batch.sequences.iter().enumerate() {
            let tokens = match &sequence.input {
                Input::Tokens(tokens) | Input::Paired { tokens, .. } => tokens.clone(),
                Input::Sampled(index) => vec![self.sampled[*index]],
            };
            let text = self.run(sequence, &tokens);
            let own = match &sequence.wanted {
                Wanted::Nothing => Vec::new(),
                Wanted::Tokens(draws) => {
                    let ends = text.len() + 1 - draws.len()..;
                    ends.zip(draws).map(|(end, draw)| Outcome::Token(next_token(&text[..end], draw))).collect()
                }
                Wanted::Logits(rows) => vec![Outcome::Logits(vec![0.0; LIMITS.vocabulary]); *rows],
                Wanted::Pooled(_) => vec![Outcome::Hidden(vec![tokens[tokens.len() - 1] as f32])],
                Wanted::Hidden => vec![Outcome::Hidden(tokens.iter().map(|&token| token as f32).collect())],
            };
            outcomes.extend(own.into_iter().map(|outcome| (index, outcome)));
        }
        let token =
            |(_, outcome): &(usize, Outcome)| if let Outcome::Token(token) = outcome { Some(*token) } else { None };
        self.sampled = outcomes.iter().filter_map(token).collect();
        let ticket = Ticket::default();
        self.outcomes.push((ticket.stub(), (self.batch_time)(batch.rows()), outcomes));
        self.log.push((self.clock.now(), batch));
        Ok(ticket)
    }

    fn poll(&mut self, ticket: &Ticket, each: &mut dyn FnMut(usize, Result<Outcome>)) -> Poll<Result<()>> {
        ready!(self.stall());
        let (_, time, outcomes) = self.outcomes.iter_mut().rfind(|(stub, ..)| stub.is_of(ticket)).unwrap();
        self.clock.pass(*time);
        outcomes.drain(..).for_each(|(index, outcome)| each(index, Ok(outcome)));
        Poll::Ready(Ok(()))
    }
}

impl PageMemory for Fake {
    fn resize(&mut self, keeping: Keeping, pages: usize, used: usize) -> Poll<Result<()>> {
        if pages > self.room {
            return Poll::Ready(Err(Error::DoesNotFit("no room".into())));
        }
        ready!(self.stall());
        if self.is_hollow {
            return Poll::Ready(Ok(()));
        }
        let pool = self.pages.get_mut(&keeping).unwrap();
        self.resizes += 1;
        pool.truncate(used);
        pool.resize(pages, RUBBISH);
        self.assert_within_ram();
        Poll::Ready(Ok(()))
    }

    fn copy(&mut self, keeping: Keeping, from: u32, to: u32) {
        if !self.is_hollow {
            *self.page(keeping, to) = *self.page(keeping, from);
        }
        self.copies += 1;
    }

    fn store(&mut self, keeping: Keeping, page: u32, stored: &StoredPage) -> Result<()> {
        if !self.is_hollow {
            stored.bytes().as_mut_slice().copy_from_slice(self.page(keeping, page));
        }
        self.stores += 1;
        self.assert_within_ram();
        Ok(())
    }

    fn load(&mut self, keeping: Keeping, stored: &StoredPage, page: u32) -> Result<()> {
        self.page(keeping, page).copy_from_slice(stored.bytes().as_slice());
        Ok(())
    }

    fn flush(&mut self) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }
}
