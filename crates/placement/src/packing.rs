//! Which of the free CPUs to take, so that they are close together and what is left is not scattered.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use keelet_model::topology::Cpu;

use crate::{CpuOptions, cpu_list::CpuSet};

/// A way to group CPUs.
type Level = fn(&Cpu) -> u32;

pub(crate) const NUMA_NODE: Level = |cpu| cpu.numa_node;
pub(crate) const CORE: Level = |cpu| cpu.core;
const SOCKET: Level = |cpu| cpu.socket;
const CACHE: Level = |cpu| cpu.l3_cache;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    cpus: BTreeMap<u32, Cpu>,
    /// Sockets and NUMA nodes, the larger first: either may contain the other.
    outer: [Level; 2],
    pub(crate) threads_per_core: usize,
}

impl Layout {
    pub(crate) fn new(cpus: BTreeMap<u32, Cpu>) -> Self {
        let count = |level: Level| cpus.values().map(level).collect::<BTreeSet<_>>().len();
        let outer = if count(SOCKET) >= count(NUMA_NODE) { [NUMA_NODE, SOCKET] } else { [SOCKET, NUMA_NODE] };
        Self { outer, threads_per_core: cpus.len().checked_div(count(CORE)).unwrap_or(1), cpus }
    }

    pub(crate) fn all(&self) -> CpuSet {
        self.cpus.keys().copied().collect()
    }

    pub(crate) fn groups(&self, cpus: &CpuSet, level: Level) -> BTreeMap<u32, CpuSet> {
        let mut groups = BTreeMap::<_, CpuSet>::new();
        for (number, cpu) in self.cpus.iter().filter(|(number, _)| cpus.contains(number)) {
            groups.entry(level(cpu)).or_default().insert(*number);
        }
        groups
    }

    /// `count` of `free`, or all of them if there are fewer.
    pub(crate) fn pick(&self, free: &CpuSet, count: usize, options: CpuOptions) -> CpuSet {
        let step = if options.whole_cores { self.threads_per_core } else { 1 };
        let spread = options.spread_over_numa.then(|| self.spread(free, count, step)).flatten();
        spread.unwrap_or_else(|| self.pack(free, count, options.align_by_cache))
    }

    /// Whole sockets and NUMA nodes, then whole caches if asked, then whole cores, then single threads.
    fn pack(&self, free: &CpuSet, count: usize, by_cache: bool) -> CpuSet {
        let (mut free, mut taken) = (free.clone(), CpuSet::new());
        for level in self.outer {
            self.take_whole(level, &mut free, &mut taken, count);
        }
        if by_cache {
            self.take_whole(CACHE, &mut free, &mut taken, count);
            let roomy = self.fullest_first(&free, CACHE).into_iter().find(|cache| taken.len() + cache.len() >= count);
            free = roomy.unwrap_or(free);
        }
        self.take_whole(CORE, &mut free, &mut taken, count);
        let missing = count - taken.len();
        taken.extend(self.fullest_first(&free, CORE).into_iter().flatten().take(missing));
        taken
    }

    fn take_whole(&self, level: Level, free: &mut CpuSet, taken: &mut CpuSet, count: usize) {
        let whole: BTreeSet<_> = self.groups(&self.all(), level).into_values().collect();
        for group in self.fullest_first(free, level) {
            if taken.len() + group.len() <= count && whole.contains(&group) {
                free.retain(|cpu| !group.contains(cpu));
                taken.extend(group);
            }
        }
    }

    /// The free CPUs of each group. Those in the socket and NUMA node with the fewest free come first.
    fn fullest_first(&self, free: &CpuSet, level: Level) -> Vec<CpuSet> {
        let levels = [self.outer[0], self.outer[1], level].map(|level| (level, self.groups(free, level)));
        let rank = |group: &CpuSet| {
            let cpu = self.cpus.get(group.first()?)?;
            Some(levels.each_ref().map(|(level, groups)| (groups.get(&level(cpu)).map(CpuSet::len), level(cpu))))
        };
        let ranked: BTreeMap<_, _> = levels[2].1.values().map(|group| (rank(group), group.clone())).collect();
        ranked.into_values().collect()
    }

    /// Even shares, in multiples of `step`, from as few NUMA nodes as can give them. The emptiest nodes give.
    fn spread(&self, free: &CpuSet, count: usize, step: usize) -> Option<CpuSet> {
        let mut nodes: Vec<_> = self.groups(free, NUMA_NODE).into_values().collect();
        nodes.sort_by_key(|node| Reverse(node.len()));
        let steps = count.is_multiple_of(step).then_some(count / step)?;
        (1..=nodes.len()).find_map(|width| {
            let mut taken = CpuSet::new();
            for (index, node) in nodes.iter().take(width).enumerate() {
                let share = step * (steps / width + usize::from(index < steps % width));
                taken.extend((share <= node.len()).then(|| self.pack(node, share, false))?);
            }
            Some(taken)
        })
    }
}
