//! The kinds of value. Whether it comes from a flag or a file, a value ends up as the JSON that `/configz` shows.

use std::net::{IpAddr, Ipv4Addr};

use keelet_model::Quantity;
use serde_json::{Map, Value, json};

use crate::{bad_value::BadValue, duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    Int,
    /// Above 0 and at most 1.
    Fraction,
    Duration,
    /// A duration that a file may also give as a number.
    Nanoseconds,
    Quantity,
    String,
    Choice,
    Path,
    Ip,
    List,
    /// A list of whole numbers.
    Numbers,
    Map,
    /// A map whose flag is `signal<amount`.
    Thresholds,
    Gates,
    Headers,
    Taints,
    Reservations,
    /// Any other list of objects.
    Records,
}

impl Kind {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "bool" => Self::Bool,
            "int" => Self::Int,
            "fraction" => Self::Fraction,
            "duration" => Self::Duration,
            "nanoseconds" => Self::Nanoseconds,
            "quantity" => Self::Quantity,
            "string" => Self::String,
            "choice" => Self::Choice,
            "path" => Self::Path,
            "ip" => Self::Ip,
            "list" => Self::List,
            "numbers" => Self::Numbers,
            "map" => Self::Map,
            "thresholds" => Self::Thresholds,
            "gates" => Self::Gates,
            "headers" => Self::Headers,
            "taints" => Self::Taints,
            "reservations" => Self::Reservations,
            "records" => Self::Records,
            _ => return None,
        })
    }

    pub(crate) fn read_flag(self, text: &str) -> Result<Value, BadValue> {
        let mut map = Map::new();
        match self {
            Self::Bool => return boolean(text).map(Value::from),
            Self::Int => return integer(text).map(Value::from),
            Self::Fraction => {
                return text.parse::<f64>().map(Value::from).map_err(|_| BadValue::unreadable(text, "a number"));
            }
            Self::Duration | Self::Nanoseconds => return Ok(duration::format(duration::parse(text)?).into()),
            Self::Quantity | Self::String | Self::Choice | Self::Path | Self::Ip => return Ok(text.into()),
            Self::List | Self::Records => return Ok(parts(text, ',').map(|item| item.trim_matches('"')).collect()),
            Self::Numbers => return parts(text, ',').map(integer).collect(),
            Self::Taints => return parts(text, ',').map(taint).collect(),
            Self::Reservations => return parts(text, ';').map(reservation).collect(),
            Self::Map | Self::Thresholds | Self::Gates => {
                for part in parts(text, ',') {
                    let (key, value) = pair(part, if self == Self::Thresholds { '<' } else { '=' })?;
                    map.insert(key.into(), if self == Self::Gates { boolean(value)?.into() } else { value.into() });
                }
            }
            Self::Headers => {
                for part in parts(text, ',') {
                    // The cause must not quote a header, which may be a secret.
                    let (name, value) =
                        pair(part, ':').map_err(|_| BadValue::Rule("each header must be Name:value"))?;
                    accumulate(map.entry(name).or_insert(Value::Null), json!([value]));
                }
            }
        }
        Ok(map.into())
    }

    /// A null in a map passes, as a drop-in deletes a key with it.
    pub(crate) fn read_field(self, value: Value) -> Result<Value, BadValue> {
        let list_of =
            |value: &Value, fits: fn(&Value) -> bool| value.as_array().is_some_and(|all| all.iter().all(fits));
        let map_of = |fits: &dyn Fn(&Value) -> bool| {
            value.as_object().is_some_and(|map| map.values().all(|each| each.is_null() || fits(each)))
        };
        let (fits, wanted) = match self {
            Self::Bool => (value.is_boolean(), "true or false"),
            Self::Int => (value.is_i64(), "a whole number"),
            Self::Fraction => (value.is_number(), "a number"),
            Self::Duration | Self::Nanoseconds => match (value.as_str(), value.as_i64()) {
                (Some(text), _) => return self.read_flag(text),
                (_, Some(nanos)) if self == Self::Nanoseconds => return Ok(duration::format(nanos).into()),
                _ => (false, "a duration such as 500ms, 10s or 1h30m"),
            },
            Self::Quantity if value.is_number() => return Ok(value.to_string().into()),
            Self::Quantity | Self::String | Self::Choice | Self::Path | Self::Ip => (value.is_string(), "a string"),
            // Go reads a null in a list of strings as an empty string.
            Self::List => (list_of(&value, |item| item.is_string() || item.is_null()), "a list of strings"),
            Self::Numbers => (list_of(&value, Value::is_i64), "a list of whole numbers"),
            Self::Map | Self::Thresholds => (map_of(&Value::is_string), "a map of strings (quote any numbers)"),
            Self::Gates => (map_of(&Value::is_boolean), "a map of names to true or false"),
            Self::Headers if map_of(&|each| list_of(each, Value::is_string)) => return Ok(value),
            Self::Headers => return Err(BadValue::Rule("must be a map of names to lists of strings")),
            Self::Taints | Self::Reservations | Self::Records => (list_of(&value, Value::is_object), "a list of maps"),
        };
        if fits { Ok(value) } else { Err(BadValue::mismatch(wanted, &value)) }
    }

    /// Checks the value that won, so that a flag can mend a file.
    pub(crate) fn check(self, value: &Value, limits: &str) -> Result<(), BadValue> {
        let text = value.as_str().unwrap_or_default();
        let (least, most) = limits.split_once("..").unwrap_or_default();
        let within = |number: i64, (low, high): (i64, i64), show: fn(i64) -> String| {
            let wanted = if number < low {
                format!("at least {}", show(low))
            } else if number > high {
                format!("at most {}", show(high))
            } else {
                return Ok(());
            };
            Err(BadValue::Mismatch { wanted, found: show(number) })
        };
        match self {
            _ if value.is_null() => Ok(()),
            Self::Int => {
                let bounds = (least.parse().unwrap_or(i32::MIN.into()), most.parse().unwrap_or(i32::MAX.into()));
                within(value.as_i64().unwrap_or_default(), bounds, |number| number.to_string())
            }
            Self::Duration => {
                let bounds = (duration::parse(least).unwrap_or(0), duration::parse(most).unwrap_or(i64::MAX));
                within(duration::parse(text)?, bounds, duration::format)
            }
            Self::Fraction if !value.as_f64().is_some_and(|number| number > 0.0 && number <= 1.0) => {
                Err(BadValue::mismatch("above 0 and at most 1", value))
            }
            Self::Quantity => quantity(text).and(Ok(())),
            Self::Ip if ip(text).is_none() && text != limits => Err(BadValue::mismatch("an IP address", value)),
            Self::Choice if !limits.split(' ').any(|choice| choice == text) => {
                Err(BadValue::mismatch(&limits.replace(' ', " or "), value))
            }
            _ => Ok(()),
        }
    }
}

/// Adds a repeated flag's value to the earlier ones: lists grow, maps merge, and the rest is replaced.
pub(crate) fn accumulate(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                accumulate(earlier.entry(key).or_insert(Value::Null), value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}

pub(crate) fn boolean(text: &str) -> Result<bool, BadValue> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(BadValue::unreadable(text, "true or false")),
    }
}

/// As Go reads a flag: `0x` is hexadecimal, `0b` binary, `0o` or a leading zero octal, and `_` may separate digits.
pub(crate) fn integer(text: &str) -> Result<i64, BadValue> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).replace('_', "").to_ascii_lowercase();
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0b", digits)) => (2, digits),
        Some(("0o", digits)) => (8, digits),
        _ if unsigned.starts_with('0') => (8, unsigned.as_str()),
        _ => (10, unsigned.as_str()),
    };
    let sign = if text.starts_with('-') { '-' } else { '+' };
    i64::from_str_radix(&format!("{sign}{digits}"), radix).map_err(|_| BadValue::unreadable(text, "a whole number"))
}

/// As Kubernetes reads an address: the parts of an IPv4 one may have leading zeros, and are still decimal.
pub(crate) fn ip(text: &str) -> Option<IpAddr> {
    if text.contains(':') {
        return text.parse().ok();
    }
    let parts: Vec<u8> = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
    Some(Ipv4Addr::from(<[u8; 4]>::try_from(parts).ok()?).into())
}

pub(crate) fn quantity(text: &str) -> Result<Quantity, BadValue> {
    Ok(text.parse()?)
}

pub(crate) fn parts(text: &str, separator: char) -> impl Iterator<Item = &str> {
    text.split(separator).map(str::trim).filter(|part| !part.is_empty())
}

fn pair(text: &str, separator: char) -> Result<(&str, &str), BadValue> {
    let (key, value) =
        text.split_once(separator).ok_or_else(|| BadValue::NoSeparator { text: text.to_owned(), separator })?;
    Ok((key.trim(), value.trim()))
}

fn taint(text: &str) -> Result<Value, BadValue> {
    let (rest, effect) = pair(text, ':')?;
    Ok(match rest.split_once('=') {
        Some((key, value)) => json!({"key": key, "value": value, "effect": effect}),
        None => json!({"key": rest, "effect": effect}),
    })
}

fn reservation(text: &str) -> Result<Value, BadValue> {
    let (node, limits) = pair(text, ':')?;
    Ok(json!({"numaNode": integer(node)?, "limits": Kind::Map.read_flag(limits)?}))
}
