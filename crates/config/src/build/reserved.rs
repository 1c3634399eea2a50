//! What is kept back from pods, and where that is enforced.

use keelet_model::{
    Quantity,
    resources::{CPU, EPHEMERAL_STORAGE, MEMORY, MemoryQos, PID},
};
use keelet_placement::cpu_list::{self, CpuSet};

use crate::{Enforcement, Error, Gates, Reservation, Reserved, gates, kind, values::Values};

const ENFORCE: &str = "enforceNodeAllocatable";

pub(super) fn reserved(values: &Values) -> Result<Reserved, Error> {
    let levels = values.list(ENFORCE);
    for level in &levels {
        let known = matches!(*level, "pods" | "none")
            || matches!(level.strip_suffix("-compressible").unwrap_or(level), "kube-reserved" | "system-reserved");
        values.require(known, ENFORCE, format!("{level:?} is not pods, kube-reserved, system-reserved or none"))?;
        values.require(*level != "none" || levels.len() == 1, ENFORCE, "none cannot be given with anything else")?;
        let possible = *level == "none" || values.is_on("cgroupsPerQOS");
        values.require(possible, "cgroupsPerQOS", "can be false only if enforceNodeAllocatable is empty")?;
    }
    let mut kube = reservation(values, "kubeReserved", "kube-reserved")?;
    let mut system = reservation(values, "systemReserved", "system-reserved")?;
    let cpus = listed_cpus(values)?;
    if !cpus.is_empty() {
        for cgroup in ["kubeReservedCgroup", "systemReservedCgroup"] {
            values.require(values.text(cgroup).is_empty(), cgroup, "cannot be given with reservedSystemCPUs")?;
        }
        kube.amounts.remove(CPU);
        system.amounts.insert(CPU.into(), Quantity::from_units(cpus.len().try_into().unwrap_or_default()));
    }
    Ok(Reserved {
        kube,
        system,
        enforce_on_pods: levels.contains(&"pods"),
        allocatable_ignores_eviction: values.is_on("experimental-allocatable-ignore-eviction"),
        qos_memory_percent: qos_memory_percent(values)?,
    })
}

fn qos_memory_percent(values: &Values) -> Result<Option<u8>, Error> {
    let mut percent = None;
    for (name, text) in values.pairs("qosReserved") {
        values.require(name == MEMORY, "qosReserved", format!("{name:?} is not memory"))?;
        percent = text.strip_suffix('%').and_then(|number| number.parse().ok()).filter(|percent| *percent <= 100);
        values.require(percent.is_some(), "qosReserved", format!("memory: {text:?} is not from 0% to 100%"))?;
    }
    if percent.is_some() && !Gates::new(values).is_on("QOSReserved") {
        values.warn("qosReserved", "is ignored without the feature gate QOSReserved.");
        return Ok(None);
    }
    Ok(percent)
}

pub(super) fn memory_qos(values: &Values) -> Result<Option<MemoryQos>, Error> {
    const FACTOR: &str = "memoryThrottlingFactor";
    let is_tiered = values.text("memoryReservationPolicy") == "TieredReservation";
    gates::allow(values, is_tiered, "memoryReservationPolicy", "MemoryQoS")?;
    let is_on = Gates::new(values).is_on("MemoryQoS");
    if !is_on && values.is_changed(FACTOR) {
        values.warn(FACTOR, "is ignored without the feature gate MemoryQoS.");
    }
    let throttling_factor = values.get(FACTOR).as_f64().filter(|_| is_on);
    Ok((is_on || is_tiered).then_some(MemoryQos { throttling_factor, is_tiered }))
}

pub(super) fn listed_cpus(values: &Values) -> Result<CpuSet, Error> {
    let text = values.text("reservedSystemCPUs");
    let invalid = || values.error("reservedSystemCPUs", format!("{text:?} is not a list of CPUs such as 0-1,8"));
    cpu_list::parse(text).ok_or_else(invalid)
}

fn reservation(values: &Values, key: &str, level: &str) -> Result<Reservation, Error> {
    let mut reservation = Reservation::default();
    for (name, text) in values.pairs(key) {
        let cause = format!("{name:?} is not cpu, memory, ephemeral-storage or pid");
        values.require([CPU, MEMORY, EPHEMERAL_STORAGE, PID].contains(&name), key, &cause)?;
        let amount = kind::quantity(text).map_err(|cause| values.error(key, format!("{name}: {cause}")))?;
        values.require(amount >= Quantity::ZERO, key, format!("{name}: {text} is negative"))?;
        reservation.amounts.insert(name.into(), amount);
    }
    let (levels, compressible) = (values.list(ENFORCE), format!("{level}-compressible"));
    let (whole, cpu_only) = (levels.contains(&level), levels.contains(&compressible.as_str()));
    values.require(!(whole && cpu_only), ENFORCE, format!("{level} cannot be given with {compressible}"))?;
    let cgroup = values.optional(&format!("{key}Cgroup"));
    if whole || cpu_only {
        let cgroup = cgroup.ok_or_else(|| values.error(ENFORCE, format!("{level} needs {key}Cgroup")))?;
        reservation.enforcement = Some(Enforcement { cgroup, cpu_only });
    }
    Ok(reservation)
}
