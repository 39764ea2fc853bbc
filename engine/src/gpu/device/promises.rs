//! What a browser answers later: whether calls have failed, and when submissions are done.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

/// What an error scope has caught, once the device has answered.
type Answer = Pin<Box<dyn Future<Output = Option<wgpu::Error>> + Send>>;

struct Promise {
    /// The number of the first submission that cannot be trusted without it.
    submission: u64,
    /// What the calls allocated, for the message.
    bytes: u64,
    answer: Answer,
}

/// The answers that have yet to come, oldest first.
#[derive(Default)]
pub struct Promises(Mutex<VecDeque<Promise>>);

impl Promises {
    pub fn expect(&self, submission: u64, bytes: u64, answer: Answer) {
        self.lock().push_back(Promise { submission, bytes, answer });
    }

    /// Expects the end of the `submission` that was just made. WebGPU promises that the buffers which it was to map are
    /// mapped by then.
    pub fn expect_end(&self, submission: u64, queue: &wgpu::Queue) {
        let (sender, receiver) = futures_channel::oneshot::channel::<wgpu::Error>();
        queue.on_submitted_work_done(move || drop(sender));
        self.expect(submission, 0, Box::pin(async { receiver.await.ok() }));
    }

    /// Ready once all that `submission` depends on is answered, or at the first error, which comes with its bytes.
    pub fn poll(&self, submission: u64, waker: &mut Context<'_>) -> Poll<Option<(wgpu::Error, u64)>> {
        let mut promises = self.lock();
        while let Some(oldest) = promises.front_mut().filter(|oldest| oldest.submission <= submission) {
            let failure = ready!(oldest.answer.as_mut().poll(waker)).map(|error| (error, oldest.bytes));
            promises.pop_front();
            if failure.is_some() {
                return Poll::Ready(failure);
            }
        }
        Poll::Ready(None)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Promise>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
