//! iSCSI, through the node's `iscsiadm` and `iscsid`. The LUNs of one target share its sessions.

use std::{
    collections::BTreeMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelet_model::{
    Failure, api, items,
    objects::{ObjectKey, Objects, Verb},
};
use serde::{Deserialize, Serialize};

use super::{
    device::{self, APPEARANCE_TIMEOUT, Disk, attribute, names},
    step,
};
use crate::{
    command::{self, Tools},
    files,
};

const RECORD: &str = "iscsi.json";
const SESSIONS: &str = "/sys/class/iscsi_session";
const DEFAULT_PORT: &str = "3260";
// iscsiadm's exit codes.
const NO_SESSION: i32 = 2;
const EXISTS: i32 = 15;
const NO_RECORD: i32 = 21;

/// What the kubelet keeps in `iscsi.json`: all that it takes to disconnect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Target {
    vol_name: String,
    /// Each has a port.
    portals: Vec<String>,
    pub(super) iqn: String,
    lun: String,
    init_iface: String,
    /// `init_iface`, or the volume's own copy of it if it has an initiator's name.
    iface: String,
    initiator_name: String,
}

/// It has no `Debug`, for the CHAP secret's sake.
#[derive(Clone)]
pub(crate) struct Lun {
    pub(super) target: Target,
    /// As the attach/detach controller names it.
    pub(super) volume_name: String,
    pub(super) fs_type: Option<String>,
    chap_discovery: bool,
    chap_session: bool,
    secret_ref: Option<api::SecretReference>,
    /// By the name of the setting of `iscsiadm`.
    secret: BTreeMap<String, String>,
}

pub(super) fn as_persistent(inline: &api::ISCSIVolumeSource, namespace: &str) -> api::ISCSIPersistentVolumeSource {
    let inline = inline.clone();
    let secret = |local: api::LocalObjectReference| api::SecretReference {
        name: Some(local.name),
        namespace: Some(namespace.into()),
    };
    api::ISCSIPersistentVolumeSource {
        chap_auth_discovery: inline.chap_auth_discovery,
        chap_auth_session: inline.chap_auth_session,
        fs_type: inline.fs_type,
        initiator_name: inline.initiator_name,
        iqn: inline.iqn,
        iscsi_interface: inline.iscsi_interface,
        lun: inline.lun,
        portals: inline.portals,
        read_only: inline.read_only,
        secret_ref: inline.secret_ref.map(secret),
        target_portal: inline.target_portal,
    }
}

impl Lun {
    pub(super) fn new(source: &api::ISCSIPersistentVolumeSource, name: &str) -> Result<Self, Failure> {
        let first = with_port(&source.target_portal);
        let mut portals = vec![first.clone()];
        for portal in items(&source.portals).iter().map(|portal| with_port(portal)) {
            if !portals.contains(&portal) {
                portals.push(portal);
            }
        }
        let init_iface =
            source.iscsi_interface.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "default".into());
        step("iscsi.targetPortal", &source.target_portal)?;
        step("iscsi.iqn", &source.iqn)?;
        step("iscsi.iscsiInterface", &init_iface)?;
        let initiator_name = source.initiator_name.clone().unwrap_or_default();
        let iface = if initiator_name.is_empty() { init_iface.clone() } else { format!("{first}:{name}") };
        let (iqn, lun) = (source.iqn.clone(), source.lun.to_string());
        Ok(Self {
            volume_name: format!("{}:{iqn}:{lun}", source.target_portal),
            target: Target { vol_name: name.into(), portals, iqn, lun, init_iface, iface, initiator_name },
            fs_type: source.fs_type.clone(),
            chap_discovery: source.chap_auth_discovery == Some(true),
            chap_session: source.chap_auth_session == Some(true),
            secret_ref: source.secret_ref.clone(),
            secret: BTreeMap::new(),
        })
    }

    /// A reference without a namespace is to the pod's.
    pub(super) async fn read_chap_secret(&mut self, objects: &dyn Objects, namespace: &str) -> Result<(), Failure> {
        let Some(reference) = self.secret_ref.as_ref().filter(|_| self.chap_discovery || self.chap_session) else {
            return Ok(());
        };
        let namespace = reference.namespace.as_deref().filter(|own| !own.is_empty()).unwrap_or(namespace);
        let name = reference.name.as_deref().unwrap_or_default();
        let secret = objects.request(ObjectKey::Secret { namespace, name }, Verb::Get).await?;
        let secret =
            secret.ok_or_else(|| Failure::failed(format_args!("secret {name:?} not found in {namespace:?}")))?;
        for (key, value) in secret["data"].as_object().into_iter().flatten() {
            let value = BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).unwrap_or_default();
            self.secret.insert(key.clone(), String::from_utf8_lossy(&value).into_owned());
        }
        Ok(())
    }

    /// One portal that works is enough. The caller holds the lock of the target's sessions.
    pub(super) fn connect(&self, tools: &Tools, directory: &Path) -> Result<PathBuf, Failure> {
        let target = &self.target;
        let record = serde_json::to_vec(target).map_err(Failure::failed)?;
        keelet_host::fs::write_atomic(&directory.join(RECORD), &record, 0o644).map_err(Failure::failed)?;
        let (mut disks, mut problem) = (Vec::new(), None);
        for portal in &target.portals {
            match self.connect_through(tools, portal) {
                Ok(disk) => disks.push(disk),
                Err(failure) => problem = Some(failure.context(format_args!("portal {portal:?}"))),
            }
        }
        match (device::best(&disks), problem) {
            (Some(device), Some(failure)) => {
                tracing::warn!(%failure, volume = target.vol_name, "an iSCSI volume has fewer paths than portals");
                Ok(device)
            }
            (Some(device), None) => Ok(device),
            (None, problem) => Err(problem.unwrap_or_else(|| Failure::failed("the iSCSI disk has no node in /dev"))),
        }
    }

    fn connect_through(&self, tools: &Tools, portal: &str) -> Result<Disk, Failure> {
        let target = &self.target;
        if target.session(portal).is_none() {
            self.log_in(tools, portal)?;
        }
        let session = target.session(portal).ok_or_else(|| Failure::failed("there is no session after logging in"))?;
        let host = session.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        device::scan(&host, &format!("0 0 {}", target.lun))?;
        let absent = || Failure::failed(format_args!("target {:?} has no LUN {}", target.iqn, target.lun));
        device::wait_for(APPEARANCE_TIMEOUT, || target.disk(&session)).ok_or_else(absent)
    }

    fn log_in(&self, tools: &Tools, portal: &str) -> Result<(), Failure> {
        let Target { iqn, iface, .. } = &self.target;
        self.target.copy_interface(tools)?;
        let discovery = ["-m", "discoverydb", "-t", "sendtargets", "-p", portal, "-I", iface];
        iscsiadm(tools, &discovery, &["-o", "new"], &[EXISTS])?;
        if self.chap_discovery {
            self.set_chap(tools, &discovery, "discovery.sendtargets.auth")?;
        }
        // Without `-o new`, a discovery resets the records of the portal's other targets.
        iscsiadm(tools, &discovery, &["--discover", "-o", "new"], &[])?;
        let node = ["-m", "node", "-p", portal, "-T", iqn, "-I", iface];
        set(tools, &node, "node.startup", "manual")?;
        // This keeps the target's other LUNs off the node. An old `iscsiadm` does not have it.
        let _ = set(tools, &node, "node.session.scan", "manual");
        if self.chap_session {
            self.set_chap(tools, &node, "node.session.auth")?;
        }
        iscsiadm(tools, &node, &["--login"], &[EXISTS]).map(drop)
    }

    fn set_chap(&self, tools: &Tools, record: &[&str], prefix: &str) -> Result<(), Failure> {
        set(tools, record, &format!("{prefix}.authmethod"), "CHAP")?;
        for key in ["username", "password", "username_in", "password_in"].map(|name| format!("{prefix}.{name}")) {
            if let Some(value) = self.secret.get(&key).filter(|value| !value.is_empty()) {
                set(tools, record, &key, value)?;
            }
        }
        Ok(())
    }
}

impl Target {
    pub(super) fn directory(&self) -> PathBuf {
        Path::new(&format!("iface-{}", self.iface)).join(format!("{}{}", self.prefix(), self.lun))
    }

    /// What the names of the directories of all its LUNs begin with.
    fn prefix(&self) -> String {
        format!("{}-{}-lun-", self.portals.first().map_or("", String::as_str), self.iqn)
    }

    /// From the directory's name alone, which has one portal.
    pub(super) fn named_by(directory: &Path) -> Option<Self> {
        let (name, lun) = directory.file_name()?.to_str()?.rsplit_once("-lun-")?;
        let (portal, iqn) = name.split_at(["-iqn.", "-eui.", "-naa."].iter().find_map(|kind| name.find(kind))?);
        let iface = directory.parent()?.file_name()?.to_str()?.strip_prefix("iface-")?.to_owned();
        Some(Self {
            portals: vec![portal.into()],
            iqn: iqn.get(1..)?.into(),
            lun: lun.into(),
            iface,
            ..Self::default()
        })
    }

    /// Whether this is the volume that the Node lists under the name.
    pub(super) fn is_named(&self, volume_name: &str) -> bool {
        let portal = volume_name.strip_suffix(&format!(":{}:{}", self.iqn, self.lun));
        portal.is_some_and(|portal| self.portals.first() == Some(&with_port(portal)))
    }

    /// Removes the LUN's disks, and logs out unless another LUN needs the sessions. Nothing is mounted at `directory`,
    /// and the caller holds the lock of the sessions. `siblings` are the directories that other LUNs could be in.
    pub(super) fn disconnect(self, tools: &Tools, directory: &Path, siblings: &[PathBuf]) -> Result<(), Failure> {
        let record = directory.join(RECORD);
        let recorded = fs::read(&record).ok().and_then(|text| serde_json::from_slice::<Self>(&text).ok());
        let target = recorded.filter(|recorded| directory.ends_with(recorded.directory())).unwrap_or(self);
        let sessions = target.portals.iter().filter_map(|portal| target.session(portal));
        device::remove(tools, &sessions.filter_map(|session| target.disk(&session)).collect::<Vec<_>>())?;

        let interface = format!("iface-{}", target.iface);
        let is_other_lun =
            |place: &Path, name: &str| name.contains(&format!("-{}-lun-", target.iqn)) && place.join(name) != directory;
        let mut places = siblings.iter().map(|place| place.join(&interface));
        if !places.any(|place| names(&place).iter().any(|name| is_other_lun(&place, name))) {
            target.log_out(tools)?;
        }
        files::remove_file(&record)
    }

    fn log_out(&self, tools: &Tools) -> Result<(), Failure> {
        for portal in &self.portals {
            let node = ["-m", "node", "-p", portal, "-T", &self.iqn, "-I", &self.iface];
            if self.session(portal).is_some() {
                iscsiadm(tools, &node, &["--logout"], &[NO_SESSION, NO_RECORD])?;
            }
            // A node that has no `iscsiadm` has connected nothing, and must still be able to end the pod.
            let _ = iscsiadm(tools, &node, &["-o", "delete"], &[]);
        }
        if !self.initiator_name.is_empty() {
            let _ = iscsiadm(tools, &["-m", "iface", "-I", &self.iface], &["-o", "delete"], &[]);
        }
        Ok(())
    }

    /// An initiator's name belongs to an interface, so a volume that has one gets an interface of its own.
    fn copy_interface(&self, tools: &Tools) -> Result<(), Failure> {
        let own = ["-m", "iface", "-I", &self.iface];
        if self.initiator_name.is_empty() || self.portals.iter().any(|portal| self.session(portal).is_some()) {
            return Ok(());
        }
        let original = iscsiadm(tools, &["-m", "iface", "-I", &self.init_iface], &["-o", "show"], &[])?;
        iscsiadm(tools, &own, &["-o", "new"], &[EXISTS])?;
        for (name, value) in original.lines().filter_map(|line| line.split_once(" = ")) {
            if name.starts_with("iface.") && name != "iface.iscsi_ifacename" && !matches!(value, "<empty>" | "0") {
                set(tools, &own, name, value)?;
            }
        }
        set(tools, &own, "iface.initiatorname", &self.initiator_name)
    }

    /// The directory in sysfs of the session through this portal, which lies in its SCSI host's.
    fn session(&self, portal: &str) -> Option<PathBuf> {
        let (host, port) = portal.rsplit_once(':')?;
        let host = host.trim_matches(['[', ']']);
        let is_host =
            |address: &str| address == host || host.parse::<IpAddr>().is_ok_and(|ip| address.parse() == Ok(ip));
        let is_it = |name: &String| {
            let session = Path::new(SESSIONS).join(name);
            let connection =
                Path::new("/sys/class/iscsi_connection").join(name.replace("session", "connection") + ":0");
            attribute(&session.join("targetname")) == self.iqn
                && attribute(&session.join("ifacename")) == self.iface
                && attribute(&connection.join("persistent_port")) == port
                && is_host(&attribute(&connection.join("persistent_address")))
        };
        Path::new(SESSIONS).join(names(Path::new(SESSIONS)).into_iter().find(is_it)?).join("device").canonicalize().ok()
    }

    fn disk(&self, session: &Path) -> Option<Disk> {
        let target = names(session).into_iter().find(|name| name.starts_with("target"))?;
        let address = format!("{}:{}", target.strip_prefix("target")?, self.lun);
        names(&session.join(target).join(address).join("block")).pop()
    }
}

fn with_port(portal: &str) -> String {
    if portal.contains(':') && !portal.ends_with(']') { portal.into() } else { format!("{portal}:{DEFAULT_PORT}") }
}

fn set(tools: &Tools, record: &[&str], name: &str, value: &str) -> Result<(), Failure> {
    iscsiadm(tools, record, &["-o", "update", "-n", name, "-v", value], &[]).map(drop)
}

/// Returns what it has printed.
fn iscsiadm(tools: &Tools, record: &[&str], action: &[&str], harmless: &[i32]) -> Result<String, Failure> {
    let mut command = tools.command("iscsiadm");
    let output = command::output(command.args(record).args(action))?;
    if !output.status.code().is_some_and(|code| harmless.contains(&code)) {
        command::check(&command, &output)?;
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn lun(mut source: Value) -> Result<Lun, Failure> {
        source["lun"] = 3.into();
        Lun::new(&serde_json::from_value(source).unwrap(), "pv")
    }

    #[test]
    fn a_lun_has_the_kubelets_names_and_is_known_again_by_its_directory() {
        let iqn = "iqn.2003-01.org.example:disk-lun-1";
        for (source, directory, name) in [
            (json!({"targetPortal": "my-san", "iqn": iqn}), "iface-default/my-san:3260", "my-san"),
            (
                json!({"targetPortal": "[fd00::1]:860", "iqn": iqn, "initiatorName": "iqn.2003-01.org.example:me"}),
                "iface-[fd00::1]:860:pv/[fd00::1]:860",
                "[fd00::1]:860",
            ),
        ] {
            let Lun { target, volume_name, .. } = lun(source).unwrap();
            assert_eq!(target.directory(), Path::new(&format!("{directory}-{iqn}-lun-3")));
            assert_eq!(volume_name, format!("{name}:{iqn}:3"));
            let again = Target::named_by(&target.directory()).unwrap();
            assert!(again.directory() == target.directory() && again.is_named(&volume_name));
            assert!(!again.is_named(&format!("{name}:{iqn}:30")));
        }
        assert!(lun(json!({"targetPortal": "../..", "iqn": iqn})).is_err());
    }
}
