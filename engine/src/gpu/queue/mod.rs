//! Submits commands to a GPU in slices that are short enough for its driver, or for an app's frame, and times them.

pub mod command;
pub mod forecast;
pub mod pace;
pub mod recorder;
pub mod stopwatch;
mod timestamps;
pub mod transfer;
