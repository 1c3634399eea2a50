//! `fsGroup`: handing a volume's files to a group. The walk is by descriptor, as other pods may be writing meanwhile.

use std::{ffi::CStr, os::fd::OwnedFd, path::Path};

use keelet_model::{Failure, Pod};
use rustix::{
    fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat},
    io::{Errno, Result as Attempt},
};

use crate::files::{self, OrCannot};

pub(crate) const SET_GROUP_ID: u32 = 0o2000;
/// Each level takes two descriptors.
const DEEPEST: usize = 1024;
const STEPS_PER_CHECK: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ownership {
    pub(crate) group: u32,
    access: u32,
    trust_root: bool,
}

impl Ownership {
    /// For a volume that ends with the pod, where `fsGroupChangePolicy` has no say.
    pub(crate) fn of(pod: &Pod, read_only: bool) -> Option<Self> {
        let group = pod.spec().security_context.as_ref()?.fs_group?;
        let group = i32::try_from(group).ok()?.try_into().ok()?;
        Some(Self { group, access: if read_only { 0o440 } else { 0o660 }, trust_root: false })
    }

    pub(crate) fn with_policy(self, pod: &Pod) -> Self {
        let policy = pod.spec().security_context.as_ref().and_then(|context| context.fs_group_change_policy.as_deref());
        Self { trust_root: policy == Some("OnRootMismatch"), ..self }
    }

    pub(crate) fn file_mode(self, mode: u32) -> u32 {
        mode | self.access
    }

    pub(crate) fn dir_mode(self, mode: u32) -> u32 {
        mode | self.access | 0o110 | SET_GROUP_ID
    }

    /// A directory changes after its content, so a root that matches means that a walk got to its end. As with the
    /// kubelet, files that refuse the change do not keep the pod from starting.
    ///
    /// `is_wanted` is asked now and then, and the walk fails once it says no.
    pub(crate) fn apply(self, root: &Path, is_wanted: &dyn Fn() -> bool) -> Result<(), Failure> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let top = rustix::fs::open(root, flags, Mode::empty()).or_cannot("open", root)?;
        if self.trust_root && self.is_met(&rustix::fs::fstat(&top).or_cannot("inspect", root)?) {
            return Ok(());
        }
        let mut open = vec![(list(&top).or_cannot("list", root)?, top)];
        let mut steps = 0_u64;
        let mut refusals = 0_u64;
        let mut last_error = None;
        while let Some((listing, directory)) = open.last_mut() {
            steps += 1;
            if steps.is_multiple_of(STEPS_PER_CHECK) && !is_wanted() {
                return Err(Failure::failed("the volume is being torn down"));
            }
            let step = match listing.next() {
                Some(entry) => entry.and_then(|entry| self.visit(directory, entry.file_name())),
                None => {
                    let changed = self.change(directory);
                    open.pop();
                    changed.map(|()| None)
                }
            };
            let error = match step {
                Ok(Some(_)) if open.len() >= DEEPEST => Errno::NAMETOOLONG,
                Ok(deeper) => {
                    open.extend(deeper);
                    continue;
                }
                Err(Errno::NOENT) => continue,
                Err(error) => error,
            };
            refusals += 1;
            last_error = Some(error);
        }
        if let Some(error) = last_error {
            tracing::warn!(volume = %files::shown(root), refusals, %error, "fsGroup could not be applied to every file");
        }
        Ok(())
    }

    /// Changes a file, or returns a directory to go into.
    fn visit(self, directory: &OwnedFd, name: &CStr) -> Attempt<Option<(Dir, OwnedFd)>> {
        if name == c"." || name == c".." {
            return Ok(None);
        }
        let file =
            rustix::fs::openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        match list(&file) {
            Ok(listing) => Ok(Some((listing, file))),
            Err(Errno::NOTDIR | Errno::LOOP) => self.change(&file).map(|()| None),
            Err(error) => Err(error),
        }
    }

    fn change(self, file: &OwnedFd) -> Attempt<()> {
        let stat = rustix::fs::fstat(file)?;
        if self.is_met(&stat) {
            return Ok(());
        }
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        let owned = rustix::fs::chownat(file, c"", None, Some(Gid::from_raw(self.group)), flags);
        if !FileType::from_raw_mode(stat.st_mode).is_symlink() {
            rustix::fs::chmod(files::path_of(file), Mode::from_raw_mode(self.wanted_mode(&stat)))?;
        }
        owned
    }

    fn wanted_mode(self, stat: &Stat) -> u32 {
        let is_dir = FileType::from_raw_mode(stat.st_mode).is_dir();
        if is_dir { self.dir_mode(stat.st_mode) } else { self.file_mode(stat.st_mode) }
    }

    fn is_met(self, stat: &Stat) -> bool {
        stat.st_gid == self.group && stat.st_mode == self.wanted_mode(stat)
    }
}

fn list(directory: &OwnedFd) -> Attempt<Dir> {
    Dir::new(rustix::fs::openat(directory, c".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
