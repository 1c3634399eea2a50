//! The format of `kubelet_internal_checkpoint`.

use std::{collections::BTreeMap, fmt::Display};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelet_model::{
    Failure, PodUid,
    device::{DeviceLedger, Holder, Holding},
    hash::{self, fnv1a},
    launch::{GrantedDevice, GrantedMount, Grants},
};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::proto::device as wire;

const NO_NUMA_NODE: i64 = -1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    data: Data,
    checksum: u32,
}

/// Go's nil is `None`: the checksum tells it from empty.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
    registered_devices: Option<IdsBy<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod: PodUid,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    devices: Option<IdsBy<i64>>,
    /// The plugin's answer as protobuf, in base 64.
    alloc_resp: Option<String>,
}

type IdsBy<K> = BTreeMap<K, Option<Vec<String>>>;

pub(super) fn encode(ledger: &DeviceLedger) -> Result<Vec<u8>, Failure> {
    let entries = ledger.holdings.iter().filter_map(|(holder, holding)| {
        let mut devices = IdsBy::new();
        for (id, nodes) in &holding.devices {
            for node in nodes.iter().map(|node| i64::from(*node)).chain(nodes.is_empty().then_some(NO_NUMA_NODE)) {
                devices.entry(node).or_default().get_or_insert_default().push(id.clone());
            }
        }
        Some(Entry {
            pod: holder.pod.clone(),
            container_name: holder.container.clone(),
            resource_name: holder.resource.clone(),
            devices: Some(devices),
            alloc_resp: Some(STANDARD.encode(answer(holding.grants.clone()?).encode_to_vec())),
        })
    });
    let registered = ledger.registered.iter().map(|(name, ids)| (name.clone(), Some(ids.iter().cloned().collect())));
    let data = Data { pod_device_entries: Some(entries.collect()), registered_devices: Some(registered.collect()) };
    serde_json::to_vec(&File { checksum: data.checksum()?, data }).map_err(Failure::failed)
}

pub(super) fn decode(content: &[u8]) -> Result<DeviceLedger, Failure> {
    let File { data, checksum } = serde_json::from_slice(content).map_err(Failure::failed)?;
    if data.checksum()? != checksum {
        return Err(Failure::failed("the checksum does not match"));
    }
    let mut ledger = DeviceLedger::default();
    for entry in data.pod_device_entries.into_iter().flatten() {
        let answer = wire::ContainerAllocateResponse::decode(entry.answer()?.unwrap_or_default().as_slice());
        let grants = answer.map_err(|error| Failure::failed(error).context("AllocResp"))?.into();
        let mut holding = Holding { grants: Some(grants), ..Holding::default() };
        for (node, ids) in entry.devices.into_iter().flatten() {
            for id in ids.into_iter().flatten() {
                holding.devices.entry(id).or_default().extend(u32::try_from(node).ok());
            }
        }
        let holder = Holder { pod: entry.pod, container: entry.container_name, resource: entry.resource_name };
        ledger.holdings.insert(holder, holding);
    }
    for (resource, ids) in data.registered_devices.into_iter().flatten() {
        ledger.registered.insert(resource, ids.into_iter().flatten().collect());
    }
    Ok(ledger)
}

impl Data {
    /// The kubelet hashes a dump of its Go value, type names included.
    fn checksum(&self) -> Result<u32, Failure> {
        let dump_all = |entries: &Vec<Entry>| entries.iter().map(Entry::dump).collect::<Result<Vec<_>, _>>();
        let dump = format!(
            "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
             RegisteredDevices:(map[string][]string){}}}",
            dump_list(self.pod_device_entries.as_ref().map(dump_all).transpose()?.as_deref()),
            dump_map(self.registered_devices.as_ref()),
        );
        Ok(fnv1a(dump.as_bytes()))
    }
}

impl Entry {
    fn answer(&self) -> Result<Option<Vec<u8>>, Failure> {
        self.alloc_resp
            .as_ref()
            .map(|text| STANDARD.decode(text))
            .transpose()
            .map_err(|error| Failure::failed(error).context("AllocResp"))
    }

    fn dump(&self) -> Result<String, Failure> {
        Ok(format!(
            "{{PodUID:(string){} ContainerName:(string){} ResourceName:(string){} \
             DeviceIDs:(checkpoint.DevicesPerNUMA){} AllocResp:([]uint8){}}}",
            self.pod,
            self.container_name,
            self.resource_name,
            dump_map(self.devices.as_ref()),
            dump_list(self.answer()?.as_deref()),
        ))
    }
}

fn dump_list<T: Display>(list: Option<&[T]>) -> String {
    list.map_or("<nil>".into(), hash::dump_list)
}

fn dump_map<K: Display>(map: Option<&IdsBy<K>>) -> String {
    map.map_or("<nil>".into(), |map| hash::dump_map(map, |ids| dump_list(ids.as_deref())))
}

impl From<wire::ContainerAllocateResponse> for Grants {
    fn from(answer: wire::ContainerAllocateResponse) -> Self {
        let mount = |wire::Mount { container_path, host_path, read_only }| GrantedMount {
            host_path,
            container_path,
            read_only,
        };
        let device = |wire::DeviceSpec { container_path, host_path, permissions }| GrantedDevice {
            host_path,
            container_path,
            permissions,
        };
        Self {
            env: answer.envs.into_iter().collect(),
            annotations: answer.annotations,
            mounts: answer.mounts.into_iter().map(mount).collect(),
            devices: answer.devices.into_iter().map(device).collect(),
            cdi_devices: answer.cdi_devices.into_iter().map(|device| device.name).collect(),
            ..Self::default()
        }
    }
}

fn answer(grants: Grants) -> wire::ContainerAllocateResponse {
    let mount =
        |GrantedMount { host_path, container_path, read_only }| wire::Mount { container_path, host_path, read_only };
    let device = |GrantedDevice { host_path, container_path, permissions }| wire::DeviceSpec {
        container_path,
        host_path,
        permissions,
    };
    wire::ContainerAllocateResponse {
        envs: grants.env.into_iter().collect(),
        annotations: grants.annotations,
        mounts: grants.mounts.into_iter().map(mount).collect(),
        devices: grants.devices.into_iter().map(device).collect(),
        cdi_devices: grants.cdi_devices.into_iter().map(|name| wire::CdiDevice { name }).collect(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    const FROM_A_KUBELET: &str = concat!(
        r#"{"Data":{"PodDeviceEntries":[{"PodUID":"bf52b2cd-b611-4e79-86b1-280b283185c3","ContainerName":"check","#,
        r#""ResourceName":"nvidia.com/gpu","DeviceIDs":{"-1":["tegra"]},"#,
        r#""AllocResp":"Ch8KFk5WSURJQV9WSVNJQkxFX0RFVklDRVMSBXRlZ3Jh"}],"#,
        r#""RegisteredDevices":{"nvidia.com/gpu":["tegra"]}},"Checksum":3660592824}"#
    );

    #[test]
    fn a_kubelets_checkpoint_is_read_and_written_byte_for_byte() {
        let ledger = decode(FROM_A_KUBELET.as_bytes()).unwrap();
        let holding = ledger.holdings.values().next().unwrap();
        assert_eq!(holding.grants.as_ref().unwrap().env, [("NVIDIA_VISIBLE_DEVICES".into(), "tegra".into())]);
        assert!(holding.devices["tegra"].is_empty());
        assert_eq!(encode(&ledger).unwrap(), FROM_A_KUBELET.as_bytes());
        assert_eq!(
            decode(FROM_A_KUBELET.replace("check", "other").as_bytes()),
            Err(Failure::failed("the checksum does not match"))
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_ledger_comes_back_as_it_was(
            devices in collection::btree_map(".{0,6}", collection::btree_set(0..12u32, 0..3), 0..4),
            cdi_devices in collection::vec(".{0,6}", 0..3),
        ) {
            let holder = Holder { pod: PodUid::new("p").unwrap(), container: "c".into(), resource: "a.b/c".into() };
            let grants = Some(Grants { cdi_devices, ..Grants::default() });
            let ledger = DeviceLedger {
                registered: [("a.b/c".into(), devices.keys().cloned().collect())].into(),
                holdings: [(holder, Holding { devices, grants })].into(),
            };
            prop_assert_eq!(decode(&encode(&ledger).unwrap()), Ok(ledger));
        }
    }
}
