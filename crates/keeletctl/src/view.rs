//! Pure functions from answers to lines.

pub(crate) mod explain;
pub(crate) mod node;
pub(crate) mod pods;
pub(crate) mod report;
pub(crate) mod top;

use keelet_model::Source;
use keelet_model::control::{PodSummary, Waiting};

use crate::text::{Line, Style};

fn state(pod: &PodSummary) -> Line {
    let style = match (&*pod.state, pod.waiting_for.first()) {
        ("Failed", _) => Style::Bad,
        (_, Some(waiting)) => urgency(waiting),
        ("Running", None) => Style::Good,
        (_, None) => Style::Plain,
    };
    style.of(&pod.state)
}

fn urgency(waiting: &Waiting) -> Style {
    if waiting.last_error.is_some() { Style::Bad } else { Style::Warning }
}

fn ready(pod: &PodSummary) -> String {
    format!("{}/{}", pod.ready_containers, pod.containers)
}

fn source(pod: &PodSummary) -> &'static str {
    match pod.source {
        Source::Api => "api",
        Source::File => "file",
        Source::Http => "http",
    }
}
