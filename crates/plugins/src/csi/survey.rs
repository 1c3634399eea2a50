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
pub(super) struct Survey {
    /// `None` where the record is missing or damaged.
    pub(super) slots: BTreeMap<PodVolume, Option<VolumeId>>,
    pub(super) stagings: Vec<Staging>,
}

pub(super) fn node(layout: &Layout) -> io::Result<Survey> {
    let mut survey = Survey::default();
    for uid in uids(&layout.pods())? {
        survey.slots.extend(pod(layout, &uid)?);
    }
    // Releases before 1.24 staged under `pv/<name>`, which this finds too.
    for driver in names(&layout.plugin())?.iter().map(|name| layout.plugin().join(name)) {
        for directory in names(&driver)?.iter().map(|name| driver.join(name)).filter(|_| driver != layout.devices()) {
            let path = directory.join("globalmount");
            let from_a_pod = || {
                let known = survey.slots.iter().filter_map(|(slot, volume)| Some((slot, volume.as_ref()?)));
                known.map(|(slot, volume)| layout.staging(volume, &slot.name, false)).find(|each| each.path == path)
            };
            let staging = match read(&directory.join(RECORD))? {
                Some(record) => Some(Staging { volume: record.volume(), name: record.name, block: false, path }),
                None => from_a_pod(),
            };
            survey.stagings.extend(staging);
        }
    }
    for name in names(&layout.devices())? {
        let Some(record) = read(&layout.block_record(&name))? else { continue };
        survey.stagings.push(layout.staging(&record.volume(), &name, true));
        // The kubelet links a device into its pod only after publishing it.
        for pod in uids(&layout.block_targets(&name))? {
            survey.slots.insert(PodVolume { pod, name: name.clone(), block: true }, Some(record.volume()));
        }
    }
    let mut vacant = Vec::new();
    for (slot, volume) in survey.slots.iter_mut().filter(|(_, volume)| volume.is_none()) {
        *volume = survey.stagings.iter().find(|each| each.name == slot.name).map(|each| each.volume.clone());
        if volume.is_none() && inspect(&layout.target(slot))? != TargetState::Occupied {
            vacant.push(slot.clone());
        }
    }
    survey.slots.retain(|slot, _| !vacant.contains(slot));
    Ok(survey)
}

pub(super) fn pod(layout: &Layout, pod: &PodUid) -> io::Result<BTreeMap<PodVolume, Option<VolumeId>>> {
    let mut slots = BTreeMap::new();
    for block in [false, true] {
        for name in names(&layout.slots(pod, block))? {
            let slot = PodVolume { pod: pod.clone(), name, block };
            let record = if block { layout.block_record(&slot.name) } else { layout.slot(&slot).join(RECORD) };
            slots.insert(slot, read(&record)?.as_ref().map(VolumeData::volume));
        }
    }
    Ok(slots)
}

fn uids(directory: &Path) -> io::Result<Vec<PodUid>> {
    Ok(names(directory)?.iter().filter_map(|name| PodUid::new(name).ok()).collect())
}

fn read(path: &Path) -> io::Result<Option<VolumeData>> {
    let Some(content) = files::present(fs::read(path)).map_err(cannot("read", path))? else { return Ok(None) };
    Ok(serde_json::from_slice(&content)
        .inspect_err(|error| tracing::warn!("{} is damaged: {error}", path.display()))
        .ok())
}
