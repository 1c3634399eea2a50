//! The kernel's mount table. Asking it touches no mounted filesystem, so a dead server cannot hold it up.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use crate::fs::failed;

const MOUNTINFO: &str = "/proc/thread-self/mountinfo";

/// One line of `mountinfo`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// The filesystem's major and minor number.
    pub device: (u32, u32),
    /// The part of the filesystem that shows at `point`.
    pub root: PathBuf,
    /// Where it is mounted.
    pub point: PathBuf,
    /// Of this mount. The filesystem may be writable through another.
    pub read_only: bool,
    /// Mounts made beneath it reach its peers in other namespaces.
    pub shared: bool,
    /// Its type, such as `ext4`.
    pub filesystem: String,
    /// A device, or whatever the filesystem puts in its place.
    pub source: PathBuf,
    /// The filesystem's own options, such as `rw,size=8192k`.
    pub options: String,
}

impl Mount {
    /// The label that it was given with `-o context=`. The kernel quotes one that has commas.
    pub fn selinux_context(&self) -> Option<&str> {
        let (_, rest) = self.options.split_once(",context=")?;
        rest.strip_prefix('"').map_or(rest.split(',').next(), |quoted| quoted.split('"').next())
    }
}

/// The mounts at one moment. Paths given to it must be absolute and free of symbolic links.
#[derive(Clone, Debug, Default)]
pub struct MountTable(Vec<Mount>);

impl MountTable {
    /// This costs about a millisecond for each few hundred mounts.
    pub fn read() -> io::Result<Self> {
        std::fs::read(MOUNTINFO)
            .map(|text| Self::parse(&text))
            .map_err(|error| failed("read", MOUNTINFO.as_ref(), error))
    }

    /// Lines that are not in the format of `mountinfo` are left out.
    pub fn parse(text: &[u8]) -> Self {
        Self(text.split(|byte| *byte == b'\n').filter_map(parse_line).collect())
    }

    /// In the kernel's order, in which a mount comes after the one that it covers.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Mount> {
        self.0.iter()
    }

    /// The topmost mount at just this path.
    pub fn at(&self, path: &Path) -> Option<&Mount> {
        self.iter().rfind(|mount| mount.point == path)
    }

    /// The mount that the path lies in.
    pub fn containing(&self, path: &Path) -> Option<&Mount> {
        path.ancestors().find_map(|ancestor| self.at(ancestor))
    }

    /// The mounts at or beneath the path, deepest first: the order in which to unmount them.
    pub fn beneath(&self, path: &Path) -> Vec<&Mount> {
        let mut found: Vec<_> = self.iter().filter(|mount| mount.point.starts_with(path)).collect();
        found.sort_by_key(|mount| mount.point.as_os_str().len());
        found.reverse();
        found
    }

    /// The other mounts that show just what the mount at `path` shows, such as binds of it.
    pub fn twins(&self, path: &Path) -> Vec<&Mount> {
        let Some(own) = self.at(path) else { return Vec::new() };
        self.iter()
            .filter(|other| other.device == own.device && other.root == own.root && other.point != path)
            .collect()
    }
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ').skip(2);
    let (major, minor) = str::from_utf8(fields.next()?).ok()?.split_once(':')?;
    let (root, point, flags) = (fields.next()?, fields.next()?, fields.next()?);
    let shared = fields.by_ref().take_while(|tag| *tag != b"-").filter(|tag| tag.starts_with(b"shared:")).count() > 0;
    Some(Mount {
        device: (major.parse().ok()?, minor.parse().ok()?),
        root: unescape(root),
        point: unescape(point),
        read_only: flags.split(|byte| *byte == b',').any(|flag| flag == b"ro"),
        shared,
        filesystem: String::from_utf8_lossy(fields.next()?).into_owned(),
        source: unescape(fields.next()?),
        options: String::from_utf8_lossy(fields.next()?).into_owned(),
    })
}

/// The kernel writes white space and the backslash as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        let (byte, rest) = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(bytes).into(),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const TEXT: &str = "20 1 8:1 / / rw,relatime shared:1 master:2 - ext4 /dev/sda1 rw
21 20 0:30 / /pods/a/v rw - tmpfs tmpfs rw,size=8k
22 21 8:1 /data /pods/a/v/with\\040space ro,nosuid - ext4 /dev/sda1 rw
23 20 8:1 /data /pods/ab rw - ext4  rw
not a mount
";

    #[test]
    fn paths_are_compared_by_component() {
        let table = MountTable::parse(TEXT.as_bytes());
        let points =
            |mounts: Vec<&Mount>| mounts.iter().map(|each| each.point.display().to_string()).collect::<Vec<_>>();
        assert_eq!(points(table.beneath("/pods/a".as_ref())), ["/pods/a/v/with space", "/pods/a/v"]);
        assert_eq!(points(table.twins("/pods/ab".as_ref())), ["/pods/a/v/with space"]);
        assert!(table.at("/pods/a/v/with space".as_ref()).unwrap().read_only);
        assert!(table.containing("/pods/a".as_ref()).unwrap().shared);
        let tmpfs = table.containing("/pods/a/v/x".as_ref()).unwrap();
        assert_eq!((&*tmpfs.filesystem, &*tmpfs.options, tmpfs.shared), ("tmpfs", "rw,size=8k", false));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_name_survives_the_kernels_escaping(name: Vec<u8>) {
            let escape = |byte: &u8| if b" \t\n\\".contains(byte) { format!("\\{byte:03o}").into() } else { vec![*byte] };
            let point: Vec<u8> = name.iter().flat_map(escape).collect();
            let table = MountTable::parse(&[&b"1 1 0:1 / "[..], &point, b" rw - tmpfs tmpfs rw\n", &name].concat());
            prop_assert_eq!(table.0[0].point.as_os_str().as_encoded_bytes(), name);
        }
    }
}
