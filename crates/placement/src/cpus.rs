//! The CPU policy `static`: a Guaranteed container that asks for whole CPUs has them to itself.

use std::collections::BTreeMap;

use keelet_model::{
    PodUid,
    resources::{self, CPU},
    topology::Cpu,
};

use crate::{
    CpuOptions, Error, Held, Rejection, ReservedCpus, StaticCpus,
    align::{self, Hint, Nodes},
    claim::Claim,
    cpu_list::{self, CpuSet},
    packing::{CORE, Layout, NUMA_NODE},
};

#[derive(Clone, Debug)]
pub(crate) struct Cpus {
    layout: Layout,
    reserved: CpuSet,
    options: CpuOptions,
    pub(crate) held: Held<CpuSet>,
}

impl Cpus {
    pub(crate) fn new(StaticCpus { reserved, options }: StaticCpus, cpus: BTreeMap<u32, Cpu>) -> Result<Self, Error> {
        let layout = Layout::new(cpus);
        let all = layout.all();
        let reserved = match reserved {
            ReservedCpus::Listed(listed) if !listed.is_empty() && listed.is_subset(&all) => listed,
            ReservedCpus::Listed(listed) => {
                let [listed, all] = [&listed, &all].map(cpu_list::format);
                let cause = format!("{listed:?} must be some of the online CPUs, {all}");
                return Err(Error { field: "reservedSystemCPUs", cause });
            }
            ReservedCpus::Count(count) if (1..=all.len()).contains(&count) => layout.pick(&all, count, options),
            ReservedCpus::Count(count) => {
                let cause = format!("static needs from 1 to {} reserved CPUs, not {count}", all.len());
                return Err(Error { field: "cpuManagerPolicy", cause });
            }
        };
        Ok(Self { layout, reserved, options, held: Held::new() })
    }

    pub(crate) fn allocatable(&self) -> CpuSet {
        &self.layout.all() - &self.reserved
    }

    /// The checkpoint's `defaultCpuSet`.
    pub(crate) fn pool(&self) -> CpuSet {
        if self.options.strict_reservation { self.free() } else { &self.free() | &self.reserved }
    }

    /// Never empty, which a runtime would take to mean every CPU, the exclusive ones too.
    pub(crate) fn for_sharing(&self) -> CpuSet {
        Some(self.pool()).filter(|pool| !pool.is_empty()).unwrap_or_else(|| self.reserved.clone())
    }

    pub(crate) fn lacks(&self, claim: Claim<'_>) -> bool {
        !self.held.get(claim.pod.uid()).is_some_and(|pod| pod.contains_key(claim.name())) && wanted(claim) > 0
    }

    pub(crate) fn hints(&self, claim: Claim<'_>) -> Option<Vec<Hint>> {
        let count = Some(wanted(claim)).filter(|count| *count > 0)?;
        let kept = self.kept(claim);
        let [all, usable, kept] =
            [self.layout.all(), &self.usable() | &kept, kept].map(|cpus| self.layout.groups(&cpus, NUMA_NODE));
        let enough = |by_node: &BTreeMap<u32, CpuSet>, nodes: Nodes| {
            by_node.iter().filter(|(node, _)| nodes.has(**node)).map(|(_, cpus)| cpus.len()).sum::<usize>() >= count
        };
        let now = |nodes: Nodes| nodes.covers(Nodes::of(kept.keys())) && enough(&usable, nodes);
        Some(align::hints(Nodes::of(all.keys()), &|nodes| enough(&all, nodes), &now))
    }

    /// Takes what the pod's init containers leave, then CPUs on `nodes`, then any.
    pub(crate) fn take(&mut self, claim: Claim<'_>, nodes: Option<Nodes>) -> Result<(), Rejection> {
        if !self.lacks(claim) {
            return Ok(());
        }
        let (count, kept, usable) = (wanted(claim), self.kept(claim), self.usable());
        self.check_supply(count, kept.len() + usable.len())?;
        let near = |cpus: &CpuSet| -> CpuSet {
            let by_node = self.layout.groups(cpus, NUMA_NODE).into_iter();
            by_node.filter(|(node, _)| nodes.is_none_or(|nodes| nodes.has(*node))).flat_map(|(_, cpus)| cpus).collect()
        };
        let mut taken = CpuSet::new();
        for source in [near(&kept), near(&usable), kept, usable] {
            if taken.len() < count {
                taken.extend(self.layout.pick(&(&source - &taken), count - taken.len(), self.options));
            }
        }
        self.record(claim, taken);
        Ok(())
    }

    pub(crate) fn adopt(&mut self, claim: Claim<'_>, cpus: CpuSet) -> bool {
        let fits =
            self.lacks(claim) && cpus.len() == wanted(claim) && cpus.is_subset(&(&self.free() | &self.kept(claim)));
        if fits {
            self.record(claim, cpus);
        }
        fits
    }

    /// Takes up one pod of a checkpoint, unless one of its CPUs is now offline, reserved or another's.
    pub(crate) fn restore(&mut self, pod: PodUid, containers: BTreeMap<String, CpuSet>) -> bool {
        self.held.remove(&pod);
        let free = self.free();
        let fits = containers.values().all(|cpus| !cpus.is_empty() && cpus.is_subset(&free));
        if fits && !containers.is_empty() {
            self.held.insert(pod, containers);
        }
        fits
    }

    fn check_supply(&self, count: usize, available: usize) -> Result<(), Rejection> {
        let threads = self.layout.threads_per_core;
        let cause = match (self.options.whole_cores, count > available) {
            (true, _) if !count.is_multiple_of(threads) => {
                format!("requested {count} cpus not multiple cpus per core = {threads}")
            }
            (true, true) => format!(
                "not enough free physical CPUs: available physical CPUs = {available}, requested CPUs = {count}, \
                 CPUs per core = {threads}"
            ),
            (false, true) => {
                return Err(Rejection::unexpected(&format!(
                    "not enough cpus available to satisfy request: requested={count}, available={available}"
                )));
            }
            (_, false) => return Ok(()),
        };
        Err(Rejection { by: None, reason: "SMTAlignmentError", message: format!("SMT Alignment Error: {cause}") })
    }

    fn record(&mut self, claim: Claim<'_>, cpus: CpuSet) {
        self.held.entry(claim.pod.uid().clone()).or_default().insert(claim.name().into(), cpus);
    }

    fn free(&self) -> CpuSet {
        let mut free = self.allocatable();
        for cpu in self.held.values().flat_map(BTreeMap::values).flatten() {
            free.remove(cpu);
        }
        free
    }

    /// The free CPUs that the options allow to be taken.
    fn usable(&self) -> CpuSet {
        let free = self.free();
        if !self.options.whole_cores {
            return free;
        }
        self.layout
            .groups(&self.layout.all(), CORE)
            .into_values()
            .filter(|core| core.is_subset(&free))
            .flatten()
            .collect()
    }

    fn kept(&self, claim: Claim<'_>) -> CpuSet {
        let held = self.held.get(claim.pod.uid()).into_iter().flatten();
        claim.kept(&held.map(|(name, cpus)| (name.as_str(), cpus.clone())).collect::<Vec<_>>())
    }
}

fn wanted(claim: Claim<'_>) -> usize {
    if !claim.is_pinned() {
        return 0;
    }
    let count = claim.peak(&|container| {
        let request = resources::request(container.resources.as_ref(), CPU);
        if request.millis() % 1000 == 0 { request.bytes() } else { 0 }
    });
    count.try_into().unwrap_or(usize::MAX)
}
