//! Builds a value from the parser's events, within a budget.

use std::collections::HashMap;

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, StrInput};

use crate::{Cause, Error, MAX_BYTES, MAX_DEPTH, MAX_VALUES, scalar};

pub(crate) fn read(text: &str) -> Result<Value, Error> {
    let mut reader = Reader { events: Events::new(text), anchors: HashMap::new(), values: 0, bytes: 0 };
    let mut found = Value::Null;
    loop {
        match reader.events.next()? {
            Event::StreamEnd => return Ok(found),
            Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd => {}
            event => {
                let line = reader.events.line;
                match reader.value(event, 0)? {
                    Value::Null => {}
                    value if found.is_null() => found = value,
                    _ => return Err(Error::at(line, Cause::SecondDocument)),
                }
            }
        }
    }
}

pub(crate) struct Events<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// Where the latest event began.
    pub(crate) line: usize,
}

impl<'a> Events<'a> {
    pub(crate) fn new(text: &'a str) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        Self { parser: Parser::new_from_str_with_options(text, options), line: 1 }
    }

    pub(crate) fn next(&mut self) -> Result<Event<'a>, Error> {
        let Some(next) = self.parser.next_event() else { return Ok(Event::StreamEnd) };
        let (event, span) = next.map_err(|error| Error::at(error.marker().line(), Cause::Syntax(error.info())))?;
        self.line = span.start.line();
        Ok(event)
    }
}

struct Reader<'a> {
    events: Events<'a>,
    anchors: HashMap<usize, Value>,
    /// How many values, and bytes of text, have been built or copied so far.
    values: usize,
    bytes: usize,
}

impl Reader<'_> {
    fn value(&mut self, event: Event<'_>, depth: usize) -> Result<Value, Error> {
        self.spend(depth, 0)?;
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let tag =
                    tag.as_deref().map(|tag| if tag.handle() == "tag:yaml.org,2002:" { tag.suffix() } else { "" });
                let value = scalar::resolve(&text, style == ScalarStyle::Plain, tag);
                (value.map_err(|cause| self.error(cause))?, anchor)
            }
            Event::SequenceStart(_, anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(_, anchor, _) => (self.map(depth + 1)?, anchor),
            Event::Alias(anchor) => return self.alias(anchor, depth),
            _ => return Err(self.error(Cause::Syntax("expected a value".into()))),
        };
        if anchor != 0 {
            self.spend_on_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn list(&mut self, depth: usize) -> Result<Value, Error> {
        let mut list = Vec::new();
        loop {
            match self.events.next()? {
                Event::SequenceEnd => return Ok(list.into()),
                event => list.push(self.value(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, Error> {
        let mut map = Map::new();
        loop {
            let key = match self.events.next()? {
                Event::MappingEnd => return Ok(map.into()),
                Event::Scalar(text, ScalarStyle::Plain, _, None) if text == "<<" => None,
                event => Some(self.key(event, depth)?),
            };
            let event = self.events.next()?;
            let line = self.events.line;
            let value = self.value(event, depth)?;
            match key {
                Some(key) => drop(map.insert(key, value)),
                None => merge(&mut map, value).ok_or(Error::at(line, Cause::Merge))?,
            }
        }
    }

    fn key(&mut self, event: Event<'_>, depth: usize) -> Result<String, Error> {
        match self.value(event, depth)? {
            Value::String(key) => Ok(key),
            key @ (Value::Bool(_) | Value::Number(_)) => Ok(key.to_string()),
            _ => Err(self.error(Cause::Key)),
        }
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Value, Error> {
        let value = self.anchors.get(&anchor).ok_or_else(|| self.error(Cause::Cycle))?.clone();
        self.spend_on_copy(&value, depth)?;
        Ok(value)
    }

    fn spend_on_copy(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.spend(depth, value.as_str().map_or(0, str::len))?;
        match value {
            Value::Array(list) => list.iter().try_for_each(|each| self.spend_on_copy(each, depth + 1)),
            Value::Object(map) => map.iter().try_for_each(|(key, each)| {
                self.spend(depth, key.len())?;
                self.spend_on_copy(each, depth + 1)
            }),
            _ => Ok(()),
        }
    }

    fn spend(&mut self, depth: usize, bytes: usize) -> Result<(), Error> {
        self.values += 1;
        self.bytes += bytes;
        if depth > MAX_DEPTH {
            Err(self.error(Cause::TooDeep))
        } else if self.values > MAX_VALUES || self.bytes > MAX_BYTES {
            Err(self.error(Cause::TooMuch))
        } else {
            Ok(())
        }
    }

    fn error(&self, cause: Cause) -> Error {
        Error::at(self.events.line, cause)
    }
}

/// Unlike the YAML specification, Kubernetes lets a merge replace the keys written above it.
fn merge(into: &mut Map<String, Value>, from: Value) -> Option<()> {
    let sources = if let Value::Array(list) = from { list } else { vec![from] };
    for source in sources.into_iter().rev() {
        let Value::Object(map) = source else { return None };
        into.extend(map);
    }
    Some(())
}
