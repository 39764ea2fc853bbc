//! Turns requests into the next batch. It runs nothing and reads no clock itself: a [`Runner`](crate::runtime::Runner)
//! and a [`Host`] are passed in, so it is tested without a model.
//!
//! | File | Decides |
//! |---|---|
//! | `requests.rs`, `slots.rs` | Which request gets which sequence, and how much of its prompt is reused |
//! | `batcher.rs`, `sharing.rs` | Which sequences are in the next batch, and whether one is queued ahead |
//! | `feed.rs` | How many tokens of each are in it |
//! | `job.rs`, `completion.rs`, `embedding.rs` | What becomes of each outcome |

mod batcher;
mod completion;
mod embedding;
#[cfg(test)]
mod fake;
mod feed;
mod job;
mod limits;
#[cfg(test)]
mod paging_tests;
mod request;
mod requests;
mod sharing;
mod slots;
#[cfg(test)]
mod tests;

pub use batcher::{Batcher, Goal, Lane, Masked};
pub use completion::Completion;
pub use embedding::EmbeddingSum;
pub use feed::{Feed, cut, submit};
pub use limits::{Host, Limits};
pub use request::{Ending, Event, EventKind, Request, RequestId, Summary};
pub use requests::Requests;
pub use sharing::USUAL_CHUNK;
