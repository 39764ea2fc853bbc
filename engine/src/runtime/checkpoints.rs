//! How far back a session can go, and the copies of its state that let it go further. This is only the bookkeeping.
//!
//! A full cache can be cut anywhere. A sliding window's ring has room for a step more than the window, so it can go back
//! that far from the furthest that it was ever written. Recurrent state cannot go back at all.

use std::ops::RangeInclusive;
use std::task::{Poll, ready};

use crate::program::{Capacity, Op, Program};

/// What limits a model's rewinding.
#[derive(Debug, Clone, Copy, Default)]
pub struct RewindLimits {
    /// The positions in the smallest ring.
    ring: Option<usize>,
    /// How far a ring that has wrapped can go back.
    slack: usize,
    pub recurrent: bool,
}

impl RewindLimits {
    pub fn new(program: &Program, capacity: Capacity) -> Self {
        let ring = program.stages.iter().filter_map(|stage| stage.attention()?.0.ring(capacity)).min();
        let recurrent = program.stages.iter().flat_map(|stage| &stage.ops).any(|op| matches!(op, Op::DeltaNet { .. }));
        Self { ring, slack: capacity.batch + 1, recurrent }
    }

    /// The shortest length that the rings still serve once positions up to `end` have been written.
    fn floor_after(self, end: usize) -> usize {
        if self.ring.is_some_and(|ring| end > ring) { end - self.slack } else { 0 }
    }
}

#[derive(Clone)]
pub struct Checkpoints<Saved> {
    limits: RewindLimits,
    /// The shortest length that the rings can be rewound to.
    floor: usize,
    /// The most lengths to want, and the most copies to keep.
    most: usize,
    /// Lengths to keep within reach. Nothing is copied until a step would put one out of reach.
    wanted: Vec<usize>,
    /// The copies, oldest first, each with the lengths that it can be rewound to.
    saved: Vec<(RangeInclusive<usize>, Saved)>,
}

impl<Saved> Checkpoints<Saved> {
    pub fn new(limits: RewindLimits, most: usize) -> Self {
        Self { limits, floor: 0, most, wanted: Vec::new(), saved: Vec::new() }
    }

    /// Asks that the session can be rewound to `len`. With recurrent state, `len` must be the session's length.
    /// Otherwise it may lie ahead.
    pub fn want(&mut self, len: usize) {
        if len > 0 && !self.wanted.contains(&len) && !self.saved.iter().any(|(serves, _)| serves.contains(&len)) {
            self.wanted.push(len);
            self.wanted.drain(..self.wanted.len().saturating_sub(self.most));
        }
    }

    /// To be called before a step of `tokens` on a session of `len`. It calls `save` if this is the last chance.
    pub fn before_step<E>(
        &mut self,
        len: usize,
        tokens: usize,
        save: impl FnOnce() -> Poll<Result<Saved, E>>,
    ) -> Poll<Result<(), E>> {
        let floor = self.floor.max(self.limits.floor_after(len + tokens));
        if self.wanted.iter().any(|&wanted| wanted <= len && (self.limits.recurrent || wanted < floor)) {
            if self.saved.len() == self.most {
                self.saved.remove(0);
            }
            self.saved.push((self.live(len), ready!(save())?));
            self.wanted.retain(|&wanted| wanted > len);
        }
        self.floor = floor;
        Poll::Ready(Ok(()))
    }

    /// The longest length up to `target` that a session of `len` can go back to.
    pub fn nearest(&self, len: usize, target: usize) -> usize {
        let all = self.saved.iter().map(|(serves, _)| serves.clone()).chain([self.live(len)]);
        all.filter(|serves| *serves.start() <= target).map(|serves| target.min(*serves.end())).max().unwrap_or(0)
    }

    /// Goes back from `len` to a `target` that [`Self::nearest`] gave, and returns what must be restored, if anything.
    pub fn go_back(&mut self, len: usize, target: usize) -> Option<&Saved> {
        let is_live = self.live(len).contains(&target);
        self.wanted.retain(|&wanted| wanted <= target && is_live);
        self.saved.retain_mut(|(serves, _)| {
            *serves = *serves.start()..=target.min(*serves.end());
            target > 0 && !serves.is_empty()
        });
        if target == 0 {
            self.floor = 0;
        }
        let (serves, saved) = self.saved.iter().find(|(serves, _)| !is_live && serves.contains(&target))?;
        self.floor = *serves.start();
        Some(saved)
    }

    /// The lengths that the session's own state can be rewound to, with no copy.
    fn live(&self, len: usize) -> RangeInclusive<usize> {
        (if self.limits.recurrent { len } else { self.floor })..=len
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const WINDOW: usize = 5;
    const BATCH: usize = 4;

    /// A ring and a recurrent state that show what they were given.
    #[derive(Clone, Default)]
    struct State {
        ring: [u32; WINDOW + BATCH],
        recurrent: Vec<u32>,
    }

    #[test]
    fn one_copy_serves_every_length_that_was_wanted_and_none_is_made_early() {
        for (most, expected) in [(3, (1, [6, 8])), (0, (0, [0, 0]))] {
            let mut past =
                Checkpoints::new(RewindLimits { ring: Some(WINDOW + BATCH), slack: BATCH + 1, recurrent: false }, most);
            for len in 0..30 {
                [6, 8].contains(&len).then(|| past.want(len));
                let save = || Poll::Ready(if len == 6 + BATCH + 1 { Ok(()) } else { Err(len) });
                assert_eq!(past.before_step(len, 1, save), Poll::Ready(Ok(())));
            }
            assert_eq!((past.saved.len(), [6, 8].map(|len| past.nearest(30, len))), expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_session_goes_back_only_to_where_its_state_is_whole(
            recurrent: bool,
            acts in prop::collection::vec((0..8, 1..=BATCH, 0..24_usize), 0..80),
        ) {
            let mut past = Checkpoints::new(RewindLimits { ring: Some(WINDOW + BATCH), slack: BATCH + 1, recurrent }, 3);
            let (mut tokens, mut state, mut next, mut last_wanted) = (Vec::<u32>::new(), State::default(), 0, 0);
            for (act, count, back) in acts {
                let len = tokens.len();
                if act == 0 {
                    past.want(len);
                    last_wanted = len;
                } else if act == 1 {
                    let target = past.nearest(len, len.saturating_sub(back));
                    prop_assert!(target <= len.saturating_sub(back));
                    state = past.go_back(len, target).cloned().unwrap_or(state);
                    state.recurrent.truncate(if target == 0 { 0 } else { usize::MAX });
                    tokens.truncate(target);
                    last_wanted = if target < last_wanted { 0 } else { last_wanted };
                } else {
                    // A copy may take several tries.
                    let _ = past.before_step(len, count, || Poll::<Result<_, ()>>::Pending);
                    prop_assert!(past.before_step(len, count, || Poll::Ready(Ok::<_, ()>(state.clone()))).is_ready());
                    let step: Vec<u32> = (next..).take(count).collect();
                    next += count as u32;
                    (len..).zip(&step).for_each(|(position, &token)| state.ring[position % (WINDOW + BATCH)] = token);
                    // Otherwise the step ran, and was not wanted.
                    if act != 2 {
                        tokens.extend(&step);
                        state.recurrent.extend(&step);
                    }
                }
                let mut window = tokens.iter().enumerate().rev().take(WINDOW - 1);
                prop_assert!(window.all(|(position, &token)| state.ring[position % (WINDOW + BATCH)] == token));
                prop_assert!(!recurrent || state.recurrent == tokens);
                prop_assert_eq!(past.nearest(tokens.len(), last_wanted), last_wanted);
                prop_assert!(past.saved.len() <= 3);
            }
        }
    }
}
