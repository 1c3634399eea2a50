//! A volume of a pod's spec, in the form in which it is kept.

use std::sync::Arc;

use crate::api;

macro_rules! pod_volume {
    ($($kind:ident: $source:ident,)*) => {
        /// [`api::Volume`] with each kind behind a pointer. That type has room for all thirty at once, in over 3 KiB.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct VolumeSpec {
            pub name: String,
            $(pub $kind: Option<Arc<api::$source>>,)*
        }

        impl From<api::Volume> for VolumeSpec {
            fn from(volume: api::Volume) -> Self {
                Self { name: volume.name, $($kind: volume.$kind.map(Arc::new),)* }
            }
        }

        impl From<&VolumeSpec> for api::Volume {
            fn from(volume: &VolumeSpec) -> Self {
                Self { name: volume.name.clone(), $($kind: volume.$kind.as_deref().cloned(),)* }
            }
        }
    };
}

pod_volume! {
    aws_elastic_block_store: AWSElasticBlockStoreVolumeSource,
    azure_disk: AzureDiskVolumeSource,
    azure_file: AzureFileVolumeSource,
    cephfs: CephFSVolumeSource,
    cinder: CinderVolumeSource,
    config_map: ConfigMapVolumeSource,
    csi: CSIVolumeSource,
    downward_api: DownwardAPIVolumeSource,
    empty_dir: EmptyDirVolumeSource,
    ephemeral: EphemeralVolumeSource,
    fc: FCVolumeSource,
    flex_volume: FlexVolumeSource,
    flocker: FlockerVolumeSource,
    gce_persistent_disk: GCEPersistentDiskVolumeSource,
    git_repo: GitRepoVolumeSource,
    glusterfs: GlusterfsVolumeSource,
    host_path: HostPathVolumeSource,
    image: ImageVolumeSource,
    iscsi: ISCSIVolumeSource,
    nfs: NFSVolumeSource,
    persistent_volume_claim: PersistentVolumeClaimVolumeSource,
    photon_persistent_disk: PhotonPersistentDiskVolumeSource,
    portworx_volume: PortworxVolumeSource,
    projected: ProjectedVolumeSource,
    quobyte: QuobyteVolumeSource,
    rbd: RBDVolumeSource,
    scale_io: ScaleIOVolumeSource,
    secret: SecretVolumeSource,
    storageos: StorageOSVolumeSource,
    vsphere_volume: VsphereVirtualDiskVolumeSource,
}
