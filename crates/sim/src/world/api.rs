//! The API server's pods on this node.

use keelet_model::{
    ContainerSpec, Failure, Pod, PodUid, Role, Source, Timestamp, annotation, api, items,
    meta::Time,
    node::{ApiPod, PodUpdate},
};

use crate::spec::{self, CRASH, RESTART_ALL};

#[derive(Default)]
pub(crate) struct Api {
    /// The node cannot reach it. Users still can.
    pub(crate) down: bool,
    /// In order of creation.
    pub(crate) objects: Vec<ApiPod>,
    /// The changes that the node's watch has not been sent.
    pub(crate) unsent: Vec<PodUpdate>,
    version: u64,
}

pub(crate) fn is_final(status: &api::PodStatus) -> bool {
    matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
}

pub(crate) fn container_statuses(status: &api::PodStatus) -> impl Iterator<Item = &api::ContainerStatus> {
    let lists = [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses];
    lists.into_iter().flat_map(items)
}

pub(crate) fn container_status<'a>(status: &'a api::PodStatus, name: &str) -> Option<&'a api::ContainerStatus> {
    container_statuses(status).find(|each| each.name == name)
}

/// The UID under which the object's containers run.
pub(crate) fn runs_as(object: &Pod) -> &str {
    object.mirror_of().unwrap_or(object.uid().as_str())
}

impl Api {
    pub(crate) fn get(&self, uid: &PodUid) -> Option<&ApiPod> {
        self.objects.iter().find(|object| object.pod.uid() == uid)
    }

    pub(crate) fn named(&self, name: &str) -> Option<&ApiPod> {
        self.objects.iter().find(|object| object.pod.name() == name)
    }

    /// The pod's own object, or its mirror.
    pub(crate) fn showing(&self, uid: &PodUid) -> Option<&ApiPod> {
        self.objects.iter().find(|object| runs_as(&object.pod) == uid.as_str())
    }

    /// Nothing happens if the name is taken.
    pub(crate) fn create(&mut self, mut object: api::Pod) {
        let name = object.metadata.name.as_deref().unwrap_or_default();
        if self.named(name).is_some() {
            return;
        }
        self.version += 1;
        object.metadata.uid = Some(format!("{name}-{}", self.version));
        object.metadata.resource_version = Some(self.version.to_string());
        object.metadata.generation = Some(1);
        let status = Box::new(api::PodStatus { phase: Some("Pending".into()), ..Default::default() });
        let object = ApiPod { pod: Pod::new(object).expect("a valid pod"), status };
        self.unsent.push(PodUpdate::Changed(object.clone()));
        self.objects.push(object);
    }

    pub(crate) fn create_mirror(&mut self, pod: &Pod) {
        let mut mirror = pod.to_object(None);
        let annotations = mirror.metadata.annotations.get_or_insert_default();
        annotations.insert(annotation::MIRROR.into(), pod.uid().to_string());
        annotations.insert(annotation::SOURCE.into(), Source::Api.as_str().into());
        self.create(mirror);
    }

    /// An object whose grace period is zero goes as soon as it has no finalizer.
    pub(crate) fn update(&mut self, uid: &PodUid, change: impl FnOnce(&mut api::Pod, &mut api::PodStatus)) {
        let Some(index) = self.objects.iter().position(|object| object.pod.uid() == uid) else { return };
        let object = &mut self.objects[index];
        let mut edited = object.pod.to_object(None);
        change(&mut edited, &mut object.status);
        self.version += 1;
        edited.metadata.resource_version = Some(self.version.to_string());
        let meta = &edited.metadata;
        let is_gone = meta.deletion_grace_period_seconds == Some(0) && items(&meta.finalizers).is_empty();
        object.pod = Pod::new(edited).expect("a valid pod");
        let update =
            if is_gone { PodUpdate::Deleted(self.objects.remove(index)) } else { PodUpdate::Changed(object.clone()) };
        self.unsent.push(update);
    }

    /// A grace period can only shrink, and a finished pod gets none.
    pub(crate) fn delete(&mut self, uid: &PodUid, grace: Option<i64>, now: Timestamp) {
        self.update(uid, |object, status| {
            let own = object.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds);
            let grace = if is_final(status) { 0 } else { grace.or(own).unwrap_or(30) };
            let meta = &mut object.metadata;
            meta.deletion_grace_period_seconds = Some(meta.deletion_grace_period_seconds.unwrap_or(grace).min(grace));
            if meta.deletion_timestamp.is_none() {
                meta.deletion_timestamp = Some(Time(now));
                meta.generation = meta.generation.map(|generation| generation + 1);
            }
        });
    }

    /// There is no precondition on the version, so a write that lands late replaces a newer one.
    pub(crate) fn write_status(&mut self, uid: &PodUid, new: &api::PodStatus) -> Result<Option<&ApiPod>, Failure> {
        let Some(object) = self.get(uid) else { return Ok(None) };
        if let Some(name) = revived(&object.pod, &object.status, new) {
            return Err(Failure::failed(format_args!("{name}: may not be transitioned to non-terminated state")));
        }
        if *object.status != *new {
            self.update(uid, |_, status| status.clone_from(new));
        }
        Ok(self.get(uid))
    }
}

/// The server refuses a status in which a container that may not restart is no longer terminated.
fn revived<'a>(pod: &'a Pod, old: &api::PodStatus, new: &api::PodStatus) -> Option<&'a str> {
    let end = |status, name| Some(container_status(status, name)?.state.as_ref()?.terminated.as_ref());
    let all_may_restart = pod.containers().any(|(_, container)| spec::action(container, CRASH) == Some(RESTART_ALL));
    let is_revived = |(role, container): &(Role, &'a ContainerSpec)| {
        let (Some(Some(ended)), Some(None)) = (end(old, &container.name), end(new, &container.name)) else {
            return false;
        };
        *role == Role::Ephemeral || !(all_may_restart || spec::restarts(pod, *role, container, ended.exit_code))
    };
    pod.containers().find(is_revived).map(|(_, container)| container.name.as_str())
}
