//! What is wrong with a manifest, and where.

use std::fmt;

use keelet_model::text::{printable, truncate};

/// Paths and causes can hold a manifest's own text, of any length.
const LONGEST_TEXT: usize = 400;
const MOST_FINDINGS: usize = 20;

/// Whether a problem keeps the manifest from being used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The manifest is not used.
    Error,
    /// The manifest is used all the same.
    Warning,
}

/// Displays as one line that is safe for a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub severity: Severity,
    /// The file or the URL.
    pub origin: String,
    pub line: Option<usize>,
    /// Such as `spec.containers[0].image`.
    pub field: Option<String>,
    pub cause: String,
}

impl Problem {
    pub(crate) fn error(origin: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self {
            severity: Severity::Error,
            origin: origin.to_string(),
            line: None,
            field: None,
            cause: cause.to_string(),
        }
    }

    pub(crate) fn warning(origin: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self { severity: Severity::Warning, ..Self::error(origin, cause) }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable(&self.origin))?;
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if let Some(field) = &self.field {
            write!(f, "{}: ", printable(field))?;
        }
        f.write_str(&printable(&self.cause))
    }
}

/// The first few errors and warnings of one document, as field path and cause.
#[derive(Default)]
pub(crate) struct Findings {
    errors: Vec<(String, String)>,
    warnings: Vec<(String, String)>,
}

impl Findings {
    pub(crate) fn error(&mut self, path: &str, cause: impl fmt::Display) {
        note(&mut self.errors, path, &cause);
    }

    pub(crate) fn warning(&mut self, path: &str, cause: impl fmt::Display) {
        note(&mut self.warnings, path, &cause);
    }

    pub(crate) fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub(crate) fn locate(self, origin: &str, outline: &keelet_yaml::Outline) -> impl Iterator<Item = Problem> {
        let errors = self.errors.into_iter().map(|finding| (Severity::Error, finding));
        let warnings = self.warnings.into_iter().map(|finding| (Severity::Warning, finding));
        errors.chain(warnings).map(move |(severity, (path, cause))| Problem {
            severity,
            origin: origin.to_owned(),
            line: outline.line(&path),
            field: Some(path).filter(|path| !path.is_empty()),
            cause,
        })
    }
}

fn note(list: &mut Vec<(String, String)>, path: &str, cause: &dyn fmt::Display) {
    if list.len() < MOST_FINDINGS {
        list.push((truncate(path, LONGEST_TEXT).to_owned(), truncate(&cause.to_string(), LONGEST_TEXT).to_owned()));
    }
}
