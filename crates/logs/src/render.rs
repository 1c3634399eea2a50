//! Turns the bytes of a log file, in pieces of any size, into what the container wrote.

use std::io::Write;

use jiff::Timestamp;

use crate::line::{LogLine, MAX_RECORD, Output};

/// Which part of a log to give, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Start this many lines before the end.
    pub tail_lines: Option<u64>,
    /// Stop after this much output.
    pub limit_bytes: Option<u64>,
    /// Leave out earlier lines.
    pub since: Option<Timestamp>,
    /// Begin each line with its time.
    pub timestamps: bool,
    /// `None` gives both.
    pub only: Option<Output>,
    /// Begin in the oldest rotated file, and not in the newest.
    pub rotated_files: bool,
}

pub(crate) struct Renderer {
    /// `limit_bytes` counts down.
    options: Options,
    /// The start of a record whose end has not been read yet.
    pending: Vec<u8>,
    /// Set while inside a record that is too long to hold.
    oversized: Option<Rest>,
    mid_line: bool,
    /// So many whole lines are left out before any is given. It counts down.
    pub(crate) lines_to_skip: u64,
}

/// What to do with the rest of a record whose start has been dealt with.
#[derive(Clone, Copy)]
enum Rest {
    Skip,
    Copy { partial: bool },
}

impl Renderer {
    pub(crate) fn new(options: Options) -> Self {
        Self { options, pending: Vec::new(), oversized: None, mid_line: false, lines_to_skip: 0 }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.options.limit_bytes == Some(0)
    }

    pub(crate) fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            match piece.strip_suffix(b"\n") {
                Some(rest) => self.end_record(rest, &mut out),
                None => self.extend_record(piece, &mut out),
            }
        }
        if let Some(left) = &mut self.options.limit_bytes {
            out.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= out.len() as u64;
        }
        out
    }

    /// Gives out a record that the file ends in the middle of.
    pub(crate) fn end_file(&mut self) -> Vec<u8> {
        self.feed(b"\n")
    }

    fn extend_record(&mut self, piece: &[u8], out: &mut Vec<u8>) {
        match self.oversized {
            Some(Rest::Skip) => {}
            Some(Rest::Copy { .. }) => out.extend_from_slice(piece),
            None => {
                self.pending.extend_from_slice(piece);
                if self.pending.len() > MAX_RECORD {
                    let head = std::mem::take(&mut self.pending);
                    self.oversized = Some(self.begin(&head, out));
                }
            }
        }
    }

    fn end_record(&mut self, rest: &[u8], out: &mut Vec<u8>) {
        let outcome = if self.pending.is_empty() && self.oversized.is_none() {
            self.begin(rest, out)
        } else {
            self.extend_record(rest, out);
            let whole = std::mem::take(&mut self.pending);
            self.oversized.take().unwrap_or_else(|| self.begin(&whole, out))
        };
        if let Rest::Copy { partial } = outcome {
            self.mid_line = partial;
            if !partial {
                out.push(b'\n');
            }
        }
    }

    /// Writes as much of a record as there is, unless it is damaged or unwanted.
    fn begin(&mut self, record: &[u8], out: &mut Vec<u8>) -> Rest {
        let Options { since, only, timestamps, .. } = self.options;
        let Some(record) = LogLine::parse(record) else { return Rest::Skip };
        if self.lines_to_skip > 0 {
            self.lines_to_skip -= u64::from(!record.partial);
            return Rest::Skip;
        }
        if since.is_some_and(|since| record.time < since) || only.is_some_and(|only| record.output != only) {
            return Rest::Skip;
        }
        if timestamps && !self.mid_line {
            let _ = write!(out, "{:.9} ", record.time);
        }
        out.extend_from_slice(&record.text);
        Rest::Copy { partial: record.partial }
    }
}
