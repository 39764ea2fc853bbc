//! Joins the planner and the executors: where a model's stages go, what runs them, and the state of a sequence on them.

pub mod caches;
pub mod checkpoints;
pub mod footprint;
pub mod options;
pub mod planner;
pub mod runner;
