//! From YAML to JSON, as Kubernetes converts it.

use std::collections::HashSet;

use serde_json::{Map, Number, Value};
use serde_saphyr::Tagged;

use crate::{
    Error, Outline,
    error::Cause,
    node::{Located, Node},
    options,
};

/// A document that has been read.
#[derive(Default)]
pub struct Document {
    /// Null if the text is empty. Of a repeated key, the last one counts.
    pub value: Value,
    /// Where its fields were written.
    pub outline: Outline,
    /// The line on which a further document begins. Kubernetes ignores it without a word.
    pub second_document: Option<usize>,
}

impl Document {
    /// `documents` were read from `text`.
    pub(crate) fn first_of(documents: Vec<Located>, text: &str) -> Result<Self, Error> {
        let mut documents = documents.into_iter();
        let Some(first) = documents.next() else { return Ok(Self::default()) };
        let mut converter = Converter { text, outline: Outline::default() };
        let value = converter.value(first, "")?;
        Ok(Self { value, outline: converter.outline, second_document: documents.next().as_ref().map(line) })
    }
}

struct Converter<'a> {
    text: &'a str,
    outline: Outline,
}

impl<'a> Converter<'a> {
    fn value(&mut self, node: Located, path: &str) -> Result<Value, Error> {
        let spelling = self.spelling(&node);
        let not_finite = refusal(&node, Cause::NotFinite);
        let Tagged(content, tag) = node.value;
        let is_own_tag = tag.as_ref().is_some_and(|tag| tag.starts_with('!'));
        let value = match content {
            Node::List(items) => self.list(items, path)?,
            Node::Map(entries) => self.map(entries, path)?,
            Node::Scalar(Value::String(word)) if tag.is_none() && word == spelling => {
                loose_number(&word).map_or(word.into(), Value::Number)
            }
            Node::Scalar(text @ Value::String(_)) => text,
            // Go reads a scalar whose tag it does not know as a string.
            _ if is_own_tag => spelling.into(),
            // To Go, `1e999` and `yEs` are words.
            Node::Float(number) if number.is_infinite() && spelling.contains(char::is_numeric) => spelling.into(),
            Node::Scalar(Value::Bool(_)) if has_mixed_case(spelling) => spelling.into(),
            Node::Float(number) => json_number(number).ok_or(not_finite)?.into(),
            Node::Scalar(value) => value,
        };
        if value.is_number() {
            self.outline.note_spelling(path, spelling);
        }
        Ok(value)
    }

    fn list(&mut self, items: Vec<Located>, path: &str) -> Result<Value, Error> {
        let mut list = Vec::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate() {
            let path = self.outline.note_item(path, index, line(&item));
            list.push(self.value(item, &path)?);
        }
        Ok(list.into())
    }

    fn map(&mut self, entries: Vec<(Located, Located)>, path: &str) -> Result<Value, Error> {
        let (mut map, mut written) = (Map::new(), HashSet::new());
        for (key, value) in entries {
            if self.spelling(&key) == "<<" {
                self.merge(value, &mut map, path)?;
                continue;
            }
            let line = line(&key);
            let key = self.key(key)?;
            let path = self.outline.note_field(path, &key, line);
            if !written.insert(key.clone()) {
                self.outline.note_repeat(&path);
            }
            map.insert(key, self.value(value, &path)?);
        }
        Ok(map.into())
    }

    fn key(&mut self, node: Located) -> Result<String, Error> {
        let unfit = refusal(&node, Cause::Key);
        match self.value(node, "")? {
            Value::String(key) => Ok(key),
            key @ (Value::Bool(_) | Value::Number(_)) => Ok(key.to_string()),
            _ => Err(unfit),
        }
    }

    /// Unlike the YAML specification, Kubernetes lets a merge replace the keys written above it.
    fn merge(&mut self, node: Located, into: &mut Map<String, Value>, path: &str) -> Result<(), Error> {
        let unfit = refusal(&node, Cause::Merge);
        let sources = match self.value(node, path)? {
            Value::Array(sources) => sources,
            source => vec![source],
        };
        for source in sources.into_iter().rev() {
            let Value::Object(map) = source else { return Err(unfit) };
            into.extend(map);
        }
        Ok(())
    }

    /// A scalar as it was written, with any quotes.
    fn spelling(&self, node: &Located) -> &'a str {
        let span = node.defined.span();
        let range = span.byte_offset().zip(span.byte_len()).map(|(start, len)| start as usize..(start + len) as usize);
        range.and_then(|range| self.text.get(range)).unwrap_or_default()
    }
}

fn line(node: &Located) -> usize {
    node.referenced.line().try_into().unwrap_or(usize::MAX)
}

fn refusal(node: &Located, cause: Cause) -> Error {
    Error::new(Some(line(node)), cause)
}

/// Whether a word is in none of the forms `yes`, `Yes` and `YES`.
fn has_mixed_case(word: &str) -> bool {
    word.chars().skip(1).any(char::is_uppercase) && word.contains(char::is_lowercase)
}

/// Go ignores every `_` in a number and the case of its base, as in `1__0` and `0X1F`. The library does not.
fn loose_number(word: &str) -> Option<Number> {
    let is_numeric = word.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        && word.chars().all(|c| c.is_ascii_hexdigit() || "+-._xXoO".contains(c));
    let plain = word.replace('_', "").to_ascii_lowercase();
    if !is_numeric || plain == word {
        return None;
    }
    match serde_saphyr::from_str_with_options(&plain, options()).ok()? {
        Node::Scalar(Value::Number(number)) => Some(number),
        Node::Float(number) => json_number(number),
        _ => None,
    }
}

/// Kubernetes passes YAML through JSON text, where `1.0` and `1e3` come out as integers. `None` if it is not finite.
fn json_number(float: f64) -> Option<Number> {
    let whole = float.to_string().parse().ok().and_then(Number::from_i128);
    whole.or_else(|| Number::from_f64(float))
}
