//! Finds the volumes that may be staged or published, going by the records on disk.

use std::{collections::BTreeMap, fs, io, path::Path};

use keelet_host::fs::cannot;
use keelet_model::PodUid;

use super::{
    disk::{TargetState, inspect},
    layout::{Layout, PodVolume, RECORD, Staging, VolumeData, VolumeId},
};
use crate::files::{self, names};

#[derive(Default)]
pub(super) struct Reconstructed {
    /// `None` where the record is missing or damaged.
    pub(super) pod_volumes: BTreeMap<PodVolume, Option<VolumeId>>,
    pub(super) stagings: Vec<Staging>,
}

pub(super) fn node(layout: &Layout) -> io::Result<Reconstructed> {
    let mut found = Reconstructed::default();
    for uid in uids(&layout.pods())? {
        found.pod_volumes.extend(pod(layout, &uid)?);
    }
    // Releases before 1.24 staged under `pv/<name>`, which this finds too.
    for driver in names(&layout.plugin())?.iter().map(|name| layout.plugin().join(name)) {
        if driver == layout.devices() {
            continue;
        }
        for directory in names(&driver)?.iter().map(|name| driver.join(name)) {
            let path = directory.join("globalmount");
            let from_a_pod = || {
                let known =
                    found.pod_volumes.iter().filter_map(|(pod_volume, volume)| Some((pod_volume, volume.as_ref()?)));
                known
                    .map(|(pod_volume, volume)| layout.staging(volume, &pod_volume.name, false))
                    .find(|each| each.path == path)
            };
            let staging = match read(&directory.join(RECORD))? {
                Some(record) => Some(Staging { volume: record.volume(), name: record.name, block: false, path }),
                None => from_a_pod(),
            };
            found.stagings.extend(staging);
        }
    }
    for name in names(&layout.devices())? {
        let Some(record) = read(&layout.block_record(&name))? else { continue };
        found.stagings.push(layout.staging(&record.volume(), &name, true));
        // The kubelet links a device into its pod only after publishing it.
        for pod in uids(&layout.block_targets(&name))? {
            found.pod_volumes.insert(PodVolume { pod, name: name.clone(), block: true }, Some(record.volume()));
        }
    }
    let mut vacant = Vec::new();
    for (pod_volume, volume) in found.pod_volumes.iter_mut().filter(|(_, volume)| volume.is_none()) {
        *volume = found.stagings.iter().find(|each| each.name == pod_volume.name).map(|each| each.volume.clone());
        if volume.is_none() && inspect(&layout.target(pod_volume))? != TargetState::Occupied {
            vacant.push(pod_volume.clone());
        }
    }
    found.pod_volumes.retain(|pod_volume, _| !vacant.contains(pod_volume));
    Ok(found)
}

pub(super) fn pod(layout: &Layout, pod: &PodUid) -> io::Result<BTreeMap<PodVolume, Option<VolumeId>>> {
    let mut pod_volumes = BTreeMap::new();
    for block in [false, true] {
        for name in names(&layout.pod_volumes(pod, block))? {
            let pod_volume = PodVolume { pod: pod.clone(), name, block };
            let record =
                if block { layout.block_record(&pod_volume.name) } else { layout.pod_volume(&pod_volume).join(RECORD) };
            pod_volumes.insert(pod_volume, read(&record)?.as_ref().map(VolumeData::volume));
        }
    }
    Ok(pod_volumes)
}

fn uids(directory: &Path) -> io::Result<Vec<PodUid>> {
    Ok(names(directory)?.iter().filter_map(|name| PodUid::new(name).ok()).collect())
}

pub(super) fn read(path: &Path) -> io::Result<Option<VolumeData>> {
    let Some(content) = files::present(fs::read(path)).map_err(cannot("read", path))? else { return Ok(None) };
    Ok(serde_json::from_slice(&content)
        .inspect_err(|error| tracing::warn!("{} is damaged: {error}", path.display()))
        .ok())
}
