//! Joins the planner and the executors: where a model's stages go, how they are loaded, and what runs a batch on them.

pub mod bandwidths;
mod devices;
pub mod drafter;
mod drafter_plan;
mod encoder;
mod executors;
mod features;
mod flight;
pub mod footprint;
mod head;
pub mod load;
mod load_stream;
mod looking;
mod moves;
mod narrow;
pub mod options;
pub mod planner;
pub mod prompt_cache;
mod runner;
mod segments;
mod span;
pub mod tower;
pub mod tower_plan;

pub use devices::Allowance;
pub use executors::Executors;
pub use looking::Looking;
#[cfg(test)]
pub use runner::Stub;
pub use runner::{Runner, Ticket};
