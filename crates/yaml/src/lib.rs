//! Reads YAML or JSON as Kubernetes reads it, within fixed limits. It owns no task or file, and may not do I/O.
//!
//! `serde-saphyr` does the reading, set to YAML 1.1: `yes` and `off` are booleans, `0644` is octal, `1_0` is ten, and
//! anchors work. This crate adds where Kubernetes departs from the specification, and notes the line of each field.

#![forbid(unsafe_code)]

mod document;
mod error;
mod node;
mod outline;

use std::{borrow::Cow, panic, thread};

pub use document::Document;
use error::Cause;
pub use error::Error;
pub use outline::Outline;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy, Options};

/// The largest input. The text that aliases copy has the same limit.
pub const MAX_BYTES: usize = 4 << 20;
/// The warning for [`Document::second_document`].
pub const SECOND_DOCUMENT: &str = "a second document begins, and only the first is read";
/// The deepest nesting of lists and maps.
const MAX_DEPTH: usize = 100;
/// The library recurses with large frames: [`MAX_DEPTH`] levels need more than the 2 MiB of an ordinary thread.
const STACK_BYTES: usize = 16 << 20;
/// The most keys and values, counting those that aliases copy.
const MAX_VALUES: usize = 200_000;

/// Reads the first document in `bytes` that is not empty. It waits for a thread that has stack enough.
pub fn read(bytes: &[u8]) -> Result<Document, Error> {
    let text = escape_json(decode(bytes)?);
    let read = || Document::first_of(serde_saphyr::from_multiple_with_options(&text, options())?, &text);
    thread::scope(|scope| match thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, read) {
        Ok(reader) => reader.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
        Err(error) => Err(Error::new(None, Cause::NoThread(error.kind()))),
    })
}

/// The value alone of what [`read`] gives.
pub fn parse(bytes: &[u8]) -> Result<Value, Error> {
    Ok(read(bytes)?.value)
}

/// A file's text, which may be UTF-8 or, with a byte order mark, UTF-16.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::new(None, Cause::TooLarge));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |offset: usize| 1 + text[..offset].matches('\n').count();
    if is_malformed {
        return Err(Error::new(text.find(char::REPLACEMENT_CHARACTER).map(line_of), Cause::Encoding));
    }
    // A crash can leave a file's tail zeroed, and what is left before it can be a valid document.
    if let Some(offset) = text.find(|c: char| c < ' ' && !matches!(c, '\t' | '\n' | '\r')) {
        return Err(Error::new(Some(line_of(offset)), Cause::ControlCharacter));
    }
    Ok(text)
}

/// Removes `apiVersion` or `kind` from an object. Kubernetes finds these two, and no others, in any letter case.
pub fn take_type_field(object: &mut Map<String, Value>, name: &str) -> Option<Value> {
    object.remove(name).or_else(|| {
        let key = object.keys().find(|key| key.eq_ignore_ascii_case(name))?.clone();
        object.remove(&key)
    })
}

/// A JSON string may hold characters as they are that YAML takes only as escapes. Mis-decoded text is full of them.
fn escape_json(text: Cow<'_, str>) -> Cow<'_, str> {
    let needs_escape = |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}');
    if !text.contains(needs_escape) || serde_json::from_str::<IgnoredAny>(&text).is_err() {
        return text;
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if needs_escape(c) {
            escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            escaped.push(c);
        }
    }
    escaped.into()
}

fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_aliases: MAX_VALUES,
            max_anchors: MAX_VALUES,
            max_merge_keys: MAX_VALUES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        legacy_octal_numbers: true,
        emit_comments: false,
        // A snippet would quote the input, which can hold secrets.
        with_snippet: false,
        // Kubernetes has rules of its own for these three, which `document` applies.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
    }
}

#[cfg(test)]
mod tests;
