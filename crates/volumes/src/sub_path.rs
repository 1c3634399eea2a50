//! `subPath`: one part of a volume, pinned by a bind mount that no container can redirect.
//!
//! Links are resolved by name first, because an absolute link that stays inside a host path is allowed. That result is
//! not trusted: it is then opened beneath the volume with no link followed, and the open file is what gets mounted.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::ErrorKind,
    os::fd::{AsFd, OwnedFd},
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use keelet_host::mount::{self, MountTable};
use keelet_model::{
    Failure, WaitingReason,
    launch::{SubPath, SubPaths},
};
use rustix::{
    fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, StatxFlags},
    io::{Errno, Result as Attempt},
};

use crate::{
    Shared, Volumes,
    files::{self, OrCannot},
    layout, unmount,
};

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

#[async_trait]
impl SubPaths for Volumes {
    async fn bind(&self, request: SubPath<'_>) -> Result<PathBuf, Failure> {
        bind(&self.0, request).await.map_err(|failure| {
            let SubPath { volume, container, .. } = request;
            failure
                .context(format_args!(
                    "failed to prepare subPath for volumeMount {volume:?} of container {container:?}"
                ))
                .with_reason(WaitingReason::CreateContainerConfigError)
        })
    }
}

async fn bind(shared: &Shared, request: SubPath<'_>) -> Result<PathBuf, Failure> {
    let pod = shared.layout.pod(request.pod);
    // A volume in the pod's directory is at `<plugin>/<name>`, where a claim has the persistent volume's name. The
    // kubelet files the binds under that name too.
    let mut place = request.volume_path.strip_prefix(pod.join(layout::VOLUMES)).into_iter().flatten();
    let plugin = place.next().unwrap_or_default();
    let name = place.next().unwrap_or(request.volume.as_ref());
    let target = pod.join(layout::SUB_PATHS).join(name).join(request.container).join(request.index.to_string());

    // An update must not remove the file between here and the bind.
    let is_generated = layout::GENERATED.iter().any(|generated| plugin == *generated);
    let _no_update = if is_generated { Some(shared.lock(request.pod, request.volume_path).await) } else { None };
    let (volume, part) = (request.volume_path.to_owned(), PathBuf::from(request.sub_path));
    let whole = volume.join(&part);
    let open_source = move || {
        let file = open(&volume, &part)?;
        Ok(Arc::new(Source { stat: rustix::fs::fstat(&file).or_cannot("inspect", &part)?, file }))
    };
    let source = shared.threads.quick.run(request.pod, &whole, open_source).await?;

    // An earlier bind is kept only if it shows the same file: the volume may have been updated since.
    let lock = shared.lock(request.pod, &target).await;
    let (wanted, place) = (source.clone(), target.clone());
    if !lock.run(move || Ok(wanted.shows_at(&place))).await? {
        unmount::discard(shared, &lock, &target).await?;
        let place = target.clone();
        lock.run(move || source.make_mount_point(&place).and_then(|()| source.bind(&place))).await?;
    }
    Ok(target)
}

/// The file or directory that a `subPath` leads to.
struct Source {
    file: OwnedFd,
    stat: Stat,
}

impl Source {
    /// Goes by cached facts, since what is mounted at `target` may hang.
    fn shows_at(&self, target: &Path) -> bool {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        rustix::fs::statx(CWD, target, flags, StatxFlags::INO).is_ok_and(|found| {
            let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
            (device, found.stx_ino) == (self.stat.st_dev, self.stat.st_ino)
        })
    }

    fn make_mount_point(&self, target: &Path) -> Result<(), Failure> {
        files::make_parent(target)?;
        let is_dir = FileType::from_raw_mode(self.stat.st_mode).is_dir();
        if is_dir { fs::create_dir(target) } else { File::create(target).map(drop) }.or_cannot("create", target)
    }

    fn bind(&self, target: &Path) -> Result<(), Failure> {
        mount::bind(&files::path_of(&self.file), target).map_err(Failure::failed)
    }
}

/// The generations of a generated volume that the binds in this directory show.
///
/// They outlive an update, because a container cannot start on a bind whose file has been deleted.
pub(crate) fn bound_generations(binds: &Path) -> Result<Vec<OsString>, Failure> {
    let Ok(binds) = binds.canonicalize() else { return Ok(Vec::new()) };
    let table = MountTable::read().map_err(Failure::failed)?;
    let names = table.beneath(&binds).into_iter().flat_map(|mount| mount.root.iter());
    Ok(names.filter(|name| name.as_encoded_bytes().starts_with(b"..")).map(OsString::from).collect())
}

/// Opens the part, making the directories that are missing with the mode of the volume's root.
pub(crate) fn open(volume: &Path, part: &Path) -> Result<OwnedFd, Failure> {
    let refuse = |fault: &str| Failure::failed(format_args!("subPath `{}` {fault}", files::shown(part)));
    // One message for every bad link, so that a pod learns nothing of what exists on the node.
    let astray = || refuse("does not lead to a place inside the volume");
    if part.is_absolute() {
        return Err(refuse("must not be an absolute path"));
    }
    if part.components().any(|step| step == Component::ParentDir) {
        return Err(refuse("must not contain '..'"));
    }
    let volume = volume.canonicalize().or_cannot("resolve", volume)?;
    let root = rustix::fs::open(&volume, HANDLE, Mode::empty()).or_cannot("open", &volume)?;
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&root).or_cannot("inspect", &volume)?.st_mode);

    // By components, which drops a slash at the end. With one, a file would not be found.
    let whole: PathBuf = volume.join(part).components().collect();
    let (existing, resolved) =
        whole.ancestors().find_map(|prefix| Some((prefix, prefix.canonicalize().ok()?))).ok_or_else(astray)?;
    let inside = resolved.strip_prefix(&volume).map_err(|_| astray())?;
    let mut file = open_beneath(root, inside).map_err(|_| astray())?;
    for name in whole.strip_prefix(existing).map_err(|_| astray())? {
        // A directory that exists is never changed, so a crash must not leave one that the pod cannot write to.
        let is_new = match keelet_host::umask::make_dir_unmasked(file.as_fd(), name, mode.as_raw_mode()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            made => made.map(|()| true).or_cannot("create", part)?,
        };
        let flags = HANDLE | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        file = rustix::fs::openat(&file, name, flags, Mode::empty()).map_err(|_| astray())?;
        // For the set-id bits, which `mkdir` takes from the parent alone.
        if is_new {
            rustix::fs::chmod(files::path_of(&file), mode).or_cannot("set the mode of", part)?;
        }
    }
    Ok(file)
}

/// `path` has plain names only.
fn open_beneath(root: OwnedFd, path: &Path) -> Attempt<OwnedFd> {
    if path.as_os_str().is_empty() {
        return Ok(root);
    }
    match rustix::fs::openat2(&root, path, HANDLE, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS) {
        // Before Linux 5.6, or under a filter that does not know the call.
        Err(Errno::NOSYS | Errno::PERM) => open_stepwise(root, path),
        opened => opened,
    }
}

fn open_stepwise(root: OwnedFd, path: &Path) -> Attempt<OwnedFd> {
    path.iter().try_fold(root, |directory, name| {
        let file = rustix::fs::openat(&directory, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
        if FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).is_symlink() {
            Err(Errno::LOOP)
        } else {
            Ok(file)
        }
    })
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::fs::symlink,
        sync::atomic::{AtomicBool, Ordering},
    };

    use rustix::fs::{CWD, RenameFlags};
    use tempfile::TempDir;

    use super::*;
    use crate::tests::{mode, names};

    fn scene() -> (TempDir, PathBuf, PathBuf) {
        let dir = tempfile::tempdir().unwrap();
        let [volume, outside] = ["volume", "outside"].map(|name| dir.path().canonicalize().unwrap().join(name));
        fs::create_dir_all(volume.join("real")).unwrap();
        fs::create_dir(&outside).unwrap();
        symlink(&outside, volume.join("absolute")).unwrap();
        (dir, volume, outside)
    }

    fn place(file: &OwnedFd) -> PathBuf {
        fs::read_link(files::path_of(file)).unwrap()
    }

    #[test]
    fn links_are_followed_only_within_the_volume() {
        let (_dir, volume, outside) = scene();
        symlink("real", volume.join("inward")).unwrap();
        symlink(volume.join("real"), volume.join("round")).unwrap();
        symlink("../outside", volume.join("relative")).unwrap();
        symlink("../outside/new", volume.join("dangling")).unwrap();
        symlink("loop", volume.join("loop")).unwrap();
        fs::write(volume.join("file"), "").unwrap();
        for part in ["file/", "./file", "file/.", "file//"] {
            assert_eq!(place(&open(&volume, part.as_ref()).unwrap()), volume.join("file"));
        }
        for part in ["real", "./inward/", "round"] {
            assert_eq!(place(&open(&volume, part.as_ref()).unwrap()), volume.join("real"));
        }
        for part in ["absolute", "absolute/new", "relative", "dangling", "dangling/x", "loop", "..", "real/../..", "/"]
        {
            assert!(open(&volume, part.as_ref()).is_err(), "{part}");
        }
        assert!(names(&outside).is_empty());
    }

    #[test]
    fn missing_dirs_get_the_volumes_mode() {
        let (_dir, volume, _) = scene();
        files::set_mode(&volume, 0o2777).unwrap();
        open(&volume, "a/b".as_ref()).unwrap();
        assert_eq!([mode(volume.join("a")), mode(volume.join("a/b"))], [0o2777; 2]);
    }

    #[test]
    fn both_ways_to_open_refuse_a_link() {
        let (_dir, volume, outside) = scene();
        fs::write(outside.join("file"), "").unwrap();
        for way in [open_beneath, open_stepwise] {
            let attempt = |path: &str| way(File::open(&volume).unwrap().into(), path.as_ref()).is_ok();
            assert_eq!(["real", "absolute", "absolute/file"].map(attempt), [true, false, false]);
        }
    }

    #[test]
    fn swapping_a_dir_for_a_link_meanwhile_gains_nothing() {
        let (_dir, volume, outside) = scene();
        let done = AtomicBool::new(false);
        let places: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                let (directory, link) = (volume.join("real"), volume.join("absolute"));
                while !done.load(Ordering::Relaxed) {
                    rustix::fs::renameat_with(CWD, &directory, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                }
            });
            let places = (0..2000).filter_map(|_| Some(place(&open(&volume, "real/new".as_ref()).ok()?))).collect();
            done.store(true, Ordering::Relaxed);
            places
        });
        assert!(places.iter().all(|place| place.starts_with(&volume)) && names(&outside).is_empty());
    }
}
