//! The health of each app container's devices: `allocatedResourcesStatus`.

use keelet_model::{api, device::Holder, items};
use keelet_placement::Placer;

use super::list;
use crate::pod::PodRecord;

pub(super) fn set_health(status: &mut api::PodStatus, record: &PodRecord, placer: &Placer, last: &api::PodStatus) {
    let holdings = placer.holdings(record.uid());
    for container in status.container_statuses.iter_mut().flatten() {
        container.allocated_resources_status = if record.lifecycle().is_active() {
            let own = holdings.iter().filter(|holder| holder.container == container.name);
            let claimed = record.provisions.claim_health.get(&container.name).into_iter().flatten().cloned();
            list(own.map(|holder| of_holding(placer, holder)).chain(claimed))
        } else {
            // The devices are being given back. Their last report may be what explains the pod's end.
            let earlier = items(&last.container_statuses).iter().find(|each| each.name == container.name);
            earlier.and_then(|earlier| earlier.allocated_resources_status.clone())
        };
    }
}

fn of_holding(placer: &Placer, holder: &Holder) -> api::ResourceStatus {
    let devices = placer.devices(holder).into_iter().map(|id| {
        let health = match placer.is_healthy(&holder.resource, &id) {
            Some(true) => "Healthy",
            Some(false) => "Unhealthy",
            None => "Unknown",
        };
        api::ResourceHealth { resource_id: id, health: Some(health.into()), message: None }
    });
    api::ResourceStatus { name: holder.resource.clone(), resources: list(devices) }
}
