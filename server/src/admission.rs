//! A request's way to its model: a place in the queue, and then a lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use crate::failure::{Outcome, blocking};
use crate::http::body::Arrival;
use crate::keep_alive::KeepAlive;
use crate::pool::{Lease, Placement, Setting, Wanted};
use crate::service::Service;

/// The model that a request names, and how it wants it loaded.
#[derive(Default)]
pub struct Target {
    pub name: String,
    /// Ollama's `num_ctx` and `num_gpu`.
    pub context: Option<usize>,
    pub gpu_layers: Option<usize>,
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
        let mut admitted = Admitted { arrival, _place: service.join_queue()?, load_time: Duration::ZERO };
        let lease = self.lease(service, 0, &mut admitted).await?;
        Ok((admitted, lease))
    }

    /// Waits for the model, with room for `needed_context` tokens if unloading others gives that.
    pub async fn lease(
        &self,
        service: &Service,
        needed_context: usize,
        admitted: &mut Admitted,
    ) -> Outcome<Arc<Lease>> {
        let (started, &Self { gpu_layers, keep_alive, .. }) = (Instant::now(), self);
        let (entry, weights) = service.catalog.find_weights(&self.name).await?;
        let usual = service.pool.usual_context(entry.model.preset());
        let placement = Placement { gpu_layers, usual_context: usual.map(|usual| usual.tokens), needed_context };
        let context = self.context.map(|tokens| Setting { tokens, name: "num_ctx" }).or(usual);
        let wanted = Wanted { name: self.name.clone(), entry, weights, placement, context, keep_alive };
        let lease = service.pool.lease(wanted).await?;
        admitted.load_time += started.elapsed();
        Ok(Arc::new(lease))
    }
}
