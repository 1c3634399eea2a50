//! Writes an API object in protobuf, from its JSON and the field numbers in `messages.txt`.

use std::{collections::HashMap, sync::LazyLock};

use keelet_model::Timestamp;
use prost::encoding::{bytes, int64};
use serde_json::{Value, json};

/// By message name.
static MESSAGES: LazyLock<HashMap<&str, Vec<Field>>> = LazyLock::new(|| {
    let rows = include_str!("messages.txt").lines().filter(|line| !line.starts_with('#'));
    let message = |(name, fields): (_, &'static str)| (name, fields.split(' ').filter_map(Field::parse).collect());
    rows.filter_map(|row| row.split_once(' ')).map(message).collect()
});

struct Field {
    /// In JSON. It is empty for a message whose fields JSON has in its place.
    name: &'static str,
    number: u32,
    /// Empty for a string, a number or a boolean.
    message: &'static str,
    is_map: bool,
}

impl Field {
    fn parse(text: &'static str) -> Option<Self> {
        let (name, rest) = text.split_once('=')?;
        let (number, kind) = rest.split_once(':').unwrap_or((rest, ""));
        Some(Self {
            name,
            number: number.parse().ok()?,
            message: kind.trim_matches(['{', '}']),
            is_map: kind.starts_with('{'),
        })
    }
}

pub(super) fn encode(message: &str, value: &Value) -> Vec<u8> {
    // JSON has these as one value.
    let expanded = match (message, value) {
        ("Quantity", _) => &json!({"string": value}),
        ("IntOrString", Value::String(_)) => &json!({"type": 1, "intVal": 0, "strVal": value}),
        ("IntOrString", _) => &json!({"type": 0, "intVal": value, "strVal": ""}),
        ("FieldsV1", _) => &json!({"raw": value.to_string()}),
        ("Time", Value::String(text)) => &json!({"seconds": text.parse().map_or(0, Timestamp::as_second), "nanos": 0}),
        _ => value,
    };
    let mut encoded = Vec::new();
    for field in MESSAGES.get(message).into_iter().flatten() {
        match if field.name.is_empty() { expanded } else { &expanded[field.name] } {
            Value::Array(items) => items.iter().for_each(|item| put(field.number, field.message, item, &mut encoded)),
            Value::Object(entries) if field.is_map => {
                for (key, value) in entries {
                    let mut entry = Vec::new();
                    put(1, "", &key.as_str().into(), &mut entry);
                    put(2, field.message, value, &mut entry);
                    bytes::encode(field.number, &entry, &mut encoded);
                }
            }
            value => put(field.number, field.message, value, &mut encoded),
        }
    }
    encoded
}

fn put(number: u32, message: &str, value: &Value, encoded: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        _ if !message.is_empty() => bytes::encode(number, &encode(message, value), encoded),
        Value::String(text) => bytes::encode(number, &text.as_bytes().to_vec(), encoded),
        Value::Bool(is_on) => int64::encode(number, &i64::from(*is_on), encoded),
        _ => int64::encode(number, &value.as_i64().unwrap_or_default(), encoded),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_that_a_field_names_has_a_row() {
        for field in MESSAGES.values().flatten().filter(|field| !field.message.is_empty()) {
            assert!(MESSAGES.contains_key(field.message), "{}", field.message);
        }
    }

    #[test]
    fn maps_inlined_messages_and_special_types_are_written_as_go_writes_them() {
        let limits = json!({"limits": {"cpu": "1"}});
        assert_eq!(encode("ResourceRequirements", &limits), b"\x0a\x0a\x0a\x03cpu\x12\x03\x0a\x011");
        let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 3});
        assert_eq!(encode("Probe", &probe), b"\x0a\x0a\x1a\x08\x0a\x06\x08\x00\x10\x50\x1a\x00\x20\x03");
        let running = json!({"startedAt": "1970-01-01T00:00:05Z"});
        assert_eq!(encode("ContainerStateRunning", &running), b"\x0a\x04\x08\x05\x10\x00");
        assert_eq!(encode("PodSpec", &json!({"priority": -1})), b"\xc8\x01\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01");
    }
}
