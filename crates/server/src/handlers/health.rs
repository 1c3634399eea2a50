//! `/healthz`, and the history of its checks at `/metrics/slis`.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use keelet_model::Failure;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::Call;
use crate::{
    Port,
    api::Api,
    reply::{self, Refusal, Reply, TEXT},
};

const SYNC_LOOP: &str = "syncloop";
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct HealthRecord(Mutex<BTreeMap<&'static str, CheckCounts>>);

#[derive(Default)]
struct CheckCounts {
    healthy: bool,
    successes: u64,
    errors: u64,
}

pub(super) async fn health(api: &Api, call: &Call) -> Result<Reply, Refusal> {
    // As with the kubelet, the health port says only that the process answers: kubeadm waits on it.
    let checks: &[&str] = if call.port == Port::Health { &["ping"] } else { &["ping", "log", SYNC_LOOP] };
    if let Some(wanted) = call.arguments.first() {
        let name = checks.iter().find(|name| *name == wanted).ok_or_else(Refusal::no_such_page)?;
        check(api, name).await.map_err(|failure| Refusal::internal(format!("internal server error: {failure}\n")))?;
        return Ok(reply::whole(TEXT, "ok"));
    }
    let (mut lines, mut healthy) = (String::new(), true);
    for name in checks {
        let _ = if call.query.all("exclude").any(|excluded| excluded == *name) {
            writeln!(lines, "[+]{name} excluded: ok")
        } else if check(api, name).await.is_ok() {
            writeln!(lines, "[+]{name} ok")
        } else {
            healthy = false;
            writeln!(lines, "[-]{name} failed: reason withheld")
        };
    }
    match (healthy, call.query.get("verbose")) {
        (false, _) => Err(Refusal::internal(lines + "healthz check failed\n")),
        (true, Some(_)) => Ok(reply::whole(TEXT, lines + "healthz check passed\n")),
        (true, None) => Ok(reply::whole(TEXT, "ok")),
    }
}

/// `ping` and `log` pass by being answered: logs are written on the thread that serves this.
async fn check(api: &Api, name: &'static str) -> Result<(), Failure> {
    let mut result = Ok(());
    if name == SYNC_LOOP {
        let answer = timeout(DEADLINE, api.backends.agent.sync_loop_health()).await;
        result = answer.unwrap_or_else(|_| Err(Failure::unknown("the sync loop does not answer")));
    }
    let mut record = api.health.0.lock();
    let counts = record.entry(name).or_default();
    counts.healthy = result.is_ok();
    *(if counts.healthy { &mut counts.successes } else { &mut counts.errors }) += 1;
    result
}

impl HealthRecord {
    pub(crate) fn metrics(&self) -> String {
        let mut last = String::from(
            "# HELP kubernetes_healthcheck Whether the check passed when it last ran.\n\
             # TYPE kubernetes_healthcheck gauge\n",
        );
        let mut totals = String::from(
            "# HELP kubernetes_healthchecks_total Results of the check.\n\
             # TYPE kubernetes_healthchecks_total counter\n",
        );
        for (name, counts) in self.0.lock().iter() {
            let _ = writeln!(
                last,
                r#"kubernetes_healthcheck{{name="{name}",type="healthz"}} {}"#,
                u8::from(counts.healthy)
            );
            for (status, count) in [("error", counts.errors), ("success", counts.successes)] {
                let labels = format!(r#"name="{name}",status="{status}",type="healthz""#);
                let _ = writeln!(totals, "kubernetes_healthchecks_total{{{labels}}} {count}");
            }
        }
        last + &totals
    }
}
