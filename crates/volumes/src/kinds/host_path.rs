//! `hostPath`: a path on the node, checked or created according to its type.

use std::{
    fs::{self, FileType, OpenOptions},
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::{Component, Path, PathBuf},
};

use keelet_model::{Failure, api, launch::Volume};

use super::Request;
use crate::files::{self, OrCannot};

pub(super) async fn set_up(
    request: Request<'_>,
    source: &api::HostPathVolumeSource,
    read_only: bool,
) -> Result<Volume, Failure> {
    let path = without_backsteps("HostPath", &source.path)?;
    let kind = source.type_.clone().unwrap_or_default();
    request.touch(&path, move |path| check(path, &kind)).await?;
    Ok(Volume::Path { path, read_only, relabel: false, group: None })
}

pub(super) fn without_backsteps(field: &str, path: &str) -> Result<PathBuf, Failure> {
    let path = PathBuf::from(path);
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Failure::failed(format_args!("invalid {field} `{}`: must not contain '..'", files::shown(&path))));
    }
    Ok(path)
}

fn check(path: &Path, kind: &str) -> Result<(), Failure> {
    if kind.is_empty() {
        // Any answer will do. But the runtime would hang where this does, and could then not remove the container.
        let _ = fs::metadata(path);
        return Ok(());
    }
    let (fits, noun): (fn(&FileType) -> bool, _) = match kind {
        "Directory" | "DirectoryOrCreate" => (FileType::is_dir, "directory"),
        "File" | "FileOrCreate" => (FileType::is_file, "file"),
        "Socket" => (FileType::is_socket, "socket file"),
        "CharDevice" => (FileType::is_char_device, "character device"),
        "BlockDevice" => (FileType::is_block_device, "block device"),
        _ => return Err(Failure::failed(format_args!("{kind:?} is an invalid volume type"))),
    };
    let mismatch =
        || Failure::failed(format_args!("hostPath type check failed: {} is not a {noun}", files::shown(path)));
    match fs::metadata(path) {
        Ok(found) if fits(&found.file_type()) => Ok(()),
        Ok(_) => Err(mismatch()),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(mismatch().context(error)),
        Err(_) if kind == "DirectoryOrCreate" => files::make_dirs_with(path, 0o755),
        Err(_) if kind == "FileOrCreate" => {
            OpenOptions::new().append(true).create(true).mode(0o644).open(path).map(drop).or_cannot("create", path)
        }
        Err(_) => Err(mismatch()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn each_type_accepts_its_own_kind_only() {
        let dir = tempfile::tempdir().unwrap();
        let [directory, file, socket, absent] = ["a/b", "file", "socket", "x/y"].map(|name| dir.path().join(name));
        check(&directory, "DirectoryOrCreate").unwrap();
        check(&file, "FileOrCreate").unwrap();
        check(&absent, "FileOrCreate").unwrap_err();
        UnixListener::bind(&socket).unwrap();
        let paths = [&*directory, &file, &socket, "/dev/null".as_ref(), &absent];
        for (own, kind) in ["Directory", "File", "Socket", "CharDevice"].into_iter().enumerate() {
            assert_eq!(
                paths.map(|path| check(path, kind).is_ok()),
                std::array::from_fn(|index| index == own),
                "{kind}"
            );
        }
        let refusal = check("/dev/null".as_ref(), "BlockDevice").unwrap_err();
        assert_eq!(refusal.message, "hostPath type check failed: /dev/null is not a block device");
        assert!(without_backsteps("HostPath", "/var/../etc").is_err());
    }
}
