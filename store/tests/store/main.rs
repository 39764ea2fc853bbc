//! Pulling, converting and removing models, against a mock hub and registry on loopback.

mod companions;
mod connections;
mod conversion;
mod created;
mod downloads;
mod encoders;
mod names;
mod registry;
mod removal;
mod shards;
mod stored;
mod updates;
mod user;
