//! Keeps each submission far below the 2 seconds after which a driver resets the GPU, by measuring how fast it is.

use std::time::Duration;

use crate::platform::Instant;

/// The length to aim for. A desktop stays responsive, and since costs are only estimates it is a twentieth of the
/// limit.
pub const SUBMISSION: Duration = Duration::from_millis(100);
/// A dispatch cannot be cut, so steps shrink to keep the longest one under this.
const DISPATCH: Duration = Duration::from_millis(250);
/// The cost a second to assume until something has been timed. It is below the slowest integrated GPU's.
pub const FIRST_RATE: f64 = 20e9;
/// One lucky timing may raise the rate only so far.
const MOST_GROWTH: f64 = 4.0;

#[derive(Debug)]
pub struct Pace {
    rate: f64,
    /// The last moment at which we knew how far the device was, and the cost that it has finished since.
    since: Instant,
    finished: u64,
    /// Whether the device was idle at that moment. If not, we had just woken, perhaps long after it had moved on.
    since_idle: bool,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { rate: FIRST_RATE, since: now, finished: 0, since_idle: true }
    }

    /// The most cost for one submission.
    pub fn submission_budget(&self) -> u64 {
        (self.rate * SUBMISSION.as_secs_f64()) as u64
    }

    pub fn dispatch_budget(&self) -> u64 {
        (self.rate * DISPATCH.as_secs_f64()) as u64
    }

    #[cfg(test)]
    pub fn since(&self) -> Instant {
        self.since
    }

    /// Notes that the device was idle, and has just been given work.
    pub fn started(&mut self, now: Instant) {
        (self.since, self.finished, self.since_idle) = (now, 0, true);
    }

    /// Notes that a submission is done. Unless we `waited` for it, it may have been done long ago, which says only that
    /// the device is at least this fast.
    pub fn finished(&mut self, cost: u64, waited: bool, now: Instant) {
        self.finished += cost;
        if self.finished == 0 || !waited && !self.since_idle {
            return;
        }
        let rate = (self.finished as f64 / (now - self.since).as_secs_f64()).min(self.rate * MOST_GROWTH);
        self.rate = if waited { rate } else { rate.max(self.rate) };
        if waited {
            (self.since, self.finished, self.since_idle) = (now, 0, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_settle_at_the_target_on_slow_and_fast_devices() {
        for true_rate in [5e8, 3e10, 4e13] {
            let mut now = Instant::now();
            let mut pace = Pace::new(now);
            let mut seconds = 0.0;
            for _ in 0..8 {
                let cost = pace.submission_budget();
                seconds = cost as f64 / true_rate;
                now += Duration::from_secs_f64(seconds);
                pace.finished(cost, true, now);
            }
            assert!((seconds - 0.1).abs() < 0.001, "{seconds} s at {true_rate}");
        }
    }

    #[test]
    fn work_that_piled_up_during_a_stall_is_not_taken_for_speed() {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let (budget, woken) = (pace.submission_budget(), start + Duration::from_secs(1));
        pace.finished(budget, true, woken);
        (1..9).for_each(|later| pace.finished(budget, false, woken + Duration::from_micros(later)));
        assert!(pace.submission_budget() <= budget);
    }

    #[test]
    fn a_host_that_looks_late_neither_slows_nor_speeds_the_estimate() {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let budget = pace.submission_budget();
        // Two submissions are both found done, a microsecond apart, after a long pause.
        pace.finished(budget, false, start + Duration::from_secs(60));
        pace.finished(budget, false, start + Duration::from_secs(60) + Duration::from_micros(1));
        assert_eq!(pace.submission_budget(), budget);
    }
}
