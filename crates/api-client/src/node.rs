//! Keeps the Node object and its lease.

mod lease;
mod object;
mod registration;
mod status;
mod version;

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use keelet_model::{
    Failure, Timestamp,
    event::{Event, EventSink, Severity},
    node::{NodeObject, NodeReport},
};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::object::Node;
pub use self::registration::Registration;
use crate::{
    ApiClient, ObjectEvent, PatchKind,
    client::{Call, Lane, decode, escape},
    retry::{Retry, jitter},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The least time from a write to a repair, should something keep undoing the status.
const REPAIR_PAUSE: Duration = Duration::from_secs(1);

/// When a new Node took each step of joining the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeStartup {
    pub first_attempt: Timestamp,
    pub registered: Timestamp,
    /// When its status first said Ready, if it has.
    pub ready: Option<Timestamp>,
}

impl ApiClient {
    /// When this agent last renewed the node's lease.
    pub fn last_heartbeat(&self) -> Option<Timestamp> {
        *self.0.last_heartbeat.lock()
    }

    /// Registers the node, then keeps its status and lease until the reports end. Nothing is written before a report
    /// has conditions. A Node that is deleted stays deleted, and `object` keeps its last state.
    pub async fn run_node(
        &self,
        registration: Registration,
        own_reports: watch::Receiver<NodeReport>,
        object: watch::Sender<Option<NodeObject>>,
        events: EventSink,
    ) {
        events(Event::about_node(Severity::Normal, "Starting", "Starting kubelet."));
        let lease_duration = registration.lease_duration;
        let mut updater = NodeStatusUpdater {
            api_client: self,
            path: format!("/api/v1/nodes/{}", escape(self.node_name())),
            registration,
            events,
            object,
            uid: watch::Sender::new(None),
            node: None,
            announced: NodeReport::default(),
            sent: None,
            startup: None,
        };
        let (capped, mut reports) = watch::channel(NodeReport::default());
        let lease = lease::keep(self, lease_duration, updater.uid.subscribe());
        let status = async {
            if updater.registration.register && reports.wait_for(is_complete).await.is_ok() {
                updater.register(&reports).await;
            }
            updater.maintain(reports).await;
        };
        tokio::select! {
            () = status => {}
            () = lease => {}
            () = version::cap(self, own_reports, capped) => {}
        }
    }
}

fn is_complete(report: &NodeReport) -> bool {
    !report.conditions.is_empty()
}

struct NodeStatusUpdater<'a> {
    api_client: &'a ApiClient,
    path: String,
    registration: Registration,
    events: EventSink,
    object: watch::Sender<Option<NodeObject>>,
    /// The lease's owner, while there is one.
    uid: watch::Sender<Option<String>>,
    /// The latest state, from the watch or from the answer to a write.
    node: Option<Arc<Node>>,
    /// The last report whose changes were made into events.
    announced: NodeReport,
    sent: Option<Sent>,
    /// From when this agent has created the Node until the Node is Ready.
    startup: Option<NodeStartup>,
}

/// The last write of the status.
struct Sent {
    report: NodeReport,
    result: Arc<Node>,
    at: Instant,
    heartbeat_at: Instant,
}

impl NodeStatusUpdater<'_> {
    async fn register(&mut self, reports: &watch::Receiver<NodeReport>) {
        let mut retry = Retry::new("register the node");
        let first_attempt = Timestamp::now();
        loop {
            let report = reports.borrow().clone();
            match self.create_or_read(&report, first_attempt).await {
                Ok(()) => return tracing::info!("registered node {}", self.api_client.node_name()),
                Err(failure) => retry.failed(failure).await,
            }
        }
    }

    async fn create_or_read(&mut self, report: &NodeReport, first_attempt: Timestamp) -> Result<(), Failure> {
        let mut node = self.registration.new_node(self.api_client.node_name());
        node["status"] = status::whole(report, &self.registration, Timestamp::now());
        let answer = self.api_client.call(&beat(Call::post("/api/v1/nodes", &node)?)).await?;
        // Some clusters create Nodes themselves, and forbid nodes to.
        if matches!(answer.code, StatusCode::CONFLICT | StatusCode::FORBIDDEN) {
            let existing = self.api_client.call(&beat(Call::get(&self.path))).await?.unless(StatusCode::NOT_FOUND)?;
            self.accept(Some(Arc::new(decode(&existing.ok_or_else(|| answer.failure())?)?)));
        } else {
            let stored = answer.success()?;
            self.startup = Some(NodeStartup { first_attempt, registered: Timestamp::now(), ready: None });
            self.record(report.clone(), &stored)?;
        }
        Ok(())
    }

    async fn maintain(&mut self, mut reports: watch::Receiver<NodeReport>) {
        let mut watched = self.api_client.watch_one::<Node>(&self.path);
        let mut retry = Retry::new("update the node's status");
        let mut node_changed = false;
        loop {
            if std::mem::take(&mut node_changed) || watched.has_changed().unwrap_or(false) {
                let object_event = watched.borrow_and_update().clone();
                self.observe(object_event);
            }
            let report = reports.borrow_and_update().clone();
            let due = self.due(&report);
            if due.is_some_and(|due| due <= Instant::now()) {
                match self.write(report).await {
                    Ok(()) => retry.succeeded(),
                    Err(failure) => retry.failed(failure).await,
                }
                continue;
            }
            tokio::select! {
                changed = reports.changed() => if changed.is_err() { return },
                Ok(()) = watched.changed() => node_changed = true,
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }

    fn observe(&mut self, object_event: ObjectEvent<Node>) {
        match object_event {
            // The watch can lag behind the answer to a write.
            ObjectEvent::Present(node) if self.node.as_ref().is_some_and(|known| known.is_newer_than(&node)) => {}
            ObjectEvent::Present(node) => self.accept(Some(node)),
            ObjectEvent::Absent => self.accept(None),
            ObjectEvent::Unknown => {}
        }
    }

    fn accept(&mut self, node: Option<Arc<Node>>) {
        let before = std::mem::replace(&mut self.node, node);
        publish(&self.uid, self.node.as_ref().map(|node| node.metadata.uid.clone()));
        let Some(node) = &self.node else {
            if before.is_some() {
                tracing::warn!("the Node was deleted: restart the agent to register it again");
            }
            self.sent = None;
            return;
        };
        if before.is_some_and(|before| before.spec.unschedulable) != node.spec.unschedulable {
            self.announce(if node.spec.unschedulable { "NodeNotSchedulable" } else { "NodeSchedulable" });
        }
        publish(&self.object, Some(node.summary()));
    }

    /// When the status must next be written.
    fn due(&self, report: &NodeReport) -> Option<Instant> {
        if !is_complete(report) {
            return None;
        }
        let node = self.node.as_ref()?;
        let Some(sent) = self.sent.as_ref().filter(|sent| sent.report == *report) else { return Some(Instant::now()) };
        // What the server itself made of the last write is not fought over.
        let undone = node.status != sent.result.status && status::differs(report, node, &self.registration);
        Some(if undone { sent.at + REPAIR_PAUSE } else { sent.heartbeat_at })
    }

    async fn write(&mut self, report: NodeReport) -> Result<(), Failure> {
        let Some(node) = self.node.clone() else { return Ok(()) };
        if self.announced.conditions.is_empty() {
            self.announced.conditions = status::already_announced(&node);
        }
        let previous = self.sent.as_ref().map(|sent| &sent.report);
        let patch = json!({
            "metadata": self.registration.reconciled(self.api_client.node_name(), previous.is_none()),
            "status": status::patch(&report, previous, &node, &self.registration, Timestamp::now()),
        });
        let path = format!("{}/status", self.path);
        let answer = self.api_client.call(&beat(Call::patch(&path, PatchKind::Strategic, &patch)?)).await?;
        // Even a 404 is only a failure: the watch tells of a deletion, and would not undo a mistaken one.
        let stored = answer.success()?;
        let (old_boot, boot) = (&node.status.node_info.boot_id, &report.info.boot_id);
        if !old_boot.is_empty() && old_boot != boot {
            let message = format!("Node {} has been rebooted, boot id: {boot}", self.api_client.node_name());
            (self.events)(Event::about_node(Severity::Warning, "Rebooted", message));
        }
        self.record(report, &stored)
    }

    fn record(&mut self, report: NodeReport, stored: &[u8]) -> Result<(), Failure> {
        let result: Arc<Node> = Arc::new(decode(stored)?);
        for reason in status::transitions(&self.announced, &report) {
            self.announce(reason);
        }
        self.announced.conditions.clone_from(&report.conditions);
        self.observe_startup(&report);
        self.accept(Some(result.clone()));
        let (at, period) = (Instant::now(), self.registration.report_frequency.max(Duration::from_millis(100)));
        self.sent = Some(Sent { report, result, at, heartbeat_at: at + jitter(period, 0.96, 1.0) });
        Ok(())
    }

    fn observe_startup(&mut self, written: &NodeReport) {
        let Some(mut startup) = self.startup else { return };
        if written.conditions.iter().any(|condition| condition.kind == "Ready" && condition.status) {
            startup.ready = Some(Timestamp::now());
            self.startup = None;
        }
        if let Some(observer) = &self.api_client.0.settings.node_startup {
            observer(startup);
        }
    }

    fn announce(&self, reason: &str) {
        let message = format!("Node {} status is now: {reason}", self.api_client.node_name());
        (self.events)(Event::about_node(Severity::Normal, reason, message));
    }
}

/// A heartbeat waits for no rate limit, and gives up in time for another try.
fn beat(call: Call<'_>) -> Call<'_> {
    call.lane(Lane::Heartbeat).within(TIMEOUT)
}

fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    if *channel.borrow() != value {
        channel.send_replace(value);
    }
}
