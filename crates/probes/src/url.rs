//! As much of a URL as a GET request and its redirects need.

use std::{fmt, str::FromStr};

use http::uri::Authority;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::socket::Address;

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// An `http` or `https` URL. It keeps no user name or password, so it is safe to show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub(crate) https: bool,
    pub(crate) address: Address,
    /// The path and the query, escaped.
    pub(crate) resource: String,
}

impl Url {
    /// Any scheme, host or fragment in `path` is ignored.
    pub(crate) fn new(https: bool, address: Address, path: &str) -> Self {
        let path = split_origin(path).map_or(path, |(_, _, rest)| rest);
        Self { https, address, resource: resource(path) }
    }

    /// Where a `Location` header leads from here.
    pub(crate) fn join(&self, location: &str) -> Result<Self, String> {
        let path = self.resource.split('?').next().unwrap_or_default();
        let joined = match split_origin(location) {
            Some(("", ..)) => return format!("{}:{location}", self.scheme()).parse(),
            Some(_) => return location.parse(),
            None if location.starts_with('/') => location.to_owned(),
            None if location.starts_with(['?', '#']) => format!("{path}{location}"),
            None => format!("{}/{location}", path.rsplit_once('/').map_or("", |(directory, _)| directory)),
        };
        Ok(Self { resource: without_dots(&resource(&joined)), ..self.clone() })
    }

    pub(crate) fn scheme(&self) -> &'static str {
        if self.https { "https" } else { "http" }
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (https, authority, rest) = match split_origin(text) {
            Some((scheme, authority, rest)) if scheme.eq_ignore_ascii_case("http") => (false, authority, rest),
            Some((scheme, authority, rest)) if scheme.eq_ignore_ascii_case("https") => (true, authority, rest),
            _ => return Err("the URL does not begin with http:// or https://".into()),
        };
        let authority: Authority = authority.parse().map_err(|_| "the URL has no valid host")?;
        let port = match authority.as_str().rsplit_once(authority.host()).and_then(|(_, rest)| rest.strip_prefix(':')) {
            None | Some("") if https => 443,
            None | Some("") => 80,
            Some(port) => port.parse().map_err(|_| "the URL has no valid port")?,
        };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        Ok(Self { https, address: Address { host, port }, resource: resource(rest) })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme(), self.address, self.resource)
    }
}

/// The scheme, which may be empty, the authority and the rest, if `text` names a host.
pub(crate) fn split_origin(text: &str) -> Option<(&str, &str, &str)> {
    let (scheme, rest) = text.strip_prefix("//").map(|rest| ("", rest)).or_else(|| text.split_once("://"))?;
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()).then_some((scheme, authority, rest))
}

fn resource(text: &str) -> String {
    let text = text.split('#').next().unwrap_or_default();
    format!("/{}", utf8_percent_encode(text.strip_prefix('/').unwrap_or(text), ESCAPED))
}

fn without_dots(resource: &str) -> String {
    let (path, query) = resource.split_at(resource.find('?').unwrap_or(resource.len()));
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        segments.push("");
    }
    format!("/{}{query}", segments.join("/"))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn locations_resolve_as_in_a_browser() {
        let base: Url = "http://user:secret@[::1]:8/a/b?q".parse().unwrap();
        for (location, expected) in [
            ("c d", "http://[::1]:8/a/c%20d"),
            ("../c?x=/../#top", "http://[::1]:8/c?x=/../"),
            ("?r", "http://[::1]:8/a/b?r"),
            ("/login?to=http://x/", "http://[::1]:8/login?to=http://x/"),
            ("//other", "http://other:80/"),
            ("HTTPS://other?q", "https://other:443/?q"),
        ] {
            assert_eq!(base.join(location).unwrap().to_string(), expected);
        }
        assert!(base.join("ftp://other/").is_err() && base.join("http://other:99999/").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_path_stays_on_one_request_line(path in "[/?#:.%a \r\né]{0,12}") {
            let url = Url::new(false, Address { host: "h".into(), port: 1 }, &path);
            prop_assert!(url.resource.parse::<http::uri::PathAndQuery>().is_ok());
            prop_assert!(url.join(&path).map_or(true, |next| next.resource.starts_with('/')));
        }
    }
}
