//! Making a directory with just the mode that is asked for.

use std::{ffi::OsStr, io, os::fd::BorrowedFd, thread};

use rustix::{fs::Mode, thread::UnshareFlags};

/// As `mkdirat`, but the umask takes nothing from the mode. Unlike a later `chmod`, a crash cannot come in between.
#[allow(unsafe_code)]
pub fn make_dir_unmasked(parent: BorrowedFd<'_>, name: &OsStr, mode: u32) -> io::Result<()> {
    // Threads share their umask, so this takes one that has left the others.
    let make = || {
        // SAFETY: only unsharing the descriptor table can invalidate what other threads hold, and that stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?;
        rustix::process::umask(Mode::empty());
        Ok(rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(mode))?)
    };
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, make)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, File},
        os::{fd::AsFd, unix::fs::MetadataExt},
    };

    use super::*;

    #[test]
    fn the_umask_is_lifted_for_that_directory_alone() {
        let dir = tempfile::tempdir().unwrap();
        let mode = |name: &str| fs::metadata(dir.path().join(name)).unwrap().mode() & 0o777;
        fs::create_dir(dir.path().join("before")).unwrap();
        make_dir_unmasked(File::open(dir.path()).unwrap().as_fd(), "open".as_ref(), 0o777).unwrap();
        fs::create_dir(dir.path().join("after")).unwrap();
        assert_eq!((mode("open"), mode("after")), (0o777, mode("before")));
    }
}
