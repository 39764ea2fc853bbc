//! What every model in the process has been promised of every kind of memory.
//!
//! A promise must pass two tests. The promises together stay under a ceiling that was measured before the load, which is
//! exact however late the system's figures are. And they fit what is free now, since other programs come and go.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::{Pulse, lock};
use crate::Plan;
use crate::plan::{Amounts, GpuId, Memory};
use crate::platform::Instant;

/// Unused prefixes make a model grow only until it has one part in this many of the memory that its load left.
const THRIFTY_PARTS: u64 = 2;

pub static LEDGER: LazyLock<Arc<Ledger>> = LazyLock::new(Arc::default);

#[derive(Default)]
pub struct Ledger(Mutex<BTreeMap<u64, Record>>);

#[derive(Clone, Default)]
pub struct Record {
    /// What it may hold at once in weights, scratch and pools.
    promised: Amounts,
    /// The part of that which the system counts as used. RAM is counted only once it is written.
    visible: Amounts,
    /// Whether it is being loaded or resized, so that the system may count anything up to its promise.
    is_changing: bool,
    /// What it was promised by its load, and never gives back.
    least: Amounts,
    /// The bytes of its pages that have left their pools for the system's RAM.
    stored: u64,
    holder: Option<Weak<dyn Holder>>,
    /// Its requests that wait for memory.
    line: Vec<Weak<Place>>,
}

/// A request's place in the line for memory, which all models share. It lasts until it is dropped.
pub struct Place {
    arrived: Instant,
    /// What it lacks, if that is more than its own model's pages.
    short: Option<Memory>,
    pub pulse: Pulse,
}

/// A loaded model, as other models see it. The ledger is not locked during these calls.
pub trait Holder: Send + Sync {
    /// What it could give back now, and when the oldest prefix in that was used. Free pages count as never used.
    fn spare(&self) -> (Amounts, Option<Instant>);

    /// Gives back its free pages, or else about this `part` of its spare memory. If it is busy, it gives back some at its
    /// next step. Returns whether it has.
    fn give_back(&self, part: f64) -> bool;

    /// Whether it is running batches, so that waiting for its memory makes sense.
    fn is_working(&self) -> bool;

    fn has_plan(&self, plan: &Plan) -> bool;
}

/// What a model's promises are held against.
pub struct Terms {
    /// What all models may hold between them.
    pub ceiling: Amounts,
    /// Each of the model's GPUs. If one has a budget, that budget's number and what it must hold beside the plan.
    pub gpus: Vec<(GpuId, Option<(u64, u64)>)>,
    /// Measures what is free now, of those kinds of memory for which that can be told.
    pub gauge: Box<dyn Fn() -> Amounts + Send + Sync>,
    /// How much of that is to stay free.
    pub margins: Amounts,
}

/// One model's record in a ledger. Its bytes are given for each of its GPUs, and then for the CPU.
pub struct Account {
    ledger: Arc<Ledger>,
    number: u64,
    terms: Terms,
}

/// A memory that has too little room, and by how many bytes.
#[derive(Debug, Clone, Copy)]
pub struct Lack {
    pub memory: Memory,
    bytes: u64,
}

/// How much of the room a request may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Appetite {
    /// Only a part, since there are old prefixes that could go instead.
    Thrifty,
    Whole,
}

/// What to suppose of other models' memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Others {
    KeepAll,
    GiveBackSpare,
    /// They keep only what they were loaded with.
    AreIdle,
}

/// The most that one model could be promised in all.
pub struct Room<'a> {
    terms: &'a Terms,
    most: Amounts,
    own: Amounts,
}

impl Ledger {
    pub fn records(&self) -> Vec<Record> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn open(self: &Arc<Self>, terms: Terms) -> Account {
        let mut records = lock(&self.0);
        let number = records.last_key_value().map_or(0, |(last, _)| last + 1);
        records.insert(number, Record::default());
        Account { ledger: self.clone(), number, terms }
    }
}

impl Record {
    pub fn promised(&self) -> Amounts {
        self.promised.iter().chain([(Memory::Ram, self.stored)]).collect()
    }

    pub fn visible(&self) -> Amounts {
        self.visible.iter().chain([(Memory::Ram, self.stored)]).collect()
    }

    fn most_visible(&self) -> Amounts {
        if self.is_changing { self.promised() } else { self.visible() }
    }

    pub fn holder(&self) -> Option<Arc<dyn Holder>> {
        self.holder.as_ref()?.upgrade()
    }

    pub fn spare(&self) -> Amounts {
        self.holder().map(|holder| holder.spare().0).unwrap_or_default()
    }
}

impl Terms {
    /// What these `bytes` count against. A GPU fills the `room` in its dedicated memory first.
    fn spread(&self, bytes: &[u64], room: &Amounts) -> Amounts {
        let mut all = Amounts::from_iter([(Memory::Ram, bytes[self.gpus.len()])]);
        for (&(id, budget), &bytes) in self.gpus.iter().zip(bytes).filter(|&(_, &bytes)| bytes > 0) {
            let dedicated = bytes.min(room.of(Memory::Dedicated(id)).saturating_sub(all.of(Memory::Dedicated(id))));
            all.count(Memory::Gpu(id), bytes);
            all.count(Memory::Dedicated(id), dedicated);
            all.count(Memory::Ram, bytes - dedicated);
            budget.into_iter().for_each(|(number, beside)| all.count(Memory::Budget(number), bytes + beside));
        }
        all
    }
}

impl Room<'_> {
    /// What `bytes` and `stored` more in RAM would count against, or else the memory that they do not fit. What has been
    /// promised always fits.
    pub fn fit(&self, bytes: &[u64], stored: u64) -> Result<Amounts, Lack> {
        let most = Amounts::from_iter(self.most.iter().map(|(memory, most)| (memory, most.max(self.own.of(memory)))));
        let wanted = self.terms.spread(bytes, &most);
        let all = wanted.clone() + &Amounts::from_iter([(Memory::Ram, stored)]);
        let short = all.iter().find(|&(memory, bytes)| bytes > most.of(memory));
        short.map_or(Ok(wanted), |(memory, bytes)| Err(Lack { memory, bytes: bytes - most.of(memory) }))
    }
}

impl Account {
    fn with_record<T>(&self, change: impl FnOnce(&mut Record) -> T) -> T {
        change(lock(&self.ledger.0).get_mut(&self.number).expect("an account has a record until it is dropped"))
    }

    fn others(&self) -> Vec<Record> {
        let records = lock(&self.ledger.0);
        records.iter().filter(|&(&number, _)| number != self.number).map(|(_, record)| record.clone()).collect()
    }

    /// The most that all models may hold between them now.
    fn measure(&self) -> Amounts {
        let visible = || lock(&self.ledger.0).values().map(Record::most_visible).sum::<Amounts>();
        // A model may grow or shrink meanwhile, which must not look like another program's use.
        let (before, free, after) = (visible(), (self.terms.gauge)(), visible());
        let most = self.terms.ceiling.iter().map(|(memory, ceiling)| {
            let ours = free.known(memory).map(|free| free + before.of(memory).max(after.of(memory)));
            (memory, ours.map_or(ceiling, |ours| ceiling.min(ours.saturating_sub(self.terms.margins.of(memory)))))
        });
        most.collect()
    }

    pub fn room(&self, others: Others) -> Room<'_> {
        let kept = |record: &Record| match others {
            Others::KeepAll => record.promised(),
            Others::GiveBackSpare => record.promised() - &record.spare(),
            Others::AreIdle => record.least.clone(),
        };
        let most = self.measure() - &self.others().iter().map(kept).sum();
        Room { terms: &self.terms, most, own: self.with_record(|record| record.promised()) }
    }

    /// Is promised the first of `wishes` that there is room for, with `stored` more in RAM, and returns its index.
    /// Otherwise it returns the memory that the last one lacks.
    pub fn ask(&self, wishes: &[Vec<u64>], stored: u64, appetite: Appetite) -> Result<usize, Lack> {
        let (all, mut records) = (self.measure(), lock(&self.ledger.0));
        let others = records.iter().filter(|&(&number, _)| number != self.number);
        let most = all - &others.map(|(_, record)| record.promised()).sum();
        let record = records.get_mut(&self.number).expect("an account has a record until it is dropped");
        let mut room = Room { terms: &self.terms, most, own: record.promised() };
        if appetite == Appetite::Thrifty {
            let part = |(memory, most): (Memory, u64)| match (memory, record.least.of(memory)) {
                (Memory::Dedicated(_), _) => (memory, most),
                (_, least) => (memory, most.min(least + most.saturating_sub(least) / THRIFTY_PARTS)),
            };
            room.most = room.most.iter().map(part).collect();
        }
        let mut short = Lack { memory: Memory::Ram, bytes: stored };
        for (index, bytes) in wishes.iter().enumerate() {
            match room.fit(bytes, record.stored + stored) {
                Ok(promised) => {
                    (record.promised, record.stored) = (promised, record.stored + stored);
                    return Ok(index);
                }
                Err(lack) => short = lack,
            }
        }
        Err(short)
    }

    /// Whether it has been promised more than there now is, since other programs have taken some.
    pub fn is_overdrawn(&self) -> bool {
        let room = self.room(Others::KeepAll);
        room.own.iter().any(|(memory, bytes)| bytes > room.most.of(memory))
    }

    /// Has other models give back their spare memory until `bytes` fit. Returns whether they do.
    pub fn clear_room_for(&self, bytes: &[u64]) -> bool {
        loop {
            match self.room(Others::KeepAll).fit(bytes, 0) {
                Err(short) if self.reclaim(short, None) => {}
                outcome => return outcome.is_ok(),
            }
        }
    }

    /// Is promised what a plan takes at first, which the planner has found room for.
    pub fn begin(&self, bytes: &[u64]) {
        let least = self.terms.spread(bytes, &self.room(Others::KeepAll).most);
        self.with_record(|record| (record.promised, record.least, record.is_changing) = (least.clone(), least, true));
    }

    /// Notes that it can give back even what it was loaded with.
    pub fn owe_nothing(&self) {
        self.with_record(|record| record.least = Amounts::default());
    }

    /// Lowers its promise to `bytes`, of which the system counts the `visible` ones as used.
    pub fn settle(&self, bytes: &[u64], visible: &[u64], is_changing: bool) {
        self.with_record(|record| {
            let [promised, visible] = [bytes, visible].map(|bytes| self.terms.spread(bytes, &record.promised));
            (record.promised, record.visible, record.is_changing) = (promised, visible, is_changing);
        });
    }

    pub fn release_stored(&self, bytes: u64) {
        self.with_record(|record| record.stored -= bytes);
    }

    pub fn stored(&self) -> u64 {
        self.with_record(|record| record.stored)
    }

    /// What it would give back if it kept just `bytes`, and let go of `stored` in RAM.
    pub fn surplus(&self, bytes: &[u64], stored: u64) -> Amounts {
        let promised = self.with_record(|record| record.promised.clone());
        let mut surplus = promised.clone() - &self.terms.spread(bytes, &promised);
        surplus.count(Memory::Ram, stored);
        surplus
    }

    pub fn belongs_to(&self, holder: Weak<dyn Holder>) {
        self.with_record(|record| record.holder = Some(holder));
    }

    /// Has another model give back what is lacking, the least recently used first, but none that was used after `before`.
    /// Returns whether one has.
    pub fn reclaim(&self, Lack { memory, bytes }: Lack, before: Option<Instant>) -> bool {
        let holders = self.others().into_iter().filter_map(|record| record.holder());
        let mut lenders = Vec::from_iter(holders.filter_map(|holder| {
            let (spare, used) = holder.spare();
            (spare.of(memory) > 0 && (before.is_none() || used <= before))
                .then(|| (used, bytes as f64 / spare.of(memory) as f64, holder))
        }));
        lenders.sort_by_key(|(used, ..)| *used);
        lenders.iter().any(|(_, part, holder)| holder.give_back(*part))
    }

    /// Has later requests wait for one that `arrived` then, and is `short` of memory.
    pub fn join_line(&self, arrived: Instant, short: Option<Memory>, now: Instant) -> Arc<Place> {
        let place = Arc::new(Place { arrived, short, pulse: Pulse::new(now) });
        self.with_record(|record| {
            record.line.retain(|place| place.strong_count() > 0);
            record.line.push(Arc::downgrade(&place));
        });
        place
    }

    /// Whether a request that `arrived` then must let an earlier one have memory that this model holds.
    pub fn is_preceded(&self, arrived: Instant, now: Instant) -> bool {
        let records = lock(&self.ledger.0);
        let own = &records[&self.number];
        let has_grown_in = |memory| own.promised().of(memory) > own.least.of(memory);
        records.iter().any(|(&number, record)| {
            let mut earlier = record.line.iter().filter_map(Weak::upgrade).filter(|place| place.arrived < arrived);
            earlier.any(|place| {
                place.pulse.is_alive(now) && (number == self.number || place.short.is_some_and(has_grown_in))
            })
        })
    }

    pub fn others_are_working(&self) -> bool {
        self.others().iter().filter_map(Record::holder).any(|holder| holder.is_working())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        lock(&self.ledger.0).remove(&self.number);
    }
}
