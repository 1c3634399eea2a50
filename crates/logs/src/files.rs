//! A container's log files, under the kubelet's names: `0.log`, `0.log.20250131-235959`, and that with `.gz`.
//!
//! Everything here blocks.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use keelet_host::fs::if_present;
use parking_lot::Mutex;
use rustix::fs::{CWD, RenameFlags, renameat_with};

const STAMP: &str = "%Y%m%d-%H%M%S";
const COMPRESSED: &str = ".gz";
const UNFINISHED: &str = ".tmp";

/// When a file was rotated. It orders the files.
pub(crate) type Stamp = DateTime;

/// The stamp in the name of a rotated file of `live`.
pub(crate) fn stamp_of(live: &Path, name: &OsStr) -> Option<Stamp> {
    let rest = name.to_str()?.strip_prefix(live.file_name()?.to_str()?)?.strip_prefix('.')?;
    let stamp = rest.strip_suffix(COMPRESSED).or(rest.strip_suffix(UNFINISHED)).unwrap_or(rest);
    DateTime::strptime(STAMP, stamp).ok()
}

pub(crate) fn rotated_path(live: &Path, stamp: Stamp) -> PathBuf {
    with_suffix(live, &format!(".{}", stamp.strftime(STAMP)))
}

pub(crate) fn compressed_path(live: &Path, stamp: Stamp) -> PathBuf {
    with_suffix(&rotated_path(live, stamp), COMPRESSED)
}

pub(crate) fn stamps(live: &Path) -> io::Result<BTreeSet<Stamp>> {
    let mut stamps = BTreeSet::new();
    for entry in fs::read_dir(live.parent().unwrap_or(live))? {
        stamps.extend(stamp_of(live, &entry?.file_name()));
    }
    Ok(stamps)
}

/// The live file or, in the middle of a rotation, the one that the runtime still writes.
pub(crate) fn open_newest(live: &Path) -> io::Result<File> {
    if let Some(file) = if_present(File::open(live))? {
        return Ok(file);
    }
    let rotated = stamps(live)?.last().and_then(|stamp| File::open(rotated_path(live, *stamp)).ok());
    rotated.map_or_else(|| File::open(live), Ok)
}

/// The files of one container, for the one who changes them.
pub(crate) struct LogFiles {
    pub live: PathBuf,
    /// Keeps compression from bringing back a file that was removed meanwhile.
    renaming: Mutex<()>,
}

/// What [`LogFiles::set_aside`] did.
pub(crate) struct SetAside {
    /// The new name of the file that was live.
    pub rotated: PathBuf,
    /// The size of the files that had to be deleted before collectors had had their time.
    pub dropped_bytes: u64,
}

impl LogFiles {
    pub(crate) fn new(live: PathBuf) -> Self {
        Self { live, renaming: Mutex::new(()) }
    }

    /// Renames the live file, having made room so that with its successor there are at most `max_files`.
    /// `grace` is the time that collectors are meant to have for a rotated file.
    pub(crate) fn set_aside(&self, max_files: usize, grace: Duration) -> io::Result<SetAside> {
        let _renaming = self.renaming.lock();
        let stamps = stamps(&self.live)?;
        let mut dropped_bytes = 0;
        for stamp in stamps.iter().rev().skip(max_files.saturating_sub(2)) {
            let plain = rotated_path(&self.live, *stamp);
            dropped_bytes += size_if_written_within(&plain, grace).unwrap_or_default();
            for suffix in ["", COMPRESSED, UNFINISHED] {
                if_present(fs::remove_file(with_suffix(&plain, suffix)))?;
            }
        }
        // Names keep their order even with several rotations in a second, or a clock that steps back.
        let now = TimeZone::UTC.to_datetime(Timestamp::now());
        let stamp = stamps.last().map_or(now, |last| now.max(last.saturating_add(SignedDuration::from_secs(1))));
        let rotated = rotated_path(&self.live, stamp);
        fs::rename(&self.live, &rotated)?;
        Ok(SetAside { rotated, dropped_bytes })
    }

    /// Undoes [`Self::set_aside`], unless the runtime has made a new live file after all.
    pub(crate) fn put_back(&self, rotated: &Path) -> io::Result<()> {
        let _renaming = self.renaming.lock();
        match renameat_with(CWD, rotated, CWD, &self.live, RenameFlags::NOREPLACE) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Compresses the rotated files, but for the newest and those written within `grace`: collectors read only plain
    /// files. Says whether any is left for later.
    pub(crate) fn compress_older(&self, grace: Duration) -> io::Result<bool> {
        let stamps = if_present(stamps(&self.live))?.unwrap_or_default();
        let mut left_for_later = false;
        for stamp in stamps.into_iter().rev().skip(1) {
            let plain = rotated_path(&self.live, stamp);
            if size_if_written_within(&plain, grace).is_some() {
                left_for_later = true;
                continue;
            }
            let unfinished = with_suffix(&plain, UNFINISHED);
            let compressed = if_present(self.compress(&plain, &unfinished));
            if_present(fs::remove_file(&unfinished))?;
            compressed?;
        }
        Ok(left_for_later)
    }

    fn compress(&self, plain: &Path, unfinished: &Path) -> io::Result<()> {
        let mut source = File::open(plain)?;
        let target = File::create(unfinished)?;
        target.set_permissions(source.metadata()?.permissions())?;
        let mut encoder = GzEncoder::new(target, Compression::fast());
        io::copy(&mut source, &mut encoder)?;
        encoder.finish()?.sync_data()?;
        let _renaming = self.renaming.lock();
        fs::symlink_metadata(plain)?;
        fs::rename(unfinished, with_suffix(plain, COMPRESSED))?;
        fs::remove_file(plain)
    }
}

fn size_if_written_within(path: &Path, period: Duration) -> Option<u64> {
    let metadata = fs::metadata(path).ok()?;
    (metadata.modified().ok()?.elapsed().ok()? < period).then_some(metadata.len())
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
