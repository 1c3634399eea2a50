//! Made-up machines.

use std::{fs, path::Path};

use tempfile::TempDir;

pub(crate) fn root(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    put(root.path(), files);
    root
}

/// A name that ends in `/` is a directory.
pub(crate) fn put(directory: &Path, files: &[(&str, &str)]) {
    for (name, content) in files {
        let path = directory.join(name);
        if name.ends_with('/') {
            fs::create_dir_all(path).unwrap();
        } else {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }
}

pub(crate) fn content(directory: &Path, name: &str) -> String {
    fs::read_to_string(directory.join(name)).unwrap()
}
