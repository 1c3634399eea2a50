//! Turns a pod's volume, and what the cluster says of its driver, into the arguments of the driver's calls.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use keelet_host::layout::escape_name;
use keelet_model::{Failure, Pod, api, items, objects::ObjectKey, storage::CsiSource};
use serde::Deserialize;
use serde_json::json;

use super::{
    Reconciler,
    driver::{Capabilities, Capability},
    layout::{PodVolume, VolumeId},
};
use crate::{
    cluster,
    proto::csi::{
        VolumeCapability,
        volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume},
    },
};

pub(super) type Strings = BTreeMap<String, String>;

/// What persistent and inline volumes have in common.
#[derive(Clone)]
pub(super) struct Spec {
    /// The PersistentVolume's name, or an inline volume's.
    pub(super) name: String,
    pub(super) pod_volume: PodVolume,
    pub(super) volume: VolumeId,
    pub(super) inline: bool,
    pub(super) migrated: bool,
    pub(super) read_only: bool,
    pub(super) attributes: Strings,
    pub(super) stage_secret: Option<api::SecretReference>,
    pub(super) publish_secret: Option<api::SecretReference>,
    pub(super) expand_secret: Option<api::SecretReference>,
    fs_type: String,
    mount_options: Vec<String>,
    pub(super) access_modes: Vec<String>,
    fs_group: Option<i64>,
}

/// A CSIDriver's spec. The default is what holds for a driver that has no such object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DriverSpec {
    attach_required: Option<bool>,
    pod_info_on_mount: bool,
    pub(super) requires_republish: bool,
    fs_group_policy: String,
    token_requests: Vec<TokenRequest>,
    volume_lifecycle_modes: Vec<String>,
    pub(super) se_linux_mount: bool,
    pub(super) node_allocatable_update_period_seconds: Option<u64>,
    pub(super) service_account_token_in_secrets: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequest {
    audience: String,
    expiration_seconds: Option<i64>,
}

impl Spec {
    pub(super) fn new(pod: &Pod, name: &str, source: CsiSource<'_>) -> Result<Self, Failure> {
        let pod_volume = |name: &str, block| PodVolume { pod: pod.uid().clone(), name: escape_name(name), block };
        let fs_group = pod.spec().security_context.as_ref().and_then(|context| context.fs_group);
        let spec = match source {
            CsiSource::Persistent { volume, read_only, migrated, .. } => {
                let name = volume.metadata.name.as_deref().unwrap_or_default();
                let (spec, csi) = (volume.spec.as_ref().and_then(|spec| Some((spec, spec.csi.as_ref()?))))
                    .ok_or_else(|| Failure::failed(format_args!("PersistentVolume {name:?} has no spec.csi")))?;
                Self {
                    name: name.to_owned(),
                    pod_volume: pod_volume(name, spec.volume_mode.as_deref() == Some("Block")),
                    volume: VolumeId { driver: csi.driver.clone(), handle: csi.volume_handle.clone() },
                    inline: false,
                    migrated,
                    read_only,
                    attributes: csi.volume_attributes.clone().unwrap_or_default(),
                    stage_secret: csi.node_stage_secret_ref.clone(),
                    publish_secret: csi.node_publish_secret_ref.clone(),
                    expand_secret: csi.node_expand_secret_ref.clone(),
                    fs_type: csi.fs_type.clone().unwrap_or_default(),
                    mount_options: items(&spec.mount_options).to_vec(),
                    access_modes: items(&spec.access_modes).to_vec(),
                    fs_group,
                }
            }
            CsiSource::Inline(csi) => Self {
                name: name.to_owned(),
                pod_volume: pod_volume(name, false),
                volume: VolumeId::inline(&csi.driver, pod.uid(), name),
                inline: true,
                migrated: false,
                read_only: csi.read_only == Some(true),
                attributes: csi.volume_attributes.clone().unwrap_or_default(),
                stage_secret: None,
                publish_secret: csi.node_publish_secret_ref.as_ref().map(|secret| api::SecretReference {
                    name: Some(secret.name.clone()),
                    namespace: Some(pod.namespace().to_owned()),
                }),
                expand_secret: None,
                fs_type: csi.fs_type.clone().unwrap_or_default(),
                mount_options: Vec::new(),
                access_modes: vec!["ReadWriteOnce".into()],
                fs_group,
            },
        };
        let name = &spec.pod_volume.name;
        if matches!(name.as_str(), "" | "." | "..") {
            return Err(Failure::failed(format_args!("the volume's name {name:?} cannot be part of a path")));
        }
        Ok(spec)
    }

    pub(super) fn lifecycle_mode(&self) -> &'static str {
        if self.inline { "Ephemeral" } else { "Persistent" }
    }

    pub(super) fn allows(&self, access_mode: &str) -> bool {
        self.access_modes.iter().any(|each| each == access_mode)
    }

    pub(super) fn capability(&self, driver: &Capabilities) -> VolumeCapability {
        const SINGLE_NODE_WRITER: i32 = 1;
        const MULTI_NODE_READER_ONLY: i32 = 3;
        const MULTI_NODE_MULTI_WRITER: i32 = 5;
        const SINGLE_NODE_SINGLE_WRITER: i32 = 6;
        const SINGLE_NODE_MULTI_WRITER: i32 = 7;
        let mode = match self.access_modes.first().map(String::as_str) {
            Some("ReadOnlyMany") => MULTI_NODE_READER_ONLY,
            Some("ReadWriteMany") => MULTI_NODE_MULTI_WRITER,
            _ if !driver.has(Capability::SingleNodeMultiWriter) => SINGLE_NODE_WRITER,
            Some("ReadWriteOncePod") => SINGLE_NODE_SINGLE_WRITER,
            _ => SINGLE_NODE_MULTI_WRITER,
        };
        let group = if driver.has(Capability::MountGroup) { self.fs_group } else { None };
        let access_type = if self.pod_volume.block {
            AccessType::Block(BlockVolume {})
        } else {
            AccessType::Mount(MountVolume {
                fs_type: self.fs_type.clone(),
                mount_flags: self.mount_options.clone(),
                volume_mount_group: group.map(|group| group.to_string()).unwrap_or_default(),
            })
        };
        VolumeCapability { access_type: Some(access_type), access_mode: Some(AccessMode { mode }) }
    }

    pub(super) fn needs_ownership(&self, driver_spec: &DriverSpec, driver: &Capabilities) -> bool {
        let allowed = match driver_spec.fs_group_policy.as_str() {
            "None" => false,
            "File" => true,
            _ => !self.fs_type.is_empty() && (self.allows("ReadWriteOnce") || self.allows("ReadWriteOncePod")),
        };
        allowed
            && self.fs_group.is_some()
            && !self.read_only
            && !self.pod_volume.block
            && !driver.has(Capability::MountGroup)
    }

    /// The volume's attributes, with what the driver has asked to know of the pod.
    pub(super) fn volume_context(&self, pod: &Pod, driver_spec: &DriverSpec) -> Strings {
        let mut context = self.attributes.clone();
        if driver_spec.pod_info_on_mount {
            let info = [
                ("pod.name", pod.name()),
                ("pod.namespace", pod.namespace()),
                ("pod.uid", pod.uid().as_str()),
                ("serviceAccount.name", pod.spec().service_account_name.as_deref().unwrap_or_default()),
                ("ephemeral", if self.inline { "true" } else { "false" }),
            ];
            context.extend(info.map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.to_owned())));
        }
        context
    }

    pub(super) fn needs_attachment(&self, driver_spec: &DriverSpec) -> bool {
        !self.inline && driver_spec.attach_required != Some(false)
    }
}

impl Reconciler {
    /// `None` if the driver has no CSIDriver object.
    pub(super) async fn read_driver_spec(&self, driver: &str) -> Result<Option<DriverSpec>, Failure> {
        #[derive(Deserialize)]
        struct CsiDriver {
            spec: DriverSpec,
        }
        Ok(cluster::read(&*self.objects, ObjectKey::CsiDriver(driver)).await?.map(|object: CsiDriver| object.spec))
    }

    /// Fails if the driver does not take this kind of volume.
    pub(super) async fn driver_spec(&self, spec: &Spec) -> Result<DriverSpec, Failure> {
        let (driver, mode) = (&spec.volume.driver, spec.lifecycle_mode());
        let driver_spec = self.read_driver_spec(driver).await?;
        let modes = driver_spec.as_ref().map(|driver_spec| driver_spec.volume_lifecycle_modes.as_slice());
        let cause = match modes {
            None | Some([]) if !spec.inline => None,
            None => Some("no CSIDriver object".to_owned()),
            Some(modes) => modes.iter().all(|each| each != mode).then(|| format!("only supports {modes:?}")),
        };
        match cause {
            None => Ok(driver_spec.unwrap_or_default()),
            Some(cause) => {
                Err(Failure::failed(format_args!("volume mode {mode:?} not supported by driver {driver} ({cause})")))
            }
        }
    }

    /// The service account tokens that the driver has asked for, as JSON. `None` if it has asked for none.
    pub(super) async fn tokens(&self, pod: &Pod, driver_spec: &DriverSpec) -> Result<Option<String>, Failure> {
        let mut tokens = serde_json::Map::new();
        for TokenRequest { audience, expiration_seconds } in &driver_spec.token_requests {
            let audiences = if audience.is_empty() { &[] } else { std::slice::from_ref(audience) };
            let token = self.objects.token(pod, audiences, *expiration_seconds).await;
            let token = token.map_err(|failure| failure.context("failed to get service account token attributes"))?;
            let expiry = format!("{:.0}", token.expires_at);
            tokens.insert(audience.clone(), json!({"token": &*token.value, "expirationTimestamp": expiry}));
        }
        Ok((!tokens.is_empty()).then(|| serde_json::Value::Object(tokens).to_string()))
    }

    pub(super) async fn secrets(&self, reference: Option<&api::SecretReference>) -> Result<Strings, Failure> {
        let Some(reference) = reference else { return Ok(Strings::new()) };
        let [namespace, name] = [&reference.namespace, &reference.name].map(|part| part.as_deref().unwrap_or_default());
        let doing = format!("failed to find the secret {name} in the namespace {namespace}");
        let secret = cluster::read::<serde_json::Value>(&*self.objects, ObjectKey::Secret { namespace, name }).await;
        let secret = secret.map_err(|failure| failure.context(&doing))?;
        let secret = secret.ok_or_else(|| Failure::failed(format_args!("{doing}: secrets {name:?} not found")))?;
        let data = secret["data"].as_object().into_iter().flatten();
        data.map(|(key, value)| {
            let text =
                STANDARD.decode(value.as_str().unwrap_or_default()).ok().and_then(|raw| String::from_utf8(raw).ok());
            let binary = || {
                Failure::failed(format_args!("key {key:?} of secret {namespace}/{name} is not UTF-8, as CSI requires"))
            };
            Ok((key.clone(), text.ok_or_else(binary)?))
        })
        .collect()
    }
}
