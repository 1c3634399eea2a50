//! Fits a document to the pod's layout as the API's decoder does: checks types, drops unknown fields, adds defaults.
//!
//! Afterwards a field is present only if the API can tell it from an absent one, and each quantity is a valid string.

use keelet_model::{Quantity, Timestamp, release::Release};
use keelet_yaml::Outline;
use serde_json::{Map, Value, json};

use crate::{
    defaults,
    field::child_path,
    layout::{Members, Shape, shape},
    problem::Findings,
};

pub(crate) struct Conformer<'a> {
    /// A field that this release does not have is unknown.
    pub release: Release,
    pub findings: &'a mut Findings,
    /// Given for JSON, where a quantity is read as it was spelled. YAML's numbers are spelled anew.
    pub spellings: Option<&'a Outline>,
}

impl Conformer<'_> {
    pub(crate) fn fit(&mut self, value: Value, kind: &'static str, path: &str) -> Value {
        let shape = shape(kind);
        match (shape, if value.is_null() { zero(shape) } else { value }) {
            (Shape::Pointer(target), value) => self.fit(value, target, path),
            (Shape::List(item), Value::Array(items)) => {
                let numbered = items.into_iter().enumerate();
                numbered.map(|(index, value)| self.fit(value, item, &format!("{path}[{index}]"))).collect()
            }
            (Shape::Map(item), Value::Object(mut entries)) => {
                for (key, value) in &mut entries {
                    *value = self.fit(value.take(), item, &child_path(path, key));
                }
                entries.into()
            }
            (Shape::Struct(members), Value::Object(mut given)) => {
                let mut fitted = Map::new();
                self.move_members(members, &mut given, &mut fitted, path);
                for name in given.keys() {
                    self.findings.warning(&child_path(path, name), "unknown field, ignored");
                }
                defaults::for_struct(kind, &mut fitted);
                fitted.into()
            }
            (Shape::Quantity, Value::String(text)) => self.quantity(text.trim(), path),
            (Shape::Quantity, Value::Number(number)) => {
                // Unlike JSON's, Rust's way of printing a float has no exponent, which would change the format.
                let plain = match number.as_f64() {
                    Some(float) if number.is_f64() => float.to_string(),
                    _ => number.to_string(),
                };
                self.quantity(self.spellings.and_then(|outline| outline.spelling(path)).unwrap_or(&plain), path)
            }
            (Shape::Int32 | Shape::Int64 | Shape::IntOrString, Value::Number(number)) => {
                let exact = || number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15).map(|it| it as i64);
                match number.as_i64().or_else(exact) {
                    Some(whole) if matches!(shape, Shape::Int64) || i32::try_from(whole).is_ok() => whole.into(),
                    _ => self.refuse(path, "must be a whole number within range"),
                }
            }
            (Shape::Time, Value::String(text)) if text.parse::<Timestamp>().is_ok() => text.into(),
            (Shape::Text | Shape::IntOrString, value @ Value::String(_))
            | (Shape::Bool, value @ Value::Bool(_))
            | (Shape::Raw, value) => value,
            (Shape::Text, Value::Bool(_) | Value::Number(_)) => self.refuse(path, "must be a string: put it in quotes"),
            _ => self.refuse(path, expectation(shape)),
        }
    }

    fn move_members(
        &mut self,
        members: Members,
        given: &mut Map<String, Value>,
        fitted: &mut Map<String, Value>,
        path: &str,
    ) {
        for member in members.iter(self.release).filter(|member| !member.json_name.starts_with('^')) {
            if member.json_name.is_empty() {
                if let Shape::Struct(inner) = shape(member.kind) {
                    self.move_members(inner, given, fitted, path);
                }
            } else if let Some(value) = given.remove(&member.json_name).filter(|value| !value.is_null()) {
                let value = self.fit(value, member.kind, &child_path(path, &member.json_name));
                let is_zero = value == "" || value == 0 || value == false;
                if !is_zero || member.kind.starts_with('*') {
                    fitted.insert(member.json_name, value);
                }
            }
        }
    }

    fn quantity(&mut self, text: &str, path: &str) -> Value {
        text.parse::<Quantity>().map(|_| text.into()).unwrap_or_else(|error| self.refuse(path, error))
    }

    fn refuse(&mut self, path: &str, cause: impl std::fmt::Display) -> Value {
        self.findings.error(path, cause);
        Value::Null
    }
}

/// What `null` means in a list or a map.
fn zero(shape: Shape) -> Value {
    match shape {
        Shape::Struct(_) => json!({}),
        Shape::Text => json!(""),
        Shape::Int32 | Shape::Int64 | Shape::Quantity => json!(0),
        _ => Value::Null,
    }
}

fn expectation(shape: Shape) -> &'static str {
    match shape {
        Shape::List(_) => "must be a list",
        Shape::Map(_) | Shape::Struct(_) | Shape::Pointer(_) | Shape::Raw => "must be a map",
        Shape::Quantity => "must be a quantity such as 250m or 64Mi",
        Shape::IntOrString => "must be a number or a name",
        Shape::Time => "must be a time such as 2025-01-31T12:00:00Z",
        Shape::Int32 | Shape::Int64 => "must be a number, without quotes",
        Shape::Bool => "must be true or false, without quotes",
        Shape::Text => "must be a string",
    }
}

/// Gives each quantity the form in which the API server would return it.
pub(crate) fn canonicalize(value: &mut Value, kind: &'static str) {
    match (shape(kind), value) {
        (Shape::Pointer(target), value) => canonicalize(value, target),
        (Shape::List(item), Value::Array(items)) => {
            for value in items {
                canonicalize(value, item);
            }
        }
        (Shape::Map("resource.Quantity"), Value::Object(entries)) => {
            for value in entries.values_mut() {
                respell(value, to_millis);
            }
        }
        (Shape::Quantity, value) => respell(value, |exact| exact),
        (Shape::Struct(members), value) => {
            // No release has dropped a field that holds a quantity.
            for member in members.iter(Release::NEWEST) {
                if member.json_name.is_empty() {
                    canonicalize(value, member.kind);
                } else if let Some(inner) = value.get_mut(&member.json_name) {
                    canonicalize(inner, member.kind);
                }
            }
        }
        _ => {}
    }
}

/// Resource lists hold nothing finer than thousandths.
pub(crate) fn to_millis(exact: Quantity) -> Quantity {
    let rounded = Quantity::from_millis(exact.millis());
    if rounded > exact { rounded } else { exact }
}

fn respell(value: &mut Value, adjust: fn(Quantity) -> Quantity) {
    if let Some(quantity) = value.as_str().and_then(|text| text.parse().ok()) {
        *value = adjust(quantity).to_string().into();
    }
}
