//! A URL's query.

use std::str::FromStr;

pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn parse(raw: &str) -> Self {
        Self(form_urlencoded::parse(raw.as_bytes()).into_owned().collect())
    }

    pub(crate) fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    /// As Kubernetes reads one: present, and neither `0` nor `false`.
    pub(crate) fn flag(&self, name: &'static str) -> bool {
        self.get(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub(crate) fn parsed<T: FromStr>(&self, name: &'static str) -> Result<Option<T>, T::Err> {
        self.get(name).filter(|value| !value.is_empty()).map(str::parse).transpose()
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn values_survive_in_order(values: Vec<String>) {
            let encoded = values.iter().map(|value| format!("v={}&x&", utf8_percent_encode(value, NON_ALPHANUMERIC)));
            let query = Query::parse(&encoded.collect::<String>().replace("%20", "+"));
            prop_assert_eq!(query.all("v").collect::<Vec<_>>(), values);
        }
    }
}
