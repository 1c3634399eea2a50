//! keelet's own settings. They have a file of their own, since a kubelet that returns must not meet them.

use std::{
    fs::File,
    io::{self, Read},
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

use keelet_model::text::duration_within;
use serde_json::{Map, Value};

use crate::Error;

/// Where they are. It need not exist.
pub const EXTENSIONS_FILE: &str = "/etc/keelet/config.yaml";

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// What [`EXTENSIONS_FILE`] says. `None` is a feature that is off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extensions {
    pub offline_start: Option<OfflineStart>,
    pub memory_stalls: Option<MemoryStalls>,
    pub crash_back_off_floor: Duration,
}

/// Pods are stored, to start after a reboot with no API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfflineStart {
    pub key: StoreKey,
    pub wait: Duration,
    pub max_age: Duration,
}

/// Where the secret is that the offline store is encrypted under.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreKey {
    File(PathBuf),
    /// The name of a systemd credential of the agent's service.
    Credential(String),
}

/// Memory is judged by stalls, and not by page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryStalls {
    pub percent: u8,
    pub period: Duration,
}

/// A map of the file, from which each field is taken as it is read. An error begins with its field.
struct Section {
    prefix: String,
    fields: Map<String, Value>,
}

impl Extensions {
    /// A file that is absent turns nothing on.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let (place, mut bytes) = (path.to_string_lossy(), Vec::new());
        match File::open(path).and_then(|file| file.take(keelet_yaml::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::new(&place, error)),
            _ => Self::parse(&bytes).map_err(|cause| Error::new(&place, cause)),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let document = keelet_yaml::read(bytes).map_err(|cause| cause.to_string())?;
        if let Some(line) = document.second_document {
            return Err(format!("line {line}: a second document begins, and there may be only one"));
        }
        let mut top = Section::new(String::new(), document.value)?;
        let extensions = Self {
            offline_start: top.section("offlineStart", offline_start)?,
            memory_stalls: top.section("memoryStalls", memory_stalls)?,
            crash_back_off_floor: top.duration("crashBackOffFloor", SECOND / 10..=HOUR, 10 * SECOND)?,
        };
        top.finish().map(|()| extensions)
    }
}

fn offline_start(section: &mut Section) -> Result<OfflineStart, String> {
    let key = match (section.text("keyFile")?, section.text("keyCredential")?) {
        (Some(path), None) if path.starts_with('/') => StoreKey::File(path.into()),
        (Some(_), None) => return Err(section.error("keyFile", "must be an absolute path")),
        (None, Some(name)) if !name.contains('/') => StoreKey::Credential(name),
        (None, Some(_)) => return Err(section.error("keyCredential", "must be a name, not a path")),
        _ => return Err(section.error("keyFile", "give either this or keyCredential")),
    };
    let wait = section.duration("wait", Duration::ZERO..=HOUR, 10 * SECOND)?;
    Ok(OfflineStart { key, wait, max_age: section.duration("maxAge", SECOND..=87_600 * HOUR, 168 * HOUR)? })
}

fn memory_stalls(section: &mut Section) -> Result<MemoryStalls, String> {
    let percent = section.fields.remove("thresholdPercent").map_or(Some(40), |value| value.as_u64()?.try_into().ok());
    let percent = percent.filter(|percent| (5..100).contains(percent));
    let percent = percent.ok_or_else(|| section.error("thresholdPercent", "must be a whole number from 5 to 99"))?;
    Ok(MemoryStalls { percent, period: section.duration("period", 2 * SECOND..=HOUR, 5 * SECOND)? })
}

impl Section {
    /// A key with nothing under it is an empty map.
    fn new(prefix: String, value: Value) -> Result<Self, String> {
        match value {
            Value::Object(fields) => Ok(Self { prefix, fields }),
            Value::Null => Ok(Self { prefix, fields: Map::new() }),
            _ if prefix.is_empty() => Err("must be a map of settings".into()),
            _ => Err(format!("{}: must be a map of settings", prefix.trim_end_matches('.'))),
        }
    }

    fn section<T>(&mut self, name: &str, read: fn(&mut Self) -> Result<T, String>) -> Result<Option<T>, String> {
        let Some(value) = self.fields.remove(name) else { return Ok(None) };
        let mut section = Self::new(format!("{name}."), value)?;
        let settings = read(&mut section)?;
        section.finish().map(|()| Some(settings))
    }

    fn text(&mut self, name: &str) -> Result<Option<String>, String> {
        match self.fields.remove(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(Value::Number(number)) => Ok(Some(number.to_string())),
            Some(_) => Err(self.error(name, "must be text")),
        }
    }

    fn duration(&mut self, name: &str, range: RangeInclusive<Duration>, default: Duration) -> Result<Duration, String> {
        let Some(text) = self.text(name)? else { return Ok(default) };
        duration_within(&text, range).map_err(|cause| self.error(name, &format!("is {cause}")))
    }

    fn finish(self) -> Result<(), String> {
        self.fields.keys().next().map_or(Ok(()), |name| Err(self.error(name, "there is no such setting")))
    }

    fn error(&self, name: &str, cause: &str) -> String {
        format!("{}{name}: {cause}", self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn all_is_off_until_it_is_named() {
        let off = Extensions { offline_start: None, memory_stalls: None, crash_back_off_floor: 10 * SECOND };
        assert_eq!(Extensions::read(Path::new("/absent/config.yaml")), Ok(off.clone()));
        assert_eq!(Extensions::parse(b"# nothing yet\n"), Ok(off));
        let saved_on_windows = "\u{feff}memoryStalls:\r\nofflineStart:\r\n  keyCredential: store\r\n  wait: 0\r\n";
        let on = Extensions::parse(saved_on_windows.as_bytes()).unwrap();
        assert_eq!(on.memory_stalls, Some(MemoryStalls { percent: 40, period: 5 * SECOND }));
        let key = StoreKey::Credential("store".into());
        assert_eq!(on.offline_start, Some(OfflineStart { key, wait: Duration::ZERO, max_age: 168 * HOUR }));
    }

    #[test]
    fn a_mistake_is_named_with_its_field() {
        for (text, error) in [
            ("offlineStart: {}", "offlineStart.keyFile: give either this or keyCredential"),
            ("offlineStart: {keyFile: /k, maxAge: 7d}", "offlineStart.maxAge: is not a duration such as"),
            ("offlineStart: {keyCredential: ../k}", "offlineStart.keyCredential: must be a name"),
            ("memoryStalls: false", "memoryStalls: must be a map"),
            ("memoryStalls: {thresholdPercent: 300}", "memoryStalls.thresholdPercent: must be a whole number"),
            ("memoryStalls: {perod: 5s}", "memoryStalls.perod: there is no such setting"),
            ("crashBackOffFloor: 0s", "crashBackOffFloor: is not from 100ms to 1h0m0s"),
        ] {
            assert!(Extensions::parse(text.as_bytes()).unwrap_err().starts_with(error), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_floor_is_within_its_range_or_refused(value in "[0-9.]{1,22}[hms]|\\PC{0,9}") {
            if let Ok(extensions) = Extensions::parse(format!("crashBackOffFloor: {value}").as_bytes()) {
                prop_assert!((SECOND / 10..=HOUR).contains(&extensions.crash_back_off_floor));
            }
        }
    }
}
