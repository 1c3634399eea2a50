//! The objects that plugins read and write past the cache.

use keelet_model::{
    Failure,
    objects::{Drivers, ObjectKey, Verb},
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    ApiClient, PatchKind,
    client::{escape, namespaced},
};

const STORAGE: &str = "/apis/storage.k8s.io/v1";
const RESOURCE: &str = "/apis/resource.k8s.io";

#[derive(Default)]
pub(super) struct Direct {
    /// Asked for again before an object counts as absent or deleted, since an upgraded server may no longer serve it.
    dra_version: Mutex<Option<String>>,
}

impl Direct {
    pub(super) async fn request(
        &self,
        client: &ApiClient,
        key: ObjectKey<'_>,
        verb: Verb<'_>,
    ) -> Result<Option<Value>, Failure> {
        if !matches!(key, ObjectKey::ResourceClaim { .. } | ObjectKey::ResourceSlices { .. }) {
            return send(client, key, verb, "").await;
        }
        let known = self.dra_version.lock().clone().filter(|_| matches!(verb, Verb::Get));
        if let Some(version) = known
            && let Some(object) = send(client, key, verb, &version).await?
        {
            return Ok(Some(object));
        }
        let version = dra_version(client.get(RESOURCE).await?.as_ref()).to_owned();
        *self.dra_version.lock() = Some(version.clone());
        send(client, key, verb, &version).await
    }
}

async fn send(client: &ApiClient, key: ObjectKey<'_>, verb: Verb<'_>, dra: &str) -> Result<Option<Value>, Failure> {
    let path = path(key, dra);
    match verb {
        Verb::Get => client.get(&path).await,
        Verb::Create(object) => {
            let collection = path.rsplit_once('/').map_or("", |(collection, _name)| collection);
            let created = client.create(collection, object).await?;
            created.map(Some).ok_or_else(|| Failure::failed(format_args!("{path} already exists")))
        }
        Verb::Patch(patch) => {
            // The Node authorizer lets a node read a claim, and write only its status.
            let subresource = if matches!(key, ObjectKey::VolumeClaimStatus { .. }) { "/status" } else { "" };
            let patched = client.patch(&format!("{path}{subresource}"), PatchKind::Merge, patch).await?;
            patched.map(Some).ok_or_else(|| Failure::failed(format_args!("{path} not found")))
        }
        Verb::Delete => client.delete(&path).await.map(|()| None),
    }
}

/// A server of 1.33 has only betas of DRA's API. They agree with `v1` in all that a node reads.
fn dra_version(group: Option<&Value>) -> &str {
    group.and_then(|group| group["preferredVersion"]["version"].as_str()).unwrap_or("v1")
}

fn path(key: ObjectKey<'_>, dra_version: &str) -> String {
    let dra = || format!("{RESOURCE}/{}", escape(dra_version));
    match key {
        ObjectKey::Node(name) => format!("/api/v1/nodes/{}", escape(name)),
        ObjectKey::CsiNode(name) => format!("{STORAGE}/csinodes/{}", escape(name)),
        ObjectKey::CsiDriver(name) => format!("{STORAGE}/csidrivers/{}", escape(name)),
        ObjectKey::VolumeAttachment(name) => format!("{STORAGE}/volumeattachments/{}", escape(name)),
        ObjectKey::Secret { namespace, name } => namespaced(namespace, "secrets", name),
        ObjectKey::VolumeClaimStatus { namespace, name } => namespaced(namespace, "persistentvolumeclaims", name),
        ObjectKey::ResourceClaim { namespace, name } => {
            format!("{}/namespaces/{}/resourceclaims/{}", dra(), escape(namespace), escape(name))
        }
        ObjectKey::ResourceSlices { node, drivers } => {
            let chosen = match drivers {
                Drivers::One(driver) => format!(",spec.driver={driver}"),
                Drivers::AllBut(drivers) => drivers.iter().flat_map(|driver| [",spec.driver!=", driver]).collect(),
            };
            let selector = format!("spec.nodeName={node}{chosen}");
            format!("{}/resourceslices?fieldSelector={}", dra(), escape(&selector))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_path_or_the_query() {
        assert_eq!(path(ObjectKey::CsiDriver("../a?b"), "v1"), "/apis/storage.k8s.io/v1/csidrivers/..%2Fa%3Fb");
        assert_eq!(
            path(ObjectKey::ResourceSlices { node: "n", drivers: Drivers::One("d&x") }, "v1"),
            "/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName%3Dn%2Cspec.driver%3Dd%26x"
        );
    }
}
