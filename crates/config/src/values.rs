//! The current value of every setting, and where it came from.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt::Display,
    net::{IpAddr, Ipv4Addr},
    path::{self, PathBuf},
    rc::Rc,
    time::Duration,
};

use keelet_model::{release::Release, text::printable};
use serde_json::{Map, Value, json};

use crate::{
    Error, duration,
    kind::{self, Kind},
    table::{self, Setting, Support},
};

pub(crate) struct Values {
    /// The release whose defaults these are.
    pub(crate) release: Release,
    pub(crate) slots: Vec<SourcedValue>,
    warnings: RefCell<Vec<String>>,
}

pub(crate) struct SourcedValue {
    pub(crate) setting: Setting,
    pub(crate) default: Value,
    /// Null where nothing is set and there is no default.
    pub(crate) value: Value,
    /// None for a default, and several for a map that was merged.
    pub(crate) origins: Vec<Origin>,
    #[cfg(test)]
    pub(crate) was_read: std::cell::Cell<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    File(Rc<str>),
    Flag,
}

impl SourcedValue {
    pub(crate) fn reset(&mut self) {
        self.value = self.default.clone();
        self.origins.clear();
    }

    pub(crate) fn clear(&mut self) {
        self.value = Value::Null;
        self.origins.clear();
    }

    /// Where to look to change it.
    fn place(&self) -> String {
        let Setting { field, flag, .. } = self.setting;
        let name = |origin: &Origin| match origin {
            Origin::File(file) => file.to_string(),
            Origin::Flag => format!("--{flag}"),
        };
        let mut parts = vec![self.origins.iter().map(name).collect::<Vec<_>>().join(" or "), field.into()];
        parts.retain(|part| !part.is_empty());
        if parts.is_empty() { name(&Origin::Flag) } else { parts.join(": ") }
    }

    fn is_changed(&self) -> bool {
        let unset = self.default.is_null() && (self.value == json!([]) || self.value == json!({}) || self.value == "");
        self.value != self.default && !unset
    }
}

impl Values {
    pub(crate) fn defaults(release: Release) -> Result<Self, Error> {
        let slots = table::settings(release).map(|setting| {
            let default = match setting.default {
                "" => Value::Null,
                text => setting.kind.read_flag(text).map_err(|cause| Error::new(setting.key(), cause))?,
            };
            Ok(SourcedValue {
                setting,
                value: default.clone(),
                default,
                origins: Vec::new(),
                #[cfg(test)]
                was_read: false.into(),
            })
        });
        Ok(Self { release, slots: slots.collect::<Result<_, Error>>()?, warnings: RefCell::default() })
    }

    /// Checks each value by itself, and deals with those that keelet does not honour.
    pub(crate) fn check(&self) -> Result<(), Error> {
        for slot in &self.slots {
            let Setting { kind, limits, support, about, releases, .. } = slot.setting;
            if slot.origins.contains(&Origin::Flag) && !releases.contains(self.release) {
                let release = self.release;
                self.warn_at(&slot.place(), format_args!("the kubelet of {release} would not start with this flag."));
            }
            if !slot.is_changed() {
                continue;
            }
            kind.check(&slot.value, limits).map_err(|cause| Error::new(&slot.place(), cause))?;
            match support {
                Support::Honoured => {}
                Support::Ignored => self.warn_at(&slot.place(), format!("is ignored. {about}")),
                Support::Refused => return Err(Error::new(&slot.place(), format!("is not supported. {about}"))),
            }
        }
        Ok(())
    }

    pub(crate) fn error(&self, key: &str, cause: impl Display) -> Error {
        Error::new(&self.place(key), cause)
    }

    pub(crate) fn require(&self, holds: bool, key: &str, cause: impl Display) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.error(key, cause)) }
    }

    pub(crate) fn warn(&self, key: &str, warning: impl Display) {
        self.warn_at(&self.place(key), warning);
    }

    pub(crate) fn warn_at(&self, place: &str, warning: impl Display) {
        self.warnings.borrow_mut().push(printable(&format!("{place}: {warning}")).into_owned());
    }

    pub(crate) fn into_warnings(self) -> Vec<String> {
        self.warnings.into_inner()
    }

    /// Whether a file or flag gave the value.
    pub(crate) fn is_given(&self, key: &str) -> bool {
        self.slot(key).is_some_and(|slot| !slot.origins.is_empty())
    }

    /// Whether the value differs from the release's default.
    pub(crate) fn is_changed(&self, key: &str) -> bool {
        self.slot(key).is_some_and(SourcedValue::is_changed)
    }

    pub(crate) fn slot_mut(&mut self, key: &str) -> Option<&mut SourcedValue> {
        self.slots.iter_mut().find(|slot| slot.setting.key() == key)
    }

    pub(crate) fn get(&self, key: &str) -> &Value {
        self.slot(key).map_or(&Value::Null, |slot| &slot.value)
    }

    pub(crate) fn is_on(&self, key: &str) -> bool {
        self.get(key).as_bool().unwrap_or_default()
    }

    /// `None` if it is unset or does not fit, as a negative number does not fit an unsigned type.
    pub(crate) fn number<T: TryFrom<i64>>(&self, key: &str) -> Option<T> {
        self.get(key).as_i64()?.try_into().ok()
    }

    /// For a number whose bounds in the table make it fit.
    pub(crate) fn count<T: TryFrom<i64> + Default>(&self, key: &str) -> T {
        self.number(key).unwrap_or_default()
    }

    pub(crate) fn text(&self, key: &str) -> &str {
        self.get(key).as_str().unwrap_or_default()
    }

    pub(crate) fn optional(&self, key: &str) -> Option<String> {
        Some(self.text(key)).filter(|text| !text.is_empty()).map(Into::into)
    }

    /// An absolute path, or `None` for an empty one.
    pub(crate) fn path(&self, key: &str) -> Option<PathBuf> {
        self.optional(key).map(|text| path::absolute(&text).unwrap_or_else(|_| text.into()))
    }

    /// The only name that the table allows for an address is `localhost`.
    pub(crate) fn ip(&self, key: &str) -> IpAddr {
        kind::ip(self.text(key)).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Zero if it is unset or negative.
    pub(crate) fn duration(&self, key: &str) -> Duration {
        Duration::from_nanos(duration::parse(self.text(key)).unwrap_or(0).try_into().unwrap_or(0))
    }

    pub(crate) fn items(&self, key: &str) -> &[Value] {
        self.get(key).as_array().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn list(&self, key: &str) -> Vec<&str> {
        self.items(key).iter().filter_map(Value::as_str).collect()
    }

    pub(crate) fn entries(&self, key: &str) -> impl Iterator<Item = (&str, &Value)> + use<'_> {
        self.get(key).as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value))
    }

    pub(crate) fn pairs(&self, key: &str) -> Vec<(&str, &str)> {
        self.entries(key).map(|(name, value)| (name, value.as_str().unwrap_or_default())).collect()
    }

    /// The body of `/configz`.
    pub(crate) fn configz(&self) -> String {
        let mut body = Value::Null;
        for SourcedValue { setting, value, origins, .. } in &self.slots {
            let is_known = setting.releases.contains(self.release) || !origins.is_empty();
            if setting.field.is_empty() || value.is_null() || !is_known {
                continue;
            }
            let shown = match (setting.kind, value) {
                (Kind::Headers, Value::Object(headers)) => {
                    Map::from_iter(headers.keys().map(|name| (name.clone(), json!(["<masked>"])))).into()
                }
                _ => value.clone(),
            };
            // Indexing makes an object of a null, and no field is the parent of another.
            *setting.field.split('.').fold(&mut body["kubeletconfig"], |parent, name| &mut parent[name]) = shown;
        }
        body.to_string()
    }

    /// What `/flagz` shows. A list or a map is written as JSON.
    pub(crate) fn flagz(&self) -> BTreeMap<String, String> {
        let mut flags = BTreeMap::new();
        for SourcedValue { setting, value, .. } in &self.slots {
            if setting.flag.is_empty() || !setting.releases.contains(self.release) {
                continue;
            }
            let shown = match value {
                Value::Null => String::new(),
                _ if setting.kind == Kind::Headers => "CLASSIFIED".into(),
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            flags.insert(setting.flag.into(), shown);
        }
        flags
    }

    fn place(&self, key: &str) -> String {
        self.slot(key).map(SourcedValue::place).unwrap_or_default()
    }

    fn slot(&self, key: &str) -> Option<&SourcedValue> {
        let slot = self.slots.iter().find(|slot| slot.setting.key() == key);
        debug_assert!(slot.is_some(), "{key} is not in the table");
        #[cfg(test)]
        if let Some(slot) = slot {
            slot.was_read.set(true);
        }
        slot
    }
}
