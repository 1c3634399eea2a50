//! The claims that may be prepared, and their form in `dra_manager_state`.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{Failure, PodUid, items};
use serde::{Deserialize, Serialize};

pub(crate) type Claims = BTreeMap<ClaimName, Claim>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClaimName {
    pub(super) namespace: String,
    pub(super) name: String,
}

#[derive(Debug, Default)]
pub(crate) struct Claim {
    pub(super) uid: String,
    pub(super) pods: BTreeSet<PodUid>,
    pub(super) drivers: BTreeMap<String, DriverState>,
    /// The pods for which it is known to be prepared. This is not saved: a reboot undoes what drivers did.
    pub(super) ready_for: BTreeSet<PodUid>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct DriverState {
    pub(super) devices: Option<Vec<Device>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Device {
    pub(super) pool_name: String,
    pub(super) device_name: String,
    /// Tells apart the shares of a device that several claims have.
    #[serde(rename = "ShareID", default, skip_serializing_if = "Option::is_none")]
    pub(super) share_id: Option<String>,
    /// None stands for all.
    pub(super) request_names: Option<Vec<String>>,
    #[serde(rename = "CDIDeviceIDs")]
    pub(super) cdi_ids: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    /// JSON, as a string.
    data: String,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    kind: String,
    api_version: String,
    #[serde(rename = "ClaimInfoStateList")]
    entries: Option<Vec<Entry>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "ClaimUID")]
    uid: String,
    claim_name: String,
    namespace: String,
    #[serde(rename = "PodUIDs")]
    pods: Option<BTreeMap<PodUid, Empty>>,
    driver_state: Option<BTreeMap<String, DriverState>>,
}

#[derive(Serialize, Deserialize)]
struct Empty {}

impl Claim {
    pub(super) fn devices(&self) -> impl Iterator<Item = (&String, &Device)> {
        self.drivers.iter().flat_map(|(driver, state)| items(&state.devices).iter().map(move |device| (driver, device)))
    }

    /// Those of one request, or of all if `request` is empty.
    pub(super) fn devices_for<'a>(&'a self, request: &'a str) -> impl Iterator<Item = (&'a String, &'a Device)> {
        self.devices().filter(move |(_, device)| {
            let names = items(&device.request_names);
            // A subrequest is named `request/subrequest`.
            request.is_empty() || names.is_empty() || names.iter().any(|name| name.split('/').next() == Some(request))
        })
    }

    /// The CDI ids of [`Self::devices_for`].
    pub(super) fn cdi_ids<'a>(&'a self, request: &'a str) -> impl Iterator<Item = &'a String> {
        self.devices_for(request).flat_map(|(_, device)| items(&device.cdi_ids))
    }

    /// Whether every driver has answered a call to prepare it for this pod, in this boot or an earlier one.
    pub(super) fn was_prepared_for(&self, pod: &PodUid) -> bool {
        self.pods.contains(pod) && self.drivers.values().all(|state| state.devices.is_some())
    }
}

pub(super) fn encode(claims: &Claims) -> serde_json::Result<Vec<u8>> {
    let entries = claims.iter().map(|(name, claim)| Entry {
        uid: claim.uid.clone(),
        claim_name: name.name.clone(),
        namespace: name.namespace.clone(),
        pods: Some(claim.pods.iter().map(|pod| (pod.clone(), Empty {})).collect()),
        driver_state: Some(claim.drivers.clone()),
    });
    let data = serde_json::to_string(&Data {
        kind: "DRACheckpoint".into(),
        api_version: "checkpoint.dra.kubelet.k8s.io/v1".into(),
        entries: Some(entries.collect()),
    })?;
    serde_json::to_vec(&File { checksum: checksum(&data), data })
}

pub(crate) fn decode(content: &[u8]) -> Result<Claims, Failure> {
    let file: File = serde_json::from_slice(content).map_err(Failure::failed)?;
    if checksum(&file.data) != file.checksum {
        return Err(Failure::failed("the checksum does not match"));
    }
    let data: Data =
        serde_json::from_slice(file.data.as_bytes()).map_err(|error| Failure::failed(error).context("Data"))?;
    let claims = data.entries.into_iter().flatten().map(|entry| {
        let claim = Claim {
            uid: entry.uid,
            pods: entry.pods.unwrap_or_default().into_keys().collect(),
            drivers: entry.driver_state.unwrap_or_default(),
            ready_for: BTreeSet::new(),
        };
        (ClaimName { namespace: entry.namespace, name: entry.claim_name }, claim)
    });
    Ok(claims.collect())
}

fn checksum(data: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(data.as_bytes());
    crc.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM_A_KUBELET: &str = concat!(
        r#"{"Data":"{\"kind\":\"DRACheckpoint\",\"apiVersion\":\"checkpoint.dra.kubelet.k8s.io/v1\","#,
        r#"\"ClaimInfoStateList\":[{\"ClaimUID\":\"067798be-454e-4be4-9047-1aa06aea63f7\",\"ClaimName\":\"example\","#,
        r#"\"Namespace\":\"default\",\"PodUIDs\":{\"139cdb46-f989-4f17-9561-ca10cfb509a6\":{}},"#,
        r#"\"DriverState\":{\"test-driver.cdi.k8s.io\":{\"Devices\":[{\"PoolName\":\"worker-1\","#,
        r#"\"DeviceName\":\"dev-1\",\"RequestNames\":[\"test request\"],"#,
        r#"\"CDIDeviceIDs\":[\"example.com/example=cdi-example\"]}]}}}]}","Checksum":1656016162}"#
    );

    #[test]
    fn a_kubelets_checkpoint_is_read_and_written_byte_for_byte() {
        let claims = decode(FROM_A_KUBELET.as_bytes()).unwrap();
        assert_eq!(encode(&claims).unwrap(), FROM_A_KUBELET.as_bytes());
        let claim = claims.values().next().unwrap();
        assert_eq!(["", "test request", "other"].map(|request| claim.cdi_ids(request).count()), [1, 1, 0]);
    }

    #[test]
    fn damage_anywhere_is_noticed() {
        for at in 0..FROM_A_KUBELET.len() {
            let mut content = FROM_A_KUBELET.as_bytes().to_vec();
            content[at] ^= 1;
            assert!(decode(&content).is_err() && decode(&content[..at]).is_err(), "at byte {at}");
        }
    }
}
