//! Streaming: for a long batch, a GPU runs stages whose weights and pages stay in the CPU's memory.
//!
//! They go through the ordinary kernels. Each pack of weights is rearranged into staging buffers while the GPU is busy
//! with the pack before it, and is then copied into one window that every streamed dispatch binds.
//!
//! | File | Does |
//! |---|---|
//! | [`layout`] | Says which stages can be streamed and from how many tokens, and sizes the ring |
//! | [`ring`] | Holds the window, the staging and readback buffers, and a pool for visiting pages |
//! | [`visits`] | Lists the pages that a batch needs on the GPU, and numbers them there |
//! | [`tasks`] | Cuts a step's commands wherever something must go up or come back |
//! | [`run`] | Does those tasks one at a time, without waiting |
//! | [`parcel`], [`retile`], [`pages`] | Turn the CPU's layouts into the GPU's, and pages back again |

pub mod layout;
mod pages;
mod parcel;
mod retile;
pub mod ring;
mod run;
pub mod tasks;
pub mod visits;
