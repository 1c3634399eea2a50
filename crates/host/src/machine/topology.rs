//! CPUs, caches and NUMA nodes, from sysfs.

use std::{collections::BTreeMap, io, path::Path};

use keelet_model::topology::{Cpu, NumaNode, Topology};

use crate::{
    fs::failed,
    kernel::{self, kibibytes},
};

/// More CPUs than any kernel can be built for.
const MOST_CPUS: u32 = 1 << 16;

pub fn topology(root: &Path) -> io::Result<Topology> {
    let system = root.join("sys/devices/system");
    let online = system.join("cpu/online");
    let numbers = list(&online);
    if numbers.is_empty() {
        return Err(failed("read the list of CPUs in", &online, io::ErrorKind::InvalidData.into()));
    }
    let mut cpus: BTreeMap<u32, Cpu> =
        numbers.iter().map(|number| (*number, cpu(&system.join(format!("cpu/cpu{number}")), *number))).collect();

    let names = kernel::directories(&system.join("node")).unwrap_or_default();
    let mut ids: Vec<u32> = names.iter().filter_map(|name| name.strip_prefix("node")?.parse().ok()).collect();
    ids.sort_unstable();
    let mut numa_nodes = BTreeMap::new();
    for id in &ids {
        let directory = system.join(format!("node/node{id}"));
        for number in list(&directory.join("cpulist")) {
            cpus.entry(number).and_modify(|cpu| cpu.numa_node = *id);
        }
        let [meminfo, distances] =
            ["meminfo", "distance"].map(|it| kernel::read(directory.join(it)).unwrap_or_default());
        let distances = distances.split_whitespace().filter_map(|distance| distance.parse().ok());
        let node = NumaNode {
            memory_bytes: kibibytes(&meminfo, &format!("Node {id} MemTotal:")).unwrap_or_default(),
            hugepages: hugepages(&directory),
            distances: ids.iter().copied().zip(distances).collect(),
        };
        numa_nodes.insert(*id, node);
    }
    if numa_nodes.is_empty() {
        let memory = kernel::read(root.join("proc/meminfo")).and_then(|info| kibibytes(&info, "MemTotal:"));
        let hugepages = hugepages(&root.join("sys/kernel/mm"));
        numa_nodes.insert(0, NumaNode { memory_bytes: memory.unwrap_or_default(), hugepages, ..NumaNode::default() });
    }
    Ok(Topology { cpus, numa_nodes })
}

/// The number of pages by page size, from the `hugepages` directory in `parent`.
pub(super) fn hugepages(parent: &Path) -> BTreeMap<u64, u64> {
    let directory = parent.join("hugepages");
    let pool = |name: &String| {
        let size: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some((size.checked_mul(1024)?, kernel::number(directory.join(name).join("nr_hugepages"))?))
    };
    kernel::directories(&directory).unwrap_or_default().iter().filter_map(pool).collect()
}

fn cpu(directory: &Path, number: u32) -> Cpu {
    let small = |path| kernel::number(path).and_then(|value| u32::try_from(value).ok());
    // Some virtual machines say -1.
    let socket = small(directory.join("topology/physical_package_id")).unwrap_or_default();
    let mut caches = (0..8).map(|index| directory.join(format!("cache/index{index}")));
    let l3_cache = caches
        .find(|cache| small(cache.join("level")) == Some(3))
        .and_then(|cache| small(cache.join("id")).or_else(|| list(&cache.join("shared_cpu_list")).into_iter().min()));
    let core = list(&directory.join("topology/thread_siblings_list")).into_iter().min().unwrap_or(number);
    Cpu { numa_node: 0, socket, core, l3_cache: l3_cache.unwrap_or(socket) }
}

fn list(path: &Path) -> Vec<u32> {
    kernel::read(path).and_then(|text| parse_list(&text)).unwrap_or_default()
}

/// A list such as `0-3,8`.
fn parse_list(text: &str) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for part in text.trim().split_terminator(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        numbers.extend(first.parse::<u32>().ok()?..=last.parse().ok().filter(|last| *last < MOST_CPUS)?);
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::testing::{put, root};

    #[test]
    fn two_sockets_with_smt_split_caches_and_sparse_numa_nodes() {
        let root = root(&[]);
        let system = root.path().join("sys/devices/system");
        put(&system, &[("cpu/online", "0-6\n")]);
        for number in 0..8 {
            let core = number % 4;
            put(
                &system.join(format!("cpu/cpu{number}")),
                &[
                    ("topology/physical_package_id", &(core / 2).to_string()),
                    ("topology/thread_siblings_list", &format!("{core},{}\n", core + 4)),
                    ("cache/index0/level", "1"),
                    ("cache/index3/level", "3"),
                    ("cache/index3/id", &(10 + core).to_string()),
                ],
            );
        }
        for (id, cpus, distance) in [(0, "0-1,4-5", "10 21 30"), (2, "2-3,6-7", "21 10 30"), (10, "\n", "30 30 10")] {
            put(
                &system.join(format!("node/node{id}")),
                &[
                    ("cpulist", cpus),
                    ("distance", distance),
                    ("meminfo", &format!("Node {id} MemTotal:     1024 kB\n")),
                    ("hugepages/hugepages-1048576kB/nr_hugepages", "2"),
                ],
            );
        }
        let found = topology(root.path()).unwrap();
        assert_eq!((found.cpus.len(), found.numa_nodes.len()), (7, 3));
        assert_eq!(found.cpus[&5], Cpu { numa_node: 0, socket: 0, core: 1, l3_cache: 11 });
        assert_eq!(found.cpus[&6], Cpu { numa_node: 2, socket: 1, core: 2, l3_cache: 12 });
        let distances = [(0, 21), (2, 10), (10, 30)].into();
        assert_eq!(
            found.numa_nodes[&2],
            NumaNode { memory_bytes: 1 << 20, hugepages: [(1 << 30, 2)].into(), distances }
        );
    }

    #[test]
    fn a_kernel_without_numa_has_one_node() {
        let root = root(&[
            ("sys/devices/system/cpu/online", "0,1\n"),
            ("sys/devices/system/cpu/cpu1/topology/physical_package_id", "-1\n"),
            ("proc/meminfo", "MemTotal: 8 kB\n"),
        ]);
        let found = topology(root.path()).unwrap();
        assert_eq!(found.cpus[&1], Cpu { core: 1, ..Cpu::default() });
        assert_eq!(found.numa_nodes, [(0, NumaNode { memory_bytes: 8192, ..NumaNode::default() })].into());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_list_is_bounded_or_refused(text in "[0-9,é -]{0,14}") {
            prop_assert!(parse_list(&text).unwrap_or_default().iter().all(|number| *number < MOST_CPUS));
        }
    }
}
