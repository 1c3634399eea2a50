//! The objects that plugins read and write past the cache.

use keelet_model::{
    Failure,
    objects::{Drivers, ObjectKey, Verb},
};
use serde_json::Value;

use crate::{
    ApiClient, PatchKind,
    client::{escape, namespaced},
};

const STORAGE: &str = "/apis/storage.k8s.io/v1";
const RESOURCE: &str = "/apis/resource.k8s.io/v1";

pub(super) async fn request(client: &ApiClient, key: ObjectKey<'_>, verb: Verb<'_>) -> Result<Option<Value>, Failure> {
    let path = path(key);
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

fn path(key: ObjectKey<'_>) -> String {
    match key {
        ObjectKey::Node(name) => format!("/api/v1/nodes/{}", escape(name)),
        ObjectKey::CsiNode(name) => format!("{STORAGE}/csinodes/{}", escape(name)),
        ObjectKey::CsiDriver(name) => format!("{STORAGE}/csidrivers/{}", escape(name)),
        ObjectKey::VolumeAttachment(name) => format!("{STORAGE}/volumeattachments/{}", escape(name)),
        ObjectKey::Secret { namespace, name } => namespaced(namespace, "secrets", name),
        ObjectKey::VolumeClaimStatus { namespace, name } => namespaced(namespace, "persistentvolumeclaims", name),
        ObjectKey::ResourceClaim { namespace, name } => {
            format!("{RESOURCE}/namespaces/{}/resourceclaims/{}", escape(namespace), escape(name))
        }
        ObjectKey::ResourceSlices { node, drivers } => {
            let chosen = match drivers {
                Drivers::One(driver) => format!(",spec.driver={driver}"),
                Drivers::AllBut(drivers) => drivers.iter().flat_map(|driver| [",spec.driver!=", driver]).collect(),
            };
            let selector = format!("spec.nodeName={node}{chosen}");
            format!("{RESOURCE}/resourceslices?fieldSelector={}", escape(&selector))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_change_the_path_or_the_query() {
        assert_eq!(path(ObjectKey::CsiDriver("../a?b")), "/apis/storage.k8s.io/v1/csidrivers/..%2Fa%3Fb");
        assert_eq!(
            path(ObjectKey::ResourceSlices { node: "n", drivers: Drivers::One("d&x") }),
            "/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName%3Dn%2Cspec.driver%3Dd%26x"
        );
    }
}
