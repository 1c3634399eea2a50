//! The limits of a pod's own cgroup.

use keelet_model::{
    Pod,
    resources::{self, CPU, CgroupLimits, CpuQuota, MEMORY, QosClass},
};

use crate::CoreSettings;

pub(super) fn limits(pod: &Pod, settings: &CoreSettings) -> CgroupLimits {
    let (requests, limits) = (resources::pod_requests(pod), resources::pod_limits(pod));
    let sized = QosClass::of(pod) != QosClass::BestEffort;
    let limit = |name| if sized && resources::is_limited(pod, name) { limits.get(name).copied() } else { None };
    let cpu_request = if sized { requests.get(CPU).copied() } else { None };
    let period = settings.cpu_quota_period.and_then(|period| u64::try_from(period.as_micros()).ok());
    let mut hugepages: std::collections::BTreeMap<_, _> =
        settings.hugepage_sizes.iter().map(|size| (*size, 0)).collect();
    hugepages
        .extend(requests.iter().filter_map(|(name, amount)| Some((resources::hugepage_size(name)?, amount.bytes()))));
    CgroupLimits {
        cpu_shares: resources::cpu_shares(cpu_request.unwrap_or_default()),
        cpu_quota: limit(CPU).zip(period).and_then(|(limit, period)| CpuQuota::new(limit, period)),
        memory_bytes: limit(MEMORY).map(|limit| limit.bytes()),
        memory_protection: settings
            .memory_qos
            .and_then(|qos| qos.protection(QosClass::of(pod), requests.get(MEMORY).copied().unwrap_or_default())),
        pids: settings.pod_pids_limit,
        hugepages,
    }
}

/// Limits that leave room for the containers both before and after a resize.
pub(super) fn roomier(before: CgroupLimits, after: CgroupLimits) -> CgroupLimits {
    let quotas = before.cpu_quota.zip(after.cpu_quota);
    CgroupLimits {
        cpu_shares: before.cpu_shares.max(after.cpu_shares),
        cpu_quota: quotas.map(|(before, after)| if before.quota_us > after.quota_us { before } else { after }),
        memory_bytes: before.memory_bytes.zip(after.memory_bytes).map(|(before, after)| before.max(after)),
        ..after
    }
}
