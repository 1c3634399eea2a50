//! Fibre Channel. The fabric is connected already, so a LUN only has to be found, by the links that udev makes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_model::{Failure, api, items};

use super::{
    device::{self, Disk},
    step,
};

/// How long udev gets to make its links after a scan.
const LINK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Lun {
    /// The targets' names with the LUN, or else the volume's identifiers.
    directory: String,
    /// As the attach/detach controller names it.
    pub(super) volume_name: String,
    pub(super) fs_type: Option<String>,
}

impl Lun {
    pub(super) fn new(source: &api::FCVolumeSource) -> Result<Self, Failure> {
        let (directory, volume_name) = match (items(&source.target_wwns), source.lun, items(&source.wwids)) {
            (names @ [_, ..], Some(lun), _) => {
                (format!("{}-lun-{lun}", names.join("-")), format!("[{}]:{lun}", names.join(" ")))
            }
            (_, _, ids @ [_, ..]) => (ids.join("-").replace(' ', "_"), format!("[{}]", ids.join(" "))),
            _ => return Err(Failure::failed("fc: needs targetWWNs with a lun, or wwids")),
        };
        step("fc", &directory)?;
        Ok(Self { directory, volume_name, fs_type: source.fs_type.clone() })
    }

    pub(super) fn directory(&self) -> &str {
        &self.directory
    }

    /// Scans only if the LUN is not known yet, since a scan brings in every LUN that the node may see.
    pub(super) fn connect(&self) -> Result<PathBuf, Failure> {
        let find = || Some(disks(&self.directory)).filter(|disks| !disks.is_empty());
        let found = find().or_else(|| {
            for host in device::names(Path::new("/sys/class/fc_host")) {
                if let Err(failure) = device::scan(&host, "- - -") {
                    tracing::warn!(%failure, "cannot scan a Fibre Channel host");
                }
            }
            device::wait_for(LINK_TIMEOUT, find)
        });
        found.and_then(|disks| device::best(&disks)).ok_or_else(|| Failure::failed("no fc disk found"))
    }
}

/// Every path to the LUN that has this directory.
pub(super) fn disks(directory: &str) -> Vec<Disk> {
    let links = Path::new(if directory.contains("-lun-") { "/dev/disk/by-path" } else { "/dev/disk/by-id" });
    let own = device::names(links).into_iter().filter(|link| leads_to(link, directory));
    let mut disks: Vec<_> =
        own.filter_map(|link| links.join(link).canonicalize().ok()?.file_name()?.to_str().map(Into::into)).collect();
    disks.dedup();
    disks
}

fn leads_to(link: &str, directory: &str) -> bool {
    let Some((targets, lun)) = directory.rsplit_once("-lun-") else {
        // An identifier can have dashes of its own.
        return link.strip_prefix("scsi-").is_some_and(|id| format!("-{directory}-").contains(&format!("-{id}-")));
    };
    let Some((adapter, rest)) = link.rsplit_once("fc-0x") else { return false };
    (adapter.is_empty() || adapter.starts_with("pci-"))
        && targets.split('-').any(|target| rest.eq_ignore_ascii_case(&format!("{target}-lun-{lun}")))
}

/// Whether the Node's name for a volume is that of the LUN with this directory.
pub(super) fn is_named(directory: &str, volume_name: &str) -> bool {
    let words = |text: &str| text.replace("]:", "-lun-").replace(['[', ']'], "").replace([' ', '_'], "-");
    words(directory) == words(volume_name)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_lun_is_found_by_its_own_links_only() {
        for (source, name, link, others) in [
            (
                json!({"targetWWNs": ["500a", "500B"], "lun": 1}),
                "[500a 500B]:1",
                "pci-0000:41:00.0-fc-0x500b-lun-1",
                ["fc-0x500a-lun-10", "fc-0x500a-lun-1-part1", "fc-0x500-lun-1"],
            ),
            (json!({"wwids": ["36a b", "36c"]}), "[36a b 36c]", "scsi-36a_b", ["scsi-36", "scsi-36c-part1", "wwn-36c"]),
        ] {
            let lun = Lun::new(&serde_json::from_value(source).unwrap()).unwrap();
            assert!(lun.volume_name == name && is_named(&lun.directory, name));
            assert!(leads_to(link, &lun.directory) && !others.iter().any(|other| leads_to(other, &lun.directory)));
        }
        assert!(Lun::new(&serde_json::from_value(json!({"wwids": ["../x"]})).unwrap()).is_err());
    }
}
