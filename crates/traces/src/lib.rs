//! OpenTelemetry traces of pods: one for each start and each stop, with a span for each operation.
//!
//! It owns the exporter's task and its bounded queue. It may not hold up a pod: a span that finds the queue full is
//! dropped.

#![forbid(unsafe_code)]

mod exporter;
mod otlp;

use std::collections::BTreeMap;

use keelet_config::Tracing;
use keelet_model::{Failure, Pod, PodUid, Timestamp, text::truncate};
use keelet_net::TraceParent;
use tokio::sync::mpsc;

const QUEUE: usize = 2048;
const LONGEST_ERROR: usize = 512;

/// Keeps the trace that each pod is in.
pub struct Tracer {
    per_million: u32,
    traces: BTreeMap<PodUid, Trace>,
    queue: mpsc::Sender<otlp::Span>,
}

struct Trace {
    name: &'static str,
    /// `None` if it was not sampled.
    root: Option<Span>,
}

/// It ends, and is exported, when it is dropped.
pub struct Span {
    context: TraceParent,
    record: otlp::Span,
    queue: mpsc::Sender<otlp::Span>,
}

impl Tracer {
    /// The future exports the spans, for as long as the tracer lives.
    pub fn new(settings: &Tracing, node_name: &str) -> (Self, impl Future<Output = ()> + use<>) {
        let (queue, spans) = mpsc::channel(QUEUE);
        let tracer = Self { per_million: settings.per_million, traces: BTreeMap::new(), queue };
        (tracer, exporter::run(settings.collector.clone(), node_name.to_owned(), spans))
    }

    /// Puts the pod in a trace of this name, unless it is in one. That ends any other.
    pub fn enter(&mut self, pod: &Pod, name: &'static str) {
        if self.traces.get(pod.uid()).is_some_and(|trace| trace.name == name) {
            return;
        }
        let is_sampled = fastrand::u32(..1_000_000) < self.per_million;
        let root = is_sampled.then(|| self.begin(pod, name, fastrand::u128(1..)));
        self.traces.insert(pod.uid().clone(), Trace { name, root });
    }

    /// Ends the pod's trace, if it has one.
    pub fn leave(&mut self, pod: &PodUid) {
        self.traces.remove(pod);
    }

    /// Begins a span of the pod's trace. `None` if there is none, or it was not sampled.
    pub fn span(&self, pod: &Pod, name: &str, description: &str) -> Option<Span> {
        let root = self.traces.get(pod.uid())?.root.as_ref()?;
        let mut span = self.begin(pod, name, root.context.trace_id);
        span.record.parent_span_id.clone_from(&root.record.span_id);
        span.record.attributes.push(otlp::attribute("keelet.step", description));
        span.record.status = Some(otlp::error("cancelled"));
        Some(span)
    }

    fn begin(&self, pod: &Pod, name: &str, trace_id: u128) -> Span {
        let context = TraceParent { trace_id, span_id: fastrand::u64(1..) };
        let record = otlp::Span {
            trace_id: trace_id.to_be_bytes().into(),
            span_id: context.span_id.to_be_bytes().into(),
            name: name.into(),
            kind: otlp::INTERNAL,
            start_time_unix_nano: now(),
            attributes: vec![
                otlp::attribute("k8s.namespace.name", pod.namespace()),
                otlp::attribute("k8s.pod.name", pod.name()),
                otlp::attribute("k8s.pod.uid", pod.uid().as_str()),
            ],
            ..otlp::Span::default()
        };
        Span { context, record, queue: self.queue.clone() }
    }
}

impl Span {
    /// Lasts as long as the work, whose calls to the runtime continue the trace.
    pub async fn around<T>(mut self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let result = TraceParent::scope(Some(self.context), work).await;
        self.record.status = result.as_ref().err().map(|it| otlp::error(truncate(&it.message, LONGEST_ERROR)));
        result
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.record.end_time_unix_nano = now();
        let _ = self.queue.try_send(std::mem::take(&mut self.record));
    }
}

fn now() -> u64 {
    Timestamp::now().as_nanosecond().try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use keelet_model::{api, meta::ObjectMeta};

    use super::*;

    fn tracer(per_million: u32) -> (Tracer, mpsc::Receiver<otlp::Span>, Pod) {
        let (queue, spans) = mpsc::channel(QUEUE);
        let text = |text: &str| Some(text.to_owned());
        let metadata = ObjectMeta { name: text("web"), namespace: text("ns"), uid: text("u"), ..Default::default() };
        let pod = Pod::new(api::Pod { metadata, spec: Some(api::PodSpec::default()), status: None }).unwrap();
        (Tracer { per_million, traces: BTreeMap::new(), queue }, spans, pod)
    }

    #[tokio::test]
    async fn an_operation_is_a_child_of_its_pods_start_and_the_parent_of_its_calls() {
        let (mut tracer, mut spans, pod) = tracer(1_000_000);
        tracer.enter(&pod, "StartPod");
        let span = tracer.span(&pod, "RunSandbox", "create the sandbox").unwrap();
        let seen = span.around(async { Ok(TraceParent::current().unwrap()) }).await.unwrap();
        drop(tracer.span(&pod, "PullImage", "pull image app"));
        tracer.enter(&pod, "StartPod");
        tracer.enter(&pod, "StopPod");
        let [done, cancelled, root] = [(); 3].map(|()| spans.try_recv().unwrap());
        assert_eq!(
            (root.name.as_str(), &done.parent_span_id, &done.trace_id),
            ("StartPod", &root.span_id, &root.trace_id)
        );
        assert_eq!(done.span_id, seen.span_id.to_be_bytes());
        assert_eq!([done.status, cancelled.status], [None, Some(otlp::error("cancelled"))]);
        assert!(spans.is_empty());
    }

    #[test]
    fn a_trace_that_is_not_sampled_has_no_spans() {
        let (mut tracer, spans, pod) = tracer(0);
        tracer.enter(&pod, "StartPod");
        assert!(tracer.span(&pod, "RunSandbox", "").is_none());
        tracer.leave(pod.uid());
        assert!(spans.is_empty());
    }
}
