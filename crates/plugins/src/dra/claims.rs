//! Which ResourceClaims a pod means, and whether it may use them.

use std::collections::{BTreeMap, BTreeSet};

use keelet_model::{
    Failure, Pod, api, items,
    objects::{ObjectKey, Objects},
};
use serde_json::Value;

use super::state::ClaimName;
use crate::cluster;

pub(super) struct Reference {
    pub(super) name: ClaimName,
    /// Then the pod must own it: anyone can make a claim of that name.
    from_template: bool,
}

pub(super) struct Allocated {
    pub(super) uid: String,
    pub(super) drivers: BTreeSet<String>,
}

/// By the names in `spec.resourceClaims`. A template for which no claim was needed is left out.
pub(super) fn references<'a>(
    pod: &'a Pod,
    statuses: &[api::PodResourceClaimStatus],
) -> Result<BTreeMap<&'a str, Reference>, Failure> {
    let mut references = BTreeMap::new();
    for entry in items(&pod.spec().resource_claims) {
        let name = match (&entry.resource_claim_name, statuses.iter().find(|status| status.name == entry.name)) {
            (Some(name), _) => Some(name),
            (None, Some(status)) => status.resource_claim_name.as_ref(),
            (None, None) => {
                return Err(Failure::failed(format_args!(
                    "pod \"{}\": ResourceClaim not created yet",
                    pod.full_name()
                )));
            }
        };
        if let Some(name) = name {
            let name = ClaimName { namespace: pod.namespace().to_owned(), name: name.clone() };
            references
                .insert(entry.name.as_str(), Reference { name, from_template: entry.resource_claim_name.is_none() });
        }
    }
    Ok(references)
}

pub(super) fn of_container(container: &api::Container) -> &[api::ResourceClaim] {
    container.resources.as_ref().map(|resources| items(&resources.claims)).unwrap_or_default()
}

pub(super) async fn fetch(objects: &dyn Objects, pod: &Pod, reference: &Reference) -> Result<Allocated, Failure> {
    let ClaimName { namespace, name } = &reference.name;
    let claim = cluster::read::<Value>(objects, ObjectKey::ResourceClaim { namespace, name }).await;
    let claim = claim.and_then(|found| found.ok_or_else(|| Failure::failed("not found")));
    let claim = claim.map_err(|failure| failure.context(format_args!("fetch ResourceClaim {name}")))?;
    let uid = claim["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
    let is_the_pod = |other: &Value| other["uid"] == pod.uid().as_str();

    let mut owners = list(&claim["metadata"]["ownerReferences"]);
    if reference.from_template && !owners.any(|owner| is_the_pod(owner) && owner["controller"] == true) {
        let pod = pod.full_name();
        return Err(Failure::failed(format_args!(
            "ResourceClaim {namespace}/{name} was not created for pod {pod} (pod is not owner)"
        )));
    }
    if !list(&claim["status"]["reservedFor"]).any(is_the_pod) {
        let (pod_name, pod_uid) = (pod.name(), pod.uid());
        return Err(Failure::failed(format_args!(
            "pod {pod_name} ({pod_uid}) is not allowed to use ResourceClaim {name} ({uid})"
        )));
    }
    let allocation = &claim["status"]["allocation"];
    if allocation.is_null() {
        return Err(Failure::failed(format_args!("ResourceClaim {name}: not allocated")));
    }
    let drivers = list(&allocation["devices"]["results"]).filter_map(|result| result["driver"].as_str());
    Ok(Allocated { uid, drivers: drivers.map(str::to_owned).collect() })
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
