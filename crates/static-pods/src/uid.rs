//! A static pod's UID as the kubelet of a given release computes it, so that swapping agents restarts nothing.
//!
//! The kubelet hashes a debug print of its internal Pod type, followed by where the manifest came from. This module
//! writes that print: `(type)` and a body for each struct member, and bare bodies inside lists, maps and pointers.

use keelet_model::{Format, Quantity, release::Release};
use md5::{Digest, Md5};
use serde_json::Value;

use crate::layout::{Shape, shape};

/// The internal type has these in the pod's security context.
const MOVED: [&str; 5] = ["hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace", "hostUsers"];
const NANO: i64 = -9;
const MILLI: i64 = -3;

type Hash = fn(&[u8]) -> [u8; 16];

/// The hash function of the releases from each one on.
const HASHES: [(Release, Hash); 2] = [(Release::OLDEST, md5), (Release::new(35), fnv1a_128)];

/// `pod` is valid and has its defaults, and has no `kind`, `apiVersion` or `status`. `origin` names its file or URL.
pub(crate) fn compute(pod: &Value, origin: &str, release: Release) -> String {
    let mut internal = pod.clone();
    for name in MOVED {
        if let Some(Value::Object(context)) = internal.pointer_mut("/spec/securityContext") {
            context.insert(format!("^{name}"), pod["spec"][name].clone());
        }
    }
    let mut print = Print { release, text: String::new() };
    print.typed(&internal, "*Pod");
    print.write(&[origin]);
    let (_, hash) = HASHES.iter().rfind(|(first, _)| *first <= release).unwrap_or(&HASHES[0]);
    hex::encode(hash(print.text.as_bytes()))
}

/// A hash of the same pod and origin that is equal in all releases.
pub(crate) fn meaning(pod: &Value, origin: &str) -> String {
    hex::encode(md5(format!("{pod}{origin}").as_bytes()))
}

fn md5(bytes: &[u8]) -> [u8; 16] {
    Md5::digest(bytes).into()
}

pub(crate) fn fnv1a_128(bytes: &[u8]) -> [u8; 16] {
    const OFFSET_BASIS: u128 = 0x6c62_272e_07bb_0142_62b8_2175_6295_c58d;
    const PRIME: u128 = (1 << 88) + 0x13b;
    bytes.iter().fold(OFFSET_BASIS, |hash, byte| (hash ^ u128::from(*byte)).wrapping_mul(PRIME)).to_be_bytes()
}

struct Print {
    release: Release,
    text: String,
}

impl Print {
    fn write(&mut self, parts: &[&str]) {
        self.text.extend(parts.iter().copied());
    }

    fn typed(&mut self, value: &Value, kind: &'static str) {
        let name = kind.trim_start_matches(['*', '[', ']']);
        let package = if name.starts_with(char::is_uppercase) { "core." } else { "" };
        self.write(&["(", kind.strip_suffix(name).unwrap_or_default(), package, name, ")"]);
        self.body(value, kind);
    }

    fn body(&mut self, value: &Value, kind: &'static str) {
        let text = value.as_str().unwrap_or_default();
        let number = || value.as_i64().unwrap_or_default().to_string();
        match shape(kind) {
            Shape::Pointer(_) | Shape::List(_) | Shape::Map(_) if value.is_null() => self.write(&["<nil>"]),
            Shape::Pointer(target) => self.body(value, target),
            Shape::List(item) => {
                self.each(["[", "]"], value.as_array().into_iter().flatten(), |print, value| print.body(value, item));
            }
            Shape::Map(item) => {
                let mut entries: Vec<_> = value.as_object().into_iter().flatten().collect();
                entries.sort_by_key(|(key, _)| *key);
                self.each(["map[", "]"], entries, |print, (key, value)| {
                    print.write(&[key, ":"]);
                    match (kind, value.as_str()) {
                        ("ResourceList", Some(amount)) => print.quantity(amount, MILLI),
                        _ => print.body(value, item),
                    }
                });
            }
            Shape::Struct(members) => {
                self.each(
                    ["{", "}"],
                    members.iter(self.release).filter(|member| !member.go_name.is_empty()),
                    |print, member| {
                        print.write(&[member.go_name, ":"]);
                        print.typed(
                            if member.json_name.is_empty() { value } else { &value[&member.json_name] },
                            member.kind,
                        );
                    },
                );
            }
            Shape::Quantity => self.quantity(text, NANO),
            Shape::IntOrString => {
                let which = if value.is_string() { "1" } else { "0" };
                self.write(&[
                    "{Type:(intstr.Type)",
                    which,
                    " IntVal:(int32)",
                    &number(),
                    " StrVal:(string)",
                    text,
                    "}",
                ]);
            }
            Shape::Time if value.is_null() => {
                self.write(&["{Time:(time.Time){wall:(uint64)0 ext:(int64)0 loc:(*time.Location)<nil>}}"]);
            }
            // Not the kubelet's print, which for a time holds the state of the host's time zone.
            Shape::Time | Shape::Raw => self.write(&[&value.to_string()]),
            Shape::Int32 | Shape::Int64 => self.write(&[&number()]),
            Shape::Bool => self.write(&[if *value == true { "true" } else { "false" }]),
            Shape::Text => self.write(&[text]),
        }
    }

    fn each<T>(&mut self, [open, close]: [&str; 2], items: impl IntoIterator<Item = T>, print: impl Fn(&mut Self, T)) {
        self.write(&[open]);
        for (index, item) in items.into_iter().enumerate() {
            self.write(&[if index == 0 { "" } else { " " }]);
            print(self, item);
        }
        self.write(&[close]);
    }

    /// `text` is empty for an absent quantity. The amount is rounded up to a multiple of ten to the `finest`.
    fn quantity(&mut self, text: &str, finest: i64) {
        let (mut value, mut scale, mut big, mut kept, mut format) = (0, 0, "<nil>".to_owned(), "", "");
        if let Ok(quantity) = text.parse::<Quantity>() {
            let amount = Amount::read(text, quantity.format());
            format = match quantity.format() {
                Format::Exponent => "DecimalExponent",
                Format::Binary if quantity.is_zero() || quantity >= Quantity::from_units(1) => "BinarySI",
                Format::Binary | Format::Decimal => "DecimalSI",
            };
            if !amount.fits_64_bits {
                // Zero skips the parser's rounding, though not a resource list's.
                let scale = if amount.digits == 0 && finest == NANO { amount.scale } else { finest };
                let digits = amount.digits_at(scale);
                let words = [digits as u64, (digits >> 64) as u64].map(|word| word.to_string());
                let used = (u128::BITS - digits.leading_zeros()).div_ceil(64) as usize;
                let words = if used == 0 { "<nil>".into() } else { format!("[{}]", words[..used].join(" ")) };
                big = format!(
                    "{{unscaled:(big.Int){{neg:(bool)false abs:(big.nat){words}}} scale:(inf.Scale){}}}",
                    -scale
                );
            } else {
                scale = amount.scale.max(finest);
                value = amount.digits_at(scale);
                kept = if amount.is_canonical && scale == amount.scale { text } else { "" };
            }
        }
        self.write(&[
            &format!("{{i:(resource.int64Amount){{value:(int64){value} scale:(resource.Scale){scale}}} "),
            &format!(
                "d:(resource.infDecAmount){{Dec:(*inf.Dec){big}}} s:(string){kept} Format:(resource.Format){format}}}"
            ),
        ]);
    }
}

/// A quantity as the kubelet's parser holds it: `digits` times ten to the `scale`.
struct Amount {
    digits: u128,
    scale: i64,
    /// By the parser's cautious estimate. If not, it uses a big decimal.
    fits_64_bits: bool,
    /// By the parser's quick test. If so, it keeps the text.
    is_canonical: bool,
}

impl Amount {
    /// `text` is a valid quantity, and not negative.
    fn read(text: &str, format: Format) -> Self {
        let unsigned = text.trim_start_matches(['+', '-']);
        let (number, suffix) = unsigned.split_at(unsigned.find(char::is_alphabetic).unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
        let written = [whole, fraction].concat();
        let (digits, places) = (written.parse().unwrap_or(u128::MAX), fraction.len() as i64);
        let step = |letters: &str| suffix.chars().next().and_then(|letter| letters.find(letter));
        if format == Format::Binary {
            let power = step(" KMGTPE").unwrap_or_default();
            return Self {
                digits: digits.saturating_mul(1 << (10 * power)),
                scale: -places,
                fits_64_bits: fraction.is_empty() && whole.len() + 3 * power <= 14,
                is_canonical: digits % 8 != 0,
            };
        }
        let exponent = match format {
            Format::Exponent => suffix.trim_start_matches(['e', 'E']).parse().unwrap_or_default(),
            _ => step("num kMGTPE").map_or(0, |step| 3 * step as i64 + NANO),
        };
        let scale = exponent - places;
        Self {
            digits,
            scale,
            fits_64_bits: written.len() <= 18 && scale >= NANO,
            is_canonical: text == "0" || (scale % 3 == 0 && !written.ends_with("000") && !written.starts_with('0')),
        }
    }

    fn digits_at(&self, scale: i64) -> u128 {
        let factor = 10_u128.saturating_pow(u32::try_from(self.scale.abs_diff(scale)).unwrap_or(u32::MAX));
        if self.scale < scale { self.digits.div_ceil(factor) } else { self.digits.saturating_mul(factor) }
    }
}
