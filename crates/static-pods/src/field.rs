//! A place in a manifest, which knows its path and may be absent.

use serde_json::Value;

#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

pub(crate) fn child_path(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
}

impl<'a> Field<'a> {
    pub(crate) fn get(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: child_path(&self.path, name) }
    }

    pub(crate) fn items(&self) -> Vec<Self> {
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) }).collect()
    }

    pub(crate) fn entries(&self) -> Vec<(&'a str, Self)> {
        self.value.as_object().into_iter().flatten().map(|(key, _)| (key.as_str(), self.get(key))).collect()
    }

    /// The fields that are set at a dotted path, in which `*` stands for each item of a list and `a|b` for both names.
    pub(crate) fn find(&self, pattern: &str) -> Vec<Self> {
        pattern.split('.').fold(vec![self.clone()], |found, step| {
            let next = found.iter().flat_map(|field| match step {
                "*" => field.items(),
                names => names.split('|').map(|name| field.get(name)).collect(),
            });
            next.filter(Self::is_set).collect()
        })
    }

    pub(crate) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub(crate) fn is_true(&self) -> bool {
        self.value.as_bool() == Some(true)
    }

    pub(crate) fn text(&self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    pub(crate) fn number(&self) -> i64 {
        self.value.as_i64().unwrap_or_default()
    }
}
