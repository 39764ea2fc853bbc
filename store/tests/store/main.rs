//! Pulling, converting and removing models, against a mock hub and registry on loopback.

mod connections;
mod conversion;
mod created;
mod downloads;
mod drafters;
mod encoders;
mod names;
mod registry;
mod removal;
mod shards;
mod stored;
mod updates;
mod user;
