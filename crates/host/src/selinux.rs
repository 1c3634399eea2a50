//! SELinux labels. On a node without SELinux, nothing here does anything.

use std::{io, path::Path};

use rustix::fs::XattrFlags;

use crate::mount::{self, MountTable};

/// Files with this label are open to every container.
const SHARED_LABEL: &str = "system_u:object_r:container_file_t:s0";

/// Lets confined containers use the directory, as plugins must for their sockets. A failure is a warning.
pub fn share_with_containers(directory: &Path) {
    if is_enabled()
        && let Err(error) =
            rustix::fs::setxattr(directory, "security.selinux", SHARED_LABEL.as_bytes(), XattrFlags::empty())
    {
        let directory = directory.display();
        tracing::warn!(%directory, %error, "cannot set the SELinux label, so unprivileged plugins may not work");
    }
}

/// Whether the filesystem at the path keeps a label for each file. The filesystem itself is not touched.
pub fn keeps_labels(path: &Path) -> io::Result<bool> {
    if !is_enabled() {
        return Ok(false);
    }
    let Some(path) = mount::resolve_parent(path)? else { return Ok(false) };
    let table = MountTable::read()?;
    Ok(table.containing(&path).is_some_and(|mount| mount.options.split(',').any(|option| option == "seclabel")))
}

/// The label that the policy in use gives to containers' files. `root` is `/`, outside tests.
pub fn container_file_label(root: &Path) -> Option<String> {
    let setting = |path: &Path, name: &str| {
        let text = crate::kernel::read(path)?;
        let (_, value) = text.lines().filter_map(|line| line.split_once('=')).rfind(|(key, _)| key.trim() == name)?;
        Some(value.trim().trim_matches('"').to_owned())
    };
    let directory = root.join("etc/selinux");
    let policy = directory.join(setting(&directory.join("config"), "SELINUXTYPE")?);
    setting(&policy.join("contexts/lxc_contexts"), "file")
}

fn is_enabled() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}
