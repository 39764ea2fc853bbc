//! Which pages each sequence has. This is only the bookkeeping: the executors hold the bytes, behind [`PageMemory`].
//!
//! | Type | Is |
//! |---|---|
//! | [`Pools`] | A model's page numbers, and how many of them are promised |
//! | `Reservation` | The pages promised to a sequence and its forks |
//! | `Table` | One sequence's pages of one kind |
//! | [`SequenceState`] | A sequence's tokens, tables and checkpoints |

mod admission;
mod memory;
mod pool;
mod reservation;
mod sequence;
mod table;

pub use admission::Admission;
pub use memory::{PageMemory, StoredPage};
pub use pool::Pools;
pub use sequence::SequenceState;
