//! The host's part in looking at an image. All of it is arithmetic, and follows `transformers`' processors.
//!
//! | File | Gives |
//! |---|---|
//! | `sizing.rs` | The size that an image gets, and so its views |
//! | `spelling.rs` | The tokens that stand for it in a prompt |
//! | `resize.rs`, `picture.rs` | Each view's patches |
//! | `rows.rs` | What comes between a tower's stages: positions, and the merging of patches |

mod picture;
mod resize;
mod rows;
mod sizing;
mod spelling;

pub use picture::{Crop, Picture};
pub use spelling::{Blind, ViewName};
