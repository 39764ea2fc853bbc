//! What every request shares.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::FromRef;
use onecopy_store::Environment;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::catalog::Catalog;
use crate::failure::{Failure, Outcome};
use crate::http::body::BodyLimits;
use crate::metrics::Metrics;
use crate::pool::{ModelLoader, ModelPool};
use crate::settings::Settings;
use crate::traits::KnownTraits;
use crate::vocabulary::LastVocabulary;

const TRANSFERS_AT_ONCE: usize = 4;
const PREPARATIONS_AT_ONCE: usize = 4;

pub struct Service {
    pub catalog: Catalog,
    pub known_traits: KnownTraits,
    pub last_vocabulary: LastVocabulary,
    pub pool: Arc<ModelPool>,
    pub metrics: Arc<Metrics>,
    pub bodies: BodyLimits,
    /// This has a place for each request that is running or waiting.
    pub queue: Arc<Semaphore>,
    pub queue_length: usize,
    /// This limits how many models are being pulled, uploaded or created.
    pub transfers: Arc<Semaphore>,
    /// This limits how many prompts and schemas are being prepared.
    pub preparations: Arc<Semaphore>,
}

impl Service {
    pub fn new(settings: &Settings, environment: Environment, loader: Box<dyn ModelLoader>) -> Result<Self> {
        let (metrics, queue_length) = (Arc::<Metrics>::default(), settings.parallel + settings.max_queue);
        Ok(Self {
            pool: ModelPool::new(settings.clone(), loader, &environment, metrics.clone())?,
            catalog: Catalog::new(environment),
            metrics,
            bodies: BodyLimits::new(settings.client_timeout),
            queue: Arc::new(Semaphore::new(queue_length)),
            queue_length,
            known_traits: KnownTraits::default(),
            last_vocabulary: LastVocabulary::default(),
            transfers: Arc::new(Semaphore::new(TRANSFERS_AT_ONCE)),
            preparations: Arc::new(Semaphore::new(PREPARATIONS_AT_ONCE)),
        })
    }

    pub fn join_queue(&self) -> Outcome<OwnedSemaphorePermit> {
        let full = || format!("the server is busy with {} requests, its most; try again later", self.queue_length);
        self.queue.clone().try_acquire_owned().map_err(|_| Failure::unavailable(full()))
    }
}

impl FromRef<Arc<Service>> for BodyLimits {
    fn from_ref(service: &Arc<Service>) -> Self {
        service.bodies.clone()
    }
}
