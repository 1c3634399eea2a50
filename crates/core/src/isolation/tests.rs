//! Panics at named points, to show that they stay with their pod.

use std::cell::Cell;

use keelet_model::{
    Pod, Quantity, Source,
    observation::{Observation, PodListing, RuntimeHealth, RuntimeInfo, RuntimeUpdate},
};
use serde_json::json;

use super::QUARANTINE;
use crate::{Core, CoreSettings, Effect, Input, NodeAction, Now, Outcome, PodAction, Recovery, Work};

thread_local! {
    static ARMED: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Panics for the pod named `bad`, while `point` is armed.
pub(crate) fn fail_point(point: &str, pod: &Pod) {
    assert!(ARMED.get() != Some(point) || pod.name() != "bad", "a panic in {point}");
}

fn pod(name: &str) -> Pod {
    let object = json!({
        "metadata": {"name": name, "namespace": "n", "uid": name, "annotations": {"kubernetes.io/config.source": "file"}},
        "spec": {"containers": [{"name": "main", "image": "app"}]},
    });
    Pod::new(serde_json::from_slice(object.to_string().as_bytes()).unwrap()).unwrap()
}

/// A core whose inspections find nothing, and whose other operations on pods never end.
struct Bench {
    core: Core,
    now: Now,
    /// Those other operations, with the name of their pod.
    asked: Vec<(String, PodAction)>,
}

impl Bench {
    /// The runtime lists `listed`, and the manifests are `bad` and `good`.
    fn start(point: &'static str, listed: &[&str]) -> Self {
        ARMED.set(Some(point));
        let allocatable = [("pods".into(), Quantity::from_units(10))].into();
        let settings = CoreSettings { sources: [Source::File].into(), allocatable, ..CoreSettings::default() };
        let now = Now::default();
        let mut bench = Self { core: Core::new(settings, Recovery::default(), now), now, asked: Vec::new() };
        bench.tell(Input::Runtime(RuntimeUpdate::Health(RuntimeHealth::Up(RuntimeInfo::default()))));
        let listing = listed.iter().map(|name| (pod(name).uid().clone(), PodListing::default())).collect();
        bench.tell(Input::Runtime(RuntimeUpdate::Listed(listing)));
        bench.tell(Input::Manifests(Source::File, vec![pod("bad"), pod("good")]));
        bench
    }

    fn tell(&mut self, input: Input) {
        self.core.handle(self.now, input);
        while let Some(effect) = self.core.poll_effect() {
            let Effect::Start(op) = effect else { continue };
            let outcome = match &op.work {
                Work::Node(NodeAction::EnsureCgroups(_)) => Outcome::Done,
                Work::Node(_) => continue,
                Work::Pod(_, PodAction::Inspect { .. }) => Outcome::Observed(Observation::default()),
                Work::Pod(pod, action) => {
                    self.asked.push((pod.name().to_owned(), action.clone()));
                    continue;
                }
            };
            self.core.handle(self.now, Input::Done(op, Ok(outcome)));
        }
    }

    fn wait_out_quarantine(&mut self) {
        self.now.moment = self.now.moment + QUARANTINE;
        self.tell(Input::Tick);
    }

    fn has_begun(&self, name: &str) -> bool {
        self.asked.iter().any(|(pod, action)| pod == name && matches!(action, PodAction::EnsureCgroup(_)))
    }

    fn waits_of_bad(&self) -> Vec<String> {
        let explanation = self.core.explain(pod("bad").full_name(), self.now).unwrap();
        explanation.pod.waiting_for.into_iter().map(|waiting| waiting.kind).collect()
    }
}

#[test]
fn a_panic_in_admission_placement_or_adoption_stays_with_its_pod() {
    for (point, listed) in [("admission", &[][..]), ("placement", &[]), ("adoption", &["bad"])] {
        let mut bench = Bench::start(point, listed);
        bench.wait_out_quarantine();
        assert!(bench.has_begun("good"), "{point}");
        assert!(bench.asked.iter().all(|(pod, _)| pod == "good"), "{point}: {:?}", bench.asked);
        assert_eq!(bench.waits_of_bad(), ["Bug"], "{point}");

        ARMED.set(None);
        bench.wait_out_quarantine();
        assert!(bench.has_begun("bad"), "{point}");
    }
}

#[test]
fn a_pod_that_cannot_be_adopted_can_still_be_removed() {
    let mut bench = Bench::start("adoption", &["bad"]);
    bench.tell(Input::Manifests(Source::File, vec![pod("good")]));
    bench.wait_out_quarantine();
    assert!(bench.asked.iter().any(|(pod, action)| pod == "bad" && matches!(action, PodAction::RemoveCgroup)));
}

#[test]
fn a_panic_over_an_inspection_stays_with_its_pod_and_loses_no_container() {
    let mut bench = Bench::start("nowhere", &[]);
    ARMED.set(Some("inspection"));
    bench.tell(Input::Runtime(RuntimeUpdate::Hint(pod("bad").uid().clone())));
    assert!(bench.waits_of_bad().contains(&"Bug".to_owned()));

    ARMED.set(None);
    bench.wait_out_quarantine();
    let summary = bench.core.explain(pod("bad").full_name(), bench.now).unwrap().pod;
    assert_eq!((summary.state.as_str(), summary.containers), ("Starting", 1));
}
