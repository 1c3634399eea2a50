//! Where each field was written, for messages that point at it.

use std::collections::HashMap;

/// No field of Kubernetes has a longer path. Cutting paths here bounds the outline's size.
const LONGEST_PATH: usize = 512;

/// The fields of a document by path, such as `spec.containers[0].name`.
#[derive(Default)]
pub struct Outline {
    places: HashMap<String, Place>,
    repeated: Vec<String>,
}

struct Place {
    line: usize,
    number: Option<Box<str>>,
}

impl Outline {
    /// The line of a field or, if it was not written, of the nearest field that would hold it.
    pub fn line(&self, mut path: &str) -> Option<usize> {
        loop {
            if let Some(place) = self.places.get(path) {
                return Some(place.line);
            }
            path = &path[..path.rfind(['.', '['])?];
        }
    }

    /// How an unquoted number was spelled: `0.50` and `0.5` parse alike.
    pub fn spelling(&self, path: &str) -> Option<&str> {
        self.places.get(path)?.number.as_deref()
    }

    /// The fields that were written more than once.
    pub fn repeated(&self) -> &[String] {
        &self.repeated
    }

    /// Returns the field's path.
    pub(crate) fn note_field(&mut self, parent: &str, key: &str, line: usize) -> String {
        self.note(if parent.is_empty() { key.to_owned() } else { format!("{parent}.{key}") }, line)
    }

    /// Returns the item's path.
    pub(crate) fn note_item(&mut self, parent: &str, index: usize, line: usize) -> String {
        self.note(format!("{parent}[{index}]"), line)
    }

    pub(crate) fn note_spelling(&mut self, path: &str, number: &str) {
        if let Some(place) = self.places.get_mut(path) {
            place.number = Some(number.into());
        }
    }

    pub(crate) fn note_repeat(&mut self, path: &str) {
        self.repeated.push(path.to_owned());
    }

    fn note(&mut self, mut path: String, line: usize) -> String {
        path.truncate(path.floor_char_boundary(LONGEST_PATH));
        self.places.insert(path.clone(), Place { line, number: None });
        path
    }
}
