//! The files that `fileKeyRef` takes variables from.
//!
//! A line is `KEY='value'`, where the value may span lines and has no escapes. `KEY=value`, which a backslash continues
//! on the next line, is the form that Kubernetes 1.34 reads. The first line for a key wins.

use std::str::Lines;

const BLANKS: [char; 2] = [' ', '\t'];

/// A fault in a file. It never quotes the file, which could hold secrets.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum SyntaxError {
    #[error("line {0} is not KEY='value'")]
    NotAnAssignment(usize),
    #[error("the quote that opens on line {0} is not closed")]
    UnclosedQuote(usize),
    #[error("the value that begins on line {0} has more than a comment after its closing quote")]
    AfterQuote(usize),
    #[error("the value that begins on line {0} ends in a backslash, and nothing continues it")]
    NoContinuation(usize),
}

/// A file's lines, and the number of the last one that was taken.
struct Cursor<'a> {
    lines: Lines<'a>,
    number: usize,
}

/// The value of `key`. An empty one counts as absent.
pub(super) fn lookup(file: &str, key: &str) -> Result<Option<String>, SyntaxError> {
    let mut cursor = Cursor { lines: file.trim_start_matches('\u{feff}').lines(), number: 0 };
    while let Some(line) = cursor.next_line() {
        if is_blank_or_comment(line) {
            continue;
        }
        let assignment = line.split_once('=').filter(|(name, _)| !name.trim().is_empty());
        let (name, rest) = assignment.ok_or(SyntaxError::NotAnAssignment(cursor.number))?;
        let value = match rest.strip_prefix('\'') {
            Some(rest) => cursor.quoted(rest)?,
            // As in a shell, `KEY= 'word'` assigns nothing.
            None if rest.trim_start_matches(BLANKS).starts_with('\'') => String::new(),
            None => cursor.unquoted(rest)?,
        };
        if name.trim() == key {
            return Ok(Some(value).filter(|value| !value.is_empty()));
        }
    }
    Ok(None)
}

fn is_blank_or_comment(text: &str) -> bool {
    matches!(text.trim_start_matches(BLANKS).chars().next(), None | Some('#'))
}

impl<'a> Cursor<'a> {
    fn next_line(&mut self) -> Option<&'a str> {
        self.number += 1;
        self.lines.next()
    }

    /// `rest` follows the opening quote.
    fn quoted(&mut self, mut rest: &'a str) -> Result<String, SyntaxError> {
        let (first_line, mut value) = (self.number, String::new());
        loop {
            match rest.split_once('\'') {
                Some((end, after)) if is_blank_or_comment(after) => return Ok(value + end),
                Some(_) => return Err(SyntaxError::AfterQuote(first_line)),
                None => value.extend([rest, "\n"]),
            }
            rest = self.next_line().ok_or(SyntaxError::UnclosedQuote(first_line))?;
        }
    }

    fn unquoted(&mut self, mut rest: &'a str) -> Result<String, SyntaxError> {
        let (first_line, mut value) = (self.number, String::new());
        while let Some(part) = rest.trim().strip_suffix('\\') {
            value.extend([part.trim_end(), " "]);
            let next = self.next_line().filter(|line| !is_blank_or_comment(line));
            rest = next.ok_or(SyntaxError::NoContinuation(first_line))?;
        }
        Ok((value + rest.trim()).trim_start().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn both_forms_are_read() {
        for (file, value) in [
            ("# K='no'\n\n  K='a $b \\n' # note\nK='later'", Some("a $b \\n")),
            ("\u{feff}A='x\r\nK=inside'\r\nK='one\r\ntwo'\r\n", Some("one\ntwo")),
            ("K = plain words \\\n  and more ", Some("plain words and more")),
            ("K=''\nK='later'", None),
            ("K= 'word'", None),
            ("KEY='other'", None),
        ] {
            assert_eq!(lookup(file, "K").unwrap().as_deref(), value, "{file:?}");
        }
    }

    #[test]
    fn a_fault_names_its_line() {
        for (file, error) in [
            ("A='1'\nK", SyntaxError::NotAnAssignment(2)),
            ("='1'", SyntaxError::NotAnAssignment(1)),
            ("\nK='open\nmore", SyntaxError::UnclosedQuote(2)),
            ("K='a'b", SyntaxError::AfterQuote(1)),
            ("K=a\\\n# note", SyntaxError::NoContinuation(1)),
        ] {
            assert_eq!(lookup(file, "K"), Err(error), "{file:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn quotes_protect_any_text(value in "[a-zK=#\\\\ \né]{1,24}") {
            prop_assert_eq!(lookup(&format!("A='{value}'\nK='{value}'"), "K"), Ok(Some(value)));
        }
    }
}
