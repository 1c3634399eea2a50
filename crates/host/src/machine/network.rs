//! The traffic counters of a network namespace.

use std::path::Path;

use crate::kernel;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// The interfaces that a process sees, but for loopback and the host's ends of container links.
pub fn interfaces(root: &Path, pid: u32) -> Option<Vec<Interface>> {
    let table = kernel::read(root.join(format!("proc/{pid}/net/dev")))?;
    let ignored = |name: &str| ["lo", "veth", "docker", "nerdctl"].iter().any(|prefix| name.starts_with(prefix));
    Some(table.lines().filter_map(parse).filter(|interface| !ignored(&interface.name)).collect())
}

fn parse(line: &str) -> Option<Interface> {
    let (name, counters) = line.rsplit_once(':')?;
    let counters: Vec<u64> = counters.split_ascii_whitespace().map_while(|count| count.parse().ok()).collect();
    let traffic = |from| {
        let [bytes, packets, errors, dropped] = *counters.get(from..)?.first_chunk()?;
        Some(Traffic { bytes, packets, errors, dropped })
    };
    Some(Interface { name: name.trim().to_owned(), received: traffic(0)?, sent: traffic(8)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_read_by_column() {
        let table = "Inter-| Receive\n lo: 1 1 0 0 0 0 0 0 1 1 0 0\n eth0:9 8 7 6 0 0 0 0 5 4 3 2 0 0 0 0\nbad: 1\n";
        let root = crate::testing::root(&[("proc/7/net/dev", table)]);
        let received = Traffic { bytes: 9, packets: 8, errors: 7, dropped: 6 };
        let sent = Traffic { bytes: 5, packets: 4, errors: 3, dropped: 2 };
        assert_eq!(interfaces(root.path(), 7).unwrap(), [Interface { name: "eth0".into(), received, sent }]);
        assert_eq!(interfaces(root.path(), 8), None);
    }
}
