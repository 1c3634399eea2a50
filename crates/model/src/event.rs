//! Kubernetes events, before they are counted and sent.

use crate::{PodName, PodUid};

/// One occurrence of an event.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    pub subject: Subject,
    pub severity: Severity,
    pub reason: String,
    pub message: String,
    pub annotations: Annotations,
}

/// Facts for programs that read events.
pub type Annotations = std::collections::BTreeMap<&'static str, String>;

/// The event's `involvedObject`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Node,
    Pod {
        uid: PodUid,
        name: PodName,
        /// For example `spec.containers{main}`.
        field_path: Option<String>,
    },
}

/// The event's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Normal,
    Warning,
}

impl Event {
    /// An event on the Node object.
    pub fn about_node(severity: Severity, reason: &str, message: impl Into<String>) -> Self {
        Self::about(Subject::Node, severity, reason, message.into())
    }

    /// An event on a pod as a whole.
    pub fn about_pod(pod: &crate::Pod, severity: Severity, reason: &str, message: impl Into<String>) -> Self {
        let subject = Subject::Pod { uid: pod.uid().clone(), name: pod.full_name().clone(), field_path: None };
        Self::about(subject, severity, reason, message.into())
    }

    fn about(subject: Subject, severity: Severity, reason: &str, message: String) -> Self {
        Self { subject, severity, reason: reason.to_owned(), message, annotations: Annotations::new() }
    }

    /// Narrows a pod's event to one of its containers.
    #[must_use]
    pub fn in_container(mut self, pod: &crate::Pod, container: &str) -> Self {
        let list = match pod.container(container) {
            Some((crate::Role::Init | crate::Role::Sidecar, _)) => "initContainers",
            Some((crate::Role::Ephemeral, _)) => "ephemeralContainers",
            _ => "containers",
        };
        if let Subject::Pod { field_path, .. } = &mut self.subject {
            *field_path = Some(format!("spec.{list}{{{container}}}"));
        }
        self
    }
}

/// Where an executor sends a warning that does not fail its work, such as a pull secret that is missing.
pub type EventSink = std::sync::Arc<dyn Fn(Event) + Send + Sync>;
