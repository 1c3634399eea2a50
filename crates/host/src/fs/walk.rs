//! A depth-first walk by descriptor, which a process that rearranges the tree meanwhile cannot lead out of it.
//!
//! It asks nothing of a filesystem that is mounted inside the tree, so one that hangs or is dead does not stop it.

use std::{
    ffi::{CStr, CString, OsStr},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, StatxFlags},
    io::Errno,
};

use super::failed;

/// Directories below this depth are closed on the way down and found again through `..`, so descriptors never run out.
const KEPT_OPEN: usize = 32;

pub(super) trait Visitor {
    fn entered(&mut self, _directory: &Stat) {}

    /// Anything but a directory.
    fn file(&mut self, parent: BorrowedFd<'_>, name: &CStr) -> io::Result<()>;

    /// A directory that something is mounted on. It is not entered.
    fn mount(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// After all that is in a directory, for each but the top one.
    fn left(&mut self, _parent: BorrowedFd<'_>, _name: &CStr) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Directory {
    fd: OwnedFd,
    stat: Stat,
    mount: u64,
}

/// What a name in a directory turns out to be.
pub(super) enum Child {
    Directory(Directory),
    MountPoint,
    /// Not a directory, or gone.
    Other,
}

/// A directory above the current one.
struct Ancestor {
    open: Option<Directory>,
    identity: (u64, u64, u64),
    /// The child that the walk went into, and those that it has yet to.
    child: CString,
    pending: Vec<CString>,
}

impl Directory {
    pub(super) fn new(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self { stat: rustix::fs::fstat(&fd)?, mount: mount_id(fd.as_fd())?, fd })
    }

    /// `None` if it is absent, or no directory.
    pub(super) fn open(parent: BorrowedFd<'_>, name: impl rustix::path::Arg) -> io::Result<Option<Self>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::openat(parent, name, flags, Mode::empty()) {
            Ok(fd) => Self::new(fd).map(Some),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Opens `name` only once it is known to be on the same mount as this directory.
    pub(super) fn child(&self, name: impl rustix::path::Arg) -> io::Result<Child> {
        // `O_PATH` names a place without opening it, so the filesystem there hears nothing.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let place = match rustix::fs::openat(&self.fd, name, flags, Mode::empty()) {
            Ok(place) => place,
            Err(Errno::NOENT) => return Ok(Child::Other),
            Err(error) => return Err(error.into()),
        };
        if mount_id(place.as_fd())? != self.mount {
            return Ok(Child::MountPoint);
        }
        Ok(Self::open(place.as_fd(), c".")?.map_or(Child::Other, Child::Directory))
    }

    fn identity(&self) -> (u64, u64, u64) {
        (self.mount, self.stat.st_dev, self.stat.st_ino)
    }

    /// Shows the visitor this directory and its files, and returns the names of what may be directories.
    fn scan(&self, visitor: &mut dyn Visitor) -> Result<Vec<CString>, Fault> {
        visitor.entered(&self.stat);
        let mut directories = Vec::new();
        for entry in Dir::new(self.fd.try_clone()?).map_err(io::Error::from)? {
            let entry = entry.map_err(io::Error::from)?;
            let name = entry.file_name();
            match entry.file_type() {
                _ if name == c"." || name == c".." => {}
                FileType::Directory | FileType::Unknown => directories.push(name.to_owned()),
                _ => visitor.file(self.fd(), name).map_err(Fault::at(name))?,
            }
        }
        Ok(directories)
    }
}

/// An error in the current directory, or at one of its entries.
struct Fault(Option<CString>, io::Error);

impl Fault {
    fn at(name: &CStr) -> impl Fn(io::Error) -> Self {
        move |error| Self(Some(name.to_owned()), error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self(None, error)
    }
}

/// `path` and `verb` are for the error.
pub(super) fn walk(top: Directory, path: &Path, verb: &str, visitor: &mut dyn Visitor) -> io::Result<()> {
    let mut ancestors = Vec::new();
    descend(top, &mut ancestors, visitor).map_err(|Fault(entry, error)| {
        let names = ancestors.iter().map(|ancestor| &ancestor.child).chain(&entry);
        let mut at = PathBuf::from(path);
        at.extend(names.map(|name| OsStr::from_bytes(name.to_bytes())));
        failed(verb, &at, error)
    })
}

fn descend(mut here: Directory, ancestors: &mut Vec<Ancestor>, visitor: &mut dyn Visitor) -> Result<(), Fault> {
    let mut pending = here.scan(visitor)?;
    loop {
        if let Some(name) = pending.pop() {
            match here.child(&name).map_err(Fault::at(&name))? {
                Child::Other => visitor.file(here.fd(), &name).map_err(Fault::at(&name))?,
                Child::MountPoint => visitor.mount().map_err(Fault::at(&name))?,
                Child::Directory(child) => {
                    let parent = std::mem::replace(&mut here, child);
                    let identity = parent.identity();
                    let open = (ancestors.len() < KEPT_OPEN).then_some(parent);
                    ancestors.push(Ancestor { open, identity, child: name, pending });
                    pending = here.scan(visitor)?;
                }
            }
        } else if let Some(parent) = ancestors.pop() {
            here = match parent.open {
                Some(open) => open,
                None => Directory::open(here.fd(), c"..")?
                    .filter(|found| found.identity() == parent.identity)
                    .ok_or_else(|| Fault::at(&parent.child)(io::Error::other("it was moved meanwhile")))?,
            };
            visitor.left(here.fd(), &parent.child).map_err(Fault::at(&parent.child))?;
            pending = parent.pending;
        } else {
            return Ok(());
        }
    }
}

/// Unlike the device number, this tells a bind mount from the filesystem that it is on.
fn mount_id(fd: BorrowedFd<'_>) -> io::Result<u64> {
    match rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mask & StatxFlags::MNT_ID.bits() != 0 => Ok(found.stx_mnt_id),
        // Before Linux 5.8, and for a FUSE mount that belongs to another user.
        _ => std::fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd()))?
            .lines()
            .find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok())
            .ok_or_else(|| io::Error::other("the kernel does not say which mount it is on")),
    }
}
