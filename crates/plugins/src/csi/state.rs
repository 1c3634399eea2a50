//! The actual state of the world: what may be staged and published.
//!
//! An entry stands for a call that may have worked, which the kubelet calls uncertain. `done` says that it did work.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use keelet_model::{PodUid, node::NodeObject};
use tokio::time::Instant;

use super::{
    layout::{PodVolume, Staging, VolumeId},
    reconstruct::Reconstructed,
};

#[derive(Default)]
pub(super) struct ActualState {
    phase: Phase,
    pub(super) publications: BTreeMap<PodVolume, Publication>,
    /// Pod volumes that hold something, but whose record cannot be read.
    pub(super) unidentified: BTreeSet<PodVolume>,
    pub(super) stagings: BTreeMap<PathBuf, Staged>,
    /// The desired state: the volumes that pods wait for or have, and since when.
    pub(super) wanted: BTreeMap<(PodUid, VolumeId), Instant>,
    /// Of the volumes that are wanted or held, those that must be attached.
    attachable: BTreeSet<VolumeId>,
    /// The volumes that a task is trying to unstage.
    pub(super) unstaging: BTreeSet<VolumeId>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    NotReconstructed,
    /// The disk does not say which volumes are attached.
    AwaitingNode,
    Known,
}

pub(super) struct Publication {
    pub(super) volume: VolumeId,
    pub(super) done: Option<InPlace>,
    /// The pod's own names for the volume.
    pub(super) names: BTreeSet<String>,
    /// When unpublishing first found the driver absent.
    pub(super) driverless_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct InPlace {
    pub(super) needs_ownership: bool,
    pub(super) keeps_labels: bool,
    pub(super) republish: bool,
    /// The size that this node has seen to, in bytes.
    pub(super) size: u64,
}

pub(super) struct Staged {
    pub(super) staging: Staging,
    pub(super) done: bool,
}

impl ActualState {
    /// Returns the volumes found.
    pub(super) fn recover(&mut self, found: Reconstructed) -> BTreeSet<VolumeId> {
        for (pod_volume, volume) in found.pod_volumes {
            if let Some(volume) = volume {
                self.publication(&pod_volume, &volume);
            } else {
                self.unidentified.insert(pod_volume);
            }
        }
        for staging in found.stagings {
            self.staged(&staging);
        }
        let volumes: BTreeSet<_> = self.held().cloned().collect();
        self.phase = if volumes.is_empty() { Phase::Known } else { Phase::AwaitingNode };
        volumes
    }

    pub(super) fn is_reconstructed(&self) -> bool {
        self.phase != Phase::NotReconstructed
    }

    pub(super) fn learn_attachments(&mut self, node: &NodeObject) {
        let listed = |name: String| node.volumes_in_use.contains(&name) || node.volumes_attached.contains(&name);
        let attached: Vec<_> = self.held().filter(|volume| listed(volume.unique_name())).cloned().collect();
        self.attachable.extend(attached);
        self.phase = Phase::Known;
    }

    /// Returns when the pod first wanted it.
    pub(super) fn want(&mut self, pod: &PodUid, volume: &VolumeId) -> Instant {
        *self.wanted.entry((pod.clone(), volume.clone())).or_insert_with(Instant::now)
    }

    pub(super) fn wants(&self, pod: &PodUid, volume: &VolumeId) -> bool {
        self.wanted.contains_key(&(pod.clone(), volume.clone()))
    }

    pub(super) fn want_attached(&mut self, pod: &PodUid, volume: &VolumeId) -> Instant {
        self.attachable.insert(volume.clone());
        self.want(pod, volume)
    }

    /// Returns the volumes that the pod wanted until now.
    pub(super) fn want_nothing(&mut self, pod: &PodUid) -> BTreeSet<VolumeId> {
        self.wanted.extract_if(.., |(uid, _), _| uid == pod).map(|((_, volume), _)| volume).collect()
    }

    /// Forgets the attachments that nothing needs any more.
    pub(super) fn prune_attachable(&mut self) {
        let needed: BTreeSet<_> = self.held().chain(self.wanted.keys().map(|(_, volume)| volume)).collect();
        self.attachable = self.attachable.iter().filter(|volume| needed.contains(volume)).cloned().collect();
    }

    /// For the Node's `status.volumesInUse`.
    pub(super) fn in_use(&self) -> Option<BTreeSet<String>> {
        (self.phase == Phase::Known).then(|| self.attachable.iter().map(VolumeId::unique_name).collect())
    }

    /// Adds the entry if there is none.
    pub(super) fn publication(&mut self, pod_volume: &PodVolume, volume: &VolumeId) -> &mut Publication {
        self.unidentified.remove(pod_volume);
        self.publications.entry(pod_volume.clone()).or_insert_with(|| Publication {
            volume: volume.clone(),
            done: None,
            names: BTreeSet::new(),
            driverless_since: None,
        })
    }

    /// Adds the entry if there is none.
    pub(super) fn staged(&mut self, staging: &Staging) -> &mut Staged {
        self.stagings.entry(staging.path.clone()).or_insert_with(|| Staged { staging: staging.clone(), done: false })
    }

    pub(super) fn in_place(&self, pod_volume: &PodVolume) -> Option<InPlace> {
        self.publications.get(pod_volume)?.done
    }

    pub(super) fn named(&self, pod: &PodUid, name: &str) -> Option<(PodVolume, VolumeId)> {
        let (pod_volume, found) =
            self.publications.iter().find(|(pod_volume, each)| pod_volume.pod == *pod && each.names.contains(name))?;
        Some((pod_volume.clone(), found.volume.clone()))
    }

    pub(super) fn users<'a>(&'a self, volume: &'a VolumeId) -> impl Iterator<Item = &'a PodUid> {
        self.publications.iter().filter(move |(_, each)| each.volume == *volume).map(|(pod_volume, _)| &pod_volume.pod)
    }

    /// The volume's stagings, if no pod can be using it.
    pub(super) fn unused_stagings(&self, volume: &VolumeId) -> Vec<Staging> {
        if self.users(volume).next().is_some() {
            return Vec::new();
        }
        let stagings = self.stagings.values().map(|staged| &staged.staging);
        // An unidentified pod volume would have been matched by name, so it can only belong to a staging that has none.
        let identified = |staging: &Staging| !staging.name.is_empty() || self.unidentified.is_empty();
        stagings.filter(|staging| staging.volume == *volume && identified(staging)).cloned().collect()
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &VolumeId> {
        let published = self.publications.values().map(|each| &each.volume);
        published.chain(self.stagings.values().map(|each| &each.staging.volume))
    }
}
