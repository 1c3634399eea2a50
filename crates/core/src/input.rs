//! Everything that the core can be told.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use keelet_model::{
    ContainerId, Failure, Pod, PodUid, Source, api,
    device::{ClaimHealth, DeviceUpdate},
    launch::{EnvSources, FoundLogins, Grants, IdRange, Queue, Volume},
    node::{NodeObject, PodUpdate, StoredPod},
    objects::Dependency,
    observation::{Image, Observation, RuntimeUpdate},
    probe::ProbeResult,
    pull_access::FoundImage,
    reload::ConfigDigest,
    usage::{NodeUsage, PodUsage},
};

use crate::{Op, OpId};

#[derive(Clone, Debug)]
pub enum Input {
    /// Time has passed. See [`Core::next_deadline`](crate::Core::next_deadline).
    Tick,
    Pods(PodUpdate),
    /// All the static pods of one source.
    Manifests(Source, Vec<Pod>),
    Node(Box<NodeObject>),
    /// The node's addresses as pods report them, the primary one first.
    HostIps(Vec<IpAddr>),
    Runtime(RuntimeUpdate),
    Devices(DeviceUpdate),
    ClaimHealth(ClaimHealth),
    /// Something that the pod refers to has appeared, changed or come due.
    DependencyChanged(PodUid, Dependency),
    /// The kernel says that memory may be short.
    MemoryAlarm,
    /// The machine is about to shut down, or no longer is.
    Shutdown(bool),
    /// A pod's operation has begun to wait for its turn in this queue, or its turn has come.
    Queued {
        pod: PodUid,
        op: OpId,
        queue: Option<Queue>,
    },
    /// An operation has ended. One that was cancelled is not reported.
    Done(Box<Op>, Result<Outcome, Failure>),
}

/// What a successful operation yields. Each [`PodAction`](crate::PodAction) and [`NodeAction`](crate::NodeAction)
/// names its own; the others yield `Done`.
#[derive(Clone, Debug)]
pub enum Outcome {
    Done,
    Observed(Observation),
    Created(ContainerId),
    Volume(Volume),
    /// CDI device ids, by container name.
    Claims(BTreeMap<String, Vec<String>>),
    Preferred(Vec<String>),
    Granted(Box<Grants>),
    UserIds(IdRange),
    RuntimeHandler(String),
    EnvSources(Box<EnvSources>),
    /// By container name.
    ConfigDigests(BTreeMap<String, ConfigDigest>),
    Logins(FoundLogins),
    FoundImage(Option<FoundImage>),
    Image(Image),
    Probed(ProbeResult),
    /// In bytes.
    WorkingSet(u64),
    /// The status as the API server now holds it.
    Written {
        status: Box<api::PodStatus>,
        resource_version: String,
    },
    /// The pod object is gone.
    Gone,
    Orphans(BTreeSet<PodUid>),
    Stored(Vec<StoredPod>),
    NodeUsage(Box<NodeUsage>),
    PodUsage(BTreeMap<PodUid, PodUsage>),
    Images {
        images: Vec<Image>,
        in_use: BTreeSet<String>,
    },
}
