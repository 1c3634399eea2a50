//! What is kept of each manifest across a restart: its last good content, so that a broken file stops no pod, and its
//! pod's UID, so that one which was adopted stays. Every call blocks.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder},
    io,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use md5::{Digest, Md5};

use crate::StaticPodSettings;

/// A kind of file in the store. Its content follows its header.
struct Kind {
    extension: &'static str,
    header: &'static [u8],
}

/// The manifest, byte for byte.
const COPY: Kind = Kind { extension: "last-good", header: b"keelet last good manifest, version 1\n" };
/// The meaning, a space and the UID.
const UID: Kind = Kind { extension: "uid", header: b"keelet static pod UID, version 1\n" };

/// The UID that a manifest of this meaning runs under.
pub(crate) struct UidRecord {
    pub meaning: String,
    pub uid: String,
}

pub(crate) struct Store {
    directory: PathBuf,
}

impl Store {
    pub(crate) fn new(settings: &StaticPodSettings) -> Self {
        Self { directory: settings.root_dir.manifest_copies() }
    }

    pub(crate) fn last_good(&self, manifest: &Path) -> Option<Vec<u8>> {
        read(&self.file_for(manifest, &COPY), &COPY)
    }

    /// Those of all manifests.
    pub(crate) fn uid_records(&self) -> Vec<UidRecord> {
        let record = |path: PathBuf| {
            let text = String::from_utf8(read(&path, &UID)?).ok()?;
            let (meaning, uid) = text.split_once(' ')?;
            Some(UidRecord { meaning: meaning.into(), uid: uid.into() })
        };
        self.files(&UID).filter_map(record).collect()
    }

    pub(crate) fn save(&self, manifest: &Path, bytes: &[u8], UidRecord { meaning, uid }: &UidRecord) -> io::Result<()> {
        self.write(manifest, &COPY, bytes)?;
        self.write(manifest, &UID, format!("{meaning} {uid}").as_bytes())
    }

    /// Removes what is kept of any other manifest. What cannot be removed is tried again at the next call.
    pub(crate) fn keep_only(&self, manifests: &[PathBuf]) {
        for kind in [&COPY, &UID] {
            let wanted: HashSet<_> = manifests.iter().map(|manifest| self.file_for(manifest, kind)).collect();
            for path in self.files(kind).filter(|path| !wanted.contains(path)) {
                let _ = fs::remove_file(path);
            }
        }
    }

    fn write(&self, manifest: &Path, kind: &Kind, content: &[u8]) -> io::Result<()> {
        let path = self.file_for(manifest, kind);
        if read(&path, kind).is_some_and(|saved| saved == content) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        keelet_host::fs::write_atomic(&path, &[kind.header, content].concat(), 0o600).inspect_err(|_| {
            // An outdated file would bring back an outdated pod.
            let _ = fs::remove_file(&path);
        })
    }

    fn files(&self, kind: &'static Kind) -> impl Iterator<Item = PathBuf> {
        let paths = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.extension().is_some_and(|extension| extension == kind.extension))
    }

    fn file_for(&self, manifest: &Path, kind: &Kind) -> PathBuf {
        self.directory.join(hex::encode(Md5::digest(manifest.as_os_str().as_bytes()))).with_extension(kind.extension)
    }
}

fn read(path: &Path, kind: &Kind) -> Option<Vec<u8>> {
    Some(fs::read(path).ok()?.strip_prefix(kind.header)?.to_vec())
}
