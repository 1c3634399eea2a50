//! What the machine has, and how much of it is for pods.

use keelet_config::{Config, Reservation, Signal};
use keelet_host::{cgroup::NodeLimits, machine::Machine};
use keelet_model::{
    Failure, Quantity,
    resources::{
        self, CPU, CgroupLimits, EPHEMERAL_STORAGE, HUGEPAGES_PREFIX, MEMORY, MemoryQos, PID, PODS, QosClass, Resources,
    },
};

/// The machine's resources, and the part of them that pods may have.
pub struct Capacity {
    /// The Node's `capacity`, without devices.
    pub total: Resources,
    /// The Node's `allocatable`, without devices.
    pub allocatable: Resources,
    /// What holds pods and the reservations to their shares.
    pub cgroup_limits: NodeLimits,
}

impl Capacity {
    /// `disk_bytes` is the size of the root directory's filesystem. Fails if more is reserved than the machine has.
    pub fn new(config: &Config, machine: &Machine, disk_bytes: u64) -> Result<Self, Failure> {
        let count = |number: u64| Quantity::from_units(number.try_into().unwrap_or(i64::MAX));
        let per_core = config.pods.max_per_core.map_or(u64::MAX, |each| u64::from(each) * machine.cpus);
        let mut total = Resources::from([
            (CPU.into(), count(machine.cpus)),
            (MEMORY.into(), Quantity::from_bytes(machine.memory_bytes)),
            (PODS.into(), count(per_core.min(config.pods.max.into()))),
        ]);
        if config.eviction.local_storage_isolation {
            total.insert(EPHEMERAL_STORAGE.into(), Quantity::from_bytes(disk_bytes));
        }
        let hugepages = machine.hugepages.iter().map(|(size, pages)| (*size, size.saturating_mul(*pages)));
        for (size, bytes) in hugepages.clone() {
            total.insert(format!("{HUGEPAGES_PREFIX}{}", Quantity::from_bytes(size)), Quantity::from_bytes(bytes));
        }

        let reservations = [&config.reserved.kube, &config.reserved.system];
        let mut reserved = Resources::new();
        for reservation in reservations {
            resources::add(&mut reserved, &reservation.amounts);
        }
        let mut withheld = reserved.clone();
        resources::add(&mut withheld, &eviction_margins(config, &total));
        if let Some((name, amount)) =
            withheld.iter().find(|(name, amount)| total.get(*name).is_some_and(|all| *amount > all))
        {
            let message = format!(
                "kubeReserved, systemReserved and evictionHard: {amount} of {name} is more than the machine has"
            );
            return Err(Failure::failed(message));
        }
        let huge_bytes = Quantity::from_bytes(machine.hugepage_bytes());
        resources::add(&mut withheld, &Resources::from([(MEMORY.into(), huge_bytes)]));

        // The eviction thresholds do not come off the cgroup: pods must be able to cross them.
        let mut bounded = total.clone();
        bounded.extend(machine.max_pids.map(|pids| (PID.into(), count(pids))));
        let for_pods = if config.reserved.enforce_on_pods { less(&bounded, &reserved) } else { bounded };
        Ok(Self {
            allocatable: less(&total, &withheld),
            cgroup_limits: NodeLimits {
                pods: CgroupLimits { hugepages: hugepages.collect(), ..limits(&for_pods) },
                reserved: reservations.into_iter().filter_map(|each| enforced(each, config.memory_qos)).collect(),
            },
            total,
        })
    }
}

fn eviction_margins(config: &Config, total: &Resources) -> Resources {
    if config.reserved.allocatable_ignores_eviction {
        return Resources::new();
    }
    let hard = config.eviction.thresholds.iter().filter(|threshold| threshold.grace.is_none());
    let margins = hard.filter_map(|threshold| {
        let resource = match threshold.signal {
            Signal::Memory => MEMORY,
            Signal::NodeFsBytes => EPHEMERAL_STORAGE,
            _ => return None,
        };
        Some((resource.to_owned(), Quantity::from_bytes(threshold.below.of(total.get(resource)?.bytes()))))
    });
    margins.collect()
}

fn less(whole: &Resources, part: &Resources) -> Resources {
    let rest = |name: &String, amount: Quantity| part.get(name).map_or(amount, |part| amount - amount.min(*part));
    whole.iter().map(|(name, amount)| (name.clone(), rest(name, *amount))).collect()
}

fn limits(amounts: &Resources) -> CgroupLimits {
    CgroupLimits {
        cpu_shares: amounts.get(CPU).copied().map_or(0, resources::cpu_shares),
        memory_bytes: amounts.get(MEMORY).map(|amount| amount.bytes()),
        pids: amounts.get(PID).map(|amount| amount.bytes()),
        ..CgroupLimits::default()
    }
}

fn enforced(reservation: &Reservation, qos: Option<MemoryQos>) -> Option<(String, CgroupLimits)> {
    let enforcement = reservation.enforcement.as_ref()?;
    let mut amounts = reservation.amounts.clone();
    amounts.retain(|name, _| name == CPU || !enforcement.cpu_only);
    let memory_protection =
        qos.zip(amounts.get(MEMORY)).and_then(|(qos, memory)| qos.protection(QosClass::Guaranteed, *memory));
    Some((enforcement.cgroup.clone(), CgroupLimits { memory_protection, ..limits(&amounts) }))
}
