//! The pool's record of one model, and what a request wants of one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use onecopy::Plan;
use onecopy_store::catalog::Entry;
use tokio::time::Instant;

use super::Setting;
use super::loaded::{Loaded, Placement};
use crate::catalog::{Weights, tagged};
use crate::keep_alive::KeepAlive;

/// A model as a request wants it.
pub struct Wanted {
    /// The name as the request spelt it.
    pub name: String,
    pub entry: Entry,
    pub weights: Weights,
    pub placement: Placement,
    pub context: Option<Setting>,
    pub keep_alive: Option<KeepAlive>,
}

impl Wanted {
    /// Whether `resident` is what this name or this file had before a change.
    pub(super) fn outdates(&self, resident: &Resident) -> bool {
        self.weights.replaces(&resident.weights)
            || (resident.entry.name == self.entry.name && !resident.weights.matches(&self.weights))
    }

    pub(super) fn names(&self) -> [String; 2] {
        [&self.name, &self.entry.name].map(|name| spelling(name))
    }
}

/// The same text for every way to write one name.
pub fn spelling(name: &str) -> String {
    tagged(name).to_lowercase()
}

/// A model in the pool, from the end of its load to the end of its unloading.
pub struct Resident {
    pub id: u64,
    pub weights: Weights,
    /// The entry of the name that it was last asked for by.
    pub entry: Entry,
    /// The [`spelling`] of each name that it was asked for by, which its file may not outlive.
    pub names: BTreeSet<String>,
    pub plan: Plan,
    /// Whether no other model was there when it was loaded.
    pub came_alone: bool,
    /// This is `None` while it is being unloaded.
    pub loaded: Option<Arc<Loaded>>,
    pub leases: usize,
    pub keep_alive: KeepAlive,
    pub last_used: Instant,
    /// It takes no more requests, and goes once those that it has are done.
    pub is_retired: bool,
    /// How many requests wait for it to go. For as long as any does, it is treated as retired.
    pub evictions: usize,
}

impl Resident {
    pub fn is_leaving(&self) -> bool {
        self.is_retired || self.evictions > 0
    }

    pub fn uses_gpu(&self) -> bool {
        self.plan.devices.iter().any(|device| device.index.is_some())
    }

    pub fn expiry(&self) -> Option<Instant> {
        let stay = if self.is_leaving() { Duration::ZERO } else { self.keep_alive.0 };
        (self.leases == 0).then(|| self.last_used + stay)
    }
}
