//! Where each field was written, for messages that point at it.

use std::collections::{HashMap, HashSet};

use serde_saphyr::granit_parser::{Event, ScalarStyle};

use crate::{MAX_DEPTH, MAX_VALUES, text, tree::Events};

/// No field of Kubernetes has a longer path. Stopping at one that does bounds the outline's size.
const LONGEST_PATH: usize = 512;

/// The fields of a document by path, such as `spec.containers[0].name`. Aliases are not followed.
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
    /// Covers the document up to its first error.
    pub fn of(bytes: &[u8]) -> Self {
        let mut outline = Self::default();
        let text = text::decode(bytes).unwrap_or_default();
        let mut events = Events::new(&text);
        while let Ok(event) = events.next() {
            if event == Event::StreamEnd || outline.walk(&mut events, &event, "", 0).is_none() {
                break;
            }
        }
        outline
    }

    /// The line of a field or, if it was not written, of the nearest field that would hold it.
    pub fn line(&self, mut path: &str) -> Option<usize> {
        loop {
            if let Some(place) = self.places.get(path) {
                return Some(place.line);
            }
            (path, _) = path.rsplit_once(['.', '['])?;
        }
    }

    /// How an unquoted number was spelled: `0.50` and `0.5` parse alike.
    pub fn spelling(&self, path: &str) -> Option<&str> {
        self.places.get(path)?.number.as_deref()
    }

    /// The fields that were written more than once. [`crate::parse`] keeps the last value of each.
    pub fn repeated(&self) -> &[String] {
        &self.repeated
    }

    fn walk(&mut self, events: &mut Events<'_>, event: &Event<'_>, path: &str, depth: usize) -> Option<()> {
        if depth > MAX_DEPTH || self.places.len() + self.repeated.len() > MAX_VALUES {
            return None;
        }
        match event {
            Event::MappingStart(..) => self.walk_map(events, path, depth + 1)?,
            Event::SequenceStart(..) => self.walk_list(events, path, depth + 1)?,
            Event::Scalar(text, ScalarStyle::Plain, ..) if text.parse::<f64>().is_ok() => {
                if let Some(place) = self.places.get_mut(path) {
                    place.number = Some(text.as_ref().into());
                }
            }
            _ => {}
        }
        Some(())
    }

    fn walk_list(&mut self, events: &mut Events<'_>, path: &str, depth: usize) -> Option<()> {
        for index in 0..MAX_VALUES {
            let event = events.next().ok()?;
            if event == Event::SequenceEnd {
                return Some(());
            }
            let path = format!("{path}[{index}]");
            self.note(&path, events.line)?;
            self.walk(events, &event, &path, depth)?;
        }
        None
    }

    fn walk_map(&mut self, events: &mut Events<'_>, path: &str, depth: usize) -> Option<()> {
        let mut keys = HashSet::new();
        loop {
            let key = match events.next().ok()? {
                Event::MappingEnd => return Some(()),
                Event::Scalar(key, ..) => key,
                _ => return None,
            };
            let path = if path.is_empty() { key.to_string() } else { format!("{path}.{key}") };
            self.note(&path, events.line)?;
            if key != "<<" && !keys.insert(key) {
                self.repeated.push(path.clone());
            }
            let event = events.next().ok()?;
            self.walk(events, &event, &path, depth)?;
        }
    }

    fn note(&mut self, path: &str, line: usize) -> Option<()> {
        (path.len() <= LONGEST_PATH).then(|| drop(self.places.insert(path.to_owned(), Place { line, number: None })))
    }
}
