//! Kubernetes resource quantities, exact to a billionth.

use std::{fmt, iter::Sum, ops, str::FromStr};

pub use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;

const NANO: i128 = 1_000_000_000;
const LARGEST: i128 = i64::MAX as i128 * NANO;
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// From 10^-9, in steps of 10^3.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// More significant digits than this cannot change a value, and could overflow.
const MOST_DIGITS: usize = 29;

/// Compares by value. Arithmetic saturates at ±`i64::MAX`, and `Display` gives the API's canonical form.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    format: Format,
}

/// The notation that a quantity was written in, and is shown in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// `500m`, `12k`
    #[default]
    Decimal,
    /// `64Mi`
    Binary,
    /// `12e6`
    Exponent,
}

/// Text that is not a quantity.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity such as 250m, 1.5, 64Mi or 2G")]
pub struct InvalidQuantity(String);

impl Quantity {
    /// Nothing.
    pub const ZERO: Self = Self { nanos: 0, format: Format::Decimal };

    /// A whole number, shown in decimal.
    pub fn from_units(units: i64) -> Self {
        Self { nanos: i128::from(units) * NANO, format: Format::Decimal }
    }

    /// Thousandths, shown in decimal.
    pub fn from_millis(millis: i64) -> Self {
        Self { nanos: i128::from(millis) * 1_000_000, format: Format::Decimal }
    }

    /// A number of bytes, shown with a binary suffix.
    pub fn from_bytes(bytes: u64) -> Self {
        Self { nanos: (i128::from(bytes) * NANO).min(LARGEST), format: Format::Binary }
    }

    /// The value, rounded away from zero.
    pub fn units(self) -> i64 {
        self.rounded(NANO)
    }

    /// The value in thousandths, rounded away from zero.
    pub fn millis(self) -> i64 {
        self.rounded(1_000_000)
    }

    /// The value rounded up, and zero if it is negative.
    pub fn bytes(self) -> u64 {
        self.units().max(0).unsigned_abs()
    }

    /// Whether it is exactly zero.
    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    /// The notation that it is shown in.
    pub fn format(self) -> Format {
        self.format
    }

    /// The canonical text, as API objects hold it.
    pub fn to_api(self) -> ApiQuantity {
        ApiQuantity(self.to_string())
    }

    /// Reads a quantity of a pod or node that has passed validation, so that nonsense need not be handled twice.
    pub fn of(validated: &ApiQuantity) -> Self {
        validated.0.parse().unwrap_or_default()
    }

    fn rounded(self, unit: i128) -> i64 {
        let magnitude = self.nanos.unsigned_abs().div_ceil(unit.unsigned_abs());
        i64::try_from(magnitude).unwrap_or(i64::MAX) * if self.nanos < 0 { -1 } else { 1 }
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        parse(text).ok_or_else(|| InvalidQuantity(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<Quantity> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_ends = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_ends);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let (format, power_of_1024, power_of_ten) = parse_suffix(suffix)?;

    let digits = [whole, fraction].concat();
    let digits = digits.trim_start_matches('0');
    let (kept, dropped) = digits.split_at(digits.len().min(MOST_DIGITS));
    let mut nanos = kept.parse::<u128>().unwrap_or(0) + u128::from(dropped.contains(|digit| digit != '0'));
    let mut scale = power_of_ten + 9 + i64::try_from(dropped.len()).ok()? - i64::try_from(fraction.len()).ok()?;
    for _ in 0..power_of_1024 {
        while nanos > u128::MAX / 1024 {
            nanos = nanos.div_ceil(10);
            scale += 1;
        }
        nanos *= 1024;
    }
    let factor = 10_u128.saturating_pow(u32::try_from(scale.unsigned_abs()).unwrap_or(u32::MAX));
    let nanos = if scale < 0 { nanos.div_ceil(factor) } else { nanos.saturating_mul(factor) };
    let nanos = i128::try_from(nanos).unwrap_or(LARGEST).min(LARGEST);
    Some(Quantity { nanos: if text.starts_with('-') { -nanos } else { nanos }, format })
}

/// The format, and the powers of 1024 and of 10 that the suffix stands for.
fn parse_suffix(suffix: &str) -> Option<(Format, usize, i64)> {
    if let Some((power, _)) = (-9..).step_by(3).zip(DECIMAL).find(|(_, each)| *each == suffix) {
        return Some((Format::Decimal, 0, power));
    }
    if let Some(power) = BINARY.iter().position(|each| *each == suffix) {
        return Some((Format::Binary, power, 0));
    }
    let exponent: i32 = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
    Some((Format::Exponent, 0, exponent.into()))
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return f.write_str("0");
        }
        if self.format == Format::Binary && self.nanos % NANO == 0 && self.nanos.abs() >= 1024 * NANO {
            let (number, _, suffix) = reduce(self.nanos / NANO, 1024, &BINARY);
            return write!(f, "{number}{suffix}");
        }
        match reduce(self.nanos, 1000, &DECIMAL) {
            (number, steps, _) if self.format == Format::Exponent && steps != 3 => {
                write!(f, "{number}e{}", steps * 3 - 9)
            }
            (number, _, suffix) => write!(f, "{number}{suffix}"),
        }
    }
}

/// Divides by `base` for as long as that is exact and a larger suffix exists.
fn reduce(mut number: i128, base: i128, suffixes: &[&'static str]) -> (i128, i32, &'static str) {
    let (mut steps, mut chosen) = (0, suffixes.first().copied().unwrap_or_default());
    for suffix in suffixes.iter().skip(1) {
        if number % base != 0 {
            break;
        }
        number /= base;
        steps += 1;
        chosen = suffix;
    }
    (number, steps, chosen)
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl ops::Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let format = if self.is_zero() { other.format } else { self.format };
        Self { nanos: (self.nanos + other.nanos).clamp(-LARGEST, LARGEST), format }
    }
}

impl ops::Neg for Quantity {
    type Output = Self;

    fn neg(self) -> Self {
        Self { nanos: -self.nanos, ..self }
    }
}

impl ops::Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(quantities: I) -> Self {
        quantities.fold(Self::ZERO, ops::Add::add)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn canonical_form_is_the_api_servers() {
        for (text, canonical) in [
            ("0.5", "500m"),
            ("1.5Gi", "1536Mi"),
            ("1000M", "1G"),
            ("1024Ki", "1Mi"),
            ("0.5Ki", "512"),
            ("1e8", "100e6"),
            ("12E0", "12"),
            ("1E", "1E"),
            ("+.1", "100m"),
            ("-5.", "-5"),
            ("0.0000000001", "1n"),
            ("0Mi", "0"),
            ("1e999999", "9223372036854775807"),
            ("9Ei", "9223372036854775807"),
        ] {
            assert_eq!(quantity(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn large_values_stay_exact_and_fractions_round_up() {
        assert_eq!(quantity("9007199254740993").units(), 9_007_199_254_740_993);
        assert_eq!((quantity("1200m").units(), quantity("100u").millis(), quantity("-1m").units()), (2, 1, -1));
        assert_eq!(quantity("1Gi") - quantity("100Mi"), quantity("924Mi"));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", ".", "lots", "1.2.3", "1 Gi", "1gi", "1K", "--1", "1e", "Mi", "1e1.5"] {
            assert!(text.parse::<Quantity>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn canonical_form_reads_back_the_same(text in r"[-+]?[0-9]{1,40}(\.[0-9]{0,40})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,3})?") {
            let parsed = quantity(&text);
            prop_assert_eq!(quantity(&parsed.to_string()), parsed);
        }

        #[test]
        fn what_parses_begins_with_a_number(text in r"\PC{0,8}") {
            prop_assert!(text.parse::<Quantity>().is_err() || text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)));
        }
    }
}
