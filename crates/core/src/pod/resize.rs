//! In-place resize: the difference between what the spec asks, what the node allocated, and what the runtime applied.

use std::collections::BTreeMap;

use keelet_model::{
    Failure, Pod, api,
    event::Severity,
    items,
    launch::Placement,
    observation::{AppliedResources, ContainerInstance},
    resources::{self, CPU, MEMORY},
    text::quote,
};

use super::{PodRecord, PodSync, Wait, container_record::ContainerRecord, step::Step};
use crate::{Outcome, PodAction};

/// Resources by container name.
pub(crate) type ContainerResources = BTreeMap<String, api::ResourceRequirements>;

#[derive(Default)]
pub(crate) struct Resizing {
    /// The source's spec, while its resources have not been allocated.
    pub(crate) desired: Option<Pod>,
    pub(crate) obstacle: Option<Obstacle>,
    /// A resize was allocated and has not been seen to finish.
    pub(crate) under_way: bool,
    /// Counts the changes that the checkpoints should follow.
    pub(crate) revision: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Obstacle {
    pub(crate) kind: ObstacleKind,
    pub(crate) message: String,
}

/// Why a resize is pending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ObstacleKind {
    /// It will fit once other pods have made room.
    Deferred,
    /// It can never fit on this node.
    Infeasible,
}

impl ObstacleKind {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Deferred => "Deferred",
            Self::Infeasible => "Infeasible",
        }
    }
}

/// The resizable resources in which the two differ.
pub(crate) fn differences(
    one: Option<&api::ResourceRequirements>,
    other: Option<&api::ResourceRequirements>,
) -> Vec<&'static str> {
    if one == other {
        return Vec::new();
    }
    let amounts = |of, name| (resources::request(of, name), resources::limit(of, name));
    [CPU, MEMORY].into_iter().filter(|name| amounts(one, name) != amounts(other, name)).collect()
}

/// Only what the container itself asks for is compared: the rest can come from its pod, or be turned off.
fn is_applied(applied: &AppliedResources, size: Option<&api::ResourceRequirements>) -> bool {
    let (cpu, most_cpu, most_memory) =
        (resources::request(size, CPU), resources::limit(size, CPU), resources::limit(size, MEMORY));
    // The kernel's least quota is 10 millicores.
    let same_quota = applied.cpu_limit_millis.abs_diff(most_cpu.millis().unsigned_abs()) < 10;
    (cpu.is_zero() || applied.cpu_shares == resources::cpu_shares(cpu))
        && (most_cpu.is_zero() || applied.cpu_limit_millis == 0 || same_quota)
        && (most_memory.is_zero() || applied.memory_limit_bytes == most_memory.bytes())
}

/// Whether the container's memory limit is about to fall, or to be set for the first time.
fn lowers_memory_limit(
    container: &api::Container,
    actuated: Option<&api::ResourceRequirements>,
    instance: &ContainerInstance,
) -> bool {
    let wanted = resources::limit(container.resources.as_ref(), MEMORY).bytes();
    let given = resources::limit(actuated, MEMORY).bytes();
    let reported = instance.resources.as_ref().map_or(0, |applied| applied.memory_limit_bytes);
    wanted > 0 && (given == 0 || wanted < given.max(reported))
}

/// The containers that have any resources.
pub(crate) fn resources_of(pod: &Pod) -> ContainerResources {
    let sizes = resources::sized_containers(pod).filter_map(|(_, each)| Some((&each.name, each.resources.as_ref()?)));
    sizes.filter(|(_, size)| **size != Default::default()).map(|(name, size)| (name.clone(), size.clone())).collect()
}

/// The pod with these resources in place of its own, if that makes a difference. Containers not named keep theirs.
pub(crate) fn with_resources(pod: &Pod, size: &ContainerResources) -> Option<Pod> {
    let differs = |container: &api::Container| {
        size.get(&container.name).filter(|size| !differences(Some(size), container.resources.as_ref()).is_empty())
    };
    resources::sized_containers(pod).find_map(|(_, container)| differs(container))?;
    let mut object = pod.to_object(None);
    let spec = object.spec.as_mut()?;
    for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
        if let Some(size) = differs(container) {
            container.resources = Some(size.clone());
        }
    }
    Some(Pod::new(object).ok()?.with_extended_resource_claim(pod.extended_resource_claim()))
}

impl PodRecord {
    /// Takes a new version of the spec. An admitted pod keeps its resources until the node has allocated the new ones.
    pub(crate) fn update(&mut self, pod: Pod) {
        let describes_differently =
            (&pod.meta().labels, &pod.meta().annotations) != (&self.pod.meta().labels, &self.pod.meta().annotations);
        // Most versions are the watch's echo of a status write.
        if !describes_differently && self.resizing.desired.is_none() && pod.spec() == self.pod.spec() {
            self.pod = pod;
            return;
        }
        let own = |(_, each): (_, &api::Container)| (each.name.clone(), each.resources.clone().unwrap_or_default());
        let allocated: ContainerResources = resources::sized_containers(&self.pod).map(own).collect();
        match with_resources(&pod, &allocated) {
            Some(unresized) if self.lifecycle().is_under_way() => {
                self.resizing.desired = Some(pod);
                self.set_pod(unresized);
            }
            _ => {
                self.resizing.desired = None;
                self.resizing.obstacle = None;
                self.set_pod(pod);
            }
        }
        if describes_differently {
            self.refresh_volumes(|volume| volume.downward_api.is_some() || volume.projected.is_some());
        }
    }

    pub(crate) fn allocate_resize(&mut self) {
        if let Some(pod) = self.resizing.desired.take() {
            self.set_pod(pod);
            self.resizing = Resizing { under_way: true, revision: self.resizing.revision + 1, ..Resizing::default() };
            self.refresh_volumes(|volume| {
                volume.downward_api.is_some() || volume.projected.is_some() || volume.empty_dir.is_some()
            });
        }
    }

    /// The runtime has given the container the resources that it has in `pod`.
    pub(super) fn actuated(&mut self, pod: &Pod, name: &str, placement: Placement) {
        let size = pod.container(name).and_then(|(_, container)| container.resources.clone()).unwrap_or_default();
        let Some(container_record) = self.container_record_mut(name) else { return };
        let changed = !differences(container_record.actuated.as_ref(), Some(&size)).is_empty();
        container_record.actuated = Some(size);
        container_record.placement = Some(placement);
        container_record.resources_confirmed = true;
        self.resizing.revision += u32::from(changed);
    }

    /// A call has begun that sets the container's resources, and may do so without its answer ever coming.
    pub(super) fn actuating(&mut self, name: &str) {
        if let Some(container_record) = self.container_record_mut(name) {
            container_record.placement = None;
            container_record.resources_confirmed = false;
        }
    }

    /// For an instance that has just been read afresh. A checkpoint can be a little old, so the runtime has the last word.
    pub(super) fn confirm_resources(&mut self, container_record: &mut ContainerRecord) {
        let (Some(instance), Some((_, container))) =
            (container_record.live(), self.pod.container(&container_record.name))
        else {
            return;
        };
        let due = container.resources.as_ref();
        let applied = instance.resources.as_ref().filter(|applied| applied.cpu_shares > 0);
        let fits = |size| applied.is_none_or(|applied| is_applied(applied, size));
        if fits(container_record.actuated.as_ref().or(due)) {
            container_record.resources_confirmed = true;
        } else if fits(due) {
            container_record.actuated = Some(due.cloned().unwrap_or_default());
            container_record.resources_confirmed = true;
            self.resizing.revision += 1;
        } else {
            container_record.resources_confirmed = false;
        }
    }

    pub(crate) fn actuated_resources(&self) -> ContainerResources {
        self.container_records
            .iter()
            .filter_map(|container_record| Some((container_record.name.clone(), container_record.actuated.clone()?)))
            .collect()
    }

    /// The pod as its running containers are sized, if that is not as allocated.
    pub(crate) fn pod_as_actuated(&self) -> Option<Pod> {
        let lags = |(_, container, container_record): (_, &api::Container, &ContainerRecord)| {
            container_record.actuated.as_ref().is_some_and(|size| Some(size) != container.resources.as_ref())
                && container_record.live().is_some()
        };
        if !self.containers().any(lags) {
            return None;
        }
        let mut size = self.actuated_resources();
        size.retain(|name, _| {
            self.container_record(name).is_some_and(|container_record| container_record.live().is_some())
        });
        with_resources(&self.pod, &size)
    }

    /// Turns a measurement that leaves no room for a container's new limit into a failure, so that it backs off and
    /// shows in the status. On cgroup v2 the kernel would take the limit, and kill the container to meet it.
    pub(super) fn check_memory_limit(&self, action: &PodAction, outcome: Outcome) -> Result<Outcome, Failure> {
        let (PodAction::MeasureMemory(id), &Outcome::WorkingSet(used)) = (action, &outcome) else { return Ok(outcome) };
        let instance = self.live_instances().find(|instance| instance.id == *id);
        let Some((_, container)) = instance.and_then(|instance| self.pod.container(&instance.name)) else {
            return Ok(outcome);
        };
        let limit = resources::limit(container.resources.as_ref(), MEMORY).bytes();
        if limit == 0 || used < limit {
            return Ok(outcome);
        }
        Err(Failure::failed(format_args!(
            "cannot decrease memory limits: attempting to set container {} memory limit ({limit}) below current usage ({used})",
            quote(&container.name)
        )))
    }

    pub(super) fn resize_failure(&self) -> Option<&str> {
        let is_resize = |step: &Step| matches!(step, Step::MeasureMemory(_) | Step::Resize(_) | Step::EnsureCgroup);
        let resizes = self.tasks.iter().filter(|(step, task)| task.wanted && is_resize(step));
        resizes.filter_map(|(_, task)| task.failure.as_ref()).map(|failure| failure.message.as_str()).next()
    }
}

impl PodSync<'_> {
    /// Brings a running container's resources and CPUs in line with what it is allocated.
    pub(super) fn resize(&mut self, container: &api::Container, instance: &ContainerInstance) {
        let (name, id) = (container.name.clone(), instance.id.clone());
        if !self.record.provisions.placed {
            return;
        }
        let Some(container_record) = self.record.container_record(&name) else { return };
        let placement = self.placer.placement(self.record.uid(), &name);
        let actuated = container_record.actuated.as_ref().or(container.resources.as_ref());
        let changed = differences(actuated, container.resources.as_ref());
        let needs_restart = |policy: &api::ContainerResizePolicy| {
            policy.restart_policy == "RestartContainer" && changed.contains(&policy.resource_name.as_str())
        };
        if items(&container.resize_policy).iter().any(needs_restart) {
            let message = format!("Container {name} resize requires restart");
            self.kill(instance, self.record.pod.termination_grace(), true, message);
        } else if !changed.is_empty() || !container_record.resources_confirmed {
            let must_measure = lowers_memory_limit(container, actuated, instance);
            // The pod's cgroup grows before its containers do, and shrinks after them.
            if self.has_desired_cgroup()
                && (!must_measure || self.fits_memory_limit(instance))
                && self.want(Step::Resize(name.clone()), || PodAction::ResizeContainer { name, id, placement })
            {
                self.record.actuating(&container.name);
            }
        } else if !placement.cpus.is_empty()
            && container_record.placement.as_ref().is_none_or(|now| now.cpus != placement.cpus)
        {
            if let Some(container_record) = self.record.container_record_mut(&name) {
                container_record.placement = None;
            }
            self.want(Step::Move(name), || PodAction::MoveContainer { id, placement });
        }
    }

    /// Whether a measurement has just shown that the container can do with its new limit.
    fn fits_memory_limit(&mut self, instance: &ContainerInstance) -> bool {
        let (name, action) = (&instance.name, PodAction::MeasureMemory(instance.id.clone()));
        let measured = self.take_read(Step::MeasureMemory(name.clone()), action.clone(), &Step::Resize(name.clone()));
        let Some(outcome) = measured else { return false };
        // The limit may have been lowered further since the measurement ended.
        let fits = self.record.check_memory_limit(&action, outcome).is_ok();
        if !fits {
            self.decide_again();
        }
        fits
    }

    pub(super) fn follow_resize(&mut self) {
        if let Some(obstacle) = self.record.resizing.obstacle.clone() {
            self.wait(Wait::Resize(obstacle.message));
        }
        if self.record.resizing.under_way && self.record.pod_as_actuated().is_none() && self.has_desired_cgroup() {
            self.record.resizing.under_way = false;
            self.record.status_is_stale = true;
            self.event(Severity::Normal, "ResizeCompleted", "Pod resize completed");
        }
    }
}
