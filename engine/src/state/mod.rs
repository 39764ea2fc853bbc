//! Which pages each sequence has, and whose memory they are in. This is only the bookkeeping: the executors hold the
//! bytes, behind [`PageMemory`].
//!
//! | Type | Is |
//! |---|---|
//! | [`SequenceState`] | A sequence's tokens, checkpoints, and a `Table` of each kind of page |
//! | [`Reservation`] | The pages promised to some sequences |
//! | `Prefixes`, [`Prefills`] | The texts that later requests can start from, and those that soon will be |
//! | [`Pools`] | All of a model's pages. `room.rs` decides what gives way when they run out |
//! | [`Disk`] | The prefixes that outlive the model |
//! | [`Ledger`], [`Account`] | The memory promised to every model, and to one |

mod disk;
mod hidden;
mod ledger;
mod memory;
mod pool;
mod pools;
mod prefills;
mod prefixes;
mod pulse;
mod reservation;
mod resize;
mod room;
mod sequence;
mod table;
mod text;
mod views;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use disk::{Disk, ModelKey, Restore};
pub use ledger::{Account, Holder, LEDGER, Ledger, Place, Record, Terms};
pub use memory::{PageMemory, StoredPage};
pub use pools::{Pools, Rules};
pub use prefills::{Prefill, Prefills, Wait};
pub use pulse::{IDLE, Pulse};
pub use reservation::Reservation;
pub use room::{Obstacle, is_shortage};
pub use sequence::SequenceState;
pub use text::{Author, REWRITTEN_TOKENS, Text, common_len, whole_blocks};
pub use views::Views;

/// Pages are given back while a panic unwinds, so a poisoned lock must still open.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
