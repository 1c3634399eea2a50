//! Copies of the manifests that last loaded, so that a file that is broken at a restart stops no pod.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder},
    io,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use md5::{Digest, Md5};

/// The manifest follows, byte for byte.
const HEADER: &[u8] = b"keelet last good manifest, version 1\n";
const EXTENSION: &str = "last-good";

pub(crate) struct LastGood<'a>(pub &'a Path);

impl LastGood<'_> {
    pub(crate) fn load(&self, manifest: &Path) -> Option<Vec<u8>> {
        Some(fs::read(self.copy_of(manifest)).ok()?.strip_prefix(HEADER)?.to_vec())
    }

    pub(crate) fn save(&self, manifest: &Path, bytes: &[u8]) -> io::Result<()> {
        if self.load(manifest).is_some_and(|saved| saved == bytes) {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(self.0)?;
        keelet_host::fs::write_atomic(&self.copy_of(manifest), &[HEADER, bytes].concat(), 0o600).inspect_err(|_| {
            // An outdated copy would bring back an outdated pod.
            let _ = fs::remove_file(self.copy_of(manifest));
        })
    }

    pub(crate) fn keep_only<'a>(&self, manifests: impl Iterator<Item = &'a PathBuf>) {
        let wanted: HashSet<_> = manifests.map(|manifest| self.copy_of(manifest)).collect();
        for path in fs::read_dir(self.0).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if path.extension().is_some_and(|extension| extension == EXTENSION) && !wanted.contains(&path) {
                // The next scan tries again.
                let _ = fs::remove_file(path);
            }
        }
    }

    fn copy_of(&self, manifest: &Path) -> PathBuf {
        self.0.join(hex::encode(Md5::digest(manifest.as_os_str().as_bytes()))).with_extension(EXTENSION)
    }
}
