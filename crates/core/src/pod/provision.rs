//! What must be in place before a container starts: the pod's cgroup, CPUs and devices, claims, and volumes.

use std::time::Duration;

use keelet_model::{
    ContainerSpec, Pod, VolumeSpec, items, launch::Volume, observation::AppliedResources, resources::CgroupLimits,
};

use super::{
    PodRecord, PodSync, Wait, cgroup,
    step::{ImageUse, ImageUser, Step},
};
use crate::PodAction;

/// The Node authorizer hears of a pod a moment after the node does, and would refuse its token. The sandbox takes
/// longer than this wait and the token together.
const AUTHORIZER_LAG: Duration = Duration::from_millis(50);

/// Whether some container uses the volume. Others are not set up.
fn is_used(pod: &Pod, volume: &VolumeSpec) -> bool {
    pod.containers().any(|(_, container)| uses(container, &volume.name))
}

fn uses(container: &ContainerSpec, volume: &str) -> bool {
    items(&container.volume_mounts).iter().any(|mount| mount.name == volume)
        || items(&container.volume_devices).iter().any(|device| device.name == volume)
        || items(&container.env)
            .iter()
            .filter_map(|variable| variable.value_from.as_ref()?.file_key_ref.as_ref())
            .any(|file| file.volume_name == volume)
}

/// Whether it is the token volume that the API server adds to every pod.
fn is_api_access(volume: &VolumeSpec) -> bool {
    volume.projected.is_some() && volume.name.starts_with("kube-api-access-")
}

impl PodRecord {
    /// Has the chosen volumes set up again, in case their content has changed.
    pub(crate) fn refresh_volumes(&mut self, which: impl Fn(&VolumeSpec) -> bool) {
        let chosen = self
            .pod
            .volumes()
            .iter()
            .filter(|volume| volume.image.is_none() && which(volume) && is_used(&self.pod, volume));
        self.provisions.stale_volumes.extend(chosen.map(|volume| volume.name.clone()));
    }

    fn lacks(&self, volume: &VolumeSpec) -> bool {
        volume.image.is_none() && !self.provisions.has_volume(&volume.name)
    }

    /// Whether this agent has yet to ask for it, or for its latest content.
    pub(super) fn is_due(&self, volume: &VolumeSpec) -> bool {
        self.lacks(volume) || self.provisions.stale_volumes.contains(&volume.name)
    }

    /// Whether the pod has the volumes that a sandbox waits for. The token takes about as long as the sandbox and seldom
    /// fails, so the two overlap.
    pub(super) fn has_volumes_for_sandbox(&self) -> bool {
        let expected = |volume: &VolumeSpec| {
            is_api_access(volume) && self.tasks.failure(&Step::SetUpVolume(volume.name.clone())).is_none()
        };
        self.pod.volumes().iter().all(|volume| !self.lacks(volume) || expected(volume) || !is_used(&self.pod, volume))
    }

    /// Whether every volume is in place but those of ephemeral containers, which hold up only their own.
    pub(super) fn has_volumes_for(&self, container: &ContainerSpec) -> bool {
        let lasting = || keelet_model::resources::sized_containers(&self.pod).map(|(_, each)| each).chain([container]);
        let needed = |volume: &VolumeSpec| lasting().any(|each| uses(each, &volume.name));
        !self.pod.volumes().iter().any(|volume| self.lacks(volume) && needed(volume))
    }
}

impl PodSync<'_> {
    /// Says whether the pod has all that it needs but volumes and images. Even the sandbox waits for this: a network
    /// plugin may ask the pod-resources API which device to move into it.
    pub(super) fn provide(&mut self) -> bool {
        let placed = self.place();
        let claimed = self.prepare_claims();
        let has_handler = self.resolve_runtime_handler();
        let has_user_ids = self.allocate_user_ids();
        self.keep_cgroup() && placed && claimed && has_handler && has_user_ids
    }

    fn allocate_user_ids(&mut self) -> bool {
        let lacking = self.record.pod.spec().host_users == Some(false) && self.record.provisions.id_range.is_none();
        if lacking {
            self.want(Step::AllocateUserIds, || PodAction::AllocateUserIds);
        }
        !lacking
    }

    pub(super) fn desired_cgroup(&mut self) -> CgroupLimits {
        let for_spec = || cgroup::limits(&self.record.pod, self.node.settings);
        let mut limits = self.record.provisions.cgroup_for_spec.get_or_insert_with(for_spec).clone();
        for before in self.record.versions_in_effect() {
            limits = cgroup::roomier(cgroup::limits(&before, self.node.settings), limits);
        }
        if self.placer.has_exclusive(self.record.uid()) {
            limits.cpu_quota = None;
        }
        limits
    }

    pub(super) fn has_desired_cgroup(&mut self) -> bool {
        let desired = self.desired_cgroup();
        self.record.provisions.cgroup == Some(desired)
    }

    fn keep_cgroup(&mut self) -> bool {
        if !self.node.health.cgroups_ready {
            self.wait(Wait::NodeCgroups);
            return false;
        }
        // The limits follow from the spec, so they need working out again only when the record has changed.
        let recheck = self.record.status_is_stale || self.record.tasks.get(&Step::EnsureCgroup).is_some();
        if self.record.provisions.placed && (recheck || self.record.provisions.cgroup.is_none()) {
            let limits = self.desired_cgroup();
            if self.record.provisions.cgroup.as_ref() != Some(&limits) {
                self.want(Step::EnsureCgroup, || PodAction::EnsureCgroup(limits));
            }
        }
        self.record.provisions.cgroup.is_some()
    }

    /// Admission places a new pod. This covers one that was adopted, and has plugins hand over the devices.
    fn place(&mut self) -> bool {
        let pod = self.record.pod.clone();
        #[cfg(test)]
        crate::isolation::tests::fail_point("placement", &pod);
        let idle = self.record.has_idle_container();
        if !self.record.provisions.placed {
            for instance in self.record.live_instances() {
                self.placer.adopt(
                    &pod,
                    &instance.name,
                    instance.resources.as_ref().unwrap_or(&AppliedResources::default()),
                );
            }
        }
        let missing_plugin = if idle { self.placer.missing_plugin(&pod) } else { None };
        if !self.record.provisions.placed {
            if let Err(rejection) = self.placer.admit(&pod) {
                if idle {
                    self.wait(missing_plugin.map_or(Wait::Placement(rejection.message), Wait::DevicePlugin));
                }
                return false;
            }
            self.record.provisions.placed = true;
        }
        if !idle {
            return true;
        }
        // After a reboot a device may not work until its plugin has set it up. A live sandbox shows that there was none.
        self.record.provisions.devices_are_current |= missing_plugin.is_none() || self.record.sandbox().is_some();
        let unallocated = self.placer.unallocated(pod.uid());
        if let Some(resource) = missing_plugin
            && (unallocated.is_some() || !self.record.provisions.devices_are_current)
        {
            self.wait(Wait::DevicePlugin(resource));
            return false;
        }
        if let Some((holder, choice)) = unallocated {
            let resource = holder.resource.clone();
            if self.record.provisions.chosen.contains(&holder) {
                let devices = self.placer.devices(&holder);
                self.want(Step::AllocateDevices(resource), || PodAction::AllocateDevices(holder, devices));
            } else {
                self.want(Step::ChooseDevices(resource), || PodAction::ChooseDevices(holder, choice));
            }
            return false;
        }
        let saved = self.node.placement_saved || !self.placer.holds(pod.uid());
        if !saved {
            self.wait(Wait::PlacementCheckpoint);
        }
        saved
    }

    fn prepare_claims(&mut self) -> bool {
        if self.record.provisions.claims.is_none() {
            let status = self.record.api_status().cloned().unwrap_or_default();
            if self.record.pod.has_resource_claims() {
                let has_sandbox = self.record.sandbox().is_some();
                self.want(Step::PrepareClaims, || PodAction::PrepareClaims { status, has_sandbox });
            } else {
                self.record.provisions.claims = Some(Default::default());
            }
        }
        self.record.provisions.claims.is_some()
    }

    /// Sets volumes up and keeps them fresh, until the last container has stopped. It needs nothing of the runtime.
    pub(super) fn keep_volumes(&mut self) {
        let record = &*self.record;
        let starting = record.lifecycle().is_active() && record.cleared;
        let running = record.live_instances().next().is_some();
        if !(starting || (record.holds_resources() && running)) {
            return;
        }
        let urgent = starting && record.has_idle_container();
        if !urgent && !self.outbox.due_or_wake_at(record.provisions.refresh_from) {
            return;
        }
        self.record.tasks.carry_on(|step| matches!(step, Step::SetUpVolume(_)));
        let pod = self.record.pod.clone();
        for volume in pod.volumes() {
            if !self.record.is_due(volume) || !is_used(&pod, volume) {
                continue;
            }
            if is_api_access(volume) && !self.outbox.due_or_wake_at(self.record.arrived + AUTHORIZER_LAG) {
                continue;
            }
            let name = volume.name.clone();
            if self.want(Step::SetUpVolume(name.clone()), || PodAction::SetUpVolume { name }) {
                self.record.provisions.stale_volumes.remove(&volume.name);
            }
        }
    }

    /// Has the images of the container's image volumes pulled, and says whether they are there.
    pub(super) fn provide_image_volumes(&mut self, container: &ContainerSpec) -> bool {
        let pod = self.record.pod.clone();
        pod.volumes().iter().filter(|volume| uses(container, &volume.name)).all(|volume| {
            let Some(source) = &volume.image else { return true };
            let reference = source.reference.clone().unwrap_or_default();
            let image_use = ImageUse { reference, user: ImageUser::Volume(volume.name.clone()) };
            let Some(image) = self.ensure_image(image_use, &container.name) else {
                return false;
            };
            self.record.provisions.set_volume(volume.name.clone(), Volume::Image { id: image.id });
            true
        })
    }
}
