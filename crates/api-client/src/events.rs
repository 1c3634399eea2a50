//! Writes events in the background, behind everything else.

mod correlator;

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use keelet_host::standing;
use keelet_model::{
    Failure, FailureKind, Timestamp,
    event::{Event, EventSink, Severity, Subject},
    text::truncate,
};
use keelet_net::Limiter;
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use self::correlator::{Correlator, Series};
use crate::{
    ApiClient, PatchKind,
    client::{Call, Lane, escape},
    retry::Retry,
};

/// Events beyond this many are dropped until the queue has room.
const QUEUE: usize = 1000;
const LONGEST_MESSAGE: usize = 4096;
/// Events come in the middle of a pod's start or stop, and the first waits this long to stay out of its way.
const LINGER: Duration = Duration::from_millis(250);
/// How long an event gives way to other calls.
const LONGEST_YIELD: Duration = Duration::from_millis(500);
/// How long an event waits for the server: as long as the server would keep it.
const EVENT_TTL: Duration = Duration::from_secs(3600);

struct Queued {
    event: Event,
    at: Timestamp,
    since: Instant,
}

impl ApiClient {
    /// Starts the writer, which ends with the last clone of the sink. A rate of zero is no limit.
    pub fn events(&self, per_second: u32, burst: u32) -> EventSink {
        let (queue, queued) = mpsc::channel(QUEUE);
        standing::spawn_finite("the event writer", self.clone().write_events(queued, Limiter::new(per_second, burst)));
        Arc::new(move |mut event: Event| {
            if event.message.len() > LONGEST_MESSAGE {
                event.message = truncate(&event.message, LONGEST_MESSAGE).into();
            }
            if queue.try_send(Queued { event, at: Timestamp::now(), since: Instant::now() }).is_err() {
                tracing::debug!("dropped an event: {QUEUE} are waiting");
            }
        })
    }

    async fn write_events(self, mut queue: mpsc::Receiver<Queued>, limiter: Limiter) {
        let (mut correlator, mut retry) = (Correlator::default(), Retry::new("write an event"));
        let mut batch_ends = Instant::now();
        while let Some(Queued { mut event, at, since }) = queue.recv().await {
            let Some(series) = correlator.count(&mut event, at) else { continue };
            limiter.admit().await;
            // Those that have come meanwhile follow at once, since each wake-up costs as much as an event.
            if since > batch_ends {
                batch_ends = since + LINGER;
                tokio::time::sleep_until(batch_ends).await;
            }
            let _ = timeout_at(since + LONGEST_YIELD, self.0.lanes.idle()).await;
            while since.elapsed() < EVENT_TTL {
                match self.write_event(&event, series, at).await {
                    Ok(()) => retry.succeeded(),
                    // Refusals are routine: for one, a namespace that is being deleted takes no events.
                    Err(failure) if failure.kind == FailureKind::Failed => {
                        tracing::debug!("the server refused a {} event: {failure}", event.reason);
                    }
                    Err(failure) => {
                        retry.failed(failure).await;
                        continue;
                    }
                }
                break;
            }
        }
    }

    async fn write_event(&self, event: &Event, series: Series, at: Timestamp) -> Result<(), Failure> {
        let node = self.node_name();
        let (namespace, subject, reference) = match &event.subject {
            Subject::Node => ("default", node, json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node})),
            Subject::Pod { uid, name, field_path } => {
                let reference = json!({
                    "apiVersion": "v1", "kind": "Pod", "namespace": name.namespace, "name": name.name, "uid": uid,
                    "fieldPath": field_path,
                });
                (&*name.namespace, &*name.name, reference)
            }
        };
        // A name has at most 253 characters.
        let name = format!("{}.{:x}", truncate(subject, 236).trim_end_matches(['-', '.']), series.id);
        let collection = format!("/api/v1/namespaces/{}/events", escape(namespace));
        let last = format!("{at:.0}");
        if series.count > 1 {
            let patch = json!({"count": series.count, "lastTimestamp": last, "message": event.message});
            let path = format!("{collection}/{}", escape(&name));
            let answer = self.call(&Call::patch(&path, PatchKind::Strategic, &patch)?.lane(Lane::Event)).await?;
            if answer.unless(StatusCode::NOT_FOUND)?.is_some() {
                return Ok(());
            }
        }
        let object = json!({
            "metadata": {"name": name, "annotations": event.annotations},
            "involvedObject": reference,
            "type": if event.severity == Severity::Warning { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": event.message,
            "count": series.count,
            "firstTimestamp": format!("{:.0}", Timestamp::from_nanosecond(series.id.into()).unwrap_or(at)),
            "lastTimestamp": last,
            "source": {"component": "kubelet", "host": node},
            "reportingComponent": "kubelet",
            "reportingInstance": node,
        });
        self.call(&Call::post(&collection, &object)?.lane(Lane::Event)).await?.unless(StatusCode::CONFLICT).map(drop)
    }
}
