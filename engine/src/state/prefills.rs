//! The prompts that are being prefilled, so that requests which arrive together read what they share once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::text::{Author, Text, whole_blocks};
use super::{Pulse, lock};
use crate::platform::Instant;

#[derive(Default)]
pub struct Prefills(Mutex<Vec<Weak<Prefill>>>);

pub struct Prefill {
    text: Text,
    /// The lengths at which it is to be kept as a prefix, and for each whether prompts part there.
    marks: Mutex<BTreeMap<usize, bool>>,
    pub pulse: Pulse,
}

/// A request's wait for another's prefill to reach a length.
pub struct Wait {
    prefill: Weak<Prefill>,
    len: usize,
}

impl Prefills {
    /// It is listed until the result is dropped.
    pub fn begin(&self, text: Text, now: Instant) -> Arc<Prefill> {
        let (prefill, mut all) =
            (Arc::new(Prefill { text, marks: Mutex::default(), pulse: Pulse::new(now) }), lock(&self.0));
        all.retain(|prefill| prefill.strong_count() > 0);
        all.push(Arc::downgrade(&prefill));
        prefill
    }

    /// The one that has the most of `tokens`, and how many. Those that have been `awaited` do not count.
    pub fn closest(
        &self,
        (tokens, is_long): (&[u32], bool),
        author: &Author,
        awaited: &[Wait],
    ) -> Option<(Arc<Prefill>, usize)> {
        let all = lock(&self.0);
        let others = all.iter().filter(|prefill| !awaited.iter().any(|wait| wait.prefill.ptr_eq(prefill)));
        let shared = |prefill: Arc<Prefill>| {
            let len = whole_blocks(prefill.text.shared_with(tokens, is_long, author));
            (prefill, len)
        };
        others.rev().filter_map(Weak::upgrade).map(shared).max_by_key(|&(_, len)| len)
    }
}

impl Prefill {
    pub fn len(&self) -> usize {
        self.text.tokens.len()
    }

    pub fn mark(&self, len: usize, is_parting: bool) {
        *lock(&self.marks).entry(len).or_default() |= is_parting;
    }

    /// Asks for it to be kept once it has `len` tokens.
    pub fn wait_for(self: &Arc<Self>, len: usize) -> Wait {
        self.mark(len, true);
        Wait { prefill: Arc::downgrade(self), len }
    }

    pub fn next_mark(&self, cached: usize) -> Option<usize> {
        lock(&self.marks).range(cached + 1..).next().map(|(&len, _)| len)
    }

    /// If `cached` tokens reach any marks, calls `keep` with whether prompts part at one, and only then ends the waits.
    pub fn pass_marks(&self, cached: usize, keep: impl FnOnce(bool)) {
        let mut marks = lock(&self.marks);
        let later = marks.split_off(&(cached + 1));
        let passed = std::mem::replace(&mut *marks, later);
        passed.into_values().reduce(|one, other| one || other).map(keep);
    }
}

impl Wait {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.prefill
            .upgrade()
            .is_none_or(|prefill| !lock(&prefill.marks).contains_key(&self.len) || !prefill.pulse.is_alive(now))
    }
}
