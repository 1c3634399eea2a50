//! The cgroup settings and the OOM score of containers and sandboxes.

use std::collections::BTreeMap;

use keelet_model::{
    ContainerSpec, Pod, Quantity, Role,
    launch::Placement,
    resources::{self, CPU, CpuQuota, MEMORY, MemoryProtection, QosClass, Resources},
};

use crate::{RuntimeSettings, Swap, cri};

const GUARANTEED_SCORE: i64 = -997;
const BEST_EFFORT_SCORE: i64 = 1000;

pub(crate) fn container_resources(
    settings: &RuntimeSettings,
    pod: &Pod,
    container: &ContainerSpec,
    placement: &Placement,
) -> cri::LinuxContainerResources {
    let own = container.resources.as_ref();
    let size = resources::with_inherited_limits(own, resources::pod_level(pod));
    let limits = resources::from_api(size.limits.as_ref());
    let mut made = sized(settings, &resources::from_api(size.requests.as_ref()), &limits);
    if let Some(qos) = settings.memory_qos.filter(|_| settings.cgroup_v2) {
        if let Some(MemoryProtection { min, low }) = qos.protection(QosClass::of(pod), memory_request(container)) {
            made.unified.extend([("memory.min".into(), min.to_string()), ("memory.low".into(), low.to_string())]);
        }
        if let Some(factor) = qos.throttling_factor {
            // A resize leaves a file that it does not name as it is.
            let high = throttling_level(settings, container, factor).map_or("max".into(), |bytes| bytes.to_string());
            made.unified.insert("memory.high".into(), high);
        }
    }
    if placement.exclusive && settings.cpu_cfs_quota {
        made.cpu_quota = -1;
    }
    match settings.swap {
        Swap::Unaccounted => {}
        _ if !settings.cgroup_v2 => made.memory_swap_limit_in_bytes = made.memory_limit_in_bytes,
        _ => made.unified.extend([("memory.swap.max".into(), swap_share(settings, pod, container).to_string())]),
    }
    cri::LinuxContainerResources {
        oom_score_adj: oom_score(settings, pod, container),
        cpuset_cpus: placement.cpus.clone(),
        cpuset_mems: placement.memory_nodes.clone(),
        hugepage_limits: hugepage_limits(settings, &limits),
        ..made
    }
}

/// For runtimes that size a virtual machine by it. It leaves out the overhead.
pub(crate) fn sandbox_resources(settings: &RuntimeSettings, pod: &Pod) -> cri::LinuxContainerResources {
    let overhead = resources::from_api(pod.spec().overhead.as_ref());
    let net = |mut total: Resources| {
        for (name, amount) in &mut total {
            *amount = *amount - overhead.get(name).copied().unwrap_or_default();
        }
        total
    };
    sized(settings, &net(resources::pod_requests(pod)), &net(resources::pod_limits(pod)))
}

pub(crate) fn overhead(settings: &RuntimeSettings, pod: &Pod) -> cri::LinuxContainerResources {
    let overhead = resources::from_api(pod.spec().overhead.as_ref());
    if overhead.is_empty() { Default::default() } else { sized(settings, &overhead, &overhead) }
}

fn sized(settings: &RuntimeSettings, requests: &Resources, limits: &Resources) -> cri::LinuxContainerResources {
    let signed = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
    let limit = |name: &str| limits.get(name).copied().unwrap_or_default();
    let mut made = cri::LinuxContainerResources {
        cpu_shares: signed(resources::cpu_shares(requests.get(CPU).copied().unwrap_or(limit(CPU)))),
        memory_limit_in_bytes: signed(limit(MEMORY).bytes()),
        ..Default::default()
    };
    if settings.cpu_cfs_quota {
        let period_us = u64::try_from(settings.cpu_cfs_period.as_micros()).unwrap_or(u64::MAX);
        made.cpu_period = signed(period_us);
        made.cpu_quota = CpuQuota::new(limit(CPU), period_us).map_or(0, |quota| signed(quota.quota_us));
    }
    if settings.cgroup_v2 && !settings.single_process_oom_kill {
        made.unified.insert("memory.oom.group".into(), "1".into());
    }
    made
}

fn hugepage_limits(settings: &RuntimeSettings, limits: &Resources) -> Vec<cri::HugepageLimit> {
    let mut by_size: BTreeMap<_, _> = settings.hugepage_sizes.iter().map(|size| (*size, 0)).collect();
    by_size.extend(limits.iter().filter_map(|(name, limit)| Some((resources::hugepage_size(name)?, limit.bytes()))));
    let spelled = |size: u64| match size.trailing_zeros() {
        30.. => format!("{}GB", size >> 30),
        20.. => format!("{}MB", size >> 20),
        _ => format!("{}KB", size >> 10),
    };
    by_size.into_iter().map(|(size, limit)| cri::HugepageLimit { page_size: spelled(size), limit }).collect()
}

fn memory_request(container: &ContainerSpec) -> Quantity {
    resources::request(container.resources.as_ref(), MEMORY)
}

/// `factor` of the way from the container's request to its limit, or else to all that pods may have.
fn throttling_level(settings: &RuntimeSettings, container: &ContainerSpec, factor: f64) -> Option<u64> {
    let (request, limit) = (memory_request(container), resources::limit(container.resources.as_ref(), MEMORY));
    let most = if limit.is_zero() { *settings.allocatable.get(MEMORY)? } else { limit };
    let room = most.bytes().checked_sub(request.bytes()).filter(|room| *room > 0 && request != limit)?;
    Some(request.bytes().saturating_add((room as f64 * factor) as u64))
}

/// Only a burstable container may swap: the same share of the swap as it requests of the memory.
fn swap_share(settings: &RuntimeSettings, pod: &Pod, container: &ContainerSpec) -> u128 {
    let Swap::Limited { machine_bytes } = settings.swap else { return 0 };
    let request = memory_request(container);
    let fixed = request == resources::limit(container.resources.as_ref(), MEMORY);
    let too_large = request.bytes() > settings.machine_memory_bytes;
    if fixed || too_large || pod.is_critical() || QosClass::of(pod) != QosClass::Burstable {
        return 0;
    }
    let share = u128::from(request.bytes()) * u128::from(machine_bytes);
    share.checked_div(settings.machine_memory_bytes.into()).unwrap_or_default()
}

/// The more of the machine a burstable container requests, the later the kernel kills it.
fn oom_score(settings: &RuntimeSettings, pod: &Pod, container: &ContainerSpec) -> i64 {
    match QosClass::of(pod) {
        _ if pod.is_node_critical() => return GUARANTEED_SCORE,
        QosClass::Guaranteed => return GUARANTEED_SCORE,
        QosClass::BestEffort => return BEST_EFFORT_SCORE,
        QosClass::Burstable => {}
    }
    let mut request = memory_request(container);
    if matches!(pod.container(&container.name), Some((Role::Sidecar, _))) {
        // A sidecar must not go before the containers that it serves.
        request = request.max(pod.spec().containers.iter().map(memory_request).min().unwrap_or_default());
    }
    let counted = u128::from(request.bytes()) + u128::from(unclaimed_share(pod));
    let thousandths = (counted * 1000).checked_div(settings.machine_memory_bytes.into()).unwrap_or_default();
    let score = BEST_EFFORT_SCORE - i64::try_from(thousandths).unwrap_or(BEST_EFFORT_SCORE);
    score.clamp(BEST_EFFORT_SCORE + GUARANTEED_SCORE, BEST_EFFORT_SCORE - 1)
}

/// Each container's part of the memory that the pod requests beyond what its containers do.
fn unclaimed_share(pod: &Pod) -> u64 {
    let lasting = pod.containers().filter(|(role, _)| matches!(role, Role::App | Role::Sidecar));
    let claimed: Quantity = lasting.map(|(_, container)| memory_request(container)).sum();
    let unclaimed = resources::request(resources::pod_level(pod), MEMORY) - claimed;
    unclaimed.bytes().checked_div(resources::sized_containers(pod).count() as u64).unwrap_or_default()
}
