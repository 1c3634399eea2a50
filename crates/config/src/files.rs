//! `--config`, and the drop-ins of `--config-dir`.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use serde_json::{Map, Value};

use crate::{
    Error,
    bad_value::BadValue,
    kind::{self, Kind},
    table::LEGACY_DEFAULTS,
    values::{Origin, SourcedValue, Values},
};

const HEADER: [(&str, &str); 2] = [("apiVersion", "kubelet.config.k8s.io/v1beta1"), ("kind", "KubeletConfiguration")];
/// More than the parser takes, so that it refuses an endless file rather than reading part of it.
const MOST_BYTES: u64 = 64 << 20;

pub(crate) fn apply(values: &mut Values, main: Option<&Path>, drop_ins: Option<&Path>) -> Result<(), Error> {
    match main {
        Some(path) => read(values, path, Role::Main { directory: path.parent().unwrap_or(path) })?,
        None => use_legacy_defaults(values),
    }
    if values.is_given("nodeStatusUpdateFrequency") {
        let frequency = values.get("nodeStatusUpdateFrequency").clone();
        imply(values, "nodeStatusReportFrequency", frequency);
    }
    let mut paths = Vec::new();
    if let Some(directory) = drop_ins {
        find_drop_ins(directory, &mut paths)?;
    }
    for path in paths {
        read(values, &path, Role::DropIn)?;
    }
    if values.count::<i64>("maxParallelImagePulls") > 1 {
        imply(values, "serializeImagePulls", false.into());
    }
    if values.is_on("mergeDefaultEvictionSettings")
        && let Some(slot) = values.slot_mut("evictionHard")
    {
        let given = std::mem::replace(&mut slot.value, slot.default.clone());
        kind::accumulate(&mut slot.value, given);
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Role<'a> {
    /// Its maps replace the defaults, and its relative paths start at its directory.
    Main { directory: &'a Path },
    /// A JSON merge patch.
    DropIn,
}

fn use_legacy_defaults(values: &mut Values) {
    for (key, text) in LEGACY_DEFAULTS {
        if let Some(slot) = values.slot_mut(key) {
            slot.value = slot.setting.kind.read_flag(text).unwrap_or_default();
        }
    }
}

/// Sets a default that depends on another setting.
fn imply(values: &mut Values, key: &str, value: Value) {
    if let Some(slot) = values.slot_mut(key).filter(|slot| slot.origins.is_empty()) {
        slot.value = value;
    }
}

/// Depth first and by name. Links to directories are not followed.
fn find_drop_ins(directory: &Path, found: &mut Vec<PathBuf>) -> Result<(), Error> {
    let list = || -> io::Result<Vec<_>> {
        fs::read_dir(directory)?.map(|entry| entry.and_then(|it| Ok((it.path(), it.file_type()?.is_dir())))).collect()
    };
    let mut entries = list().map_err(|cause| Error::new(&directory.to_string_lossy(), cause))?;
    entries.sort_unstable();
    for (path, is_dir) in entries {
        if is_dir {
            find_drop_ins(&path, found)?;
        } else if path.to_string_lossy().ends_with(".conf") {
            found.push(path);
        }
    }
    Ok(())
}

fn read(values: &mut Values, path: &Path, role: Role<'_>) -> Result<(), Error> {
    let name: Rc<str> = path.to_string_lossy().into();
    let fail = |cause: &str| Error::new(&name, cause);
    let mut bytes = Vec::new();
    let outcome = File::open(path).and_then(|file| file.take(MOST_BYTES).read_to_end(&mut bytes));
    outcome.map_err(|cause| Error::new(&name, cause))?;
    let document = keelet_yaml::read(&bytes).map_err(|cause| Error::new(&name, cause))?;
    if let Some(line) = document.second_document {
        values.warn_at(&name, format_args!("line {line}: {}.", keelet_yaml::SECOND_DOCUMENT));
    }
    let mut fields = match document.value {
        Value::Object(fields) => fields,
        Value::Null => return Err(fail("is empty")),
        _ => return Err(fail("is not a KubeletConfiguration")),
    };
    for (field, wanted) in HEADER {
        match keelet_yaml::take_type_field(&mut fields, field) {
            Some(found) if found == wanted => {}
            Some(found) => return Err(fail(&format!("{field}: {}", BadValue::mismatch(wanted, &found)))),
            None => return Err(fail(&format!("{field}: is missing; it must be {wanted}"))),
        }
    }
    Document { name, role }.apply(values, "", fields)
}

struct Document<'a> {
    name: Rc<str>,
    role: Role<'a>,
}

impl Document<'_> {
    fn apply(&self, values: &mut Values, prefix: &str, fields: Map<String, Value>) -> Result<(), Error> {
        for (name, value) in fields {
            let field = self.field(values, format!("{prefix}{name}"));
            let (place, group) = (format!("{}: {field}", self.name), format!("{field}."));
            let within = |slot: &&mut SourcedValue| slot.setting.field.starts_with(&group);
            // The table's dots are nesting, so a dotted key in a file matches nothing.
            let plain = !name.is_empty() && !name.contains('.');
            if plain && let Some(slot) = values.slots.iter_mut().find(|slot| slot.setting.field == field) {
                self.set(slot, value).map_err(|cause| Error::new(&place, cause))?;
            } else if plain && values.slots.iter_mut().any(|slot| within(&slot)) {
                match value {
                    Value::Object(inner) => self.apply(values, &group, inner)?,
                    Value::Null => {
                        for slot in values.slots.iter_mut().filter(within) {
                            slot.reset();
                        }
                    }
                    other => return Err(Error::new(&place, BadValue::mismatch("a map", &other))),
                }
            } else {
                values.warn_at(&place, "is not a field of KubeletConfiguration, and is ignored.");
            }
        }
        Ok(())
    }

    /// The field that a key stands for. The kubelet merges a drop-in's keys with its own, sorts them, and then matches
    /// them in any letter case. So a key in another case counts if it sorts last, or if the field has no value.
    fn field(&self, values: &Values, key: String) -> String {
        if !matches!(self.role, Role::DropIn) {
            return key;
        }
        let known = values.slots.iter().find_map(|slot| {
            let (proper, rest) = slot.setting.field.split_at_checked(key.len())?;
            let is_unset = rest.is_empty() && slot.value.is_null();
            let is_same = proper.eq_ignore_ascii_case(&key) && (rest.is_empty() || rest.starts_with('.'));
            (is_same && (*key > *proper || is_unset)).then_some(proper)
        });
        match known {
            Some(proper) if proper != key => {
                values.warn_at(&format!("{}: {key}", self.name), format_args!("is taken as {proper}."));
                proper.to_owned()
            }
            _ => key,
        }
    }

    fn set(&self, slot: &mut SourcedValue, value: Value) -> Result<(), BadValue> {
        let kind = slot.setting.kind;
        let value = if value.is_null() { value } else { kind.read_field(value)? };
        let is_zero =
            value == 0 || value == "" || (matches!(kind, Kind::Duration | Kind::Nanoseconds) && value == "0s");
        if value.is_null() || (is_zero && !slot.setting.keeps_zero) {
            slot.reset();
            return Ok(());
        }
        if !(value.is_object() && matches!(self.role, Role::DropIn)) {
            slot.clear();
        }
        slot.value = match (value, self.role) {
            (Value::Object(patch), _) => {
                let mut map = slot.value.as_object().cloned().unwrap_or_default();
                map.extend(patch);
                // Go reads a null as false. In a drop-in it deletes the key.
                if kind == Kind::Gates && matches!(self.role, Role::Main { .. }) {
                    for gate in map.values_mut().filter(|gate| gate.is_null()) {
                        *gate = false.into();
                    }
                }
                map.retain(|_, each| !each.is_null());
                map.into()
            }
            (Value::String(path), Role::Main { directory }) if kind == Kind::Path && !is_zero => {
                directory.join(path).to_string_lossy().into()
            }
            (value, _) => value,
        };
        slot.origins.push(Origin::File(self.name.clone()));
        Ok(())
    }
}
