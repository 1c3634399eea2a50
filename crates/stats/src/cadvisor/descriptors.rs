//! What a container's processes hold open, from `/proc`. No file that they hold is touched, so none can hang it.

use std::{fs, path::Path};

/// Past this many descriptors a container has no socket count, since each costs a system call.
const MAX_EXAMINED: u64 = 20_000;
/// Past this many it has no count at all, so that one container cannot hold up a scrape.
const MAX_COUNTED: u64 = 1_000_000;

/// `None` is a figure that is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Descriptors {
    pub(super) open: Option<u64>,
    pub(super) sockets: Option<u64>,
    /// The soft limit of the first process.
    pub(super) limit: Option<u64>,
}

impl Descriptors {
    /// A process that has ended meanwhile holds none.
    pub(super) fn read(host_root: &Path, pids: &[u32]) -> Self {
        let limits = pids.first().and_then(|pid| fs::read_to_string(host_root.join(format!("proc/{pid}/limits"))).ok());
        let limit = limits.as_deref().and_then(soft_limit);
        let tables = pids.iter().filter_map(|pid| fs::read_dir(host_root.join(format!("proc/{pid}/fd"))).ok());
        let (mut open, mut sockets) = (0, 0);
        for entry in tables.flat_map(|table| table.map_while(Result::ok)) {
            open += 1;
            if open > MAX_COUNTED {
                return Self { open: None, sockets: None, limit };
            }
            if open <= MAX_EXAMINED && is_socket(&entry.path()) {
                sockets += 1;
            }
        }
        // A running container has some, so none means that `/proc` does not show them.
        if open == 0 {
            return Self { open: None, sockets: None, limit };
        }
        Self { open: Some(open), sockets: (open <= MAX_EXAMINED).then_some(sockets), limit }
    }
}

fn is_socket(descriptor: &Path) -> bool {
    fs::read_link(descriptor).is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"socket:"))
}

fn soft_limit(limits: &str) -> Option<u64> {
    limits.lines().find_map(|line| line.strip_prefix("Max open files"))?.split_ascii_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn descriptors_are_added_up_over_the_processes_that_are_still_there() {
        let root = tempfile::tempdir().unwrap();
        for (link, target) in [("7/fd/0", "/dev/null"), ("7/fd/3", "socket:[1]"), ("9/fd/0", "/socket:")] {
            let link = root.path().join("proc").join(link);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(target, link).unwrap();
        }
        let limits = "Max processes  5  6  processes\nMax open files  1024  524288  files\n";
        fs::write(root.path().join("proc/7/limits"), limits).unwrap();
        let expected = Descriptors { open: Some(3), sockets: Some(1), limit: Some(1024) };
        assert_eq!(Descriptors::read(root.path(), &[7, 8, 9]), expected);
        assert_eq!(Descriptors::read(root.path(), &[8]), Descriptors::default());
    }
}
