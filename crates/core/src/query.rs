//! What others may read of the core, and the one command that an operator can give it.

use std::sync::Arc;

use keelet_model::control::{Explanation, PodSummary};
use keelet_model::{Pod, PodName, PodUid, Source, api, view::PodView};

use crate::{
    Core, Now, OpId, Transition,
    pod::{Origin, PodRecord, explain::Reader},
};

impl Core {
    /// Every pod whose name is known, terminating and finished ones too.
    pub fn views(&self) -> impl Iterator<Item = PodView> {
        self.records.iter().filter(|record| record.origin != Origin::Nameless).map(view)
    }

    /// The pods that were admitted, have not finished, and are still in their source. One that was deleted by force is
    /// left out, as its replacement may have the same name.
    pub fn views_under_way(&self) -> impl Iterator<Item = PodView> {
        self.records.iter().filter(|record| record.holds_resources()).map(view)
    }

    /// Each pod that its source has, with its latest status. Nothing is copied.
    pub fn wanted_pods(&self) -> impl Iterator<Item = (Pod, Option<Arc<api::PodStatus>>)> {
        let wanted = self.records.iter().filter(|record| record.origin == Origin::Wanted);
        wanted.map(|record| (record.pod.clone(), record.status.as_ref().or(record.api_status()).cloned()))
    }

    /// The pod with this UID.
    pub fn view(&self, uid: &PodUid) -> Option<PodView> {
        self.records.get(uid).map(view)
    }

    /// The pod that the API server shows under this name.
    pub fn view_named(&self, name: &PodName) -> Option<PodView> {
        self.shown_as(name).map(view)
    }

    /// One line of `keeletctl pods` for each record.
    pub fn summaries(&self, now: Now) -> Vec<PodSummary> {
        self.records.iter().map(|record| record.summary(Reader::Operator, now)).collect()
    }

    /// A pod that has gone stays explainable for a while.
    pub fn explain(&self, name: &PodName, now: Now) -> Option<Explanation> {
        let is_named = |each: &&Explanation| (&each.pod.namespace, &each.pod.name) == (&name.namespace, &name.name);
        let present = self.latest_named(name).map(|record| record.explain(Reader::Operator, now));
        present.or_else(|| self.departed.iter().rfind(is_named).cloned())
    }

    /// As [`Self::explain`], for someone who has rights in the pod's namespace alone.
    pub fn explain_to_owner(&self, name: &PodName, now: Now) -> Option<Explanation> {
        Some(self.latest_named(name)?.explain(Reader::PodOwner, now))
    }

    /// `None` once the pod has gone.
    pub fn explain_by_uid(&self, uid: &PodUid, now: Now) -> Option<Explanation> {
        Some(self.records.get(uid)?.explain(Reader::Operator, now))
    }

    fn latest_named<'a>(&'a self, name: &'a PodName) -> Option<&'a PodRecord> {
        self.records.named(name).max_by_key(|record| (record.origin == Origin::Wanted, record.serial))
    }

    /// The pods that have this name or this UID, in any namespace, those that have gone included.
    pub fn find(&self, word: &str, now: Now) -> Vec<Explanation> {
        let present = self.records.iter().filter(|record| record.pod.name() == word || record.uid().as_str() == word);
        let gone = self.departed.iter().rev().filter(|each| each.pod.name == word || each.pod.uid.as_str() == word);
        let gone = gone.filter(|each| self.records.get(&each.pod.uid).is_none());
        present.map(|record| record.explain(Reader::Operator, now)).chain(gone.cloned()).collect()
    }

    /// `None` if the pod is at rest, or has gone.
    pub fn transition(&self, uid: &PodUid) -> Option<(&Pod, Transition)> {
        let record = self.records.get(uid)?;
        Some((&record.pod, record.transition()?))
    }

    /// The name and the description of what one of the pod's running operations does. `None` for a probe.
    pub fn step(&self, uid: &PodUid, op: OpId) -> Option<(&'static str, String)> {
        self.records.get(uid)?.step_of(op)
    }

    /// The sources of pods that have not been heard from yet.
    pub fn unsynced_sources(&self) -> Vec<Source> {
        self.settings.sources.iter().copied().filter(|source| !self.synced.contains(source)).collect()
    }

    /// Why the runtime does not answer, if it does not.
    pub fn runtime_problem(&self) -> Option<&str> {
        self.health.runtime_problem()
    }

    /// Ends the pod's back-offs, and says what each was for. `None` if there is no such pod.
    pub fn retry(&mut self, name: &PodName, now: Now) -> Option<Vec<String>> {
        self.outbox.now = now;
        let uids = self.records.uids_where(|record| record.pod.full_name() == name);
        let mut ended = Vec::new();
        for uid in &uids {
            if let Some(record) = self.records.touch(uid) {
                ended.extend(record.retry(now));
            }
        }
        self.settle();
        (!uids.is_empty()).then_some(ended)
    }

    /// Rebuilds every cached status, and returns the first that differs from its rebuild, as it was and as it should be.
    /// That is always a bug. The simulator calls this after each input.
    pub fn audit(&mut self) -> Option<(PodUid, [api::PodStatus; 2])> {
        for uid in self.records.uids_where(|record| record.quarantine.is_none()) {
            if let Some(statuses) = self.pod_sync(&uid, None).and_then(|sync| sync.audit_status()) {
                return Some((uid, statuses));
            }
        }
        None
    }

    /// Who holds which CPUs, memory and devices.
    pub fn placer(&self) -> &keelet_placement::Placer {
        &self.placer
    }

    /// Of several pods with one name, the one that the API server shows.
    fn shown_as<'a>(&'a self, name: &'a PodName) -> Option<&'a PodRecord> {
        self.records.named(name).max_by_key(|record| (record.api_object.is_some(), record.origin == Origin::Wanted))
    }
}

fn view(record: &PodRecord) -> PodView {
    let status = record.status.as_ref().or(record.api_object.as_ref().map(|api_object| &api_object.status));
    PodView {
        is_wanted: record.origin == Origin::Wanted,
        is_ending: record.lifecycle().ending().is_some(),
        pod: record.pod.clone(),
        mirror_uid: record
            .api_object
            .as_ref()
            .map(|api_object| api_object.object.uid.clone())
            .filter(|uid| uid != record.uid()),
        status: status.cloned().unwrap_or_default(),
        observation: record.observation.clone(),
        volumes: record.provisions.volumes.iter().cloned().collect(),
    }
}
