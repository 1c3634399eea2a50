//! Reads YAML or JSON as Kubernetes reads it, within fixed limits. Nothing here does I/O.
//!
//! That means YAML 1.1: `yes` and `off` are booleans, `0644` is octal, `1_0` is ten, and anchors and `<<` work. Of a
//! repeated key the last one counts. The text may be UTF-8 or, with a byte order mark, UTF-16.

#![forbid(unsafe_code)]

mod json;
mod outline;
mod scalar;
mod text;
mod tree;

pub use outline::Outline;
use serde_json::Value;

/// The largest input. The text that aliases copy has the same limit.
pub const MAX_BYTES: usize = 4 << 20;
/// The deepest nesting of lists and maps.
const MAX_DEPTH: usize = 100;
/// The most keys and values, counting those that anchors and aliases copy.
const MAX_VALUES: usize = 200_000;

/// Reads the one document in `bytes`. Empty documents around it are skipped, and nothing at all gives `Value::Null`.
pub fn parse(bytes: &[u8]) -> Result<Value, Error> {
    let text = text::decode(bytes)?;
    match text.trim_start().strip_prefix('{') {
        None => tree::read(&text),
        // Both languages can begin so. If neither reads it, the first key tells which one was meant.
        Some(rest) => json::read(&text).or_else(|as_json| {
            tree::read(&text).map_err(|as_yaml| if rest.trim_start().starts_with('"') { as_json } else { as_yaml })
        }),
    }
}

/// Shows the line and the cause. It never quotes the input, which can hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    line: Option<usize>,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Cause {
    #[error("is too large: the limit is {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("is nested too deeply: the limit is {MAX_DEPTH} levels")]
    TooDeep,
    #[error("is too large: with aliases expanded, the limit is {MAX_VALUES} values and {} MiB", MAX_BYTES >> 20)]
    TooMuch,
    #[error("is not UTF-8 or UTF-16 text")]
    Encoding,
    #[error("has a control character, so it is not YAML or JSON text")]
    ControlCharacter,
    #[error("invalid syntax: {0}")]
    Syntax(String),
    #[error("a second document begins, and only one is allowed")]
    SecondDocument,
    #[error("a key must be a string, a number or a boolean")]
    Key,
    #[error("'<<' takes a map or a list of maps")]
    Merge,
    #[error("an alias is inside its own anchor")]
    Cycle,
    #[error("the value does not fit its tag")]
    Tag,
    #[error("a number must be finite")]
    NotFinite,
}

impl Error {
    fn at(line: usize, cause: Cause) -> Self {
        Self { line: Some(line), cause }
    }

    /// Counted from one.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The message without the line.
    pub fn cause(&self) -> String {
        self.cause.to_string()
    }
}

#[cfg(test)]
mod tests;
