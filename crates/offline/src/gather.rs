//! Reads all that a pod's start would read.

use keelet_model::{
    Failure, Pod, VolumeSpec, api, items,
    objects::{ObjectKey, Objects, Token, Verb},
    references::{self, Kind},
};
use serde_json::Value;

use crate::snapshot::{self, Needs, StoredToken};

struct Gatherer<'a> {
    objects: &'a dyn Objects,
    node_name: &'a str,
    pod: &'a Pod,
    needs: Needs,
}

pub(crate) async fn needs(
    objects: &dyn Objects,
    node_name: &str,
    pod: &Pod,
    status: &api::PodStatus,
) -> Result<Needs, Failure> {
    let mut gatherer = Gatherer { objects, node_name, pod, needs: Needs::default() };
    gatherer.config_maps_and_secrets().await?;
    for volume in pod.volumes() {
        gatherer.volume(volume).await?;
    }
    for name in keelet_plugins::resource_claim_names(pod, status)? {
        gatherer.for_plugin(ObjectKey::ResourceClaim { namespace: pod.namespace(), name: &name }).await?;
    }
    let mut needs = gatherer.needs;
    needs.services = objects.services(pod).await?.iter().map(|link| (&**link).into()).collect();
    if let Some(class) = pod.spec().runtime_class_name.as_deref().filter(|class| !class.is_empty()) {
        needs.runtime_handler = objects.runtime_handler(pod, class).await?;
    }
    Ok(needs)
}

impl Gatherer<'_> {
    async fn config_maps_and_secrets(&mut self) -> Result<(), Failure> {
        let Self { objects, pod, needs, .. } = self;
        let of_variables = pod.containers().flat_map(|(_, container)| references::of_variables(container));
        let named =
            of_variables.chain(pod.volumes().iter().flat_map(references::of_volume)).map(|it| (it.kind, it.name));
        let all: Vec<_> = named.chain(references::pull_secrets(pod).map(|name| (Kind::Secret, name))).collect();
        for (kind, name) in all {
            match kind {
                Kind::ConfigMap => {
                    needs.config_maps.extend(objects.config_map(pod, name).await?.map(|it| (name.into(), it)))
                }
                Kind::Secret => needs.secrets.extend(objects.secret(pod, name).await?.map(|it| (name.into(), it.0))),
            }
        }
        Ok(())
    }

    async fn volume(&mut self, volume: &VolumeSpec) -> Result<(), Failure> {
        for source in volume.projected.iter().flat_map(|projected| items(&projected.sources)) {
            if let Some(token) = &source.service_account_token {
                self.token(token.audience.as_deref().unwrap_or_default(), token.expiration_seconds).await?;
            }
        }
        if let Some(csi) = &volume.csi {
            self.csi_driver(&csi.driver).await?;
            if let Some(secret) = &csi.node_publish_secret_ref {
                self.for_plugin(ObjectKey::Secret { namespace: self.pod.namespace(), name: &secret.name }).await?;
            }
        } else if let Some(name) = self.pod.claim_of(volume) {
            self.claim(name).await?;
        } else {
            let is_of_node = [volume.empty_dir.is_some(), volume.host_path.is_some(), volume.image.is_some()];
            let is_generated = volume.projected.is_some() || volume.downward_api.is_some();
            let is_known = is_of_node.contains(&true) || is_generated || volume.nfs.is_some();
            self.needs.has_attached_disk |= !is_known && references::of_volume(volume).is_empty();
        }
        Ok(())
    }

    async fn claim(&mut self, name: String) -> Result<(), Failure> {
        let Some(claim) = self.objects.volume_claim(self.pod, &name).await? else { return Ok(()) };
        self.needs.volume_claims.insert(name, claim.clone());
        let Some(bound_to) = claim.spec.as_ref().and_then(|spec| spec.volume_name.clone()) else { return Ok(()) };
        let Some(volume) = self.objects.persistent_volume(&bound_to).await? else { return Ok(()) };
        self.needs.persistent_volumes.insert(bound_to, volume.clone());
        let Some(spec) = &volume.spec else { return Ok(()) };
        let Some(csi) = &spec.csi else {
            self.needs.has_attached_disk |= spec.local.is_none() && spec.host_path.is_none() && spec.nfs.is_none();
            return Ok(());
        };
        if self.csi_driver(&csi.driver).await?["attachRequired"] != false {
            self.needs.has_attached_disk = true;
            let attachment = keelet_plugins::attachment_name(&csi.driver, &csi.volume_handle, self.node_name);
            self.for_plugin(ObjectKey::VolumeAttachment(&attachment)).await?;
        }
        for secret in [&csi.node_stage_secret_ref, &csi.node_publish_secret_ref].into_iter().flatten() {
            let [namespace, name] = [&secret.namespace, &secret.name].map(|part| part.as_deref().unwrap_or_default());
            self.for_plugin(ObjectKey::Secret { namespace, name }).await?;
        }
        Ok(())
    }

    /// Returns the CSIDriver's spec, or `null`.
    async fn csi_driver(&mut self, name: &str) -> Result<Value, Failure> {
        let spec = self.for_plugin(ObjectKey::CsiDriver(name)).await?["spec"].clone();
        for request in spec["tokenRequests"].as_array().into_iter().flatten() {
            self.token(request["audience"].as_str().unwrap_or_default(), request["expirationSeconds"].as_i64()).await?;
        }
        Ok(spec)
    }

    async fn token(&mut self, audience: &str, lifetime_seconds: Option<i64>) -> Result<(), Failure> {
        let audiences = if audience.is_empty() { Vec::new() } else { vec![audience.to_owned()] };
        let Token { value, expires_at } = self.objects.token(self.pod, &audiences, lifetime_seconds).await?;
        self.needs.tokens.push(StoredToken { audiences, value, expires_at });
        Ok(())
    }

    async fn for_plugin(&mut self, key: ObjectKey<'_>) -> Result<Value, Failure> {
        let object = self.objects.request(key, Verb::Get).await?;
        self.needs.for_plugins.extend(snapshot::path(key).map(|path| (path, object.clone())));
        Ok(object.unwrap_or_default())
    }
}
