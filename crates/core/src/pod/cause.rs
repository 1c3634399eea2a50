//! Who a step is really waiting for, and what a person can do about it.

use keelet_model::{Failure, FailureKind, Peer, WaitingReason};

use super::{PodRecord, dependencies::is_made_from_objects, step::Step};

const CHECK_API_SERVER: &str = "Check that the node reaches the API server: keeletctl doctor.";
const READ_RUNTIME_LOG: &str = "Read the runtime's log.";

pub(super) struct Diagnosis {
    /// A stable name for scripts. It depends on the step alone.
    pub(super) kind: &'static str,
    /// Completes "waiting for …".
    pub(super) what: String,
    pub(super) advice: &'static str,
}

impl PodRecord {
    /// `failure` is that of the step's last try.
    pub(super) fn diagnose(&self, step: &Step, failure: Option<&Failure>) -> Diagnosis {
        let (kind, actor) = (step.kind(), step.actor());
        let is_unanswered = failure.is_none_or(|failure| failure.kind != FailureKind::Failed);
        let silent_peer = match failure.and_then(|failure| failure.peer) {
            peer if peer.is_some() && is_unanswered => peer,
            _ if is_unanswered && self.needs_api_server(step, failure) => Some(Peer::ApiServer),
            _ => None,
        };
        let is_misconfigured = failure.is_some_and(|failure| {
            failure.reason == Some(WaitingReason::CreateContainerConfigError) && failure.peer.is_none()
        });
        let (what, advice) = match (step, silent_peer) {
            (_, Some(Peer::ApiServer)) => {
                (format!("the API server to answer, so that keelet can {step}"), CHECK_API_SERVER)
            }
            (_, Some(Peer::CsiDriver)) => (
                format!("the CSI driver to answer, so that keelet can {step}"),
                "Look at the driver's pod on this node, and at the volume's VolumeAttachment.",
            ),
            (_, Some(Peer::Systemd)) => {
                (format!("systemd to answer, so that keelet can {step}"), "Check D-Bus, and read systemd's journal.")
            }
            (_, Some(Peer::Agent)) => (
                format!("keelet to have the resources to {step}"),
                "keelet is short of descriptors, threads or memory. Check the limits of its service.",
            ),
            (Step::Create(name, _) | Step::ReadEnvSources(name), None) if is_misconfigured => (
                format!("what the spec of container {name} asks for"),
                "Create or mend what the error names: a ConfigMap, a Secret, one of their keys, or the pod's spec.",
            ),
            _ if is_unanswered => (format!("{actor} to {step}"), step.advice_while_slow()),
            _ => (format!("{actor} to {step}"), step.advice()),
        };
        Diagnosis { kind, what, advice }
    }

    /// Whether a step that has had no answer from anyone can only be waiting for the API server.
    fn needs_api_server(&self, step: &Step, failure: Option<&Failure>) -> bool {
        match step {
            Step::ReadRuntimeClass | Step::ReadEnvSources(_) | Step::DigestConfig => true,
            // Once it has the objects, all that is left is to write a few small files.
            Step::SetUpVolume(name) if failure.is_none() => {
                self.pod.volumes().iter().any(|volume| volume.name == *name && is_made_from_objects(volume))
            }
            step => step.calls_api(),
        }
    }
}

impl Step {
    fn kind(&self) -> &'static str {
        use Step::*;
        match self {
            SetUpVolume(_) | TearDownVolumes | RemoveFiles => "Volume",
            EnsureCgroup | RemoveCgroup => "Cgroup",
            PrepareClaims | UnprepareClaims => "Claim",
            ChooseDevices(_) | AllocateDevices(_) => "DevicePlugin",
            ReadRuntimeClass | ReadEnvSources(_) | WatchObjects | DigestConfig => "Object",
            AllocateUserIds | ReleaseUserIds => "UserNamespace",
            RunSandbox | StopSandbox(_) | RemoveSandbox(_) => "Sandbox",
            FindLogins(_) | FindImage(_) | PullImage(_) => "Image",
            PostStart(..) | PreStop(..) => "Hook",
            Create(..) | Start(..) | Signal(..) | Stop(..) => "Container",
            MeasureMemory(_) => "Resize",
            Inspect | ResizeSandbox | Resize(_) | Move(_) | Probe(..) | Remove(..) => "Runtime",
            WriteCheckpoint | Store | Unstore => "Disk",
            WriteStatus | DeleteObject | CreateMirror => "ApiServer",
        }
    }

    /// Who carries the step out.
    fn actor(&self) -> &'static str {
        use Step::*;
        match self {
            PrepareClaims | UnprepareClaims => "the DRA driver",
            ChooseDevices(_) | AllocateDevices(_) => "the device plugin",
            PostStart(..) | PreStop(..) => "the container",
            FindImage(_) | PullImage(_) | Inspect | ResizeSandbox | Resize(_) | Move(_) | Probe(..) => "the runtime",
            step if step.changes_runtime() => "the runtime",
            _ => "keelet",
        }
    }

    /// For a step that has not ended, or has timed out.
    fn advice_while_slow(&self) -> &'static str {
        use Step::*;
        match self {
            SetUpVolume(_) => {
                "Look at the volume's driver or server. With fsGroup, changing the owner of many files takes time too."
            }
            FindLogins(_) => "Check the credential providers, and that the node reaches the API server.",
            PullImage(_) => "A large image takes time. The runtime's log shows whether the pull makes progress.",
            Stop(..) => "Delete the pod again with a shorter --grace-period to kill it sooner.",
            PostStart(..) | PreStop(..) => "The hook has not returned. Look at what it runs.",
            Create(..) | Start(..) | FindImage(_) | MeasureMemory(_) => READ_RUNTIME_LOG,
            _ => self.advice(),
        }
    }

    /// For a step that was answered with an error.
    fn advice(&self) -> &'static str {
        use Step::*;
        match self {
            SetUpVolume(_) | ReadRuntimeClass | ReadEnvSources(_) => {
                "Create or mend what the error names. The pod goes on as soon as it is there."
            }
            TearDownVolumes | RemoveFiles => {
                "Find what keeps the mount busy, or look at its driver. Nothing is deleted through a mount."
            }
            EnsureCgroup => "Mend what the error names. With the systemd driver, read systemd's journal.",
            RemoveCgroup => "Look for a process in uninterruptible sleep in the cgroup, and at systemd's journal.",
            PrepareClaims | UnprepareClaims => "Look at the driver's pod on this node.",
            ChooseDevices(_) | AllocateDevices(_) => "Look at the plugin's pod on this node.",
            AllocateUserIds | ReleaseUserIds => "Check the subordinate ids of the user kubelet: getsubids kubelet.",
            FindLogins(_) => "Check the pull secrets and the credential providers.",
            RunSandbox | StopSandbox(_) | RemoveSandbox(_) => {
                "Read the runtime's log. The network plugin is the usual cause."
            }
            FindImage(_) | PullImage(_) => {
                "Check the image's name, its pull secret and the registry. keeletctl retry pulls again now."
            }
            PostStart(..) | PreStop(..) => "Look at what the hook runs.",
            Create(..) | Start(..) => "Mend what the error names, or else read the runtime's log.",
            MeasureMemory(_) => "Have the container free some memory, or raise the limit again.",
            Inspect | ResizeSandbox | Resize(_) | Move(_) | Probe(..) | Stop(..) | Remove(..) => READ_RUNTIME_LOG,
            Signal(..) => "A container in a virtual machine cannot be signalled. Ask for a restart in its annotation.",
            WriteCheckpoint | Store | Unstore => "Check that the root directory's filesystem is writable.",
            WatchObjects | DigestConfig | WriteStatus | DeleteObject | CreateMirror => {
                "The API server refuses the call. Check the node's rights, and any webhook that the error names."
            }
        }
    }
}
