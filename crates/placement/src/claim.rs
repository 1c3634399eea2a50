//! Who is being placed, and what it may take over from the pod's other containers.

use std::collections::BTreeSet;

use keelet_model::{
    ContainerSpec, Pod, Role,
    resources::{self, QosClass},
};

/// One container, or for alignment in the scope `pod`, all of them.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub(crate) pod: &'a Pod,
    /// The container's place in the starting order.
    pub(crate) position: Option<usize>,
}

impl<'a> Claim<'a> {
    pub(crate) fn whole(pod: &'a Pod) -> Self {
        Self { pod, position: None }
    }

    pub(crate) fn each(pod: &'a Pod) -> impl Iterator<Item = Self> {
        (0..resources::sized_containers(pod).count()).map(move |position| Self { pod, position: Some(position) })
    }

    pub(crate) fn containers(self) -> impl Iterator<Item = (Role, &'a ContainerSpec)> {
        let covered = move |position| self.position.is_none_or(|own| own == position);
        resources::sized_containers(self.pod).enumerate().filter(move |(at, _)| covered(*at)).map(|(_, each)| each)
    }

    /// The container's name.
    pub(crate) fn name(self) -> &'a str {
        self.containers().next().map_or("", |(_, container)| &container.name)
    }

    pub(crate) fn covers(self, name: &str) -> bool {
        self.containers().any(|(_, container)| container.name == name)
    }

    /// Whether CPUs and memory are set aside for the pod. As in the kubelet, a pod-level size rules that out.
    pub(crate) fn is_pinned(self) -> bool {
        resources::pod_level(self.pod).is_none() && QosClass::of(self.pod) == QosClass::Guaranteed
    }

    /// The most that is needed at any one time.
    pub(crate) fn peak(self, amount: &dyn Fn(&ContainerSpec) -> u64) -> u64 {
        let (mut lasting, mut peak) = (0_u64, 0);
        for (role, container) in self.containers() {
            let now = lasting.saturating_add(amount(container));
            peak = peak.max(now);
            if role != Role::Init {
                lasting = now;
            }
        }
        peak
    }

    /// Whether the other container may run at the same time as this one. Only an init container ends before the next.
    fn runs_beside(self, other: &str) -> bool {
        let Some(own) = self.position else { return false };
        let mut order = self.pod.containers();
        let Some(other) = order.clone().position(|(_, container)| container.name == other) else { return true };
        other != own && order.nth(own.min(other)).is_some_and(|(role, _)| role != Role::Init)
    }

    /// Whether the other is an init container that has ended by the time this one starts.
    pub(crate) fn succeeds(self, other: &str) -> bool {
        let mut earlier = self.pod.containers().take(self.position.unwrap_or(0));
        earlier.any(|(role, container)| role == Role::Init && container.name == other)
    }

    /// Of what the pod's containers hold, the part that this claim uses first: its own, or else all it can reuse.
    pub(crate) fn kept<T: Ord + Clone>(self, held: &[(&str, BTreeSet<T>)]) -> BTreeSet<T> {
        if let Some((_, own)) = held.iter().find(|(name, _)| self.position.is_some() && self.name() == *name) {
            return own.clone();
        }
        let busy = |item: &&T| held.iter().any(|(name, items)| items.contains(item) && self.runs_beside(name));
        held.iter().flat_map(|(_, items)| items).filter(|item| !busy(item)).cloned().collect()
    }
}
