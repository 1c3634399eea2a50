//! In-place resize: the difference between what the spec asks, what the node allocated, and what the runtime applied.

use std::borrow::Cow;

use keelet_model::{
    ContainerSpec, Failure, Pod, api,
    event::Severity,
    items,
    launch::Placement,
    observation::{AppliedResources, ContainerInstance},
    resources::{self, CPU, MEMORY},
    text::quote,
};

use super::{
    PodRecord, PodSync, Wait,
    container_record::ContainerRecord,
    size::{PodSize, differences},
    step::Step,
};
use crate::{Outcome, PodAction};

#[derive(Default)]
pub(crate) struct Resizing {
    /// The source's spec, while its resources have not been allocated.
    pub(crate) desired: Option<Pod>,
    pub(crate) obstacle: Option<Obstacle>,
    /// The pod as it was, while a resize that was allocated has not been seen to finish.
    pub(crate) from: Option<Pod>,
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

/// Only what is set is compared: the rest is the runtime's to choose, or can be turned off.
fn is_applied(applied: &AppliedResources, size: &api::ResourceRequirements) -> bool {
    let size = Some(size);
    let (cpu, most_cpu, most_memory) =
        (resources::request(size, CPU), resources::limit(size, CPU), resources::limit(size, MEMORY));
    // The kernel's least quota is 10 millicores.
    let same_quota = applied.cpu_limit_millis.abs_diff(most_cpu.millis().unsigned_abs()) < 10;
    (cpu.is_zero() || applied.cpu_shares == resources::cpu_shares(cpu))
        && (most_cpu.is_zero() || applied.cpu_limit_millis == 0 || same_quota)
        && (most_memory.is_zero() || applied.memory_limit_bytes == most_memory.bytes())
}

/// A container's resources, with the limits that it inherits from its pod.
struct Sizes<'a> {
    /// What the runtime was last given.
    actuated: Cow<'a, api::ResourceRequirements>,
    allocated: Cow<'a, api::ResourceRequirements>,
}

impl<'a> Sizes<'a> {
    fn of(pod: &'a Pod, container: &'a ContainerSpec, container_record: &'a ContainerRecord) -> Self {
        let allocated = resources::with_inherited_limits(container.resources.as_ref(), resources::pod_level(pod));
        let actuated = match &container_record.actuated {
            Some(own) => resources::with_inherited_limits(Some(own), container_record.actuated_pod_level.as_deref()),
            None => allocated.clone(),
        };
        Self { actuated, allocated }
    }

    fn changed(&self) -> Vec<&'static str> {
        differences(Some(&self.actuated), Some(&self.allocated))
    }

    /// Whether the memory limit is about to fall, or to be set for the first time.
    fn lowers_memory_limit(&self, instance: &ContainerInstance) -> bool {
        let wanted = resources::limit(Some(&self.allocated), MEMORY).bytes();
        let given = resources::limit(Some(&self.actuated), MEMORY).bytes();
        let reported = instance.resources.as_ref().map_or(0, |applied| applied.memory_limit_bytes);
        wanted > 0 && (given == 0 || wanted < given.max(reported))
    }
}

impl ContainerRecord {
    /// Notes that the runtime has the container's resources as they are in `pod`. Returns whether that is news.
    fn note_actuated(&mut self, pod: &Pod) -> bool {
        let Some((_, container)) = pod.container(&self.name) else { return false };
        let is_news = match self.actuated {
            Some(_) => !Sizes::of(pod, container, self).changed().is_empty(),
            None => container.resources.is_some() || resources::pod_level(pod).is_some(),
        };
        self.actuated = Some(container.resources.clone().unwrap_or_default());
        self.actuated_pod_level = resources::pod_level(pod).cloned().map(Box::new);
        self.resources_confirmed = true;
        is_news
    }
}

impl PodRecord {
    /// Takes a new version of the spec. An admitted pod keeps its resources until the node has allocated the new ones.
    pub(crate) fn update(&mut self, pod: Pod) {
        let describes_differently =
            (&pod.meta().labels, &pod.meta().annotations) != (&self.pod.meta().labels, &self.pod.meta().annotations);
        // Most versions are the watch's echo of a status write.
        if !describes_differently && self.resizing.desired.is_none() && pod.has_spec_of(&self.pod) {
            self.pod = pod;
            return;
        }
        match PodSize::of(&self.pod).applied_to(&pod) {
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
            let from = self.resizing.from.take().unwrap_or_else(|| self.pod.clone());
            self.set_pod(pod);
            self.resizing = Resizing { from: Some(from), revision: self.resizing.revision + 1, ..Resizing::default() };
            self.refresh_volumes(|volume| {
                volume.downward_api.is_some() || volume.projected.is_some() || volume.empty_dir.is_some()
            });
        }
    }

    /// The runtime has given the container the resources that it has in `pod`.
    pub(super) fn actuated(&mut self, pod: &Pod, name: &str, placement: Placement) {
        let Some(container_record) = self.container_record_mut(name) else { return };
        container_record.placement = Some(placement);
        let is_news = container_record.note_actuated(pod);
        self.resizing.revision += u32::from(is_news);
    }

    /// Takes in what an earlier agent noted of the containers' resources. What it did not note is as allocated.
    pub(crate) fn recover_actuated(&mut self, mut noted: PodSize) {
        let pod = self.pod.clone();
        let pod_level = noted.pod_level.or_else(|| resources::pod_level(&pod).cloned());
        for (_, container) in resources::sized_containers(&pod) {
            let own = noted.containers.remove(&container.name).or_else(|| container.resources.clone());
            if let Some(container_record) = self.container_record_mut(&container.name) {
                container_record.actuated = Some(own.unwrap_or_default());
                container_record.actuated_pod_level = pod_level.clone().map(Box::new);
            }
        }
        self.resizing.from = self.versions_in_effect().into_iter().next();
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
        let sizes = Sizes::of(&self.pod, container, container_record);
        let applied = instance.resources.as_ref().filter(|applied| applied.cpu_shares > 0);
        let fits = |size| applied.is_none_or(|applied| is_applied(applied, size));
        if fits(&sizes.actuated) {
            container_record.resources_confirmed = true;
        } else if fits(&sizes.allocated) {
            container_record.note_actuated(&self.pod);
            self.resizing.revision += 1;
        } else {
            container_record.resources_confirmed = false;
        }
    }

    /// The running containers that are not sized as allocated.
    fn lagging(&self) -> impl Iterator<Item = &ContainerRecord> {
        self.containers().filter_map(|(_, container, container_record)| {
            container_record.live()?;
            let lags = !Sizes::of(&self.pod, container, container_record).changed().is_empty();
            lags.then_some(container_record)
        })
    }

    /// For the checkpoint, which has one pod level: the old one, until every container has the new.
    pub(crate) fn actuated_size(&self) -> PodSize {
        let own = |each: &ContainerRecord| Some((each.name.clone(), each.actuated.clone()?));
        let pod_level = match self.lagging().next() {
            Some(lagging) => lagging.actuated_pod_level.as_deref(),
            None => resources::pod_level(&self.pod),
        };
        PodSize { containers: self.container_records.iter().filter_map(own).collect(), pod_level: pod_level.cloned() }
    }

    /// The pod as its running containers are sized, if that is not as allocated. Resizes that overlap can leave them
    /// with the limits of several pod levels.
    pub(crate) fn versions_in_effect(&self) -> Vec<Pod> {
        let mut pod_levels: Vec<_> = self.lagging().map(|each| each.actuated_pod_level.as_deref()).collect();
        pod_levels.dedup();
        let version = |pod_level: Option<&api::ResourceRequirements>| {
            let containers = self.lagging().filter_map(|each| Some((each.name.clone(), each.actuated.clone()?)));
            let pod_level = Some(pod_level.cloned().unwrap_or_default());
            PodSize { containers: containers.collect(), pod_level }.applied_to(&self.pod)
        };
        pod_levels.into_iter().filter_map(version).collect()
    }

    /// Turns a measurement that leaves no room for a container's new limit into a failure, so that it backs off and
    /// shows in the status. On cgroup v2 the kernel would take the limit, and kill the container to meet it.
    pub(super) fn check_memory_limit(&self, action: &PodAction, outcome: Outcome) -> Result<Outcome, Failure> {
        let (PodAction::MeasureMemory(id), &Outcome::WorkingSet(used)) = (action, &outcome) else { return Ok(outcome) };
        let instance = self.live_instances().find(|instance| instance.id == *id);
        let Some((_, container)) = instance.and_then(|instance| self.pod.container(&instance.name)) else {
            return Ok(outcome);
        };
        let size = resources::with_inherited_limits(container.resources.as_ref(), resources::pod_level(&self.pod));
        let limit = resources::limit(Some(&size), MEMORY).bytes();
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
    pub(super) fn resize(&mut self, container: &ContainerSpec, instance: &ContainerInstance) {
        let (name, id) = (container.name.clone(), instance.id.clone());
        if !self.record.provisions.placed {
            return;
        }
        let Some(container_record) = self.record.container_record(&name) else { return };
        let placement = self.placer.placement(self.record.uid(), &name);
        let sizes = Sizes::of(&self.record.pod, container, container_record);
        let changed = sizes.changed();
        let needs_restart = |policy: &api::ContainerResizePolicy| {
            policy.restart_policy == "RestartContainer" && changed.contains(&policy.resource_name.as_str())
        };
        if items(&container.resize_policy).iter().any(needs_restart) {
            let message = format!("Container {name} resize requires restart");
            self.kill(instance, self.record.pod.termination_grace(), true, message);
        } else if !changed.is_empty() || !container_record.resources_confirmed {
            let must_measure = sizes.lowers_memory_limit(instance);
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
        if self.record.resizing.from.is_some() && self.record.lagging().next().is_none() && self.has_desired_cgroup() {
            self.record.resizing.from = None;
            // A container with limits of its own was not resized, and must not bring the old pod level back later.
            let pod_level = resources::pod_level(&self.record.pod);
            for running in self.record.container_records.iter_mut().filter(|each| each.live().is_some()) {
                running.actuated_pod_level = pod_level.cloned().map(Box::new);
            }
            self.record.status_is_stale = true;
            self.event(Severity::Normal, "ResizeCompleted", "Pod resize completed");
        }
    }
}
