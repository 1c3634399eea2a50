//! Why a text cannot be read.

use serde_saphyr::{ExternalMessageSource, budget::BudgetBreach, granit_parser::ErrorKind};

use crate::{MAX_BYTES, MAX_DEPTH, MAX_VALUES};

/// Shows the line and the cause. It never quotes the input, which can hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{cause}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    line: Option<usize>,
    pub(crate) cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Cause {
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
    #[error("cannot start a thread to read it: {0}")]
    NoThread(std::io::ErrorKind),
}

impl Error {
    pub(crate) fn new(line: Option<usize>, cause: Cause) -> Self {
        Self { line, cause }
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

impl From<serde_saphyr::Error> for Error {
    fn from(error: serde_saphyr::Error) -> Self {
        Self::new(error.location().and_then(|location| location.line().try_into().ok()), Cause::of(&error))
    }
}

impl Cause {
    /// The library's own messages are not used, since some of them quote the input.
    fn of(error: &serde_saphyr::Error) -> Self {
        use serde_saphyr::Error::*;
        match error {
            AliasError { error, .. } => Self::of(error),
            ExternalMessage { source, msg, .. } => match &**source {
                ExternalMessageSource::Parser(scan) if matches!(scan.kind(), ErrorKind::RecursionLimitExceeded) => {
                    Self::TooDeep
                }
                _ => Self::Syntax(msg.clone()),
            },
            Budget { breach: BudgetBreach::Depth { .. }, .. } | AliasReplayStackDepthExceeded { .. } => Self::TooDeep,
            Budget { .. } | AliasReplayLimitExceeded { .. } => Self::TooMuch,
            RecursiveReferencesRequireWeakTypes { .. } => Self::Cycle,
            UnknownAnchor { .. } => Self::Syntax("an alias has no anchor".into()),
            InvalidScalar { .. }
            | InvalidBinaryBase64 { .. }
            | BinaryNotUtf8 { .. }
            | TaggedScalarCannotDeserializeIntoString { .. } => Self::Tag,
            _ => Self::Syntax("expected a value".into()),
        }
    }
}
