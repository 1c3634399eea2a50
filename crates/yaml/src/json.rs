//! Reads JSON as JSON: YAML is not quite a superset of it, and would blur `1.0` into `1`.

use serde_json::Value;

use crate::{Cause, Error, MAX_DEPTH, MAX_VALUES};

pub(crate) fn read(text: &str) -> Result<Value, Error> {
    check_limits(text)?;
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        Error::at(error.line(), Cause::Syntax(cause.to_owned()))
    })
}

/// Measures the text before any memory is spent on it.
fn check_limits(text: &str) -> Result<(), Error> {
    let (mut line, mut depth, mut values) = (1, 0_usize, 1);
    let (mut quoted, mut escaped) = (false, false);
    for byte in text.bytes() {
        match byte {
            _ if escaped => escaped = false,
            b'\n' => line += 1,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => values += 1,
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Error::at(line, Cause::TooDeep));
        }
        if values > MAX_VALUES {
            return Err(Error::at(line, Cause::TooMuch));
        }
    }
    Ok(())
}
