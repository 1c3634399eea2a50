//! Sends spans to the collector in batches, over gRPC without TLS, as the kubelet does.

use std::time::Duration;

use keelet_config::Collector;
use keelet_model::{Failure, text::duration};
use keelet_net::{
    Resolver,
    fetch::{Stream, exchange_http2},
    grpc,
    tcp::{Address, Dialer},
};
use keelet_retry::LogOnce;
use prost::Message;
use tokio::{
    net::UnixStream,
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::{QUEUE, otlp};

/// How long a span waits for others to go with it.
const BATCH_DELAY: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_ANSWER: usize = 4096;

/// A batch that the collector does not take is dropped.
pub(crate) async fn run(collector: Collector, node_name: String, mut queue: mpsc::Receiver<otlp::Span>) {
    let (resolver, mut log) = (Resolver::default(), LogOnce::default());
    while let Some(first) = queue.recv().await {
        sleep(BATCH_DELAY).await;
        let mut spans = vec![first];
        spans.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(QUEUE));
        let sent = timeout(TIMEOUT, export(&collector, &resolver, batch(&node_name, spans))).await;
        match sent.unwrap_or_else(|_| Err(Failure::unknown(format_args!("no answer within {}", duration(TIMEOUT))))) {
            Ok(()) if log.succeeded() => tracing::info!("tracing.endpoint takes spans again"),
            Err(failure) if log.failed(&failure) => {
                tracing::warn!("dropping spans that tracing.endpoint does not take: {failure}");
            }
            _ => {}
        }
    }
}

fn batch(node_name: &str, spans: Vec<otlp::Span>) -> otlp::ExportRequest {
    // The service is named as dashboards know it.
    let attributes = vec![otlp::attribute("service.name", "kubelet"), otlp::attribute("host.name", node_name)];
    let scope = otlp::Scope { name: "keelet".into(), version: keelet_model::VERSION.into() };
    let (resource, scope_spans) = (otlp::Resource { attributes }, otlp::ScopeSpans { scope, spans });
    otlp::ExportRequest { resource_spans: otlp::ResourceSpans { resource, scope_spans } }
}

async fn export(collector: &Collector, resolver: &Resolver, batch: otlp::ExportRequest) -> Result<(), Failure> {
    let (stream, authority): (Box<dyn Stream>, _) = match collector {
        Collector::Tcp { host, port } => {
            let address = Address { host: host.clone(), port: *port };
            let stream = Dialer { resolver, owner: "traces" }.connect(&address).await.map_err(Failure::failed)?;
            (Box::new(stream), address.to_string())
        }
        Collector::Unix(path) => {
            (Box::new(UnixStream::connect(path).await.map_err(Failure::failed)?), "localhost".into())
        }
    };
    let request = grpc::unary_request(&authority, otlp::EXPORT, &batch.encode_to_vec())?;
    let reply = exchange_http2(stream, request, LONGEST_ANSWER, None).await.map_err(Failure::failed)?;
    grpc::outcome(&reply.headers)
}
