//! Standard output: what it can show, and the only way to it outside the live view.

use std::{
    env,
    io::{self, ErrorKind, IsTerminal, Write},
};

use keelet_model::{Failure, text::printable};
use serde::Serialize;

use crate::text::{self, Line};

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
    pub(crate) colour: bool,
    /// `None` if it is not a terminal, and lines are never wrapped or cut.
    pub(crate) columns: Option<usize>,
}

impl Output {
    pub(crate) fn detect(json: bool) -> Self {
        let terminal = io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb");
        let colour = terminal && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { json, colour, columns: terminal.then(|| terminal_size().0) }
    }

    pub(crate) fn is_interactive(self) -> bool {
        !self.json && self.columns.is_some() && io::stdin().is_terminal()
    }

    pub(crate) fn show(self, value: &impl Serialize, view: impl FnOnce() -> Vec<Line>) -> Result<(), Failure> {
        let text = if self.json { json(value)? } else { text::render(&view(), self.colour) };
        write(text.as_bytes())
    }
}

/// Columns and rows. A serial console reports zeros.
pub(crate) fn terminal_size() -> (usize, usize) {
    let size = termion::terminal_size().ok().filter(|(columns, rows)| *columns > 0 && *rows > 0);
    size.map_or((80, 24), |(columns, rows)| (columns.into(), rows.into()))
}

/// A reader that has seen enough, such as `head`, is no error.
pub(crate) fn write(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::failed(error).context("cannot write")),
        _ => Ok(()),
    }
}

/// JSON requires only the ASCII controls to be escaped, but terminals obey others too.
pub(crate) fn json(value: &impl Serialize) -> Result<String, Failure> {
    let mut safe = String::new();
    let mut buffer = [0; 4];
    for c in serde_json::to_string_pretty(value).map_err(Failure::failed)?.chars() {
        let raw = &*c.encode_utf8(&mut buffer);
        if c == '\n' || printable(raw) == raw {
            safe.push(c);
        } else {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        }
    }
    Ok(safe + "\n")
}
