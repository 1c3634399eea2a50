//! What can be wrong with a single value. Whoever knows its file or flag puts that in front.

use keelet_model::{InvalidQuantity, text::truncate};
use serde_json::Value;

/// How much of a value a message quotes, in bytes.
const LONGEST_QUOTE: usize = 200;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadValue {
    /// Text that cannot be parsed as what is wanted.
    #[error("{text:?} is not {wanted}")]
    Unreadable { text: String, wanted: &'static str },
    /// A value of the wrong type, or outside its bounds.
    #[error("must be {wanted}, not {found}")]
    Mismatch { wanted: String, found: String },
    #[error("{text:?} has no '{separator}'")]
    NoSeparator { text: String, separator: char },
    #[error("{0} is negative")]
    Negative(String),
    #[error(transparent)]
    Quantity(#[from] InvalidQuantity),
    /// A rule that is broken, for a value that need not or must not be quoted.
    #[error("{0}")]
    Rule(&'static str),
}

impl BadValue {
    pub(crate) fn unreadable(text: &str, wanted: &'static str) -> Self {
        Self::Unreadable { text: text.to_owned(), wanted }
    }

    pub(crate) fn mismatch(wanted: &str, found: &Value) -> Self {
        Self::Mismatch { wanted: wanted.to_owned(), found: truncate(&found.to_string(), LONGEST_QUOTE).to_owned() }
    }
}
