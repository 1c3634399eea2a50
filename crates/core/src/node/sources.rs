//! How records come and go: pods from the API server and from manifests, mirror pods, and pods found on the node.

use std::{collections::BTreeSet, time::Duration};

use keelet_model::{
    Pod, PodUid, Source, annotation, api,
    node::{ApiPod, PodNews},
};

use crate::{
    Core, Effect, Milestone,
    pod::{
        Origin, Record,
        life::{Cause, Life, Phase, Verdict},
        publish::Remote,
        recall::container_statuses,
        resize::{Size, with_size},
        stray,
    },
    time::seconds,
};

const MOST_DEPARTED: usize = 32;
/// After a restart the running pods refresh their volumes one by one, this far apart, and not in the first moments.
const REFRESH_SPACING: Duration = Duration::from_millis(25);
const FIRST_REFRESH: Duration = Duration::from_secs(1);

impl Record {
    /// A pod that has left traces on the node was admitted by an earlier agent, and is not judged again.
    pub(crate) fn adopt_if_traced(&mut self) {
        let reported = self
            .remote
            .as_ref()
            .filter(|_| !self.pod.is_static())
            .is_some_and(|remote| remote.status.start_time.is_some());
        let in_runtime = if self.sight.seen { !self.observation.is_empty() } else { self.sight.listed_live.is_some() };
        if matches!(self.life, Life::Arrived { .. }) && (reported || in_runtime || self.memo.is_some()) {
            (self.life, self.history.start_counted) = (Life::Active, true);
        }
    }
}

impl Core {
    pub(crate) fn hear_api(&mut self, news: PodNews) {
        match news {
            PodNews::Changed(object) => self.api_changed(object),
            PodNews::Deleted(object) => self.api_deleted(object.pod.uid()),
            PodNews::Listed(objects) => {
                let listed: BTreeSet<_> = objects.iter().map(|object| object.pod.uid()).collect();
                let known = |record: &Record| {
                    let is_own = record.origin == Origin::Wanted && !record.pod.is_static();
                    record
                        .remote
                        .as_ref()
                        .map(|remote| remote.object.uid.clone())
                        .or(is_own.then(|| record.uid().clone()))
                };
                let gone: Vec<_> = self.records.iter().filter_map(known).filter(|uid| !listed.contains(uid)).collect();
                gone.iter().for_each(|uid| self.api_deleted(uid));
                self.records.touch_where(|record| {
                    record.remote.iter_mut().for_each(Remote::forget_version);
                    record.tasks.hurry(|step, _| step.calls_api());
                    true
                });
                objects.into_iter().for_each(|object| self.api_changed(object));
                self.synced.insert(Source::Api);
            }
        }
    }

    pub(crate) fn hear_manifests(&mut self, source: Source, pods: Vec<Pod>) {
        let now = self.agenda.moment();
        self.records.touch_where(|record| {
            record.successor.take_if(|successor| successor.source() == source);
            // A manifest that names its own UID can change under it.
            let kept = pods.iter().any(|pod| pod.uid() == record.uid() && pod.spec() == record.pod.spec());
            if record.origin == Origin::Wanted && record.pod.source() == source && !kept {
                record.origin = Origin::Withdrawn;
                record.end(Cause::Deleted, record.pod.termination_grace(), now);
            }
            record.pod.source() == source || record.life == Life::Unclaimed
        });
        for pod in pods {
            match self.records.get_mut(pod.uid()) {
                Some(record) if record.origin == Origin::Wanted && record.pod.source() == source => record.update(pod),
                Some(record) if record.origin == Origin::Wanted => {
                    let (pod, other) = (pod.full_name(), record.pod.full_name());
                    tracing::warn!(%pod, %other, "ignoring a static pod whose UID another pod has");
                }
                _ => self.claim(pod, None),
            }
        }
        self.synced.insert(source);
    }

    fn api_changed(&mut self, object: ApiPod) {
        if object.pod.mirror_of().is_some() {
            return self.mirror_changed(&object);
        }
        let uid = object.pod.uid().clone();
        if self.records.get(&uid).is_none_or(|record| record.origin != Origin::Wanted) {
            self.claim(object.pod.clone(), Some(&object));
        }
        let now = self.agenda.moment();
        let is_own = |record: &&mut Record| record.origin == Origin::Wanted && !record.pod.is_static();
        let Some(record) = self.records.touch(&uid).filter(is_own) else { return };
        record.remote.get_or_insert_with(|| Remote::new(&object)).update(&object.pod, &object.status);
        let meta = object.pod.meta();
        let grace = meta.deletion_grace_period_seconds.map_or(object.pod.termination_grace(), seconds);
        if let Some(phase) = Phase::final_of(&object.status).filter(|_| record.life.ending().is_none()) {
            record.end(Cause::Reported(phase), grace, now);
        }
        if meta.deletion_timestamp.is_some() {
            record.end(Cause::Deleted, grace, now);
        }
        record.update(object.pod);
    }

    /// `uid` is the object's, which for a mirror pod is not its record's.
    fn api_deleted(&mut self, uid: &PodUid) {
        let now = self.agenda.moment();
        if let Some(record) = self.records.touch(uid).filter(|record| !record.pod.is_static()) {
            (record.remote, record.successor) = (None, None);
            if record.origin == Origin::Wanted {
                record.origin = Origin::Withdrawn;
                record.end(Cause::Deleted, Duration::ZERO, now);
            }
        } else {
            self.records.touch_where(|record| record.remote.take_if(|remote| remote.object.uid == *uid).is_some());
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
        self.found(&uid);
        let Some(record) = self.records.touch(&uid) else { return };
        if let Some(remote) = record.remote.as_mut().filter(|remote| remote.object.uid == *mirror.uid()) {
            return remote.update(mirror, &object.status);
        }
        record.remote = Some(Remote::new(object));
        if object.status.start_time.is_some() {
            record.recall_readiness(&object.status);
            record.status = None;
        }
        let source = match Source::from_annotation(mirror.annotation(annotation::SOURCE)) {
            Source::Api if record.origin == Origin::Found => record.pod.source(),
            Source::Api => Source::File,
            source => source,
        };
        if matches!(record.origin, Origin::Nameless | Origin::Found)
            && let Some(pod) = stray::from_mirror(&uid, mirror, source)
        {
            record.origin = Origin::Found;
            record.set_pod(pod);
            if record.sight.seen {
                record.fill_slots(true, self.agenda.now);
            }
        }
    }

    /// Makes sure that a pod of which there is a trace has a record.
    pub(crate) fn found(&mut self, uid: &PodUid) {
        if self.records.get(uid).is_none()
            && let Some(pod) = stray::placeholder(uid)
        {
            let mut record = Record::new(pod, self.records.next_serial(), self.agenda.now);
            record.memo = self.recovery.memos.remove(uid);
            self.records.insert(record);
        }
    }

    /// A source has a pod that it did not have before.
    fn claim(&mut self, pod: Pod, object: Option<&ApiPod>) {
        let (uid, now, serial) = (pod.uid().clone(), self.agenda.now, self.records.next_serial());
        if self.records.get(&uid).is_none() {
            let mut record = Record::new(pod.clone(), serial, now);
            // The listing would have given it a record, so the runtime has nothing of it.
            (record.sight.seen, record.sight.current) = (self.health.listed, self.health.listed);
            self.records.insert(record);
        }
        let Some(record) = self.records.touch(&uid) else { return };
        if record.life != Life::Unclaimed {
            record.successor = Some(pod);
            return;
        }
        let status = object.map(|object| &*object.status);
        let allocated = self.recovery.allocated.remove(&uid).or_else(|| status.map(reported_size)).unwrap_or_default();
        let mut actuated = self.recovery.actuated.remove(&uid).unwrap_or_default();
        (record.origin, record.life, record.serial) = (Origin::Wanted, Life::Arrived { refused_since: None }, serial);
        record.set_pod(with_size(&pod, &allocated).filter(|_| object.is_some()).unwrap_or(pod));
        if let Some(object) = object {
            record.remote = Some(Remote::new(object));
        }
        if let Some(status) = record.remote.as_ref().map(|remote| remote.status.clone()) {
            record.recall_readiness(&status);
        }
        record.recall_runs(status);
        for (name, size) in crate::pod::resize::size_of(&record.pod) {
            record
                .slot_mut(&name)
                .into_iter()
                .for_each(|slot| slot.actuated = Some(actuated.remove(&name).unwrap_or(size.clone())));
        }
        record.resizing.under_way = record.pod_as_actuated().is_some();
        if record.sight.seen {
            record.fill_slots(true, now);
        }
        record.adopt_if_traced();
        if record.life == Life::Active {
            record.provisions.refresh_from = self.node.upkeep.next_refresh(now.moment + FIRST_REFRESH, REFRESH_SPACING);
        }
        let remembered = record.memo.as_ref().and_then(|memo| memo.verdict.clone());
        let is_open = status.is_some_and(|status| Phase::final_of(status).is_none());
        if let Some(verdict) = remembered.or_else(|| Verdict::reported_in(status?)).filter(|_| is_open) {
            let grace = record.pod.termination_grace().min(self.settings.eviction.most_grace(&verdict));
            record.end(Cause::Condemned(verdict), grace, now.moment);
        }
    }

    /// Ends a pod that was found on the node, once its source has been heard and does not have it.
    pub(super) fn disown_if_unwanted(&mut self, uid: &PodUid) {
        let Some(record) = self.records.get_mut(uid).filter(|record| record.sight.seen) else { return };
        let is_heard = |source: &Source| self.synced.contains(source) || !self.settings.sources.contains(source);
        let heard = match record.origin {
            Origin::Found if !record.pod.is_static() => is_heard(&Source::Api),
            // A mirror does not reliably say which kind of manifest it came from.
            Origin::Found => [Source::File, Source::Http]
                .iter()
                .all(|source| is_heard(source) || (record.remote.is_none() && *source != record.pod.source())),
            _ => self.settings.sources.iter().all(is_heard),
        };
        if heard {
            // An object can be gone before its pod has stopped only if it was deleted by force.
            let grace = if record.pod.is_static() { record.pod.termination_grace() } else { Duration::ZERO };
            record.end(Cause::Deleted, grace, self.agenda.moment());
        }
    }

    pub(crate) fn is_mirror_taken(&self, uid: &PodUid) -> bool {
        let Some(record) = self.records.get(uid).filter(|record| record.pod.is_static() && record.remote.is_none())
        else {
            return false;
        };
        self.records.named(record.pod.full_name()).any(|other| other.remote.is_some())
    }

    /// Drops the record of a pod that has left nothing behind.
    pub(crate) fn retire_if_erased(&mut self, uid: &PodUid) {
        // A successor does not wait for the API server: it takes the old mirror along, to delete it when it can.
        let is_done = |record: &Record| record.is_erased() && (record.remote.is_none() || record.successor.is_some());
        if !self.records.get(uid).is_some_and(is_done) {
            return;
        }
        let Some(mut record) = self.records.remove(uid) else { return };
        record.tasks.abort_all(&mut self.agenda);
        self.agenda.push(Effect::Milestone(Milestone::PodForgotten(uid.clone())));
        self.recovery.allocated.remove(uid);
        self.recovery.actuated.remove(uid);
        self.node.touch_census();
        if record.origin != Origin::Nameless {
            self.departed.drain(..(self.departed.len() + 1).saturating_sub(MOST_DEPARTED));
            self.departed.push_back(record.explain(self.agenda.now));
        }
        let Some(successor) = record.successor else { return };
        self.claim(successor, None);
        if let (Some(next), Some(mut mirror)) = (self.records.get_mut(uid), record.remote) {
            mirror.outlived = true;
            next.remote = Some(mirror);
        }
    }
}

/// What the status says that the containers were allocated, for when the checkpoint is lost.
fn reported_size(status: &api::PodStatus) -> Size {
    container_statuses(status).filter_map(|each| Some((each.name.clone(), each.resources.clone()?))).collect()
}
