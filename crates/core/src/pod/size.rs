//! The resources of a pod that a resize can change, apart from the spec that has them.

use std::collections::BTreeMap;

use keelet_model::{
    Compact, ContainerSpec, Pod, api,
    resources::{self, CPU, MEMORY},
};

use super::{recover::container_statuses, status};

/// A pod's resources, as they were allocated or actuated.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodSize {
    /// By container name.
    pub containers: BTreeMap<String, api::ResourceRequirements>,
    /// `spec.resources`. `None` if nothing is known of it.
    pub pod_level: Option<api::ResourceRequirements>,
}

impl PodSize {
    /// It names every container and the pod level, even those that have no resources.
    pub(crate) fn of(pod: &Pod) -> Self {
        let own = |(_, each): (_, &ContainerSpec)| (each.name.clone(), each.resources.clone().unwrap_or_default());
        Self {
            containers: resources::sized_containers(pod).map(own).collect(),
            pod_level: Some(pod.spec().resources.clone().unwrap_or_default()),
        }
    }

    /// What the status says that the pod has, for when the checkpoint is lost.
    pub(crate) fn reported(pod: &Pod, status: &api::PodStatus) -> Self {
        let containers =
            container_statuses(status).filter_map(|each| Some((each.name.clone(), each.resources.clone()?)));
        // `status.resources` includes the overhead and the containers' sums, so it is only better than a pending spec.
        let is_pending = resources::pod_level(pod).is_some() && status::is_true(status, "PodResizePending");
        Self { containers: containers.collect(), pod_level: status.resources.clone().filter(|_| is_pending) }
    }

    /// Without the parts that have no resources. `None` if nothing is left.
    pub(crate) fn compact(mut self) -> Option<Self> {
        self.containers.retain(|_, size| *size != Default::default());
        self.pod_level.take_if(|size| *size == Default::default());
        (self != Self::default()).then_some(self)
    }

    /// The pod with these resources in place of its own, if that makes a difference. What is not named stays.
    pub(crate) fn applied_to(&self, pod: &Pod) -> Option<Pod> {
        let of_container = |container: &ContainerSpec| {
            let size = self.containers.get(&container.name);
            size.filter(|size| !differences(Some(size), container.resources.as_ref()).is_empty())
        };
        let of_pod =
            self.pod_level.as_ref().filter(|size| !differences(Some(size), pod.spec().resources.as_ref()).is_empty());
        if of_pod.is_none() && resources::sized_containers(pod).all(|(_, each)| of_container(each).is_none()) {
            return None;
        }
        let mut spec = pod.spec().clone();
        if let Some(size) = of_pod {
            spec.resources = Some(size.clone());
        }
        for container in spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()) {
            if let Some(size) = of_container(container) {
                container.resources = Some(size.clone());
            }
        }
        let resized = Pod::from_parts(pod.meta().clone(), spec.unpack().into()).ok()?;
        Some(resized.with_extended_resource_claim(pod.extended_resource_claim()))
    }
}

/// The resizable resources in which the two differ.
pub(crate) fn differences(
    one: Option<&api::ResourceRequirements>,
    other: Option<&api::ResourceRequirements>,
) -> Vec<&'static str> {
    if one == other {
        return Vec::new();
    }
    let amounts = |of, name| (resources::request(of, name), resources::limit(of, name));
    [CPU, MEMORY].into_iter().filter(|name| amounts(one, name) != amounts(other, name)).collect()
}
