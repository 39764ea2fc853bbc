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
#[derive(Clone, Default)]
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

/// What comes of making a request ready for its model.
pub enum Preparation<T> {
    Ready(T),
    /// It should have a context of this many tokens, for which other models must go.
    Crowded(usize),
}

impl Admitted {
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

    /// As [`Self::admit`], and then has `prepare` tokenize the request. That cannot be stopped, so the request keeps its
    /// place until it is done, even if its client has left.
    pub async fn admit_and_prepare<T: Send + 'static>(
        &self,
        service: &Service,
        arrival: Arrival,
        prepare: impl Fn(&Lease) -> Outcome<Preparation<T>> + Send + Sync + 'static,
    ) -> Outcome<(Admitted, Arc<Lease>, T)> {
        let ((mut admitted, mut lease), prepare) = (self.admit(service, arrival).await?, Arc::new(prepare));
        loop {
            let (turn, prepare) = (service.preparations.clone().acquire_owned().await, prepare.clone());
            let preparation;
            (admitted, lease, preparation) = blocking(move || {
                let _turn = turn;
                prepare(&lease).map(|preparation| (admitted, lease, preparation))
            })
            .await?;
            match preparation {
                Preparation::Ready(prepared) => return Ok((admitted, lease, prepared)),
                Preparation::Crowded(tokens) => {
                    drop(lease);
                    lease = self.lease(service, tokens, &mut admitted).await?;
                }
            }
        }
    }

    /// Waits for the model, with room for `needed_context` tokens if unloading others gives that.
    async fn lease(&self, service: &Service, needed_context: usize, admitted: &mut Admitted) -> Outcome<Arc<Lease>> {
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
