//! Durations as Go writes them, such as `1h30m` or `-1.5s`, in signed nanoseconds.

use std::time::Duration;

use keelet_model::text;

use crate::bad_value::BadValue;

pub(crate) fn parse(text: &str) -> Result<i64, BadValue> {
    nanoseconds(text).ok_or_else(|| BadValue::unreadable(text, "a duration such as 500ms, 10s or 1h30m"))
}

pub(crate) fn format(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    format!("{sign}{}", text::duration(Duration::from_nanos(nanos.unsigned_abs())))
}

fn nanoseconds(text: &str) -> Option<i64> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let mut total = 0_i64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit: i128 = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: i128 = [whole, fraction].concat().parse().ok()?;
        let part = digits.checked_mul(unit)? / 10_i128.checked_pow(fraction.len().try_into().ok()?)?;
        total = total.checked_add(part.try_into().ok()?)?;
        if tail.is_empty() {
            return Some(if text.starts_with('-') { -total } else { total });
        }
        rest = tail;
    }
}
