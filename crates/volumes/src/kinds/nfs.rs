//! `nfs`: an export, mounted by the node's `mount` program. Waiting for the server takes no thread.

use std::{net::Ipv6Addr, path::Path, time::Duration};

use keelet_model::{Failure, api, launch::Volume};
use tokio::time::timeout;

use super::Request;
use crate::{Shared, command, files, layout, locks::Lock, unmount};

/// A little over the two minutes for which `mount.nfs` keeps trying.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(130);
/// After this the export is detached, and the kernel goes on trying to deliver its last writes.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn set_up(
    request: Request<'_>,
    name: &str,
    source: &api::NFSVolumeSource,
    read_only: bool,
    mut options: Vec<String>,
) -> Result<Volume, Failure> {
    let api::NFSVolumeSource { server, path: export, .. } = source;
    if server.starts_with('-') {
        return Err(Failure::failed(format_args!("nfs.server: {server:?} is not a host")));
    }
    let path = request.directory(layout::NFS, name);
    let lock = request.lock(&path).await;
    let point = path.clone();
    if !lock.run(move || files::prepare_mount_point(&point)).await? {
        let is_v6 = server.parse::<Ipv6Addr>().is_ok();
        let remote = if is_v6 { format!("[{server}]:{export}") } else { format!("{server}:{export}") };
        options.extend(read_only.then(|| "ro".to_owned()));
        let mount = command::run_killable(request.shared.tools.mount(Some("nfs"), &options, &remote, &path));
        let overdue = |_| Failure::unknown(format_args!("timed out mounting the NFS export {remote:?}"));
        timeout(MOUNT_TIMEOUT, mount).await.map_err(overdue)??;
    }
    Ok(Volume::Path { path, read_only, relabel: false, group: None })
}

/// The unmount is never forced: that would also fail the calls of other pods that have the same export.
pub(crate) async fn release(shared: &Shared, lock: &Lock, point: &Path) -> Result<(), Failure> {
    let owned = point.to_owned();
    if lock.run(move || files::is_mounted(&owned)).await? {
        // The program also tells the server. Whatever it leaves mounted is dealt with below.
        let mut command = shared.tools.command("umount");
        command.arg(point);
        let _ = timeout(UNMOUNT_TIMEOUT, command::run_killable(command)).await;
    }
    unmount::detach(shared, lock, point).await
}
