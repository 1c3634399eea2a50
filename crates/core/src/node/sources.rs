//! How records come and go: pods from the API server and from manifests, mirror pods, and pods found on the node.

use std::{collections::BTreeSet, time::Duration};

use keelet_model::{
    Pod, PodUid, Source, annotation,
    node::{ApiPod, PodUpdate},
};

use crate::{
    Core, Effect, Milestone,
    isolation::Offer,
    pod::{
        Origin, PodRecord,
        explain::Reader,
        lifecycle::{Cause, Lifecycle, Phase, Termination},
        orphan,
        size::PodSize,
        status_sync::ApiObject,
    },
    time::seconds,
};

const MOST_DEPARTED: usize = 32;
/// After a restart the running pods refresh their volumes one by one, this far apart, and not in the first moments.
const REFRESH_SPACING: Duration = Duration::from_millis(25);
const FIRST_REFRESH: Duration = Duration::from_secs(1);

impl PodRecord {
    /// A pod that has left traces on the node was admitted by an earlier agent, and is not put through admission again.
    pub(crate) fn adopt_if_traced(&mut self) {
        if !matches!(self.lifecycle(), Lifecycle::Arrived { .. }) {
            return;
        }
        let reported = !self.pod.is_static()
            && self.api_object.as_ref().is_some_and(|api_object| api_object.status.start_time.is_some());
        let in_runtime =
            if self.freshness.seen { !self.observation.is_empty() } else { self.freshness.listed_live.is_some() };
        if reported || in_runtime || self.checkpoint.is_some() {
            self.activate();
            self.history.start_counted = true;
        }
    }
}

impl Core {
    pub(crate) fn on_pod_update(&mut self, update: PodUpdate) {
        match update {
            PodUpdate::Changed(object) => self.take_isolated(Offer::Api(object)),
            PodUpdate::Deleted(object) => self.api_deleted(object.pod.uid()),
            PodUpdate::Listed(objects) => {
                let listed: BTreeSet<_> = objects.iter().map(|object| object.pod.uid()).collect();
                let known = |record: &PodRecord| {
                    if let Some(api_object) = &record.api_object {
                        return Some(api_object.object.uid.clone());
                    }
                    let is_own = record.origin == Origin::Wanted && !record.pod.is_static();
                    (is_own || record.has_offer_from(Source::Api)).then(|| record.uid().clone())
                };
                let gone: Vec<_> = self.records.iter().filter_map(known).filter(|uid| !listed.contains(uid)).collect();
                for uid in &gone {
                    self.api_deleted(uid);
                }
                self.records.touch_where(|record| {
                    if let Some(api_object) = &mut record.api_object {
                        api_object.forget_version();
                    }
                    record.tasks.reset_backoff(|step, _| step.calls_api());
                    true
                });
                for object in objects {
                    self.take_isolated(Offer::Api(object));
                }
                self.synced.insert(Source::Api);
                self.node.touch();
            }
        }
    }

    pub(crate) fn on_static_pods(&mut self, source: Source, pods: Vec<Pod>) {
        let now = self.outbox.moment();
        self.records.touch_where(|record| {
            record.successor.take_if(|successor| successor.source() == source);
            record.drop_offer_from(source);
            // A manifest that names its own UID can change under it.
            let kept = pods.iter().any(|pod| pod.uid() == record.uid() && pod.has_spec_of(&record.pod));
            if record.origin == Origin::Wanted && record.pod.source() == source && !kept {
                record.origin = Origin::Withdrawn;
                record.end(Cause::Deleted, record.pod.termination_grace(), now);
            }
            record.pod.source() == source || record.lifecycle().is_unclaimed()
        });
        for pod in pods {
            self.take_isolated(Offer::Static(pod));
        }
        self.synced.insert(source);
    }

    /// Brings a pod's record in line with what its source says.
    pub(crate) fn take_offer(&mut self, offer: &Offer) {
        match offer {
            Offer::Api(object) if object.pod.mirror_of().is_some() => self.mirror_changed(object),
            Offer::Api(object) => self.api_changed(object),
            Offer::Static(pod) => self.static_pod_changed(pod.clone()),
        }
    }

    fn static_pod_changed(&mut self, pod: Pod) {
        match self.records.get_mut(pod.uid()) {
            Some(record) if record.origin == Origin::Wanted && record.pod.source() == pod.source() => {
                record.update(pod)
            }
            Some(record) if record.origin == Origin::Wanted => {
                let (pod, other) = (pod.full_name(), record.pod.full_name());
                tracing::warn!(%pod, %other, "ignoring a static pod whose UID another pod has");
            }
            _ => self.claim(pod, None),
        }
    }

    fn api_changed(&mut self, object: &ApiPod) {
        let uid = object.pod.uid().clone();
        if self.records.get(&uid).is_none_or(|record| record.origin != Origin::Wanted) {
            self.claim(object.pod.clone(), Some(object));
        }
        let now = self.outbox.moment();
        let is_own = |record: &&mut PodRecord| record.origin == Origin::Wanted && !record.pod.is_static();
        let Some(record) = self.records.touch(&uid).filter(is_own) else { return };
        let is_news_to_store = record.runs_from_store() && record.api_object.is_none();
        record.api_object.get_or_insert_with(|| ApiObject::new(object)).update(&object.pod, &object.status);
        let meta = object.pod.meta();
        let grace = meta.deletion_grace_period_seconds.map_or(object.pod.termination_grace(), seconds);
        if let Some(phase) = Phase::final_of(&object.status)
            && record.lifecycle().ending().is_none()
        {
            record.end(Cause::Reported(phase), grace, now);
        }
        if meta.deletion_timestamp.is_some() {
            record.end(Cause::Deleted, grace, now);
        }
        record.update(object.pod.clone());
        if is_news_to_store {
            record.catch_up_with(&object.status, self.outbox.now);
        }
    }

    /// `uid` is the object's, which for a mirror pod is not its record's.
    fn api_deleted(&mut self, uid: &PodUid) {
        let now = self.outbox.moment();
        if let Some(record) = self.records.touch(uid).filter(|record| !record.pod.is_static()) {
            record.api_object = None;
            record.successor = None;
            record.drop_offer_from(Source::Api);
            if record.origin == Origin::Wanted {
                record.origin = Origin::Withdrawn;
                record.end(Cause::Deleted, Duration::ZERO, now);
            }
        } else {
            self.records
                .touch_where(|record| record.api_object.take_if(|api_object| api_object.object.uid == *uid).is_some());
        }
    }

    /// A mirror belongs to the record of its static pod. Without one it gets a record as any other trace does, and is
    /// deleted when that ends.
    fn mirror_changed(&mut self, object: &ApiPod) {
        let mirror = &object.pod;
        let fits = |uid: &PodUid| {
            self.records.get(uid).is_none_or(|record| {
                record.origin == Origin::Nameless
                    || (record.pod.is_static() && record.pod.full_name() == mirror.full_name())
            })
        };
        let shown = mirror.mirror_of().and_then(|uid| PodUid::new(uid).ok()).filter(fits);
        let uid = shown.unwrap_or_else(|| mirror.uid().clone());
        self.discover(&uid);
        let Some(record) = self.records.touch(&uid) else { return };
        if let Some(api_object) = record.api_object.as_mut().filter(|api_object| api_object.object.uid == *mirror.uid())
        {
            return api_object.update(mirror, &object.status);
        }
        record.api_object = Some(ApiObject::new(object));
        if object.status.start_time.is_some() {
            record.recover_readiness(&object.status);
            record.status = None;
        }
        let source = match Source::from_annotation(mirror.annotation(annotation::SOURCE)) {
            Source::Api if record.origin == Origin::Found => record.pod.source(),
            Source::Api => Source::File,
            source => source,
        };
        if matches!(record.origin, Origin::Nameless | Origin::Found)
            && let Some(pod) = orphan::from_mirror(&uid, mirror, source)
        {
            record.origin = Origin::Found;
            record.set_pod(pod);
            if record.freshness.seen {
                record.update_container_records(true, self.outbox.now);
            }
        }
    }

    /// Makes sure that a pod of which there is a trace has a record.
    pub(crate) fn discover(&mut self, uid: &PodUid) {
        if self.records.get(uid).is_none()
            && let Some(pod) = orphan::placeholder(uid)
        {
            let mut record = PodRecord::new(pod, self.records.next_serial(), self.outbox.now);
            record.checkpoint = self.recovery.pod_checkpoints.remove(uid);
            self.records.insert(record);
        }
    }

    /// A source has a pod that it did not have before. What earlier agents left of it is recovered first, and the record
    /// stays unclaimed until that is done, so that a panic on the way leaves running containers alone.
    pub(super) fn claim(&mut self, pod: Pod, object: Option<&ApiPod>) {
        let (uid, now, serial) = (pod.uid().clone(), self.outbox.now, self.records.next_serial());
        if self.records.get(&uid).is_none() {
            let mut record = PodRecord::new(pod.clone(), serial, now);
            // The listing would have given it a record, so the runtime has nothing of it.
            record.freshness.seen = self.health.listed;
            record.freshness.current = self.health.listed;
            self.records.insert(record);
        }
        let Some(record) = self.records.touch(&uid) else { return };
        if !record.lifecycle().is_unclaimed() {
            record.successor = Some(pod);
            return;
        }
        let status = object.map(|object| &*object.status);
        let allocated = self.recovery.allocated.get(&uid).cloned().or_else(|| Some(PodSize::reported(&pod, status?)));
        match object {
            Some(object) => {
                record.set_pod(allocated.and_then(|size| size.applied_to(&pod)).unwrap_or(pod));
                record.api_object = Some(ApiObject::new(object));
            }
            None => record.set_pod(pod),
        }
        #[cfg(test)]
        crate::isolation::tests::fail_point("adoption", &record.pod);
        if let Some(status) = record.api_object.as_ref().map(|api_object| api_object.status.clone()) {
            record.recover_readiness(&status);
        }
        record.recover_instances(status);
        record.recover_actuated(self.recovery.actuated.get(&uid).cloned().unwrap_or_default());
        if record.freshness.seen {
            record.update_container_records(true, now);
        }
        self.recovery.allocated.remove(&uid);
        self.recovery.actuated.remove(&uid);
        record.origin = Origin::Wanted;
        record.serial = serial;
        record.arrive();
        record.adopt_if_traced();
        if record.lifecycle().is_active() {
            record.provisions.refresh_from =
                self.node.housekeeping.next_refresh(now.moment + FIRST_REFRESH, REFRESH_SPACING);
        }
        let checkpointed = record.checkpoint.as_ref().and_then(|checkpoint| checkpoint.termination.clone());
        let is_open = status.is_some_and(|status| Phase::final_of(status).is_none());
        if is_open && let Some(termination) = checkpointed.or_else(|| Termination::reported_in(status?)) {
            let grace = record.pod.termination_grace().min(self.settings.eviction.most_grace(&termination));
            record.end(Cause::Killed(termination), grace, now.moment);
        }
    }

    /// Ends a pod that was found on the node, once its source has been heard and does not have it.
    pub(super) fn stop_if_orphaned(&mut self, uid: &PodUid) {
        let Some(record) = self.records.get_mut(uid).filter(|record| record.freshness.seen) else { return };
        let has_synced = |source: &Source| self.synced.contains(source) || !self.settings.sources.contains(source);
        let synced = match record.origin {
            Origin::Found if !record.pod.is_static() => has_synced(&Source::Api),
            // A mirror does not reliably say which kind of manifest it came from.
            Origin::Found => [Source::File, Source::Http]
                .iter()
                .all(|source| has_synced(source) || (record.api_object.is_none() && *source != record.pod.source())),
            _ => self.settings.sources.iter().all(has_synced),
        };
        if synced {
            // An object can be gone before its pod has stopped only if it was deleted by force.
            let grace = if record.pod.is_static() { record.pod.termination_grace() } else { Duration::ZERO };
            record.end(Cause::Deleted, grace, self.outbox.moment());
        }
    }

    pub(crate) fn is_mirror_taken(&self, uid: &PodUid) -> bool {
        let Some(record) = self.records.get(uid).filter(|record| record.pod.is_static() && record.api_object.is_none())
        else {
            return false;
        };
        self.records.named(record.pod.full_name()).any(|other| other.api_object.is_some())
    }

    /// Drops the record of a pod that has left nothing behind.
    pub(crate) fn retire_if_erased(&mut self, uid: &PodUid) {
        // A successor does not wait for the API server: it takes the old mirror along, to delete it when it can.
        let is_done =
            |record: &PodRecord| record.is_erased() && (record.api_object.is_none() || record.successor.is_some());
        if !self.records.get(uid).is_some_and(is_done) {
            return;
        }
        let Some(mut record) = self.records.remove(uid) else { return };
        record.tasks.abort_all(&mut self.outbox);
        self.outbox.push(Effect::ReleaseObjects(uid.clone()));
        self.outbox.push(Effect::Milestone(Milestone::PodForgotten(uid.clone())));
        self.recovery.allocated.remove(uid);
        self.recovery.actuated.remove(uid);
        self.node.active_pods_changed();
        if record.origin != Origin::Nameless {
            if self.departed.len() >= MOST_DEPARTED {
                self.departed.pop_front();
            }
            let explanation = record.explain(Reader::Operator, self.outbox.now);
            self.outbox.push(Effect::Departed(Box::new(explanation.clone())));
            self.departed.push_back(explanation);
        }
        let Some(successor) = record.successor else { return };
        self.isolate(uid, |core| core.claim(successor, None));
        if let (Some(next), Some(mut mirror)) = (self.records.get_mut(uid), record.api_object) {
            mirror.outlived = true;
            next.api_object = Some(mirror);
        }
    }
}
