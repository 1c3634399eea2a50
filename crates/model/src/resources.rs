//! What a pod asks for, summed the way the scheduler sums it.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{ApiQuantity, ContainerSpec, Pod, Quantity, Role, api};

/// In cores.
pub const CPU: &str = "cpu";
/// In bytes.
pub const MEMORY: &str = "memory";
/// In bytes: writable layers, logs and local volumes.
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
/// How many pods a node takes.
pub const PODS: &str = "pods";
/// Process ids, which can be reserved but not requested.
pub const PID: &str = "pid";
/// The page size follows, as in `hugepages-2Mi`.
pub const HUGEPAGES_PREFIX: &str = "hugepages-";

/// Amounts by resource name.
pub type Resources = BTreeMap<String, Quantity>;
/// [`Resources`] as API objects hold them.
pub type ApiResources = BTreeMap<String, ApiQuantity>;

/// A pod's quality of service class, from the first to be evicted to the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

/// The settings of one cgroup, in cgroup v1's units. `None` is no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupLimits {
    pub cpu_shares: u64,
    pub cpu_quota: Option<CpuQuota>,
    pub memory_bytes: Option<u64>,
    /// `None` leaves it as it is. Only cgroup v2 has it.
    pub memory_protection: Option<MemoryProtection>,
    pub pids: Option<u64>,
    /// The limit in bytes, by page size in bytes. Sizes that are absent are left as they are.
    pub hugepages: BTreeMap<u64, u64>,
}

/// How much CPU time a cgroup may use in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuQuota {
    pub quota_us: u64,
    pub period_us: u64,
}

/// The bytes of a cgroup's memory that the kernel does not reclaim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryProtection {
    /// `memory.min`: not even to avoid an OOM kill.
    pub min: u64,
    /// `memory.low`: not while there is other memory to reclaim.
    pub low: u64,
}

/// The settings of the feature `MemoryQoS`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryQos {
    /// `memoryThrottlingFactor`: how far from its request to its limit a container gets before it is throttled.
    pub throttling_factor: Option<f64>,
    /// `memoryReservationPolicy: TieredReservation`
    pub is_tiered: bool,
}

impl MemoryQos {
    /// For a pod or a container of this class that requests this much. `None` if requests are not protected.
    pub fn protection(self, class: QosClass, request: Quantity) -> Option<MemoryProtection> {
        self.is_tiered.then(|| match class {
            QosClass::Guaranteed => MemoryProtection { min: request.bytes(), low: 0 },
            QosClass::Burstable | QosClass::BestEffort => MemoryProtection { min: 0, low: request.bytes() },
        })
    }
}

impl QosClass {
    /// The class that the requests and limits of CPU and memory give the pod.
    pub fn of(pod: &Pod) -> Self {
        let scopes: Vec<_> = match pod_level(pod) {
            Some(whole_pod) => vec![Some(whole_pod)],
            None => sized_containers(pod).map(|(_, container)| container.resources.as_ref()).collect(),
        };
        let pairs = || {
            let both = |scope| [CPU, MEMORY].map(|name| (request(scope, name), limit(scope, name)));
            scopes.iter().copied().flat_map(both)
        };
        if pairs().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
            Self::BestEffort
        } else if pairs().all(|(request, limit)| !limit.is_zero() && request == limit) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }

    /// As `status.qosClass` spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }
}

impl CpuQuota {
    /// `None` where there is no CPU limit. The kernel takes no quota under 1 ms.
    pub fn new(limit: Quantity, period_us: u64) -> Option<Self> {
        let millis = u64::try_from(limit.millis()).ok().filter(|millis| *millis > 0)?;
        Some(Self { quota_us: (millis.saturating_mul(period_us) / 1000).max(1000), period_us })
    }
}

/// The `cpu.shares` for a CPU request, within the kernel's range.
pub fn cpu_shares(request: Quantity) -> u64 {
    (request.millis().saturating_mul(1024) / 1000).clamp(2, 262_144).unsigned_abs()
}

/// The page size in bytes, if `resource` is a name such as `hugepages-2Mi`.
pub fn hugepage_size(resource: &str) -> Option<u64> {
    Some(resource.strip_prefix(HUGEPAGES_PREFIX)?.parse::<Quantity>().ok()?.bytes())
}

/// Whether a device plugin or an operator provides this resource, rather than Kubernetes itself.
pub fn is_extended(resource: &str) -> bool {
    resource.contains('/') && !resource.contains("kubernetes.io/") && !resource.starts_with("requests.")
}

/// Zero where nothing is requested.
pub fn request(requirements: Option<&api::ResourceRequirements>, name: &str) -> Quantity {
    amount(requirements.and_then(|each| each.requests.as_ref()), name)
}

/// Zero where there is no limit.
pub fn limit(requirements: Option<&api::ResourceRequirements>, name: &str) -> Quantity {
    amount(requirements.and_then(|each| each.limits.as_ref()), name)
}

/// Reads a list that has passed validation.
pub fn from_api(list: Option<&ApiResources>) -> Resources {
    list.into_iter().flatten().map(|(name, amount)| (name.clone(), Quantity::of(amount))).collect()
}

/// Writes each amount in its canonical form.
pub fn to_api(resources: &Resources) -> ApiResources {
    resources.iter().map(|(name, amount)| (name.clone(), amount.to_api())).collect()
}

/// Adds `more` to `total`, name by name.
pub fn add(total: &mut Resources, more: &Resources) {
    for (name, amount) in more {
        let sum = total.entry(name.clone()).or_default();
        *sum = *sum + *amount;
    }
}

/// `spec.resources`, if it sets anything.
pub fn pod_level(pod: &Pod) -> Option<&api::ResourceRequirements> {
    let sets = |list: &Option<ApiResources>| list.as_ref().is_some_and(|list| !list.is_empty());
    pod.spec().resources.as_ref().filter(|whole| sets(&whole.requests) || sets(&whole.limits))
}

/// A container's resources, with those of the pod's own limits that it does not set itself.
pub fn with_inherited_limits<'a>(
    own: Option<&'a api::ResourceRequirements>,
    pod_level: Option<&api::ResourceRequirements>,
) -> Cow<'a, api::ResourceRequirements> {
    let mut size = own.map_or_else(Cow::default, Cow::Borrowed);
    for (name, amount) in pod_level.and_then(|whole| whole.limits.as_ref()).into_iter().flatten() {
        let set = size.limits.as_ref().and_then(|limits| limits.get(name));
        // Zero is no limit on CPU or memory, but it is one on huge pages.
        if set.is_none_or(|set| matches!(&**name, CPU | MEMORY) && Quantity::of(set).is_zero()) {
            size.to_mut().limits.get_or_insert_default().insert(name.clone(), amount.clone());
        }
    }
    size
}

/// The containers that count towards a pod's size.
pub fn sized_containers(pod: &Pod) -> impl Iterator<Item = (Role, &ContainerSpec)> {
    pod.containers().filter(|(role, _)| *role != Role::Ephemeral)
}

/// The most that the pod requests at any one time, with its overhead.
pub fn pod_requests(pod: &Pod) -> Resources {
    let mut total = peak(pod, |requirements| requirements.requests.as_ref());
    add(&mut total, &from_api(pod.spec().overhead.as_ref()));
    total
}

/// The most that the pod's limits add up to at any one time, with its overhead. A container without a limit adds
/// nothing: see [`is_limited`].
pub fn pod_limits(pod: &Pod) -> Resources {
    let mut total = peak(pod, |requirements| requirements.limits.as_ref());
    let mut overhead = from_api(pod.spec().overhead.as_ref());
    overhead.retain(|name, _| total.contains_key(name));
    add(&mut total, &overhead);
    total
}

/// Whether the pod as a whole, or each of its containers, has a limit for the resource.
pub fn is_limited(pod: &Pod, name: &str) -> bool {
    !limit(pod_level(pod), name).is_zero()
        || sized_containers(pod).all(|(_, container)| !limit(container.resources.as_ref(), name).is_zero())
}

fn amount(list: Option<&ApiResources>, name: &str) -> Quantity {
    list.and_then(|list| list.get(name)).map(Quantity::of).unwrap_or_default()
}

fn peak(pod: &Pod, pick: fn(&api::ResourceRequirements) -> Option<&ApiResources>) -> Resources {
    let (mut lasting, mut peak) = (Resources::new(), Resources::new());
    for (role, container) in sized_containers(pod) {
        let mut now = from_api(container.resources.as_ref().and_then(pick));
        add(&mut now, &lasting);
        for (name, amount) in &now {
            let most = peak.entry(name.clone()).or_insert(*amount);
            *most = (*most).max(*amount);
        }
        if role != Role::Init {
            lasting = now;
        }
    }
    peak.extend(from_api(pod_level(pod).and_then(pick)));
    peak
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::tests::try_pod;

    fn asking(name: &str, cpu: &str) -> Value {
        json!({"name": name, "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn init_containers_count_with_the_sidecars_before_them() {
        let mut sidecar = asking("sidecar", "200m");
        sidecar["restartPolicy"] = "Always".into();
        let cpu = |init: &str| {
            let spec = json!({
                "initContainers": [sidecar, asking("init", init)],
                "containers": [asking("a", "100m"), asking("b", "300m")],
                "overhead": {"cpu": "10m"},
            });
            pod_requests(&try_pod(spec).unwrap())[CPU].millis()
        };
        assert_eq!((cpu("50m"), cpu("1")), (610, 1210));
    }

    #[test]
    fn qos_class_looks_at_every_container_unless_the_pod_sets_its_own_size() {
        let size = json!({"cpu": "1", "memory": "1Gi"});
        let fixed = json!({"requests": size, "limits": size});
        let class = |spec| QosClass::of(&try_pod(spec).unwrap());
        assert_eq!(class(json!({"containers": [{"name": "a"}]})), QosClass::BestEffort);
        assert_eq!(class(json!({"containers": [{"name": "a", "resources": fixed}]})), QosClass::Guaranteed);
        assert_eq!(
            class(json!({"containers": [{"name": "a", "resources": fixed}, {"name": "b"}]})),
            QosClass::Burstable
        );
        assert_eq!(class(json!({"containers": [{"name": "a"}], "resources": fixed})), QosClass::Guaranteed);
    }

    #[test]
    fn cpu_settings_stay_within_the_kernels_range() {
        let millis = Quantity::from_millis;
        assert_eq!([0, 250, 1_000_000].map(|each| cpu_shares(millis(each))), [2, 256, 262_144]);
        let quotas = [0, 1, 250].map(|each| CpuQuota::new(millis(each), 100_000).map(|quota| quota.quota_us));
        assert_eq!(quotas, [None, Some(1000), Some(25_000)]);
    }
}
