//! A drafter for the fake model, which is right as often and takes as long as a test says.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::Completion;
use super::draft::{Acceptance, Drafter, Drafters};
use super::fake::{Clock, next_token};
use super::fake_server::Server;
use crate::runtime::Runner;
use crate::state::SequenceState;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub struct Seer {
    /// It is wrong at every position that is a multiple of this.
    pub wrong_one_in: usize,
    pub token_time: Duration,
    pub fails: bool,
}

impl Seer {
    /// It is always right, and takes no time.
    pub const FREE: Self = Self { wrong_one_in: usize::MAX, token_time: Duration::ZERO, fails: false };
}

struct Seeing {
    seer: Seer,
    clock: Clock,
    acceptance: Acceptance,
    /// Every other call in a frame is pending.
    has_stalled: Option<bool>,
}

impl Server {
    pub fn draft_with(&mut self, seer: Seer) {
        let has_stalled = self.fake.stalls.then_some(false);
        self.fake.clock.make_drafters = Arc::new(move |clock| {
            let seeing = Seeing { seer, clock: clock.clone(), acceptance: Acceptance::default(), has_stalled };
            Drafters::beside_lookup(Some(Box::new(seeing)))
        });
    }
}

impl Drafter for Seeing {
    fn forecast(&mut self, text: &[u32]) -> Vec<f64> {
        self.acceptance.forecast(text)
    }

    fn draft(
        &mut self,
        _: &mut dyn Runner,
        _: &SequenceState,
        completion: &Completion,
        depth: usize,
    ) -> Poll<Result<Vec<u32>>> {
        self.has_stalled = self.has_stalled.map(|has| !has);
        if self.has_stalled == Some(true) {
            return Poll::Pending;
        }
        if self.seer.fails {
            return Poll::Ready(Err(Error::NonFiniteLogits));
        }
        let (len, mut text) = (completion.len(), completion.tokens().to_vec());
        for position in len..len + depth {
            let token = next_token(&text, &completion.draw_after(&text[len..]));
            text.push(if position.is_multiple_of(self.seer.wrong_one_in) { token - 1 } else { token });
        }
        self.clock.pass(self.seer.token_time * depth as u32);
        self.acceptance.drafted(&text[len..]);
        Poll::Ready(Ok(text.split_off(len)))
    }
}
