//! Durations as Go writes them, such as `1h30m` or `-1.5s`, in signed nanoseconds.

use std::time::Duration;

use keelet_model::text;

use crate::bad_value::BadValue;

pub(crate) fn parse(text: &str) -> Result<i64, BadValue> {
    text::nanoseconds(text).ok_or_else(|| BadValue::unreadable(text, "a duration such as 500ms, 10s or 1h30m"))
}

pub(crate) fn format(nanos: i64) -> String {
    let sign = if nanos < 0 { "-" } else { "" };
    format!("{sign}{}", text::duration(Duration::from_nanos(nanos.unsigned_abs())))
}
