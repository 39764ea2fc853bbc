//! Turns requests into the next batch. It runs nothing and reads no clock itself: a [`Runner`](crate::runtime::Runner)
//! and a [`Host`] are passed in, so it is tested without a model.
//!
//! | File | Decides |
//! |---|---|
//! | `requests.rs` | Which requests have pages, and which wait |
//! | `slot.rs` | What a request starts from, and where its text is kept for others |
//! | `batcher.rs`, `lane.rs`, `sharing.rs` | Which sequences are in the next batch, and whether one is queued ahead |
//! | `images.rs` | Which of a request's views the tower is asked for |
//! | `draft/` | Which tokens are guessed in it |
//! | `feed.rs` | How many tokens of each are in it |
//! | `job.rs`, `completion.rs` | What becomes of each outcome |

mod batcher;
mod completion;
#[cfg(test)]
mod disk_tests;
pub mod draft;
#[cfg(test)]
mod fake;
#[cfg(test)]
mod fake_drafter;
#[cfg(test)]
mod fake_server;
mod feed;
mod images;
mod job;
mod lane;
mod limits;
#[cfg(test)]
mod paging_tests;
#[cfg(test)]
mod prefix_tests;
mod request;
mod requests;
mod sharing;
mod slot;
#[cfg(test)]
mod tests;

pub use batcher::{Batcher, Report};
pub use completion::Completion;
pub use feed::{Feed, cut, submit};
pub use images::{Encoder, Encoding, tower_failure};
pub use lane::{Goal, Lane, Masked};
pub use limits::{Host, Limits, misuse};
pub use request::{Drafts, Ending, Event, EventKind, Request, RequestId, Summary};
pub use requests::Requests;
pub use sharing::USUAL_CHUNK;
