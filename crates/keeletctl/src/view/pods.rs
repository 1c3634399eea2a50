//! `keeletctl pods` and `keeletctl retry`.

use keelet_model::control::PodSummary;
use keelet_model::{PodName, Timestamp};

use crate::{
    text::{self, Line, plain},
    units,
};

pub(crate) fn table(pods: &[PodSummary], wide: bool, now: Timestamp) -> Vec<Line> {
    let row = |pod: &PodSummary| {
        let (restarts, age) = (plain(pod.restarts.to_string()), plain(units::between(pod.since, now)));
        let error = pod.waiting_for.first().and_then(|waiting| waiting.last_error.as_deref());
        vec![
            plain(&pod.namespace),
            plain(&pod.name),
            plain(super::ready(pod)),
            super::state(pod),
            restarts,
            age,
            waits(pod, now),
            plain(super::source(pod)),
            plain(pod.uid.as_str()),
            plain(error.unwrap_or("<none>")),
        ]
    };
    let more = if wide { "|SOURCE|UID|LAST ERROR" } else { "" };
    text::table(&format!("NAMESPACE|NAME|READY|STATE|RESTARTS|AGE|WAITING FOR{more}"), pods.iter().map(row))
}

fn waits(pod: &PodSummary, now: Timestamp) -> Line {
    let Some((first, others)) = pod.waiting_for.split_first() else { return plain("<none>") };
    let more = if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
    plain(format!("{} ({}){more}", first.what, units::between(first.since, now)))
}

pub(crate) fn retried(pod: &PodName, ended: &[String]) -> Vec<Line> {
    if ended.is_empty() {
        return vec![plain(format!("pod {pod} is not backing off"))];
    }
    ended.iter().map(|what| plain(format!("pod {pod} retried: it was waiting for {what}"))).collect()
}
