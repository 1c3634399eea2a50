//! Prometheus's text format.

use std::fmt::{Display, Write};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Counter,
    Gauge,
    /// With the upper bounds of its buckets.
    Histogram(&'static [f64]),
}

pub(crate) const fn counter(name: &'static str, help: &'static str) -> Family {
    Family { name, help, kind: Kind::Counter }
}

pub(crate) const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, help, kind: Kind::Gauge }
}

pub(crate) const fn histogram(name: &'static str, help: &'static str, bounds: &'static [f64]) -> Family {
    Family { name, help, kind: Kind::Histogram(bounds) }
}

/// Labels as they stand between the braces, escaped.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Labels(String);

pub(crate) const NO_LABELS: &Labels = &Labels(String::new());

impl Labels {
    pub(crate) fn new(pairs: &[(&'static str, &str)]) -> Self {
        let mut text = String::with_capacity(pairs.iter().map(|(name, value)| name.len() + value.len() + 4).sum());
        for (name, value) in pairs {
            text.extend([if text.is_empty() { "" } else { "," }, name, "=\""]);
            let mut rest = *value;
            while let Some(at) = rest.bytes().position(|byte| matches!(byte, b'\n' | b'"' | b'\\')) {
                let special = &rest[at..=at];
                text.extend([&rest[..at], "\\", if special == "\n" { "n" } else { special }]);
                rest = &rest[at + 1..];
            }
            text.extend([rest, "\""]);
        }
        Self(text)
    }
}

/// A reply in the making. The samples of one family must be written together.
#[derive(Default)]
pub(crate) struct Text {
    out: String,
    current: &'static str,
}

impl Text {
    pub(crate) fn sample(&mut self, family: &Family, labels: &Labels, value: impl Display) {
        self.line(family, "", [labels, NO_LABELS], &value, None);
    }

    /// The family's heading is written before its first line, so a family with no samples does not appear.
    pub(crate) fn line(
        &mut self,
        family: &Family,
        suffix: &str,
        [labels, more]: [&Labels; 2],
        value: &dyn Display,
        unix_millis: Option<i64>,
    ) {
        let Family { name, help, kind } = family;
        if self.current != *name {
            self.current = name;
            let kind = match kind {
                Kind::Counter => "counter",
                Kind::Gauge => "gauge",
                Kind::Histogram(_) => "histogram",
            };
            self.out.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", kind, "\n"]);
        }
        self.out.extend([name, suffix]);
        match (labels.0.as_str(), more.0.as_str()) {
            ("", "") => {}
            (only, "") | ("", only) => self.out.extend(["{", only, "}"]),
            (labels, more) => self.out.extend(["{", labels, ",", more, "}"]),
        }
        let _ = match unix_millis {
            Some(stamp) => writeln!(self.out, " {value} {stamp}"),
            None => writeln!(self.out, " {value}"),
        };
    }

    pub(crate) fn finish(self) -> String {
        self.out
    }
}

pub(crate) fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// For these characters, JSON has the same escapes.
        #[test]
        fn a_label_value_stays_one_value(value in "[a\"\\\\\n{},=é ]{0,12}") {
            let labels = Labels::new(&[("l", &value)]);
            prop_assert_eq!(serde_json::from_str::<String>(&labels.0[2..]).unwrap(), value);
        }
    }
}
