//! Numbers as people read them.

use keelet_model::Timestamp;

/// In at most two units, as kubectl shows an age. A time that lies ahead is `0s`.
pub(crate) fn between(earlier: Timestamp, later: Timestamp) -> String {
    let seconds = later.duration_since(earlier).as_secs().max(0);
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    let two = |large, large_unit, small, small_unit| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match (minutes, hours, days) {
        (..2, ..) => format!("{seconds}s"),
        (..10, ..) => two(minutes, 'm', seconds % 60, 's'),
        (_, ..3, _) => format!("{minutes}m"),
        (_, ..8, _) => two(hours, 'h', minutes % 60, 'm'),
        (.., ..2) => format!("{hours}h"),
        (.., ..8) => two(days, 'd', hours % 24, 'h'),
        _ => format!("{days}d"),
    }
}

/// Such as `3m ago (2026-01-05 10:00:00 UTC)`, for finding the moment in other logs.
pub(crate) fn ago(then: Timestamp, now: Timestamp) -> String {
    format!("{} ago ({})", between(then, now), then.strftime("%F %T UTC"))
}

pub(crate) fn millis(millis: u64) -> String {
    match millis {
        ..1000 => format!("{millis}ms"),
        1000..120_000 => format!("{}.{}s", millis / 1000, millis % 1000 / 100),
        _ => {
            let end = i64::try_from(millis).ok().and_then(|millis| Timestamp::from_millisecond(millis).ok());
            between(Timestamp::UNIX_EPOCH, end.unwrap_or(Timestamp::MAX))
        }
    }
}

pub(crate) fn bytes(bytes: u64) -> String {
    match bytes >> 20 {
        0 => format!("{}Ki", bytes >> 10),
        mebibytes @ ..10_000 => format!("{mebibytes}Mi"),
        mebibytes => format!("{}Gi", mebibytes >> 10),
    }
}

/// `1 pod`, `2 pods`, `2 sandboxes`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with(['x', 's']) { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}
