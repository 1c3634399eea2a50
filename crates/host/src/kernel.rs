//! The small text files of `/proc`, `/sys` and cgroupfs.

use std::{
    fmt::Display,
    fs::{File, OpenOptions},
    io::{self, Read, Write},
    os::fd::AsFd,
    path::Path,
};

use rustix::fs::{CWD, Mode, OFlags};

use crate::fs::failed;

const PAGE: usize = 4096;

/// Unlike `read_to_string`, this does not ask for a size that these files do not have.
pub(crate) fn read(path: impl AsRef<Path>) -> Option<String> {
    read_at(CWD, path.as_ref())
}

pub(crate) fn read_at(directory: impl AsFd, path: &Path) -> Option<String> {
    text_of(open(directory, path)?, 1)
}

pub(crate) fn number(path: impl AsRef<Path>) -> Option<u64> {
    number_of(open(CWD, path.as_ref())?)
}

/// For a file that the kernel writes in one piece, as it does a controller's figures: a short read is its end.
pub(crate) fn record_of(file: File) -> Option<String> {
    text_of(file, PAGE)
}

/// Ends with the first read of fewer than `least` bytes.
fn text_of(mut file: File, least: usize) -> Option<String> {
    let (mut bytes, mut buffer) = (Vec::new(), [0; PAGE]);
    loop {
        let count = file.read(&mut buffer).ok()?;
        bytes.extend_from_slice(buffer.get(..count)?);
        if count < least {
            break;
        }
    }
    Some(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

/// The kernel gives a single value in one read.
pub(crate) fn number_of(mut file: File) -> Option<u64> {
    let mut buffer = [0; 32];
    let count = file.read(&mut buffer).ok()?;
    str::from_utf8(buffer.get(..count)?).ok()?.trim().parse().ok()
}

/// A scrape opens thousands of files, and musl's `open` makes a second system call for each.
pub(crate) fn open(directory: impl AsFd, path: &Path) -> Option<File> {
    rustix::fs::openat(directory, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
}

/// A number of `/proc/PID/stat`, by its column in proc(5). The command's name, before it, may hold anything.
pub(crate) fn stat_column(stat: &str, column: usize) -> Option<u64> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(column.checked_sub(3)?)?.parse().ok()
}

/// The kernel takes a value in one write, and the file is never created.
pub(crate) fn write(path: &Path, value: impl Display) -> io::Result<()> {
    let value = value.to_string();
    let written = OpenOptions::new().write(true).truncate(true).open(path);
    written
        .and_then(|mut file| file.write_all(value.as_bytes()))
        .map_err(|error| failed(&format!("write {value:?} to"), path, error))
}

/// The number on the line that starts with the word `key`.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix([' ', '\t']))?;
    rest.split_ascii_whitespace().next()?.parse().ok()
}

/// A [`field`] in kB, as bytes.
pub(crate) fn kibibytes(text: &str, key: &str) -> Option<u64> {
    field(text, key).map(|amount| amount.saturating_mul(1024))
}

/// The names of the directories in `path`, without links to directories.
pub(crate) fn directories(path: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in path.read_dir()? {
        let entry = entry?;
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            names.extend(entry.file_name().into_string());
        }
    }
    Ok(names)
}

/// Clock ticks, as `/proc` counts CPU time.
pub(crate) fn ticks_to_nanos(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / rustix::param::clock_ticks_per_second().max(1))
}
