//! A request's way to its model: a place in the queue, and then a lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use crate::failure::{Outcome, blocking};
use crate::http::body::Arrival;
use crate::keep_alive::KeepAlive;
use crate::pool::{Lease, Placement, Wanted};
use crate::service::Service;

/// The model that a request names, and how it wants it loaded.
#[derive(Default)]
pub struct Target {
    pub name: String,
    pub placement: Placement,
    pub keep_alive: Option<KeepAlive>,
}

/// A request that has a place in the queue.
pub struct Admitted {
    arrival: Arrival,
    _place: OwnedSemaphorePermit,
    /// How long it waited for its model.
    pub load_time: Duration,
}

impl Admitted {
    /// Tokenizing cannot be stopped, so the request keeps its place until that is done, even if its client has left.
    pub async fn prepare<T: Send + 'static>(
        self,
        service: &Service,
        work: impl FnOnce() -> Outcome<T> + Send + 'static,
    ) -> Outcome<(Self, T)> {
        let turn = service.preparations.clone().acquire_owned().await;
        blocking(move || {
            let _turn = turn;
            work().map(|done| (self, done))
        })
        .await
    }

    pub fn total_time(&self) -> Duration {
        self.arrival.time.elapsed()
    }
}

impl Target {
    pub async fn admit(&self, service: &Service, arrival: Arrival) -> Outcome<(Admitted, Arc<Lease>)> {
        let (place, started) = (service.join_queue()?, Instant::now());
        let (entry, weights) = service.catalog.find_weights(&self.name).await?;
        let wanted =
            Wanted { name: self.name.clone(), entry, weights, placement: self.placement, keep_alive: self.keep_alive };
        let lease = service.pool.lease(wanted).await?;
        Ok((Admitted { arrival, _place: place, load_time: started.elapsed() }, Arc::new(lease)))
    }
}
