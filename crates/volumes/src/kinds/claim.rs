//! `persistentVolumeClaim` and `ephemeral`: from the claim to its volume, and on to that volume's kind.

use std::{path::Path, sync::Arc, time::Instant};

use keelet_model::{
    Failure, Pod, api, items,
    launch::Volume,
    storage::{CsiSource, Published},
};

use super::{Request, csi, host_path, legacy_driver, local, migration, nfs, scsi, unsupported};
use crate::{
    checkpoint::{self, Recovered},
    layout,
};

const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";
const MOUNT_OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";

/// Without a `source` it is a generic ephemeral volume, whose claim is named after the pod.
pub(super) async fn set_up(
    request: Request<'_>,
    source: Option<&api::PersistentVolumeClaimVolumeSource>,
) -> Result<Volume, Failure> {
    let recovered = checkpoint::recover(request).await?;
    if let Recovered::InPlace { volume, settled: true } = recovered {
        return Ok(volume);
    }
    let published = recovered.unless_slow(resolve_and_publish(request, source, &recovered)).await;
    recovered.finish(request, published).await
}

async fn resolve_and_publish(
    request: Request<'_>,
    source: Option<&api::PersistentVolumeClaimVolumeSource>,
    recovered: &Recovered,
) -> Result<Published, Failure> {
    let pod = request.pod;
    let name = source.map_or_else(|| ephemeral_claim(pod, request.name), |source| source.claim_name.clone());
    let resolved = resolve(request, &name, source.is_none(), recovered.in_place().is_some()).await;
    let (claim, volume) =
        resolved.map_err(|failure| failure.context(format_args!("error processing PVC {}/{name}", pod.namespace())))?;
    let migrated = migration::persistent(&volume)?;
    let volume = migrated.as_ref().unwrap_or(&volume);
    let mut published =
        publish(request, &claim, volume, migrated.is_some(), !is_written(pod, &name), recovered).await?;
    if let Volume::Path { read_only, group, .. } | Volume::Block { read_only, group, .. } = &mut published.volume {
        *read_only = source.is_some_and(|source| source.read_only == Some(true));
        *group = volume.metadata.annotations.as_ref().and_then(|all| all.get(GROUP_ANNOTATION)?.parse().ok());
    }
    Ok(published)
}

fn ephemeral_claim(pod: &Pod, volume: &str) -> String {
    format!("{}-{volume}", pod.name())
}

/// A pod may name a claim in several volumes, which share one mount. That must be writable if any of them is.
fn is_written(pod: &Pod, claim: &str) -> bool {
    pod.volumes().iter().any(|volume| match &volume.persistent_volume_claim {
        Some(source) => source.claim_name == claim && source.read_only != Some(true),
        None => volume.ephemeral.is_some() && ephemeral_claim(pod, &volume.name) == claim,
    })
}

/// A claim that is being deleted takes no new users, and serves those it has until they end.
async fn resolve(
    request: Request<'_>,
    name: &str,
    must_own: bool,
    in_use: bool,
) -> Result<(Arc<api::PersistentVolumeClaim>, Arc<api::PersistentVolume>), Failure> {
    let (pod, objects) = (request.pod, &request.shared.objects);
    let missing = |kind: &str, name: &str| Failure::failed(format_args!("{kind} {name:?} not found"));
    let claim = objects.volume_claim(pod, name).await;
    let claim = claim.and_then(|found| found.ok_or_else(|| missing("persistentvolumeclaims", name)));
    let claim = claim.map_err(|failure| failure.context("failed to fetch PVC from API server"))?;
    if claim.metadata.deletion_timestamp.is_some() && !in_use {
        return Err(Failure::failed("PVC is being deleted"));
    }
    let owners = items(&claim.metadata.owner_references);
    if must_own && !owners.iter().any(|owner| owner.controller == Some(true) && owner.uid == pod.uid().as_str()) {
        let (namespace, pod) = (pod.namespace(), pod.full_name());
        return Err(Failure::failed(format_args!(
            "PVC {namespace}/{name} was not created for pod {pod} (pod is not owner)"
        )));
    }
    let is_bound = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
    let bound_to = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref());
    let bound_to =
        bound_to.filter(|name| is_bound && !name.is_empty()).ok_or_else(|| Failure::failed("PVC is not bound"))?;

    let volume = objects.persistent_volume(bound_to).await;
    let volume = volume.and_then(|found| found.ok_or_else(|| missing("persistentvolumes", bound_to)));
    let volume =
        volume.map_err(|failure| failure.context(format_args!("failed to fetch PV {bound_to} from API server")))?;
    let claimant = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
    if claimant.is_none_or(|claimant| claimant.uid != claim.metadata.uid) {
        return Err(Failure::failed(format_args!(
            "found PV object {bound_to} but its claimRef does not point to the claim"
        )));
    }
    Ok((claim, volume))
}

async fn publish(
    request: Request<'_>,
    claim: &api::PersistentVolumeClaim,
    volume: &api::PersistentVolume,
    migrated: bool,
    read_only: bool,
    recovered: &Recovered,
) -> Result<Published, Failure> {
    let in_place = recovered.in_place();
    let name = volume.metadata.name.as_deref().unwrap_or_default();
    let spec = match &volume.spec {
        Some(spec) if Path::new(name).file_name() == Some(name.as_ref()) => spec,
        _ => return Err(Failure::failed(format_args!("PV {name:?} is malformed"))),
    };
    let is_block = spec.volume_mode.as_deref() == Some("Block");
    check_use(request.pod, request.name, is_block)?;
    // As with the kubelet, labels alone decide: `matchFields` is the scheduler's to check.
    let required = spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
    let reachable =
        required.is_none_or(|each| keelet_model::selector::selects(each, None, &request.context.node_labels));
    if in_place.is_none() && !reachable {
        return Err(Failure::failed(format_args!(
            "NodeAffinity check failed for PV {name:?}: no matching NodeSelectorTerms"
        )));
    }
    let unowned = |volume| Published { volume, needs_ownership: false };
    let options = mount_options(volume, spec);
    let began = Instant::now();
    let (plugin, outcome) = match (spec, in_place) {
        (api::PersistentVolumeSpec { csi: Some(_), .. }, _) => {
            let source = CsiSource::Persistent { volume, claim: Some(claim), read_only, migrated };
            return csi::publish(request, recovered, name, source).await;
        }
        (_, Some(volume)) => return Ok(unowned(volume.clone())),
        (api::PersistentVolumeSpec { local: Some(source), .. }, _) if is_block => {
            (layout::LOCAL, local::link_device(request, name, source, read_only).await.map(unowned))
        }
        (api::PersistentVolumeSpec { local: Some(source), .. }, _) => {
            recovered.begin(request, request.directory(layout::LOCAL, name)).await?;
            (layout::LOCAL, local::set_up(request, name, source, read_only, options).await)
        }
        _ if let Some(lun) = scsi::Lun::persistent(spec, name) => {
            let (lun, usage) = (lun?, scsi::Use { name, read_only, persistent: Some(spec), options });
            (lun.plugin(), Box::pin(scsi::set_up(request, lun, usage, recovered)).await)
        }
        _ if is_block => return Err(unsupported(legacy_driver!(spec).unwrap_or("hostPath or nfs block"))),
        (api::PersistentVolumeSpec { nfs: Some(source), .. }, _) => {
            (layout::NFS, nfs::set_up(request, name, source, read_only, options).await.map(unowned))
        }
        (api::PersistentVolumeSpec { host_path: Some(_), .. }, _) if !options.is_empty() => {
            (layout::HOST_PATH, Err(Failure::failed("mount options are not supported for this volume type")))
        }
        (api::PersistentVolumeSpec { host_path: Some(source), .. }, _) => {
            (layout::HOST_PATH, host_path::set_up(request, source, read_only).await.map(unowned))
        }
        _ => return Err(unsupported(legacy_driver!(spec).unwrap_or("unknown"))),
    };
    request.measured(plugin, began, outcome)
}

fn check_use(pod: &Pod, name: &str, is_block: bool) -> Result<(), Failure> {
    let is_misused = pod.containers().any(|(_, container)| {
        if is_block {
            items(&container.volume_mounts).iter().any(|mount| mount.name == name)
        } else {
            items(&container.volume_devices).iter().any(|device| device.name == name)
        }
    });
    if is_misused {
        let (mode, list) = if is_block { ("Block", "volumeMounts") } else { ("Filesystem", "volumeDevices") };
        return Err(Failure::failed(format_args!("volume {name} has volumeMode {mode}, but is specified in {list}")));
    }
    Ok(())
}

fn mount_options(volume: &api::PersistentVolume, spec: &api::PersistentVolumeSpec) -> Vec<String> {
    match volume.metadata.annotations.as_ref().and_then(|all| all.get(MOUNT_OPTIONS_ANNOTATION)) {
        Some(list) => list.split(',').map(str::trim).filter(|option| !option.is_empty()).map(str::to_owned).collect(),
        None => items(&spec.mount_options).to_vec(),
    }
}
