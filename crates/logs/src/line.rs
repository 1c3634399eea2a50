//! One line of a log file, in the CRI's format or in Docker's.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;

/// Runtimes split output every 8 or 16 KiB. A line longer than this is handled in pieces.
pub(crate) const MAX_RECORD: usize = 256 << 10;

/// The stream that a container wrote a line to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Output {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct LogLine<'a> {
    pub time: Timestamp,
    pub output: Output,
    /// Without the newline that ends a line.
    pub text: Cow<'a, [u8]>,
    /// A later record carries on with this line.
    pub partial: bool,
}

impl<'a> LogLine<'a> {
    /// Reads a line, given without its newline. `None` if it is damaged.
    pub(crate) fn parse(line: &'a [u8]) -> Option<Self> {
        if line.starts_with(b"{") { Self::parse_docker(line) } else { Self::parse_cri(line) }
    }

    fn parse_cri(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |byte| *byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let output = match fields.next()? {
            b"stdout" => Output::Stdout,
            b"stderr" => Output::Stderr,
            _ => return None,
        };
        let partial = fields.next()?.split(|byte| *byte == b':').next() == Some(b"P");
        Some(Self { time, output, text: fields.next()?.into(), partial })
    }

    fn parse_docker(line: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Entry {
            log: String,
            stream: Output,
            time: Timestamp,
        }
        let Entry { log, stream, time } = serde_json::from_slice(line).ok()?;
        let mut text = log.into_bytes();
        let partial = text.pop_if(|byte| *byte == b'\n').is_none();
        Some(Self { time, output: stream, text: text.into(), partial })
    }
}
