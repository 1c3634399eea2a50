//! The promises about the order in which a pod is given things, and gives them back.

use keelet_core::PodAction;
use keelet_model::{ContainerId, Pod, PodUid, resources};

use super::Promise;
use crate::{GPU, Sim, calls::Call, world::api::is_final};

impl Sim {
    /// A process has just started, which takes its devices into its sandbox.
    pub(super) fn judge_devices_taken(&mut self, id: &ContainerId) {
        let new = self.runtime.container(id).expect("it has just started");
        let (pod, sandbox, devices) = (new.pod.clone(), new.instance.sandbox.clone(), new.devices.clone());
        let others = self.runtime.sandboxes.iter().filter(|each| each.networked && each.pod.uid() != pod.uid());
        let in_use = others.flat_map(|each| each.devices.iter().flatten()).any(|device| devices.contains(device));
        let holds = !in_use || !self.devices_are_known();
        self.require(holds, Promise::DevicesOutlastNetwork, &pod, "it has a device that is in another pod's network");
        if let Some(sandbox) = self.runtime.sandbox(&sandbox) {
            sandbox.devices.get_or_insert_default().extend(devices);
        }
    }

    pub(super) fn judge_order_of_request(&mut self, pod: &Pod, action: &PodAction) {
        match action {
            PodAction::RunSandbox { .. } if resources::pod_requests(pod).contains_key(GPU) => {
                // What the pod-resources API would tell the network plugin.
                let shares = self.core().placer().snapshot().pods.remove(pod.uid()).unwrap_or_default();
                let listed = shares.values().any(|share| !share.devices.is_empty());
                let holds = listed || !self.devices_are_known();
                self.require(holds, Promise::DevicesPrecedeSandbox, pod, "its sandbox is made before Allocate");
            }
            PodAction::StopContainer { .. } if self.shutdown_has_time_left() && self.is_in_last_group(pod) => {
                let is_mounted = |other: &Pod| self.host.mounts.contains(other.uid()) && self.is_shut_down(other.uid());
                let early = self.is_shut_down(pod.uid())
                    && self.core().views().any(|other| !self.is_in_last_group(&other.pod) && is_mounted(&other.pod));
                self.require(
                    !early,
                    Promise::DriversOutlastVolumes,
                    pod,
                    "it is shut down before volumes are unmounted",
                );
            }
            _ => {}
        }
    }

    pub(super) fn judge_order_of_effect(&mut self, pod: &Pod, action: &PodAction, call: &Call) {
        let uid = pod.uid();
        // Only sandboxes in which a container has run count. Another can land late, when the pod is long gone.
        let networks = || {
            let own = self.runtime.sandboxes.iter().filter(|each| each.networked && each.pod.uid() == uid);
            own.filter_map(|each| each.devices.as_ref())
        };
        let has_claims = self.host.claims.contains(uid);
        match action {
            PodAction::UnprepareClaims => {
                let early = has_claims && networks().next().is_some();
                self.require(!early, Promise::DevicesOutlastNetwork, pod, "its claims go before its network");
            }
            PodAction::WriteStatus { new, .. } if is_final(new) && call.awaited => {
                let has_devices = networks().any(|devices| !devices.is_empty()) && self.devices_are_known();
                let excused = self.referee.knows(uid, |case| case.late_write || case.reborn);
                let was_final = self.api.showing(uid).is_none_or(|object| is_final(&object.status));
                let holds = !(has_claims || has_devices) || was_final || excused;
                self.require(holds, Promise::FinalPhaseFollowsRelease, pod, "it is final, and has a device or claim");
            }
            _ => {}
        }
    }

    /// Whether the first group of pods is still within its time. In a later shutdown, a pod may be stopping because of
    /// an earlier one, so only a run's first is checked.
    fn shutdown_has_time_left(&self) -> bool {
        let period = self.setup.settings.shutdown_groups.values().next().copied().unwrap_or_default();
        self.shutting_down && matches!(self.referee.shutdowns[..], [began] if self.now < began + period)
    }

    fn is_in_last_group(&self, pod: &Pod) -> bool {
        self.setup.settings.shutdown_groups.keys().next_back().is_some_and(|lowest| pod.priority() >= *lowest)
    }

    fn is_shut_down(&self, uid: &PodUid) -> bool {
        self.core().view(uid).is_some_and(|view| view.status.reason.as_deref() == Some("Terminated"))
    }
}
