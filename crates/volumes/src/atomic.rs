//! Replaces all the files of a volume in one step, in the layout that applications watch for:
//!
//! ```text
//! ..2025_01_02_03_04_05.123/key    a generation
//! ..data -> ..2025_01_02_03_04_05.123
//! key -> ..data/key
//! ```
//!
//! Renaming `..data` is the commit. All else follows from it, so any call repairs what a crash left.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, DirEntry, OpenOptions, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown, symlink},
    path::{Component, Path, PathBuf},
};

use bytes::Bytes;
use keelet_model::{Failure, Timestamp, text::printable};

use crate::{
    files::{self, OrCannot},
    ownership::Ownership,
};

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";

/// No `Debug`: the bytes may be secret.
pub(crate) struct File {
    pub(crate) bytes: Bytes,
    pub(crate) mode: u32,
    pub(crate) user: Option<u32>,
}

/// Files by paths that are known to stay inside the volume.
#[derive(Default)]
pub(crate) struct Content(BTreeMap<PathBuf, File>);

impl Content {
    pub(crate) fn add(&mut self, path: &str, file: File) -> Result<(), Failure> {
        let clean: PathBuf = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
        let fault = if clean.as_os_str().is_empty() {
            "must not be empty"
        } else if clean.is_absolute() {
            "must be relative path"
        } else if clean.components().any(|part| part == Component::ParentDir) {
            "must not contain '..'"
        } else if is_reserved(&clean) {
            "must not start with '..'"
        } else {
            self.0.insert(clean, file);
            return Ok(());
        };
        Err(Failure::failed(format_args!("invalid path: {fault}: {}", printable(path))))
    }

    pub(crate) fn merge(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn is_in(&self, generation: &Path) -> bool {
        self.0.iter().all(|(path, file)| fs::read(generation.join(path)).is_ok_and(|found| found == file.bytes))
            && count_files(generation) == Ok(self.0.len())
    }
}

/// Touches nothing if the volume has this content already. After a failure it has the old content.
pub(crate) fn write(
    volume: &Path,
    content: &Content,
    ownership: Option<Ownership>,
    in_use: &[OsString],
) -> Result<(), Failure> {
    let is_current = current(volume).is_some_and(|generation| content.is_in(&generation));
    let written = if is_current { Ok(()) } else { commit(volume, content, ownership) };
    written.and(settle(volume, in_use).map(drop))
}

/// Makes the links match the committed generation and says whether there is one. Any other is removed, unless
/// its name is among those `in_use`.
pub(crate) fn settle(volume: &Path, in_use: &[OsString]) -> Result<bool, Failure> {
    let generation = current(volume);
    let names = generation.as_deref().map(files::entries).transpose()?.unwrap_or_default();
    let mut unlinked: BTreeSet<_> = names.iter().map(DirEntry::file_name).collect();
    let mut stale = Vec::new();
    for entry in files::entries(volume)? {
        let (name, path) = (entry.file_name(), entry.path());
        let is_wanted =
            unlinked.remove(&name) || name == DATA || in_use.contains(&name) || generation.as_ref() == Some(&path);
        // Plain directories are the mount points of nested volumes.
        if !is_wanted && (is_reserved(name.as_ref()) || entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            stale.push(path);
        }
    }
    let linked = unlinked.iter().try_for_each(|name| {
        let link = volume.join(name);
        symlink(Path::new(DATA).join(name), &link).or_cannot("link", &link)
    });
    for path in stale {
        files::remove_tree(&path)?;
    }
    linked.map(|()| generation.is_some())
}

fn current(volume: &Path) -> Option<PathBuf> {
    Some(volume.join(fs::read_link(volume.join(DATA)).ok()?.file_name()?)).filter(|generation| generation.is_dir())
}

fn commit(volume: &Path, content: &Content, ownership: Option<Ownership>) -> Result<(), Failure> {
    let name = format!("..{}.{}", Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
    let generation = volume.join(&name);
    // Directories and links take their group from the volume's root, which is set-group-ID under an fsGroup.
    let dir_mode = ownership.map_or(0o755, |ownership| ownership.dir_mode(0o755));
    let directories: BTreeSet<_> =
        content.0.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for directory in directories.iter().map(|directory| generation.join(directory)) {
        fs::create_dir(&directory).or_cannot("create", &directory)?;
        files::set_mode(&directory, dir_mode)?;
    }
    for (path, file) in &content.0 {
        let path = generation.join(path);
        write_file(&path, file, ownership).or_cannot("write", &path)?;
    }
    let next = volume.join(NEXT_DATA);
    files::unless(ErrorKind::NotFound, fs::remove_file(&next))
        .and_then(|()| symlink(&name, &next))
        .and_then(|()| fs::rename(&next, volume.join(DATA)))
        .or_cannot("switch the content of", volume)
}

fn write_file(path: &Path, file: &File, ownership: Option<Ownership>) -> io::Result<()> {
    let mut open = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    open.write_all(&file.bytes)?;
    if file.user.is_some() || ownership.is_some() {
        fchown(&open, file.user, ownership.map(|ownership| ownership.group))?;
    }
    open.set_permissions(Permissions::from_mode(
        ownership.map_or(file.mode, |ownership| ownership.file_mode(file.mode)),
    ))
}

fn count_files(directory: &Path) -> Result<usize, Failure> {
    let count = |entry: &DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => count_files(&entry.path()),
        _ => Ok(1),
    };
    files::entries(directory)?.iter().map(count).sum()
}

fn is_reserved(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(b"..")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::tests::{names, read};

    fn file(text: &str) -> File {
        File { bytes: text.to_owned().into(), mode: 0o644, user: None }
    }

    fn content(pairs: &[(&str, &str)]) -> Content {
        let mut content = Content::default();
        for (path, text) in pairs {
            content.add(path, file(text)).unwrap();
        }
        content
    }

    #[test]
    fn only_a_change_makes_a_new_generation() {
        let dir = tempfile::tempdir().unwrap();
        let mut generations = Vec::new();
        for pairs in [&[("a", "1"), ("d/e/b", "2")][..], &[("a", "1"), ("./d//e/b", "2")], &[("a", "1")], &[]] {
            write(dir.path(), &content(pairs), None, &[]).unwrap();
            for (path, text) in pairs {
                assert_eq!(read(dir.path().join(path)), *text);
            }
            assert_eq!(names(dir.path()).len(), pairs.len() + 2);
            generations.push(current(dir.path()).unwrap());
        }
        assert_eq!(generations.windows(2).map(|pair| pair[0] == pair[1]).collect::<Vec<_>>(), [true, false, false]);
    }

    #[test]
    fn a_crash_on_either_side_of_the_commit_is_repaired() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path();
        write(volume, &content(&[("old", "1")]), None, &[]).unwrap();
        fs::create_dir(volume.join("..half")).unwrap();
        fs::write(volume.join("..half/new"), "").unwrap();
        symlink("..half", volume.join(NEXT_DATA)).unwrap();
        assert_eq!(read(volume.join("old")), "1");

        let new = content(&[("new", "2")]);
        commit(volume, &new, None).unwrap();
        let committed = current(volume);
        write(volume, &new, None, &[]).unwrap();
        assert_eq!(current(volume), committed);
        assert_eq!(names(volume)[1..], ["..data", "new"]);
        assert_eq!(fs::read_link(volume.join("new")).unwrap(), Path::new("..data/new"));
    }

    #[test]
    fn a_write_that_fails_half_way_leaves_the_old_content_alone() {
        let dir = tempfile::tempdir().unwrap();
        write(dir.path(), &content(&[("a", "old")]), None, &[]).unwrap();
        let before = names(dir.path());
        write(dir.path(), &content(&[("a", "new"), (&"z".repeat(300), "")]), None, &[]).unwrap_err();
        assert_eq!((names(dir.path()), read(dir.path().join("a"))), (before, "old".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_accepted_path_leaves_its_generation(path in "[a./]{0,8}") {
            let mut content = Content::default();
            prop_assert_eq!(content.add(&path, file("")).is_ok(), content.0.len() == 1);
            for path in content.0.keys() {
                prop_assert!(path.components().all(|part| matches!(part, Component::Normal(_))) && !is_reserved(path));
            }
        }
    }
}
