//! Text as the kubelet writes it, and text made safe to show.

use std::{borrow::Cow, fmt::Write, ops::RangeInclusive, time::Duration};

/// A double-quoted string with Go's escapes, which applications parse out of downward API files.
pub fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            c if c.is_control() || (c.is_whitespace() && c != ' ') => write_escape(&mut quoted, c),
            c => quoted.write_char(c),
        };
    }
    quoted.push('"');
    quoted
}

/// One line that cannot steer a terminal or forge a log entry.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let _ = if steers(c) { write_escape(&mut safe, c) } else { safe.write_char(c) };
    }
    safe.into()
}

/// At most `most` bytes, cut between characters.
pub fn truncate(text: &str, most: usize) -> &str {
    text.get(..text.floor_char_boundary(most)).unwrap_or(text)
}

/// A duration as Go prints it: `250ms`, `10s`, `1m20s`, `1h0m0s`.
pub fn duration(duration: Duration) -> String {
    let decimal = |nanos: u128, digits: usize| {
        let text = format!("{nanos:0width$}", width = digits + 1);
        let (whole, fraction) = text.split_at(text.len() - digits);
        format!("{whole}.{}", fraction.trim_end_matches('0')).trim_end_matches('.').to_owned()
    };
    let (nanos, minutes) = (duration.as_nanos(), duration.as_secs() / 60);
    let seconds = decimal(nanos % 60_000_000_000, 9);
    match (nanos, minutes) {
        (1..1_000, _) => format!("{nanos}ns"),
        (1_000..1_000_000, _) => format!("{}µs", decimal(nanos, 3)),
        (1_000_000..1_000_000_000, _) => format!("{}ms", decimal(nanos, 6)),
        (_, 0) => format!("{seconds}s"),
        (_, 1..60) => format!("{minutes}m{seconds}s"),
        _ => format!("{}h{}m{seconds}s", minutes / 60, minutes % 60),
    }
}

/// Reads a duration as Go does: `1h30m`, `-1.5s`.
pub fn nanoseconds(text: &str) -> Option<i64> {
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

/// Reads a duration that lies within `range`. The error completes "the value is …".
pub fn duration_within(text: &str, range: RangeInclusive<Duration>) -> Result<Duration, String> {
    let nanos = nanoseconds(text.trim()).ok_or("not a duration such as 500ms, 10s or 1h30m")?;
    let found = u64::try_from(nanos).ok().map(Duration::from_nanos).filter(|found| range.contains(found));
    found.ok_or_else(|| format!("not from {} to {}", duration(*range.start()), duration(*range.end())))
}

/// Replaces `$(NAME)` by what `lookup` gives, and `$$` by `$`. A reference to an unknown name stays as it is.
pub fn expand<'v>(template: &str, mut lookup: impl FnMut(&str) -> Option<&'v str>) -> String {
    let (mut expanded, mut rest) = (String::with_capacity(template.len()), template);
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, tail)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            match lookup(name) {
                Some(value) => expanded.push_str(value),
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = tail;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}

fn write_escape(out: &mut String, c: char) -> std::fmt::Result {
    match "\x07\x08\t\n\x0b\x0c\r".chars().zip("abtnvfr".chars()).find(|(special, _)| *special == c) {
        Some((_, letter)) => write!(out, "\\{letter}"),
        None if c.is_ascii() => write!(out, "\\x{:02x}", u32::from(c)),
        None => write!(out, "\\u{:04x}", u32::from(c)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_leave_no_control_character() {
        assert_eq!(quote("é \"a\"\\\t\x01\u{a0}"), r#""é \"a\"\\\t\x01\u00a0""#);
        assert_eq!(printable("a\x1b[2J\nb\u{9b}\u{202e}"), r"a\x1b[2J\nb\u009b\u202e");
        assert_eq!(truncate("aé", 2), "a");
    }

    #[test]
    fn durations_read_as_in_go() {
        let shown = [0, 250, 1500, 80_000, 300_000, 3_600_000].map(|millis| duration(Duration::from_millis(millis)));
        assert_eq!(shown, ["0s", "250ms", "1.5s", "1m20s", "5m0s", "1h0m0s"]);
    }
}
