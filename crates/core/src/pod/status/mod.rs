//! A pod's status, as a function of its record.
//!
//! It is spelt as the API server sends it back (whole seconds, absent rather than empty), so that equal means equal.

mod conditions;
mod container;
mod devices;

use keelet_model::{
    Pod, Role, api, items,
    resources::{self, Resources},
};
use keelet_placement::Placer;

use super::{
    NodeView, PodRecord,
    container_record::ContainerRecord,
    lifecycle::{Cause, Lifecycle, Phase},
};
use crate::{Now, time::api_time};

pub(super) fn is_true(status: &api::PodStatus, condition: &str) -> bool {
    items(&status.conditions).iter().any(|each| each.type_ == condition && each.status == "True")
}

pub(super) fn build(record: &PodRecord, node: &NodeView<'_>, placer: &Placer, now: Now) -> api::PodStatus {
    let blank = api::PodStatus::default();
    let theirs = record.api_status().map_or(&blank, |status| status);
    let last = record.status.as_deref().unwrap_or(theirs);
    let (phase, termination) = (record.phase(), record.lifecycle().termination());
    let desired = record.resizing.desired.as_ref().unwrap_or(&record.pod);
    let generation = if record.pod.is_static() { None } else { desired.meta().generation };
    let mut status = api::PodStatus {
        phase: Some(phase.as_str().into()),
        reason: termination.map(|termination| termination.reason.to_string()),
        message: termination.map(|termination| termination.message.clone()),
        qos_class: theirs.qos_class.clone().or_else(|| Some(record.qos.as_str().into())),
        start_time: last.start_time.clone().or_else(|| Some(api_time(now.wall))),
        observed_generation: generation,
        // These belong to others.
        conditions: theirs.conditions.clone(),
        nominated_node_name: theirs.nominated_node_name.clone(),
        resource_claim_statuses: theirs.resource_claim_statuses.clone(),
        extended_resource_claim_status: theirs.extended_resource_claim_status.clone(),
        ..blank.clone()
    };
    if matches!(record.lifecycle().cause(), Some(Cause::Rejected(_))) {
        return status;
    }

    let host_ips: Vec<_> = node.host_ips.iter().map(ToString::to_string).collect();
    let pod_ips: Vec<_> = record.ips(node.host_ips).iter().map(ToString::to_string).collect();
    status.host_ip = host_ips.first().cloned();
    status.pod_ip = pod_ips.first().cloned();
    status.host_ips = list(host_ips.into_iter().map(|ip| api::HostIP { ip }));
    status.pod_ips = list(pod_ips.into_iter().map(|ip| api::PodIP { ip }));

    let of = |roles: &[Role]| {
        let chosen = record.containers().filter(|(role, ..)| roles.contains(role));
        list(chosen.map(|(role, spec, container_record)| container::build(record, node, role, spec, container_record)))
    };
    status.init_container_statuses = of(&[Role::Init, Role::Sidecar]);
    status.container_statuses = of(&[Role::App]);
    status.ephemeral_container_statuses = of(&[Role::Ephemeral]);
    // The kubelet lists apps by name, and people index that list.
    if let Some(list) = &mut status.container_statuses {
        list.sort_by(|a, b| a.name.cmp(&b.name));
    }

    if node.settings.pod_level_status {
        status.allocated_resources = amounts(&record.requests);
        status.resources = Some(size_in_effect(record.resizing.from.as_ref().unwrap_or(&record.pod)));
    }
    if node.settings.device_health {
        devices::set_health(&mut status, record, placer, last);
    }
    conditions::set(&mut status, record, last, now);
    status
}

/// What the pod's cgroup is given. A sum of limits is no limit if some container has none.
fn size_in_effect(pod: &Pod) -> api::ResourceRequirements {
    let mut limits = resources::pod_limits(pod);
    limits.retain(|name, _| resources::is_limited(pod, name));
    api::ResourceRequirements {
        requests: amounts(&resources::pod_requests(pod)),
        limits: amounts(&limits),
        claims: None,
    }
}

fn amounts(list: &Resources) -> Option<resources::ApiResources> {
    (!list.is_empty()).then(|| resources::to_api(list))
}

fn list<T>(entries: impl Iterator<Item = T>) -> Option<Vec<T>> {
    let mut list: Vec<T> = entries.collect();
    list.shrink_to_fit();
    (!list.is_empty()).then_some(list)
}

impl PodRecord {
    pub(super) fn phase(&self) -> Phase {
        let mut apps =
            self.containers().filter(|(role, ..)| *role == Role::App).map(|(_, _, container_record)| container_record);
        match *self.lifecycle() {
            Lifecycle::Stopped(_, phase)
            | Lifecycle::Stopping(super::lifecycle::Ending { cause: Cause::Reported(phase), .. }) => phase,
            _ if self.is_initializing_again() => Phase::Pending,
            _ if apps.all(|container_record| {
                container_record.previous.is_some()
                    || (container_record.latest.is_some() && !container_record.awaits_post_start())
            }) =>
            {
                Phase::Running
            }
            _ => Phase::Pending,
        }
    }

    /// Whether an init container has yet to succeed in the pod's newest sandbox. That makes a pod `Pending` even if its
    /// apps have run before, as after a reboot.
    fn is_initializing_again(&self) -> bool {
        if items(&self.pod.spec().init_containers).is_empty() {
            return false;
        }
        let Some(sandbox) = self.sandbox().or(self.observation.latest_sandbox()) else { return false };
        self.containers().skip(self.passed_in(sandbox)).any(|(role, _, container_record)| {
            role == Role::Init && !(container_record.ran_in(&sandbox.id) && container_record.succeeded())
        })
    }

    /// The init containers and sidecars that the apps are still waiting for. Once an app has run there are none, until all
    /// containers are restarted.
    fn incomplete_init(&self) -> Vec<&str> {
        let has_run =
            |container_record: &ContainerRecord| container_record.latest.is_some() && !container_record.is_superseded();
        if self.containers().any(|(role, _, container_record)| role == Role::App && has_run(container_record)) {
            return Vec::new();
        }
        let passed = self.sandbox().map_or(0, |sandbox| self.passed_in(sandbox));
        let incomplete = self.containers().skip(passed).filter(|(role, container, container_record)| match role {
            Role::Init => !container_record.succeeded(),
            Role::Sidecar => !container_record.is_started(container),
            Role::App | Role::Ephemeral => false,
        });
        incomplete.map(|(_, container, _)| container.name.as_str()).collect()
    }
}
