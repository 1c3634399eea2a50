//! Eviction thresholds.

use std::{collections::BTreeMap, time::Duration};

use keelet_model::Quantity;

use crate::{Amount, Error, Eviction, Signal, Threshold, bad_value::BadValue, duration, kind, values::Values};

pub(super) fn eviction(values: &Values, enforces_pods: bool) -> Result<Eviction, Error> {
    let reclaims = by_signal(values, "evictionMinimumReclaim", |text| amount(text).map(Some))?;
    let graces = by_signal(values, "evictionSoftGracePeriod", |text| {
        let nanos = duration::parse(text)?.try_into().map_err(|_| BadValue::Negative(text.into()))?;
        Ok(Some(Duration::from_nanos(nanos)))
    })?;
    let mut thresholds = Vec::new();
    for (key, soft) in [("evictionHard", false), ("evictionSoft", true)] {
        for (signal, (name, below)) in by_signal(values, key, threshold)? {
            let grace = if soft { graces.get(&signal).map(|(_, grace)| *grace) } else { None };
            values.require(grace.is_some() == soft, key, format!("{name}: needs an evictionSoftGracePeriod"))?;
            let minimum_reclaim = reclaims.get(&signal).map(|(_, amount)| *amount);
            thresholds.push(Threshold { signal, below, grace, minimum_reclaim });
        }
    }
    // Pods that are held to the allocatable memory can run out of it long before the machine does.
    let hard = |signal| thresholds.iter().position(|each| each.signal == signal && each.grace.is_none());
    if let (Some(index), None, true) = (hard(Signal::Memory), hard(Signal::AllocatableMemory), enforces_pods) {
        thresholds.insert(index + 1, Threshold { signal: Signal::AllocatableMemory, ..thresholds[index] });
    }
    Ok(Eviction {
        thresholds,
        pressure_transition_period: values.duration("evictionPressureTransitionPeriod"),
        max_pod_grace: values.number("evictionMaxPodGracePeriod").map(Duration::from_secs),
        local_storage_isolation: values.is_on("localStorageCapacityIsolation"),
    })
}

/// The entries of the map `key` for which `parse` gives something, each with its signal's name.
fn by_signal<'a, T>(
    values: &'a Values,
    key: &str,
    parse: fn(&str) -> Result<Option<T>, BadValue>,
) -> Result<BTreeMap<Signal, (&'a str, T)>, Error> {
    let mut found = BTreeMap::new();
    for (name, text) in values.pairs(key) {
        let signal = match name {
            "memory.available" => Signal::Memory,
            "allocatableMemory.available" => Signal::AllocatableMemory,
            "nodefs.available" => Signal::NodeFsBytes,
            "nodefs.inodesFree" => Signal::NodeFsInodes,
            "imagefs.available" => Signal::ImageFsBytes,
            "imagefs.inodesFree" => Signal::ImageFsInodes,
            "pid.available" => Signal::Pids,
            "containerfs.available" | "containerfs.inodesFree" => {
                values.warn(key, format!("{name} is ignored. It follows nodefs or imagefs, as in the kubelet."));
                continue;
            }
            _ => return Err(values.error(key, format!("{name:?} is not an eviction signal"))),
        };
        if let Some(parsed) = parse(text).map_err(|cause| values.error(key, format!("{name}: {cause}")))? {
            found.insert(signal, (name, parsed));
        }
    }
    Ok(found)
}

/// `0%` and `100%` switch a threshold off.
fn threshold(text: &str) -> Result<Option<Amount>, BadValue> {
    match amount(text)? {
        _ if matches!(text, "0%" | "100%") => Ok(None),
        Amount::Exact(quantity) if quantity.is_zero() => Err(BadValue::Rule("must be above zero; 0% switches it off")),
        amount => Ok(Some(amount)),
    }
}

fn amount(text: &str) -> Result<Amount, BadValue> {
    let Some(percent) = text.strip_suffix('%') else {
        let quantity = kind::quantity(text)?;
        return if quantity < Quantity::ZERO {
            Err(BadValue::Negative(text.into()))
        } else {
            Ok(Amount::Exact(quantity))
        };
    };
    let percent = percent.parse::<f32>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    percent
        .map(|percent| Amount::Fraction(percent / 100.0))
        .ok_or_else(|| BadValue::unreadable(text, "from 0% to 100%"))
}
