//! Which ResourceClaims a pod means, and whether it may use them.

use std::collections::BTreeSet;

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

/// A pod's claims, and what its containers take of them.
#[derive(Default)]
pub(super) struct PodClaims {
    pub(super) references: Vec<Reference>,
    pub(super) uses: Vec<Use>,
}

/// What one container takes of one claim.
pub(super) struct Use {
    pub(super) container: String,
    pub(super) claim: ClaimName,
    /// Empty for all of the claim's requests.
    pub(super) request: String,
    /// Its name in `allocatedResourcesStatus`. An extended resource has none.
    pub(super) status_name: Option<String>,
}

/// The names of the ResourceClaims that preparing the pod reads.
pub fn resource_claim_names(pod: &Pod, status: &api::PodStatus) -> Result<Vec<String>, Failure> {
    let PodClaims { references, .. } = of_pod(pod, items(&status.resource_claim_statuses))?;
    Ok(references.into_iter().map(|reference| reference.name.name).collect())
}

/// A template for which no claim was needed is left out.
pub(super) fn of_pod(pod: &Pod, statuses: &[api::PodResourceClaimStatus]) -> Result<PodClaims, Failure> {
    let claim_name = |name: &str| ClaimName { namespace: pod.namespace().to_owned(), name: name.to_owned() };
    let mut found = PodClaims::default();
    for entry in items(&pod.spec().resource_claims) {
        let name = match (&entry.resource_claim_name, statuses.iter().find(|status| status.name == entry.name)) {
            (Some(name), _) => Some(name),
            (None, Some(status)) => status.resource_claim_name.as_ref(),
            (None, None) => {
                let pod = pod.full_name();
                return Err(Failure::failed(format_args!("pod \"{pod}\": ResourceClaim not created yet")));
            }
        };
        let Some(name) = name else { continue };
        found.references.push(Reference { name: claim_name(name), from_template: entry.resource_claim_name.is_none() });
        for (_, container) in pod.containers() {
            let wanted = container.resources.as_ref().map(|resources| items(&resources.claims)).unwrap_or_default();
            for wanted in wanted.iter().filter(|wanted| wanted.name == entry.name) {
                let request = wanted.request.clone().unwrap_or_default();
                let separator = if request.is_empty() { "" } else { "/" };
                let status_name = Some(format!("claim:{}{separator}{request}", entry.name));
                found.uses.push(Use {
                    container: container.name.clone(),
                    claim: claim_name(name),
                    request,
                    status_name,
                });
            }
        }
    }
    if let Some(extended) = pod.extended_resource_claim() {
        let name = claim_name(&extended.resource_claim_name);
        found.uses.extend(extended.request_mappings.iter().map(|mapping| Use {
            container: mapping.container_name.clone(),
            claim: name.clone(),
            request: mapping.request_name.clone(),
            status_name: None,
        }));
        found.references.push(Reference { name, from_template: false });
    }
    Ok(found)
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
