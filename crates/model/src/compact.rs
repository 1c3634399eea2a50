//! The types of a pod's spec, with the API's own fields, in the form in which they are kept.
//!
//! The API's types have room for every optional part at once: a container takes 3 KiB, and a volume over 2. Here the
//! large parts are behind pointers. A field that a new release of the API adds fails to compile until it is listed.
//! None has `Debug`: an environment can hold secrets.

use std::{collections::BTreeMap, sync::Arc};

use crate::{ApiQuantity, api};

/// The kept form of an `Api`.
pub trait Compact<Api> {
    fn pack(given: Api) -> Self;
    fn unpack(&self) -> Api;
}

impl<T: Clone> Compact<T> for Arc<T> {
    fn pack(given: T) -> Self {
        Self::new(given)
    }

    fn unpack(&self) -> T {
        T::clone(self)
    }
}

impl<Api, T: Compact<Api>> Compact<Option<Api>> for Option<T> {
    fn pack(given: Option<Api>) -> Self {
        given.map(T::pack)
    }

    fn unpack(&self) -> Option<Api> {
        self.as_ref().map(T::unpack)
    }
}

impl<Api, T: Compact<Api>> Compact<Vec<Api>> for Vec<T> {
    fn pack(given: Vec<Api>) -> Self {
        // Collecting would reuse the given list's block, which is many times too large.
        let mut packed = Self::with_capacity(given.len());
        packed.extend(given.into_iter().map(T::pack));
        packed
    }

    fn unpack(&self) -> Vec<Api> {
        self.iter().map(T::unpack).collect()
    }
}

macro_rules! compact {
    (#[$doc:meta] $name:ident for $api:ident { $($same:ident: $own:ty,)* } packed { $($packed:ident: $form:ty,)* }) => {
        #[$doc]
        #[derive(Clone, Default, PartialEq)]
        pub struct $name {
            $(pub $same: $own,)*
            $(pub $packed: $form,)*
        }

        impl Compact<api::$api> for $name {
            fn pack(given: api::$api) -> Self {
                Self { $($same: given.$same,)* $($packed: Compact::pack(given.$packed),)* }
            }

            fn unpack(&self) -> api::$api {
                api::$api { $($same: self.$same.clone(),)* $($packed: self.$packed.unpack(),)* }
            }
        }
    };
}

compact! {
    /// An [`api::PodSpec`].
    PodSpec for PodSpec {
        active_deadline_seconds: Option<i64>,
        automount_service_account_token: Option<bool>,
        dns_config: Option<api::PodDNSConfig>,
        dns_policy: Option<String>,
        enable_service_links: Option<bool>,
        ephemeral_containers: Option<Vec<api::EphemeralContainer>>,
        eviction_responders: Option<Vec<api::EvictionResponder>>,
        host_aliases: Option<Vec<api::HostAlias>>,
        host_ipc: Option<bool>,
        host_network: Option<bool>,
        host_pid: Option<bool>,
        host_users: Option<bool>,
        hostname: Option<String>,
        hostname_override: Option<String>,
        image_pull_secrets: Option<Vec<api::LocalObjectReference>>,
        node_name: Option<String>,
        node_selector: Option<BTreeMap<String, String>>,
        os: Option<api::PodOS>,
        overhead: Option<BTreeMap<String, ApiQuantity>>,
        preemption_policy: Option<String>,
        priority: Option<i32>,
        priority_class_name: Option<String>,
        readiness_gates: Option<Vec<api::PodReadinessGate>>,
        resource_claims: Option<Vec<api::PodResourceClaim>>,
        resources: Option<api::ResourceRequirements>,
        restart_policy: Option<String>,
        runtime_class_name: Option<String>,
        scheduler_name: Option<String>,
        scheduling_gates: Option<Vec<api::PodSchedulingGate>>,
        scheduling_group: Option<api::PodSchedulingGroup>,
        service_account: Option<String>,
        service_account_name: Option<String>,
        set_hostname_as_fqdn: Option<bool>,
        share_process_namespace: Option<bool>,
        subdomain: Option<String>,
        termination_grace_period_seconds: Option<i64>,
        tolerations: Option<Vec<api::Toleration>>,
        topology_spread_constraints: Option<Vec<api::TopologySpreadConstraint>>,
    } packed {
        affinity: Option<Arc<api::Affinity>>,
        containers: Vec<ContainerSpec>,
        init_containers: Option<Vec<ContainerSpec>>,
        security_context: Option<Arc<api::PodSecurityContext>>,
        volumes: Option<Vec<VolumeSpec>>,
    }
}

compact! {
    /// An [`api::Container`].
    ContainerSpec for Container {
        args: Option<Vec<String>>,
        command: Option<Vec<String>>,
        env: Option<Vec<api::EnvVar>>,
        env_from: Option<Vec<api::EnvFromSource>>,
        image: Option<String>,
        image_pull_policy: Option<String>,
        name: String,
        ports: Option<Vec<api::ContainerPort>>,
        resize_policy: Option<Vec<api::ContainerResizePolicy>>,
        resources: Option<api::ResourceRequirements>,
        restart_policy: Option<String>,
        restart_policy_rules: Option<Vec<api::ContainerRestartRule>>,
        stdin: Option<bool>,
        stdin_once: Option<bool>,
        termination_message_path: Option<String>,
        termination_message_policy: Option<String>,
        tty: Option<bool>,
        volume_devices: Option<Vec<api::VolumeDevice>>,
        volume_mounts: Option<Vec<api::VolumeMount>>,
        working_dir: Option<String>,
    } packed {
        lifecycle: Option<Arc<api::Lifecycle>>,
        liveness_probe: Option<Arc<api::Probe>>,
        readiness_probe: Option<Arc<api::Probe>>,
        security_context: Option<Arc<api::SecurityContext>>,
        startup_probe: Option<Arc<api::Probe>>,
    }
}

compact! {
    /// An [`api::Volume`].
    VolumeSpec for Volume {
        name: String,
    } packed {
        aws_elastic_block_store: Option<Arc<api::AWSElasticBlockStoreVolumeSource>>,
        azure_disk: Option<Arc<api::AzureDiskVolumeSource>>,
        azure_file: Option<Arc<api::AzureFileVolumeSource>>,
        cephfs: Option<Arc<api::CephFSVolumeSource>>,
        cinder: Option<Arc<api::CinderVolumeSource>>,
        config_map: Option<Arc<api::ConfigMapVolumeSource>>,
        csi: Option<Arc<api::CSIVolumeSource>>,
        downward_api: Option<Arc<api::DownwardAPIVolumeSource>>,
        empty_dir: Option<Arc<api::EmptyDirVolumeSource>>,
        ephemeral: Option<Arc<api::EphemeralVolumeSource>>,
        fc: Option<Arc<api::FCVolumeSource>>,
        flex_volume: Option<Arc<api::FlexVolumeSource>>,
        flocker: Option<Arc<api::FlockerVolumeSource>>,
        gce_persistent_disk: Option<Arc<api::GCEPersistentDiskVolumeSource>>,
        git_repo: Option<Arc<api::GitRepoVolumeSource>>,
        glusterfs: Option<Arc<api::GlusterfsVolumeSource>>,
        host_path: Option<Arc<api::HostPathVolumeSource>>,
        image: Option<Arc<api::ImageVolumeSource>>,
        iscsi: Option<Arc<api::ISCSIVolumeSource>>,
        nfs: Option<Arc<api::NFSVolumeSource>>,
        persistent_volume_claim: Option<Arc<api::PersistentVolumeClaimVolumeSource>>,
        photon_persistent_disk: Option<Arc<api::PhotonPersistentDiskVolumeSource>>,
        portworx_volume: Option<Arc<api::PortworxVolumeSource>>,
        projected: Option<Arc<api::ProjectedVolumeSource>>,
        quobyte: Option<Arc<api::QuobyteVolumeSource>>,
        rbd: Option<Arc<api::RBDVolumeSource>>,
        scale_io: Option<Arc<api::ScaleIOVolumeSource>>,
        secret: Option<Arc<api::SecretVolumeSource>>,
        storageos: Option<Arc<api::StorageOSVolumeSource>>,
        vsphere_volume: Option<Arc<api::VsphereVirtualDiskVolumeSource>>,
    }
}
