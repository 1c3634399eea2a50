//! The names of the operations that a pod can have under way, and how each is retried.

use std::{fmt, time::Duration};

use keelet_model::{ContainerId, ContainerSpec, SandboxId, probe::ProbeKind};

use crate::tasks::{RetryPolicy, TaskKey};

#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub(crate) enum Step {
    Inspect,
    EnsureCgroup,
    RemoveCgroup,
    SetUpVolume(String),
    TearDownVolumes,
    PrepareClaims,
    UnprepareClaims,
    /// By resource name.
    ChooseDevices(String),
    AllocateDevices(String),
    AllocateUserIds,
    ReleaseUserIds,
    ReadRuntimeClass,
    WatchObjects,
    DigestConfig,
    Store,
    Unstore,
    RunSandbox,
    ResizeSandbox,
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
    FindImage(ImageUse),
    FindLogins(ImageUse),
    PullImage(ImageUse),
    /// By container name.
    ReadEnvSources(String),
    /// By container name and attempt.
    Create(String, u32),
    Start(String, ContainerId),
    /// Before the named container's memory limit is lowered.
    MeasureMemory(String),
    Resize(String),
    Move(String),
    PostStart(String, ContainerId),
    PreStop(String, ContainerId),
    Probe(String, ProbeKind),
    Signal(String, ContainerId),
    Stop(String, ContainerId),
    Remove(String, ContainerId),
    WriteCheckpoint,
    RemoveFiles,
    WriteStatus,
    DeleteObject,
    CreateMirror,
}

/// One use of an image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ImageUse {
    pub(crate) reference: String,
    pub(crate) user: ImageUser,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ImageUser {
    Container(String),
    Volume(String),
}

impl ImageUse {
    pub(crate) fn by(container: &ContainerSpec) -> Self {
        let reference = container.image.clone().unwrap_or_default();
        Self { reference, user: ImageUser::Container(container.name.clone()) }
    }
}

impl Step {
    /// Whether it can change what an inspection would find, so that earlier inspections are invalid once it has ended.
    pub(crate) fn changes_runtime(&self) -> bool {
        use Step::*;
        matches!(self, RunSandbox | StopSandbox(_) | RemoveSandbox(_) | Create(..) | Start(..) | Stop(..) | Remove(..))
    }

    /// Whether it is decided only on a current observation.
    pub(crate) fn follows_observation(&self) -> bool {
        use Step::*;
        !self.is_routine() && !matches!(self, SetUpVolume(_) | DeleteObject | CreateMirror)
    }

    /// Whether it is background work, which is worth a mention only when it fails.
    pub(crate) fn is_routine(&self) -> bool {
        use Step::*;
        matches!(
            self,
            Inspect | Probe(..) | WatchObjects | DigestConfig | Store | Unstore | WriteCheckpoint | WriteStatus
        )
    }

    /// Whether the two do the same to the same container or image, though perhaps to different instances of it.
    pub(crate) fn is_same_work(&self, other: &Self) -> bool {
        use Step::*;
        match (self, other) {
            (FindImage(one), FindImage(other)) | (PullImage(one), PullImage(other)) => one.reference == other.reference,
            (Create(one, _), Create(other, _))
            | (Start(one, _), Start(other, _))
            | (PostStart(one, _), PostStart(other, _))
            | (PreStop(one, _), PreStop(other, _))
            | (Signal(one, _), Signal(other, _))
            | (Stop(one, _), Stop(other, _))
            | (Remove(one, _), Remove(other, _)) => one == other,
            _ => self == other,
        }
    }

    pub(crate) fn calls_api(&self) -> bool {
        matches!(self, Self::WatchObjects | Self::WriteStatus | Self::DeleteObject | Self::CreateMirror)
    }

    /// Whether all that it does is to fetch what another step is to be given.
    pub(crate) fn is_read(&self) -> bool {
        matches!(self, Self::ReadRuntimeClass | Self::FindLogins(_) | Self::ReadEnvSources(_) | Self::MeasureMemory(_))
    }

    /// Whether its failure can be the absence of an object, a credential or a driver.
    pub(crate) fn reads_objects(&self) -> bool {
        use Step::*;
        self.is_read()
            || matches!(
                self,
                SetUpVolume(_)
                    | TearDownVolumes
                    | PrepareClaims
                    | UnprepareClaims
                    | PullImage(_)
                    | Create(..)
                    | DigestConfig
            )
    }
}

impl TaskKey for Step {
    fn policy(&self) -> RetryPolicy {
        use Step::*;
        let (first_retry_millis, longest_retry) = match self {
            Probe(..) => (0, 0),
            Inspect => (100, 10),
            WriteStatus | DeleteObject | CreateMirror => (100, 5),
            PullImage(_) => (10_000, 300),
            Create(..) | FindImage(_) | RunSandbox | SetUpVolume(_) | PrepareClaims => (500, 30),
            AllocateUserIds | ReadRuntimeClass | FindLogins(_) | ReadEnvSources(_) => (500, 30),
            MeasureMemory(_) => (500, 10),
            _ => (500, 60),
        };
        // Dropping a call that changes something leaves its result unknown, so it gets a moment to finish.
        let cancel_after = match self {
            Probe(..) | FindImage(_) | PullImage(_) | PostStart(..) | PreStop(..) | ChooseDevices(_) => Duration::ZERO,
            ReadRuntimeClass | FindLogins(_) | ReadEnvSources(_) | WatchObjects | MeasureMemory(_) => Duration::ZERO,
            WriteCheckpoint | Unstore => Duration::MAX,
            _ => Duration::from_secs(5),
        };
        RetryPolicy {
            first_retry: Duration::from_millis(first_retry_millis),
            longest_retry: Duration::from_secs(longest_retry),
            cancel_after,
            once: self.changes_runtime() || matches!(self, CreateMirror),
        }
    }
}

/// What is being done, as a log line or a timeline says it.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |id: &SandboxId| keelet_model::text::truncate(id.as_str(), 12).to_owned();
        match self {
            Self::Inspect => write!(f, "inspect the pod in the runtime"),
            Self::EnsureCgroup => write!(f, "set up the pod's cgroup"),
            Self::RemoveCgroup => write!(f, "empty and remove the pod's cgroup"),
            Self::SetUpVolume(name) => write!(f, "set up volume {name}"),
            Self::TearDownVolumes => write!(f, "tear down volumes"),
            Self::PrepareClaims => write!(f, "prepare resource claims"),
            Self::UnprepareClaims => write!(f, "unprepare resource claims"),
            Self::ChooseDevices(resource) => write!(f, "choose {resource} devices"),
            Self::AllocateDevices(resource) => write!(f, "allocate {resource} devices"),
            Self::AllocateUserIds => write!(f, "allocate the ids of the pod's user namespace"),
            Self::ReleaseUserIds => write!(f, "release the ids of the pod's user namespace"),
            Self::ReadRuntimeClass => write!(f, "read the pod's RuntimeClass"),
            Self::WatchObjects => write!(f, "watch the ConfigMaps and Secrets that a restart needs"),
            Self::DigestConfig => write!(f, "read the ConfigMaps and Secrets whose changes the pod follows"),
            Self::Signal(name, _) => write!(f, "signal container {name} that its files have changed"),
            Self::Store => write!(f, "write the pod to the offline store"),
            Self::Unstore => write!(f, "remove the pod from the offline store"),
            Self::ResizeSandbox => write!(f, "resize the sandbox"),
            Self::FindLogins(image_use) => write!(f, "find the credentials for image {}", image_use.reference),
            Self::ReadEnvSources(name) => write!(f, "read the Services, ConfigMaps and Secrets of container {name}"),
            Self::RunSandbox => write!(f, "create the sandbox"),
            Self::StopSandbox(id) => write!(f, "stop sandbox {}", short(id)),
            Self::RemoveSandbox(id) => write!(f, "remove sandbox {}", short(id)),
            Self::FindImage(image_use) => write!(f, "look up image {}", image_use.reference),
            Self::PullImage(image_use) => write!(f, "pull image {}", image_use.reference),
            Self::Create(name, _) => write!(f, "create container {name}"),
            Self::Start(name, _) => write!(f, "start container {name}"),
            Self::MeasureMemory(name) => write!(f, "check that container {name} fits its new memory limit"),
            Self::Resize(name) => write!(f, "resize container {name}"),
            Self::Move(name) => write!(f, "move container {name} to its CPUs"),
            Self::PostStart(name, _) => write!(f, "run the postStart hook of {name}"),
            Self::PreStop(name, _) => write!(f, "run the preStop hook of {name}"),
            Self::Probe(name, kind) => write!(f, "run the {} probe of {name}", kind.as_str().to_lowercase()),
            Self::Stop(name, _) => write!(f, "stop container {name}"),
            Self::Remove(name, _) => write!(f, "remove a dead instance of {name}"),
            Self::WriteCheckpoint => write!(f, "write the pod's checkpoint"),
            Self::RemoveFiles => write!(f, "remove the pod's directory and logs"),
            Self::WriteStatus => write!(f, "report the pod's status"),
            Self::DeleteObject => write!(f, "delete the pod object"),
            Self::CreateMirror => write!(f, "create the mirror pod"),
        }
    }
}
