//! The rotated files that come before the newest one, for a reader that wants them too.
//!
//! One file is open at a time, and none is held in memory. A file that rotation deletes before its turn is left out.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;
use jiff::Timestamp;
use keelet_host::fs::if_present;

use crate::{
    disk::READS,
    files::{self, Stamp},
    reader::CHUNK,
    render::{Options, Renderer},
};

/// The default has no files.
#[derive(Default)]
pub(crate) struct History {
    live: PathBuf,
    /// The files that have not been opened yet, oldest first, each with the number of lines to leave out at its start.
    unread: VecDeque<(Stamp, u64)>,
    open: Option<Box<dyn Read + Send>>,
}

impl History {
    /// The files that are older than `newest`, but for those that were last written before `since`. Blocks.
    pub(crate) fn before(live: &Path, newest: &File, since: Option<Timestamp>) -> io::Result<Self> {
        let mut unread = VecDeque::new();
        for stamp in files::stamps(live)? {
            let plain = if_present(fs::metadata(files::rotated_path(live, stamp)))?;
            // It may have been rotated since it was opened.
            if plain.as_ref().map(MetadataExt::ino) == Some(newest.metadata()?.ino()) {
                break;
            }
            let Some(file) = plain.or(if_present(fs::metadata(files::compressed_path(live, stamp)))?) else { continue };
            // File times come from a coarser clock than the times of lines.
            if since.is_none_or(|since| file.mtime().saturating_add(1) >= since.as_second()) {
                unread.push_back((stamp, 0));
            }
        }
        // Files are deleted oldest first, so those that were listed may be newer.
        if newest.metadata()?.nlink() == 0 {
            unread.clear();
        }
        Ok(Self { live: live.to_owned(), unread, open: None })
    }

    /// Only the last `count` lines, and the start of one that goes on in the newest file.
    pub(crate) async fn last_lines(mut self, mut count: u64) -> io::Result<Self> {
        let mut wanted = VecDeque::new();
        while let Some((stamp, _)) = self.unread.pop_back() {
            let lines = count_lines(&self.live, stamp).await?;
            wanted.push_front((stamp, lines.saturating_sub(count)));
            if lines > count {
                break;
            }
            count -= lines;
        }
        Ok(Self { unread: wanted, ..self })
    }

    /// The next output, which may be empty. `None` once every file has been read. Blocks.
    pub(crate) fn advance(&mut self, renderer: &mut Renderer) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = &mut self.open else {
            let Some((stamp, skipped)) = self.unread.pop_front() else { return Ok(None) };
            self.open = open(&self.live, stamp)?;
            renderer.lines_to_skip = if self.open.is_some() { skipped } else { 0 };
            return Ok(Some(Vec::new()));
        };
        let mut block = Vec::new();
        let is_at_end = match file.take(CHUNK).read_to_end(&mut block) {
            Ok(length) => length == 0,
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::InvalidData | ErrorKind::UnexpectedEof
                ) =>
            {
                tracing::warn!(path = %self.live.display(), %error, "skipping the rest of a damaged rotated log");
                true
            }
            Err(error) => return Err(error),
        };
        let mut output = renderer.feed(&block);
        if is_at_end {
            self.open = None;
            output.extend(renderer.end_file());
        }
        Ok(Some(output))
    }
}

/// A compressed file cannot be read from its end, so this reads all of it.
async fn count_lines(live: &Path, stamp: Stamp) -> io::Result<u64> {
    let mut file = History { live: live.to_owned(), unread: [(stamp, u64::MAX)].into(), open: None };
    let mut renderer = Renderer::new(Options::default());
    loop {
        let output;
        (output, file, renderer) = READS.run(live, move || Ok((file.advance(&mut renderer)?, file, renderer))).await?;
        if output.is_none() {
            // It stays zero for a file that has gone.
            return Ok(if renderer.lines_to_skip == 0 { 0 } else { u64::MAX - renderer.lines_to_skip });
        }
    }
}

/// The plain file goes only once the compressed one is whole, so in this order neither is missed.
fn open(live: &Path, stamp: Stamp) -> io::Result<Option<Box<dyn Read + Send>>> {
    if let Some(plain) = if_present(File::open(files::rotated_path(live, stamp)))? {
        return Ok(Some(Box::new(plain)));
    }
    let Some(compressed) = if_present(File::open(files::compressed_path(live, stamp)))? else { return Ok(None) };
    Ok(Some(Box::new(GzDecoder::new(compressed))))
}
