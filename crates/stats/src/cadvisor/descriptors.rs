//! What a container's processes hold open, from `/proc`. No file that they hold is touched, so none can hang it.

use std::{ffi::CStr, mem::MaybeUninit, os::fd::BorrowedFd, path::Path};

use rustix::fs::{Dir, Mode, OFlags};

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
        let limits =
            pids.first().and_then(|pid| std::fs::read_to_string(host_root.join(format!("proc/{pid}/limits"))).ok());
        let limit = limits.as_deref().and_then(soft_limit);
        let (mut open, mut sockets) = (0, 0);
        for mut table in pids.iter().filter_map(|pid| table(host_root, *pid)) {
            while let Some(Ok(entry)) = table.read() {
                if entry.file_name().to_bytes().starts_with(b".") {
                    continue;
                }
                open += 1;
                if open > MAX_COUNTED {
                    return Self { open: None, sockets: None, limit };
                }
                if open <= MAX_EXAMINED && table.fd().is_ok_and(|table| is_socket(table, entry.file_name())) {
                    sockets += 1;
                }
            }
        }
        // A running container has some, so none means that `/proc` does not show them.
        if open == 0 {
            return Self { open: None, sockets: None, limit };
        }
        Self { open: Some(open), sockets: (open <= MAX_EXAMINED).then_some(sockets), limit }
    }
}

fn table(host_root: &Path, pid: u32) -> Option<Dir> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(host_root.join(format!("proc/{pid}/fd")), flags, Mode::empty()).and_then(Dir::new).ok()
}

fn is_socket(table: BorrowedFd<'_>, descriptor: &CStr) -> bool {
    let mut start = [MaybeUninit::uninit(); 7];
    rustix::fs::readlinkat_raw(table, descriptor, &mut start).is_ok_and(|(start, _)| start == b"socket:")
}

fn soft_limit(limits: &str) -> Option<u64> {
    limits.lines().find_map(|line| line.strip_prefix("Max open files"))?.split_ascii_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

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
