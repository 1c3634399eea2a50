//! A container's mounts and devices.

use keelet_model::{
    ContainerSpec, Failure, Pod, api, items,
    launch::{ContainerLaunch, Volume},
};

use super::{Environment, Facts, path_text, text};
use crate::{
    RuntimeSettings,
    cri::{self, MountPropagation},
};

/// The mount's `subPath`, or its expanded `subPathExpr`.
pub(crate) fn sub_path(mount: &api::VolumeMount, environment: &Environment) -> Result<Option<String>, Failure> {
    let path = match text(&mount.sub_path_expr) {
        "" => text(&mount.sub_path).to_owned(),
        template => environment.expand_fully(template)?,
    };
    // The path is left out of the message, because it can be made of secrets.
    if path.starts_with('/') || path.split('/').any(|part| part == "..") {
        return Err(Failure::failed(format_args!(
            "the subPath of volumeMount {:?} must not be an absolute path and must not contain '..'",
            mount.name
        )));
    }
    Ok(Some(path).filter(|path| !path.is_empty()))
}

pub(super) fn granted(launch: &ContainerLaunch) -> impl Iterator<Item = cri::Mount> {
    launch.grants.mounts.iter().map(|mount| cri::Mount {
        container_path: mount.container_path.clone(),
        host_path: mount.host_path.clone(),
        readonly: mount.read_only,
        ..Default::default()
    })
}

pub(super) fn volume(
    settings: &RuntimeSettings,
    pod: &Pod,
    launch: &ContainerLaunch,
    facts: &Facts,
    mount: &api::VolumeMount,
    sub_path: Option<String>,
) -> Result<cri::Mount, Failure> {
    let name = &mount.name;
    let propagation = match text(&mount.mount_propagation) {
        "" | "None" => MountPropagation::PropagationPrivate,
        "HostToContainer" => MountPropagation::PropagationHostToContainer,
        "Bidirectional" => MountPropagation::PropagationBidirectional,
        other => return Err(Failure::failed(format_args!("volume {name:?}: invalid mountPropagation {other:?}"))),
    };
    let root = if mount.mount_path.starts_with('/') { "" } else { "/" };
    let mut made = cri::Mount {
        container_path: [root, &mount.mount_path].concat(),
        propagation: propagation.into(),
        ..Default::default()
    };
    match launch.volumes.get(name) {
        Some(Volume::Path { path, read_only, relabel, .. }) => {
            made.host_path = sub_path.unwrap_or_else(|| path_text(path));
            made.readonly = *read_only || mount.read_only == Some(true);
            made.selinux_relabel = *relabel && settings.selinux_enabled;
            made.recursive_read_only = is_recursively_read_only(mount, facts)?;
        }
        Some(Volume::Image { id }) => {
            let source = pod.volumes().iter().find(|volume| volume.name == *name).and_then(|it| it.image.as_ref());
            let user_specified_image = source.and_then(|source| source.reference.clone()).unwrap_or_default();
            made.image = Some(cri::ImageSpec { image: id.clone(), user_specified_image, ..Default::default() });
            made.image_sub_path = sub_path.unwrap_or_default();
            made.readonly = true;
        }
        Some(Volume::Block { .. }) | None => {
            let container = &launch.name;
            return Err(Failure::failed(format_args!(
                "cannot find volume {name:?} to mount into container {container:?}"
            )));
        }
    }
    Ok(made)
}

pub(super) fn devices(container: &ContainerSpec, launch: &ContainerLaunch) -> Result<Vec<cri::Device>, Failure> {
    let granted = launch.grants.devices.iter().map(|device| {
        Ok(cri::Device {
            container_path: device.container_path.clone(),
            host_path: device.host_path.clone(),
            permissions: device.permissions.clone(),
        })
    });
    let volumes = items(&container.volume_devices).iter().map(|wanted| match launch.volumes.get(&wanted.name) {
        Some(Volume::Block { device, read_only, .. }) => Ok(cri::Device {
            container_path: wanted.device_path.clone(),
            host_path: path_text(device),
            permissions: if *read_only { "r" } else { "mrw" }.to_owned(),
        }),
        _ => Err(Failure::failed(format_args!(
            "cannot find volume {:?} to pass into container {:?}",
            wanted.name, container.name
        ))),
    });
    granted.chain(volumes).collect()
}

fn is_recursively_read_only(mount: &api::VolumeMount, facts: &Facts) -> Result<bool, Failure> {
    let supported = facts.support.recursive_read_only;
    match text(&mount.recursive_read_only) {
        "Enabled" if !supported => Err(Failure::failed(format_args!(
            "volume {:?} requested recursive read-only mode, but it is not supported by the runtime",
            mount.name
        ))),
        "Enabled" | "IfPossible" => Ok(supported && mount.read_only == Some(true)),
        _ => Ok(false),
    }
}
