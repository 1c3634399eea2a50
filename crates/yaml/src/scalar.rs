//! What a scalar means to Kubernetes, whose reader follows YAML 1.1 and Go's number syntax.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Number, Value};

use crate::Cause;

/// `tag` is the name of an explicit standard tag, such as `str` for `!!str`.
pub(crate) fn resolve(text: &str, plain: bool, tag: Option<&str>) -> Result<Value, Cause> {
    let fits: fn(&Value) -> bool = match tag {
        None if plain => return implicit(text),
        Some("binary") => return binary(text).ok_or(Cause::Tag),
        Some("null") => Value::is_null,
        Some("bool") => Value::is_boolean,
        Some("int") => |value| value.is_i64() || value.is_u64(),
        Some("float") => Value::is_number,
        _ => return Ok(text.into()),
    };
    Some(implicit(text)?).filter(fits).ok_or(Cause::Tag)
}

fn implicit(text: &str) -> Result<Value, Cause> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        ".nan" | ".NaN" | ".NAN" => return Err(Cause::NotFinite),
        _ if matches!(unsigned(text), ".inf" | ".Inf" | ".INF") => return Err(Cause::NotFinite),
        _ => number(text).map_or_else(|| text.into(), Value::Number),
    })
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| float(&text))
}

fn integer(text: &str) -> Option<Number> {
    let (radix, digits) = match unsigned(text).as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', b'b' | b'B', digits @ ..] => (2, digits),
        [b'0', b'o' | b'O', digits @ ..] => (8, digits),
        digits @ [b'0', ..] => (8, digits),
        digits => (10, digits),
    };
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok()?);
    Number::from_i128(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// Kubernetes passes YAML through JSON text, where `1.0` and `1e3` come out as integers.
fn float(text: &str) -> Option<Number> {
    let value = text.parse::<f64>().ok().filter(|value| value.is_finite())?;
    let whole = value.to_string().parse().ok().and_then(Number::from_i128);
    whole.or_else(|| Number::from_f64(value))
}

fn binary(text: &str) -> Option<Value> {
    let bytes = STANDARD.decode(text.replace(['\r', '\n'], "")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}
