//! The end of a log file.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use crate::{
    files,
    line::{LogLine, MAX_RECORD},
};

const BLOCK: u64 = 16 << 10;
const MESSAGE_LINES: u64 = 80;
const MESSAGE_BYTES: usize = 2048;

/// The termination message under `FallbackToLogsOnError`: the last 80 lines, cut to their last 2,048 bytes. Blocks.
pub fn tail_for_message(path: &Path) -> io::Result<String> {
    let mut file = files::open_newest(path)?;
    file.seek(SeekFrom::Start(last_lines(&file, MESSAGE_LINES)?.start))?;
    let mut reader = BufReader::new(file);
    let (mut line, mut message) = (Vec::new(), Vec::new());
    while reader.by_ref().take(MAX_RECORD as u64).read_until(b'\n', &mut line)? > 0 {
        if let Some(record) = LogLine::parse(line.strip_suffix(b"\n").unwrap_or(&line)) {
            message.extend_from_slice(&record.text);
            if !record.partial {
                message.push(b'\n');
            }
            message.drain(..message.len().saturating_sub(MESSAGE_BYTES));
        }
        line.clear();
    }
    Ok(String::from_utf8_lossy(&message).into_owned())
}

/// Where the wanted lines of a file begin.
pub(crate) struct Tail {
    pub(crate) start: u64,
    /// How many more lines are wanted from earlier files. `None` if not even a part of one is.
    pub(crate) lacking: Option<u64>,
}

/// The last `count` lines of output. A line that the runtime split counts once, a damaged one not at all.
pub(crate) fn last_lines(file: &File, count: u64) -> io::Result<Tail> {
    let mut lines = Backwards { file, offset: file.metadata()?.len(), buffer: Vec::new() };
    // What follows the last newline is still being written.
    let mut start = lines.next()?.map_or(0, |(start, _)| start);
    let mut found = 0;
    while let Some((offset, line)) = lines.next()? {
        if LogLine::parse(&line).is_some_and(|record| !record.partial || found == 0) {
            if found == count {
                return Ok(Tail { start, lacking: None });
            }
            found += 1;
        }
        start = offset;
    }
    Ok(Tail { start, lacking: (count > 0).then_some(count - found) })
}

/// A file's lines from last to first.
struct Backwards<'a> {
    file: &'a File,
    /// Where `buffer` begins in the file.
    offset: u64,
    buffer: Vec<u8>,
}

impl Backwards<'_> {
    /// A line's position and its first [`MAX_RECORD`] bytes or so.
    fn next(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        loop {
            if let Some(newline) = self.buffer.iter().rposition(|byte| *byte == b'\n') {
                let line = self.buffer.split_off(newline + 1);
                self.buffer.pop();
                return Ok(Some((self.offset + newline as u64 + 1, line)));
            }
            if self.offset == 0 {
                return Ok((!self.buffer.is_empty()).then(|| (0, std::mem::take(&mut self.buffer))));
            }
            let length = self.offset.min(BLOCK);
            self.offset -= length;
            let mut block = vec![0; length as usize];
            self.file.read_exact_at(&mut block, self.offset)?;
            self.buffer.truncate(MAX_RECORD);
            block.append(&mut self.buffer);
            self.buffer = block;
        }
    }
}
