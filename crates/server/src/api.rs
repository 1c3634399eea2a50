//! The way of every request: authentication, authorization, a permit, and then its handler.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{Request, Response};
use hyper::body::Incoming;
use jiff::Timestamp;
use keelet_host::Bulkhead;
use tokio::sync::Semaphore;

use crate::{
    Backends, Observer, Port, RequestLabels, ServerSettings,
    auth::{Auth, Peer},
    handlers::{self, Call, HealthRecord},
    load::{ConnectionSlot, RequestPermit},
    query::Query,
    reply::{Body, Refusal, Reply},
    routes::Destination,
    tls::Tls,
};

const METHOD_LABELS: [&str; 8] = ["OPTIONS", "GET", "HEAD", "POST", "PUT", "DELETE", "TRACE", "CONNECT"];

pub(crate) struct Api {
    pub settings: ServerSettings,
    pub started_at: Timestamp,
    /// The threads for files other than container logs.
    pub files: Bulkhead,
    pub log_queries: Arc<Semaphore>,
    pub backends: Backends,
    pub tls: Tls,
    pub auth: Auth,
    pub health: HealthRecord,
    pub followers: keelet_logs::Followers,
}

pub(crate) struct Connection {
    pub port: Port,
    pub peer: Peer,
    pub slot: Arc<ConnectionSlot>,
}

/// What a request holds until its reply has been sent.
struct Progress {
    observed: Option<(Observer, RequestLabels, Instant)>,
    permit: Option<RequestPermit>,
    timeout: Duration,
}

impl Api {
    pub(crate) async fn answer(&self, connection: &Connection, request: Request<Incoming>) -> Response<Body> {
        let destination = Destination::of(request.uri().path());
        let observer = if connection.port == Port::Health { None } else { self.backends.observer.clone() };
        let observed = observer.map(|observer| {
            let labels = RequestLabels {
                method: METHOD_LABELS.into_iter().find(|known| request.method() == *known).unwrap_or("other"),
                path: destination.label(),
                server_type: if connection.port == Port::Secure { "readwrite" } else { "readonly" },
                long_running: matches!(destination.label(), "exec" | "attach" | "debug"),
            };
            observer(labels, None);
            (observer, labels, Instant::now())
        });
        let mut progress = Progress { observed, permit: None, timeout: self.settings.limits.idle };
        let reply = self.admit_and_handle(connection, destination, request, &mut progress).await;
        reply.unwrap_or_else(Refusal::into_reply).map(|content| content.into_body(progress.timeout, progress))
    }

    /// Zero means never.
    pub(crate) fn stream_idle_timeout(&self) -> Duration {
        Some(self.settings.stream_idle_timeout).filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX)
    }

    async fn admit_and_handle(
        &self,
        Connection { port, peer, slot }: &Connection,
        destination: Destination,
        request: Request<Incoming>,
        progress: &mut Progress,
    ) -> Result<Reply, Refusal> {
        if *port == Port::Secure {
            let user = self.auth.authenticate(peer, request.headers()).await?;
            let subresources = destination.subresources(self.settings.fine_grained_authorization);
            self.auth.authorize(peer, &user, request.method(), subresources).await?;
        }
        let (endpoint, arguments) = destination.resolve(request.method(), *port, &self.settings)?;
        let stream_owner = endpoint.stream_owner(&arguments);
        progress.permit = Some(slot.admit(stream_owner.as_deref())?);
        if stream_owner.is_some() {
            progress.timeout = self.stream_idle_timeout();
        }
        let query = Query::parse(request.uri().query().unwrap_or_default());
        // Boxed, so that a request that is refused stays small.
        Box::pin(handlers::handle(self, endpoint, Call { port: *port, arguments, query, request })).await
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((observer, labels, start)) = &self.observed {
            observer(*labels, Some(start.elapsed()));
        }
    }
}
