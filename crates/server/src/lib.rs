//! The node's HTTP endpoints: the API over TLS, the read-only port and the health port.
//!
//! It owns the listening sockets, their connections, and the caches of who may call. It reaches the rest of the agent
//! only through [`Backends`], and may not change a pod's record.
//!
//! Tasks and channels:
//! - One accept loop for each [`Listener`], and one task for each connection and each HTTP/2 stream.
//! - A streamed reply has a task that feeds it through a channel of one chunk, and gives up on a stalled client.
//! - An exec, attach or port-forward session is a task that copies bytes to and from the runtime.
//! - A log query has a task that owns its `journalctl`, and ends it on time.
//! - The serving certificate arrives on a `watch` channel. Without connections, nothing runs.

#![forbid(unsafe_code)]

mod api;
mod auth;
mod backend;
mod cache;
mod client_ca;
mod handlers;
mod listener;
mod load;
mod query;
mod relay;
mod reply;
mod routes;
mod settings;
#[cfg(test)]
mod tests;
mod tls;

use std::{sync::Arc, time::Duration};

pub use backend::{Agent, Backends, ContainerLog, Containers, Observer, Report};
use keelet_host::Bulkhead;
use keelet_model::{
    Timestamp,
    access::{Reviews, User},
    request::{RequestLabels, Stdio},
};
pub use listener::{Listener, Port};
pub use settings::{Authorization, Limits, ServerSettings, StartError};
pub use tls::ServingCertificate;
use tokio::sync::Semaphore;

use crate::{api::Api, auth::Auth, tls::Tls};

const FILE_THREADS: usize = 4;
const FILE_TIMEOUT: Duration = Duration::from_secs(30);

/// The endpoints, which any number of listeners can serve.
#[derive(Clone)]
pub struct Server(Arc<Api>);

impl Server {
    /// Checks the settings, and reads the client CA file.
    pub fn new(
        settings: ServerSettings,
        certificate: ServingCertificate,
        backends: Backends,
    ) -> Result<Self, StartError> {
        let (tls, auth) = (Tls::new(&settings, certificate)?, Auth::new(&settings, backends.reviews.as_ref())?);
        Ok(Self(Arc::new(Api {
            settings,
            started_at: Timestamp::now(),
            files: Bulkhead::new(FILE_THREADS, FILE_TIMEOUT),
            log_queries: Arc::new(Semaphore::new(handlers::CONCURRENT_LOG_QUERIES)),
            backends,
            tls,
            auth,
            health: Default::default(),
            followers: Default::default(),
        })))
    }

    /// Accepts connections until the future is dropped.
    pub fn serve(&self, listener: Listener) -> impl Future<Output = ()> + Send + use<> {
        listener.serve(self.0.clone())
    }
}
