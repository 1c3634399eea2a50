//! `nfs`: an export, mounted by the node's `mount` program. Waiting for the server takes no thread.

use std::{net::Ipv6Addr, path::PathBuf, time::Duration};

use keelet_model::{Failure, api, launch::Volume};

use super::Request;
use crate::{Shared, command, files, layout, locks::Lock, tear_down};

/// How long the server gets to take the last writes before they are given up.
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(60);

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
    let lock = request.shared.locks.lock(&path).await;
    let point = path.clone();
    let is_due = move || if files::is_mounted(&point)? { Ok(false) } else { files::make_dirs(&point).map(|()| true) };
    if lock.run(is_due).await? {
        let is_v6 = server.parse::<Ipv6Addr>().is_ok();
        let remote = if is_v6 { format!("[{server}]:{export}") } else { format!("{server}:{export}") };
        options.extend(read_only.then(|| "ro".to_owned()));
        command::run_killable(request.shared.tools.mount(Some("nfs"), &options, &remote, &path)).await?;
    }
    Ok(Volume::Path { path, read_only, relabel: false, group: None })
}

pub(crate) async fn release(shared: &Shared, lock: &Lock, point: PathBuf) -> Result<(), Failure> {
    let unmount = |flags: &[&str]| {
        let mut command = shared.tools.command("umount");
        command.args(flags).arg(&point);
        command::run_killable(command)
    };
    let unmounted = match tokio::time::timeout(UNMOUNT_TIMEOUT, unmount(&[])).await {
        Ok(outcome) => outcome,
        Err(_) => unmount(&["-f"]).await,
    };
    // The program refuses a mount that has others inside it, which this removes.
    lock.run(move || tear_down::detach(&point)).await.map_err(|failure| unmounted.err().unwrap_or(failure))
}
