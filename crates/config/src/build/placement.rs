//! The CPU, memory and topology policies. What depends on the machine is checked by `keelet_placement`.

use std::collections::BTreeMap;

use keelet_model::{
    Quantity,
    resources::{self, CPU, MEMORY, Resources},
};
use keelet_placement::{Alignment, CpuOptions, PlacementSettings, ReservedCpus, Scope, StaticCpus, TopologyPolicy};

use super::{fields, reserved::listed_cpus, whole};
use crate::{Amount, Error, Eviction, Reserved, Signal, bad_value::BadValue, gates, kind, values::Values};

const MEMORY_KEY: &str = "reservedMemory";

pub(super) fn placement(values: &Values, reserved: &Reserved, eviction: &Eviction) -> Result<PlacementSettings, Error> {
    let total = |name| [&reserved.kube, &reserved.system].iter().filter_map(|it| it.amounts.get(name)).copied().sum();
    let (by_node, is_static) = (reserved_memory(values)?, values.text("memoryManagerPolicy") == "Static");
    if is_static {
        check_memory_total(values, &by_node, total(MEMORY), eviction)?;
    }
    Ok(PlacementSettings {
        static_cpus: static_cpus(values, total(CPU))?,
        static_memory: is_static.then_some(by_node),
        alignment: alignment(values)?,
    })
}

fn static_cpus(values: &Values, reserved: Quantity) -> Result<Option<StaticCpus>, Error> {
    const KEY: &str = "cpuManagerPolicyOptions";
    let given = values.pairs(KEY);
    if values.text("cpuManagerPolicy") != "static" {
        return values.require(given.is_empty(), KEY, "needs cpuManagerPolicy: static").map(|()| None);
    }
    let mut options = CpuOptions::default();
    for (name, text) in given {
        let (option, beta) = match name {
            "full-pcpus-only" => (&mut options.whole_cores, false),
            "strict-cpu-reservation" => (&mut options.strict_reservation, true),
            "distribute-cpus-across-numa" => (&mut options.spread_over_numa, true),
            "prefer-align-cpus-by-uncorecache" => (&mut options.align_by_cache, true),
            "align-by-socket" | "distribute-cpus-across-cores" if kind::boolean(text) == Ok(false) => continue,
            "align-by-socket" | "distribute-cpus-across-cores" => {
                return Err(values.error(KEY, format!("the alpha option {name} is not supported")));
            }
            _ => return Err(values.error(KEY, format!("{name:?} is not an option"))),
        };
        gates::allow(values, beta, KEY, "CPUManagerPolicyBetaOptions")?;
        *option = kind::boolean(text).map_err(|cause| values.error(KEY, format!("{name}: {cause}")))?;
    }
    let cause = "distribute-cpus-across-numa cannot be given with prefer-align-cpus-by-uncorecache";
    values.require(!(options.spread_over_numa && options.align_by_cache), KEY, cause)?;
    let cause = "static needs reservedSystemCPUs, or some cpu in kubeReserved or systemReserved";
    values.require(!reserved.is_zero(), "cpuManagerPolicy", cause)?;
    let reserved = match listed_cpus(values)? {
        cpus if cpus.is_empty() => ReservedCpus::Count(reserved.units().try_into().unwrap_or(usize::MAX)),
        cpus => ReservedCpus::Listed(cpus),
    };
    Ok(Some(StaticCpus { reserved, options }))
}

fn reserved_memory(values: &Values) -> Result<BTreeMap<u32, Resources>, Error> {
    let mut by_node = BTreeMap::<u32, Resources>::new();
    for record in values.items(MEMORY_KEY) {
        let [node, limits] = fields(values, MEMORY_KEY, record, ["numaNode", "limits"]);
        let malformed = || values.error(MEMORY_KEY, BadValue::mismatch("a numaNode and its limits", record));
        let node = whole(node).ok_or_else(malformed)?;
        for (name, amount) in limits.as_object().ok_or_else(malformed)? {
            let fail = |cause: &str| values.error(MEMORY_KEY, format!("NUMA node {node}: {name}: {cause}"));
            let amount =
                kind::quantity(amount.to_string().trim_matches('"')).map_err(|cause| fail(&cause.to_string()))?;
            if name != MEMORY && resources::hugepage_size(name).is_none() {
                return Err(fail("is not memory or huge pages"));
            } else if amount <= Quantity::ZERO {
                return Err(fail("must be above zero"));
            } else if by_node.entry(node).or_default().insert(name.clone(), amount).is_some() {
                return Err(fail("is given twice"));
            }
        }
    }
    Ok(by_node)
}

/// The scheduler goes by allocatable, so the NUMA nodes must keep back exactly what allocatable does.
fn check_memory_total(
    values: &Values,
    by_node: &BTreeMap<u32, Resources>,
    reserved: Quantity,
    eviction: &Eviction,
) -> Result<(), Error> {
    let total: Quantity = by_node.values().filter_map(|limits| limits.get(MEMORY)).copied().sum();
    values.require(!total.is_zero(), "memoryManagerPolicy", "Static needs some memory in reservedMemory")?;
    let hard = eviction.thresholds.iter().find(|each| each.signal == Signal::Memory && each.grace.is_none());
    let wanted = match hard.map(|threshold| threshold.below) {
        // This depends on the machine's memory, which is not known here.
        Some(Amount::Fraction(_)) => return Ok(()),
        Some(Amount::Exact(threshold)) => reserved + threshold,
        None => reserved,
    };
    let cause =
        format!("adds up to {total}, but kubeReserved, systemReserved and evictionHard keep {wanted} of memory");
    values.require(total == wanted, MEMORY_KEY, &cause)
}

fn alignment(values: &Values) -> Result<Alignment, Error> {
    const KEY: &str = "topologyManagerPolicyOptions";
    let policy = match values.text("topologyManagerPolicy") {
        "best-effort" => TopologyPolicy::BestEffort,
        "restricted" => TopologyPolicy::Restricted,
        "single-numa-node" => TopologyPolicy::SingleNumaNode,
        _ => TopologyPolicy::None,
    };
    let scope = if values.text("topologyManagerScope") == "pod" { Scope::Pod } else { Scope::Container };
    let mut alignment = Alignment { policy, scope, ..Alignment::default() };
    for (name, text) in values.pairs(KEY) {
        let fail = |cause: &str| values.error(KEY, format!("{name}: {cause}"));
        match name {
            _ if policy == TopologyPolicy::None => values.warn(KEY, format!("{name} is ignored with the policy none.")),
            "prefer-closest-numa-nodes" => {
                alignment.prefer_closest = kind::boolean(text).map_err(|it| fail(&it.to_string()))?
            }
            "max-allowable-numa-nodes" => {
                let most = text.parse().ok().filter(|most| *most >= 8);
                alignment.max_numa_nodes = most.ok_or_else(|| fail("must be a whole number, at least 8"))?;
            }
            _ => return Err(fail("is not an option")),
        }
    }
    Ok(alignment)
}
