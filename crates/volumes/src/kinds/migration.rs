//! CSI migration: the in-tree cloud kinds, as the CSI volumes that stand for them.
//!
//! A handle must come out just as the attach-detach controller computes it, since it is hashed into the name of the
//! VolumeAttachment. A name must be the kubelet's, since it is part of the volume's path.

use std::collections::BTreeMap;

use keelet_model::{Compact, Failure, VolumeSpec, api, items, meta::ObjectMeta};

const ZONE: &str = "topology.kubernetes.io/zone";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
const BETA_REGION: &str = "failure-domain.beta.kubernetes.io/region";

const READ_WRITE_ONCE: &str = "ReadWriteOnce";
const READ_WRITE_MANY: &str = "ReadWriteMany";
const READ_ONLY_MANY: &str = "ReadOnlyMany";

/// An in-tree volume that is written out in a pod's spec.
pub(super) struct Inline {
    /// A PersistentVolume that exists nowhere else. Its name may hold slashes.
    pub(super) volume: api::PersistentVolume,
    pub(super) read_only: bool,
}

/// The same volume with a `csi` source. `None` if it is not of a kind that is migrated.
pub(super) fn persistent(volume: &api::PersistentVolume) -> Result<Option<api::PersistentVolume>, Failure> {
    let Some(old) = &volume.spec else { return Ok(None) };
    let mut spec = api::PersistentVolumeSpec {
        access_modes: old.access_modes.clone(),
        capacity: old.capacity.clone(),
        mount_options: old.mount_options.clone(),
        node_affinity: old.node_affinity.clone(),
        volume_mode: old.volume_mode.clone(),
        ..Default::default()
    };
    let csi = if let Some(source) = &old.aws_elastic_block_store {
        rename_topology_keys(&mut spec, "topology.ebs.csi.aws.com/zone", REGION);
        ebs(source)?
    } else if let Some(source) = &old.gce_persistent_disk {
        rename_topology_keys(&mut spec, "topology.gke.io/zone", REGION);
        spec.access_modes = Some(vec![gce_access_mode(items(&old.access_modes)).to_owned()]);
        gce(source, &volume.metadata)?
    } else if let Some(source) = &old.azure_disk {
        azure_disk(source)?
    } else if let Some(source) = &old.azure_file {
        let claim_namespace = old.claim_ref.as_ref().and_then(|claim| claim.namespace.as_ref());
        azure_file(source, &volume.metadata, claim_namespace)?
    } else if let Some(source) = &old.cinder {
        rename_topology_keys(&mut spec, "topology.cinder.csi.openstack.org/zone", REGION);
        csi_source("cinder.csi.openstack.org", &source.volume_id, &source.fs_type, [])
    } else if let Some(source) = &old.vsphere_volume {
        rename_topology_keys(&mut spec, "topology.csi.vmware.com/zone", "topology.csi.vmware.com/region");
        let policy = source.storage_policy_name.clone().filter(|name| !name.is_empty());
        let attributes = policy.map(|name| ("storagepolicyname", name));
        csi_source("csi.vsphere.vmware.com", &source.volume_path, &source.fs_type, attributes)
    } else if let Some(source) = &old.portworx_volume {
        portworx(source, &volume.metadata)
    } else {
        return Ok(None);
    };
    spec.csi = Some(csi);
    Ok(Some(api::PersistentVolume { metadata: volume.metadata.clone(), spec: Some(spec), status: None }))
}

/// `None` if the volume is not of a kind that is migrated. `namespace` is the pod's.
pub(super) fn inline(volume: &VolumeSpec, namespace: &str) -> Result<Option<Inline>, Failure> {
    let mut spec = api::PersistentVolumeSpec::default();
    let read_only = if let Some(source) = &volume.aws_elastic_block_store {
        spec.aws_elastic_block_store = Some(source.unpack());
        source.read_only
    } else if let Some(source) = &volume.gce_persistent_disk {
        spec.gce_persistent_disk = Some(source.unpack());
        source.read_only
    } else if let Some(source) = &volume.azure_disk {
        spec.azure_disk = Some(source.unpack());
        source.read_only
    } else if let Some(source) = &volume.azure_file {
        spec.azure_file = Some(api::AzureFilePersistentVolumeSource {
            secret_name: source.secret_name.clone(),
            secret_namespace: Some(namespace.to_owned()),
            share_name: source.share_name.clone(),
            read_only: None,
        });
        source.read_only
    } else if let Some(source) = &volume.cinder {
        spec.cinder = Some(api::CinderPersistentVolumeSource {
            volume_id: source.volume_id.clone(),
            fs_type: source.fs_type.clone(),
            ..Default::default()
        });
        source.read_only
    } else if let Some(source) = &volume.vsphere_volume {
        spec.vsphere_volume = Some(source.unpack());
        None
    } else if let Some(source) = &volume.portworx_volume {
        spec.portworx_volume = Some(source.unpack());
        source.read_only
    } else {
        return Ok(None);
    };
    let read_only = read_only == Some(true);
    let access_mode = if volume.azure_file.is_some() {
        READ_WRITE_MANY
    } else if read_only && (volume.gce_persistent_disk.is_some() || volume.portworx_volume.is_some()) {
        READ_ONLY_MANY
    } else {
        READ_WRITE_ONCE
    };
    spec.access_modes = Some(vec![access_mode.to_owned()]);

    let metadata = ObjectMeta { name: Some(volume.name.clone()), ..ObjectMeta::default() };
    let migrated = persistent(&api::PersistentVolume { metadata, spec: Some(spec), status: None })?;
    Ok(migrated.map(|mut migrated| {
        migrated.metadata.name = migrated.spec.as_ref().and_then(|spec| Some(inline_name(volume, spec.csi.as_ref()?)));
        Inline { volume: migrated, read_only }
    }))
}

fn inline_name(volume: &VolumeSpec, csi: &api::CSIPersistentVolumeSource) -> String {
    if volume.azure_disk.is_some() || volume.azure_file.is_some() {
        return csi.volume_handle.clone();
    }
    let disk = volume.gce_persistent_disk.as_ref().map_or(&csi.volume_handle, |source| &source.pd_name);
    format!("{}-{disk}", csi.driver)
}

fn csi_source(
    driver: &str,
    handle: &str,
    fs_type: &Option<String>,
    attributes: impl IntoIterator<Item = (&'static str, String)>,
) -> api::CSIPersistentVolumeSource {
    api::CSIPersistentVolumeSource {
        driver: driver.to_owned(),
        volume_handle: handle.to_owned(),
        fs_type: fs_type.clone(),
        volume_attributes: Some(attributes.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()),
        ..Default::default()
    }
}

/// A node need not have the labels that the volume was made with, but it has those of the driver.
fn rename_topology_keys(spec: &mut api::PersistentVolumeSpec, zone: &str, region: &str) {
    let Some(required) = spec.node_affinity.as_mut().and_then(|affinity| affinity.required.as_mut()) else { return };
    for term in &mut required.node_selector_terms {
        for expression in term.match_expressions.iter_mut().flatten() {
            match expression.key.as_str() {
                ZONE | BETA_ZONE => zone.clone_into(&mut expression.key),
                REGION | BETA_REGION => region.clone_into(&mut expression.key),
                _ => {}
            }
        }
    }
}

fn entry<'a>(map: &'a Option<BTreeMap<String, String>>, key: &str) -> Option<&'a String> {
    map.as_ref()?.get(key)
}

/// The id is `vol-…`, or that as the path of `aws://ZONE/`, where the zone may be empty.
fn ebs(source: &api::AWSElasticBlockStoreVolumeSource) -> Result<api::CSIPersistentVolumeSource, Failure> {
    let mut id = source.volume_id.as_str();
    if let Some(zone_and_id) = id.strip_prefix("aws://") {
        id = zone_and_id.split_once('/').unwrap_or_default().1.trim_matches('/');
        if !id.starts_with("vol-") || id.contains('/') {
            let given = &source.volume_id;
            return Err(Failure::failed(format_args!(
                "awsElasticBlockStore.volumeID: {given:?} is not of the form aws://ZONE/vol-ID"
            )));
        }
    }
    let partition = source.partition.unwrap_or_default().to_string();
    Ok(csi_source("ebs.csi.aws.com", id, &source.fs_type, [("partition", partition)]))
}

/// The driver fills in what is `UNSPECIFIED`. A disk in several zones, which its label joins with `__`, is regional.
fn gce(
    source: &api::GCEPersistentDiskVolumeSource,
    metadata: &ObjectMeta,
) -> Result<api::CSIPersistentVolumeSource, Failure> {
    let zones = [BETA_ZONE, ZONE].iter().filter_map(|key| entry(&metadata.labels, key)).find(|zones| !zones.is_empty());
    let place = match zones {
        None => "zones/UNSPECIFIED".to_owned(),
        Some(zone) if !zone.contains("__") => format!("zones/{zone}"),
        Some(zones) => {
            let fault = format!("gcePersistentDisk: the zones {zones:?} in the volume's label are not of one region");
            format!("regions/{}", gce_region(zones).ok_or_else(|| Failure::failed(fault))?)
        }
    };
    let handle = format!("projects/UNSPECIFIED/{place}/disks/{}", source.pd_name);
    let partition = source.partition.filter(|number| *number != 0).map(|number| number.to_string()).unwrap_or_default();
    Ok(csi_source("pd.csi.storage.gke.io", &handle, &source.fs_type, [("partition", partition)]))
}

/// `us-central1` for `us-central1-a__us-central1-b`.
fn gce_region(zones: &str) -> Option<&str> {
    let mut regions = zones.split("__").map(|zone| zone.rsplit_once('-').map(|(region, _)| region));
    let first = regions.next()??;
    let is_valid = first.matches('-').count() == 1 && regions.all(|region| region == Some(first));
    is_valid.then_some(first)
}

/// The in-tree driver took any modes and attached a disk to one writer. The CSI driver refuses what it cannot do.
fn gce_access_mode(modes: &[String]) -> &'static str {
    let has = |wanted: &str| modes.iter().any(|mode| mode == wanted);
    if has(READ_ONLY_MANY) && !has(READ_WRITE_ONCE) && !has(READ_WRITE_MANY) { READ_ONLY_MANY } else { READ_WRITE_ONCE }
}

fn azure_disk(source: &api::AzureDiskVolumeSource) -> Result<api::CSIPersistentVolumeSource, Failure> {
    const MANAGED: &str = "Managed";
    if let Some(kind) = source.kind.as_ref().filter(|kind| !kind.eq_ignore_ascii_case(MANAGED)) {
        return Err(Failure::failed(format_args!("azureDisk.kind: the CSI driver takes only {MANAGED}, not {kind:?}")));
    }
    let mut attributes = vec![("kind", MANAGED.to_owned())];
    attributes.extend(source.caching_mode.clone().map(|mode| ("cachingmode", mode)));
    attributes.extend(source.fs_type.clone().map(|fs_type| ("fstype", fs_type)));
    Ok(csi_source("disk.csi.azure.com", &source.disk_uri, &source.fs_type, attributes))
}

fn azure_file(
    source: &api::AzureFilePersistentVolumeSource,
    metadata: &ObjectMeta,
    claim_namespace: Option<&String>,
) -> Result<api::CSIPersistentVolumeSource, Failure> {
    let namespace = source.secret_namespace.as_ref().or(claim_namespace).filter(|namespace| !namespace.is_empty());
    let namespace = namespace.ok_or_else(|| Failure::failed("azureFile.secretNamespace: must not be empty"))?;
    let group = entry(&metadata.annotations, "kubernetes.io/azure-file-resource-group").map_or("", String::as_str);
    let account = storage_account(&source.secret_name).unwrap_or(&source.secret_name);
    let name = metadata.name.as_deref().unwrap_or_default();
    let handle = format!("{group}#{account}#{}#{name}#{namespace}", source.share_name);
    let secret = api::SecretReference { name: Some(source.secret_name.clone()), namespace: Some(namespace.clone()) };
    Ok(api::CSIPersistentVolumeSource {
        node_stage_secret_ref: Some(secret),
        ..csi_source("file.csi.azure.com", &handle, &None, [("sharename", source.share_name.clone())])
    })
}

/// The in-tree provisioner named each secret after its account.
fn storage_account(secret: &str) -> Option<&str> {
    let (account, _) = secret.split_once("azure-storage-account-")?.1.rsplit_once("-secret")?;
    (!account.is_empty()).then_some(account)
}

fn portworx(source: &api::PortworxVolumeSource, metadata: &ObjectMeta) -> api::CSIPersistentVolumeSource {
    let name = entry(&metadata.annotations, "openstorage.io/auth-secret-name");
    let namespace = entry(&metadata.annotations, "openstorage.io/auth-secret-namespace");
    let secret = name
        .zip(namespace)
        .map(|(name, namespace)| api::SecretReference { name: Some(name.clone()), namespace: Some(namespace.clone()) });
    api::CSIPersistentVolumeSource {
        node_stage_secret_ref: secret.clone(),
        node_publish_secret_ref: secret.clone(),
        node_expand_secret_ref: secret,
        ..csi_source("pxd.portworx.com", &source.volume_id, &source.fs_type, [])
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;
    use crate::tests::decode;

    fn migrate(mut metadata: Value, spec: Value) -> Result<Value, Failure> {
        metadata["name"] = "pv".into();
        let migrated = persistent(&decode(&json!({"metadata": metadata, "spec": spec})))?;
        Ok(json!(migrated.unwrap().spec))
    }

    fn handle(metadata: Value, spec: Value) -> Result<String, Failure> {
        Ok(migrate(metadata, spec)?["csi"]["volumeHandle"].as_str().unwrap().to_owned())
    }

    #[test]
    fn an_ebs_id_may_be_bare_or_a_url() {
        let of = |id: &str| handle(json!({}), json!({"awsElasticBlockStore": {"volumeID": id}}));
        for id in ["vol-1", "aws://us-east-1a/vol-1", "aws:///vol-1", "aws://zone/vol-1/"] {
            assert_eq!(of(id).unwrap(), "vol-1", "{id}");
        }
        for id in ["aws://vol-1", "aws://zone/disk-1", "aws://zone/vol-1/more"] {
            assert!(of(id).unwrap_err().message.starts_with("awsElasticBlockStore.volumeID"), "{id}");
        }
    }

    #[test]
    fn a_gce_disk_is_zonal_or_regional_by_its_label() {
        let of = |labels: Value| handle(json!({"labels": labels}), json!({"gcePersistentDisk": {"pdName": "d"}}));
        for (labels, place) in [
            (json!({}), "zones/UNSPECIFIED"),
            (json!({ZONE: "us-east1-b"}), "zones/us-east1-b"),
            (json!({ZONE: "us-east1-b", BETA_ZONE: "us-east1-c"}), "zones/us-east1-c"),
            (json!({ZONE: "us-east1-b__us-east1-c"}), "regions/us-east1"),
        ] {
            assert_eq!(of(labels).unwrap(), format!("projects/UNSPECIFIED/{place}/disks/d"));
        }
        assert!(of(json!({ZONE: "us-east1-b__us-west1-b"})).is_err());
        let modes = |modes: &[&str]| gce_access_mode(&modes.iter().map(|mode| (*mode).into()).collect::<Vec<_>>());
        assert_eq!(modes(&[READ_ONLY_MANY]), READ_ONLY_MANY);
        assert_eq!(modes(&[READ_ONLY_MANY, READ_WRITE_MANY]), READ_WRITE_ONCE);
    }

    #[test]
    fn an_azure_share_has_its_secret_in_the_claims_namespace_unless_it_names_another() {
        let metadata = json!({"annotations": {"kubernetes.io/azure-file-resource-group": "group"}});
        let share = json!({"secretName": "azure-storage-account-acct-secret", "shareName": "s"});
        let spec = migrate(metadata, json!({"azureFile": share, "claimRef": {"namespace": "team"}})).unwrap();
        assert_eq!(spec["csi"]["volumeHandle"], "group#acct#s#pv#team");
        assert_eq!(spec["csi"]["nodeStageSecretRef"]["namespace"], "team");
        let share = json!({"secretName": "key", "secretNamespace": "infra", "shareName": "s"});
        assert_eq!(handle(json!({}), json!({"azureFile": share})).unwrap(), "#key#s#pv#infra");
    }

    #[test]
    fn an_unmanaged_azure_disk_is_refused() {
        let disk = json!({"azureDisk": {"diskName": "d", "diskURI": "https://a/vhds/d", "kind": "Shared"}});
        assert!(handle(json!({}), disk).unwrap_err().message.starts_with("azureDisk.kind"));
    }

    #[test]
    fn node_affinity_moves_to_the_drivers_labels() {
        let on = |keys: [&str; 3]| {
            let expressions = keys.map(|key| json!({"key": key, "operator": "In", "values": ["a"]}));
            json!({"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}})
        };
        let spec = json!({"cinder": {"volumeID": "v"}, "nodeAffinity": on([BETA_ZONE, BETA_REGION, "rack"])});
        let expected = on(["topology.cinder.csi.openstack.org/zone", REGION, "rack"]);
        assert_eq!(migrate(json!({}), spec).unwrap()["nodeAffinity"], expected);
    }

    #[test]
    fn an_inline_volume_gets_the_kubelets_name_and_access_mode() {
        for (mut source, name, mode) in [
            (json!({"awsElasticBlockStore": {"volumeID": "aws://z/vol-1"}}), "ebs.csi.aws.com-vol-1", READ_WRITE_ONCE),
            (
                json!({"gcePersistentDisk": {"pdName": "d", "readOnly": true}}),
                "pd.csi.storage.gke.io-d",
                READ_ONLY_MANY,
            ),
            (json!({"azureDisk": {"diskName": "d", "diskURI": "/disks/d"}}), "/disks/d", READ_WRITE_ONCE),
            (json!({"azureFile": {"secretName": "key", "shareName": "s"}}), "#key#s#v#ns", READ_WRITE_MANY),
            (json!({"cinder": {"volumeID": "1", "readOnly": true}}), "cinder.csi.openstack.org-1", READ_WRITE_ONCE),
            (json!({"vsphereVolume": {"volumePath": "[a] b/c"}}), "csi.vsphere.vmware.com-[a] b/c", READ_WRITE_ONCE),
            (json!({"portworxVolume": {"volumeID": "1", "readOnly": true}}), "pxd.portworx.com-1", READ_ONLY_MANY),
        ] {
            source["name"] = "v".into();
            let volume = json!(inline(&VolumeSpec::pack(decode(&source)), "ns").unwrap().unwrap().volume);
            assert_eq!((&volume["metadata"]["name"], &volume["spec"]["accessModes"]), (&json!(name), &json!([mode])));
        }
        assert!(inline(&VolumeSpec::pack(decode(&json!({"name": "v", "emptyDir": {}}))), "ns").unwrap().is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_ebs_url_yields_one_path_element_or_an_error(rest in "(vol-|[/aé]){0,6}") {
            let source = json!({"awsElasticBlockStore": {"volumeID": format!("aws://{rest}")}});
            if let Ok(id) = handle(json!({}), source) {
                prop_assert!(id.starts_with("vol-") && !id.contains('/') && rest.contains(&id));
            }
        }
    }
}
