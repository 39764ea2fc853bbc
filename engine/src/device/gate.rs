//! Holds a loading thread's submissions back until the app's thread lets them through.
//!
//! wgpu fails `Surface::configure` if another thread submits meanwhile. So a load that submitted freely would end the
//! app whenever its window was resized.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::platform::Instant;

#[derive(Debug, Default)]
pub struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    is_open: bool,
    is_lifted: bool,
    /// The submissions that are held back.
    waiting: usize,
    /// When the last submission came.
    reached: Option<Instant>,
}

impl Gate {
    /// Runs `submit` once the gate is open. It cannot close meanwhile.
    pub fn pass<T>(&self, submit: impl FnOnce() -> T) -> T {
        let mut state = self.lock();
        (state.waiting, state.reached) = (state.waiting + 1, Some(Instant::now()));
        state = self.wait_while(state, |state| !state.is_open && !state.is_lifted);
        state.waiting -= 1;
        self.changed.notify_all();
        submit()
    }

    /// Stays open for `time`, and until all that was held back has passed. If nothing is, this returns at once.
    pub fn open_for(&self, time: Duration) {
        let mut state = self.lock();
        if state.waiting == 0 {
            return;
        }
        state.is_open = true;
        self.changed.notify_all();
        let waited = self.changed.wait_timeout_while(state, time, |state| !state.is_lifted);
        (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.wait_while(state, |state| state.waiting > 0).is_open = false;
    }

    /// Whether a submission has been held back for this `time`.
    pub fn has_held_for(&self, time: Duration) -> bool {
        let state = self.lock();
        state.waiting > 0 && state.reached.is_some_and(|reached| reached.elapsed() > time)
    }

    /// Opens it for good.
    pub fn lift(&self) {
        self.lock().is_lifted = true;
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(&self, state: MutexGuard<'a, State>, holds: fn(&mut State) -> bool) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, holds).unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[test]
    fn nothing_passes_between_openings_and_any_opening_lets_something_pass() {
        let (gate, is_in_a_frame, strays) = (Gate::default(), AtomicBool::new(false), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            let submit = || strays.fetch_add(usize::from(!is_in_a_frame.load(SeqCst)), SeqCst);
            let gate = &gate;
            let threads = [(); 2].map(|()| scope.spawn(move || (0..100).for_each(|_| _ = gate.pass(submit))));
            while !threads.iter().all(|thread| thread.is_finished()) {
                is_in_a_frame.store(true, SeqCst);
                gate.open_for(Duration::from_nanos(1));
                is_in_a_frame.store(false, SeqCst);
                std::thread::sleep(Duration::from_micros(100));
            }
        });
        assert_eq!(strays.into_inner(), 0);
    }
}
