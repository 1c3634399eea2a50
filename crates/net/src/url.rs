//! HTTP URLs. [`Uri`] parses them, and this adds default ports, escaping and relative references.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderValue, Uri, uri::Authority};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, percent_encode, utf8_percent_encode};

use crate::tcp::Address;

const ESCAPED_IN_QUERY: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
/// What Go escapes in a path.
#[rustfmt::skip]
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-').remove(b'_').remove(b'.').remove(b'~').remove(b'$').remove(b'&').remove(b'+').remove(b',')
    .remove(b'/').remove(b':').remove(b';').remove(b'=').remove(b'@');
/// Go leaves a path as it was written if it has nothing but these, letters and digits.
const KEPT_IN_PATH: &[u8] = b"-_.~$&+,/:;=@!'()*[]%";

/// An `http` or `https` URL with a host. It never shows a user name or password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    /// Without the user name and password.
    uri: Uri,
    port: u16,
    authorization: Option<HeaderValue>,
}

/// Why a text is not a [`Url`]. It does not quote the text, which may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error("the URL does not begin with http:// or https://")]
    Scheme,
    #[error("the URL has no valid host")]
    Host,
    #[error("the URL has a port that is not a number up to 65535")]
    Port,
    #[error("the URL has no valid path")]
    Path,
}

impl Url {
    /// Any scheme, host or fragment in `path` is ignored.
    pub fn new(https: bool, address: &Address, path: &str) -> Result<Self, UrlError> {
        let path = split_origin(path).map_or(path, |(_, _, rest)| rest);
        Self::assemble(https, &address.to_string(), &resource(path))
    }

    /// Parses a URL whose scheme may be left out.
    pub fn with_default_scheme(text: &str, scheme: &str) -> Result<Self, UrlError> {
        if text.contains("://") { text.parse() } else { format!("{scheme}://{text}").parse() }
    }

    fn assemble(https: bool, authority: &str, resource: &str) -> Result<Self, UrlError> {
        let (login, authority) =
            authority.rsplit_once('@').map_or((None, authority), |(login, rest)| (Some(login), rest));
        let authority: Authority = authority.parse().map_err(|_| UrlError::Host)?;
        if authority.host().is_empty() {
            return Err(UrlError::Host);
        }
        let port = match authority.as_str().strip_prefix(authority.host()) {
            Some("" | ":") if https => 443,
            Some("" | ":") => 80,
            _ => authority.port_u16().ok_or(UrlError::Port)?,
        };
        let uri = Uri::builder().scheme(if https { "https" } else { "http" }).authority(authority);
        let uri = uri.path_and_query(resource).build().map_err(|_| UrlError::Path)?;
        Ok(Self { uri, port, authorization: login.and_then(basic_authorization) })
    }

    /// Where a `Location` header leads from here.
    pub fn join(&self, location: &str) -> Result<Self, UrlError> {
        let path = self.uri.path();
        let joined = match split_origin(location) {
            Some(("", ..)) => return format!("{}:{location}", self.scheme()).parse(),
            Some(_) => return location.parse(),
            None if location.starts_with('/') => location.to_owned(),
            None if location.starts_with(['?', '#']) => format!("{path}{location}"),
            None => format!("{}/{location}", path.rsplit_once('/').map_or("", |(directory, _)| directory)),
        };
        Self::assemble(self.is_https(), self.authority(), &without_dots(&resource(&joined)))
    }

    /// The URL as the `http` crate has it.
    pub fn uri(&self) -> &Uri {
        &self.uri
    }

    /// `http` or `https`.
    pub fn scheme(&self) -> &str {
        self.uri.scheme_str().unwrap_or_default()
    }

    /// Whether it is reached over TLS.
    pub fn is_https(&self) -> bool {
        self.scheme() == "https"
    }

    /// The host and port as they were written.
    pub fn authority(&self) -> &str {
        self.uri.authority().map_or("", Authority::as_str)
    }

    /// A name, or an IP address without brackets.
    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    /// Where to connect.
    pub fn address(&self) -> Address {
        Address { host: self.host().into(), port: self.port }
    }

    /// The path and the query, escaped.
    pub fn resource(&self) -> &str {
        self.uri.path_and_query().map_or("/", |resource| resource.as_str())
    }

    /// The `Authorization` value for a URL that was written as `https://user:password@host`.
    pub fn basic_authorization(&self) -> Option<&HeaderValue> {
        self.authorization.as_ref()
    }
}

impl FromStr for Url {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Self, UrlError> {
        let (scheme, authority, rest) = split_origin(text).ok_or(UrlError::Scheme)?;
        let https = scheme.eq_ignore_ascii_case("https");
        if !https && !scheme.eq_ignore_ascii_case("http") {
            return Err(UrlError::Scheme);
        }
        Self::assemble(https, authority, &resource(rest))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uri.fmt(f)
    }
}

fn basic_authorization(login: &str) -> Option<HeaderValue> {
    let mut pair: Vec<u8> = percent_decode_str(login).collect();
    if !login.contains(':') {
        pair.push(b':');
    }
    let mut value = HeaderValue::try_from(format!("Basic {}", BASE64_STANDARD.encode(pair))).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// The scheme, which may be empty, the authority and the rest, if `text` names a host. [`Uri`] cannot be asked yet,
/// since it refuses the characters that are still to be escaped.
pub(crate) fn split_origin(text: &str) -> Option<(&str, &str, &str)> {
    let (scheme, rest) = text.strip_prefix("//").map(|rest| ("", rest)).or_else(|| text.split_once("://"))?;
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()).then_some((scheme, authority, rest))
}

/// The path and query of a request, escaped as Go escapes them.
fn resource(text: &str) -> String {
    let text = text.strip_prefix('/').unwrap_or(text);
    let (reference, fragment) = text.split_once('#').unwrap_or((text, ""));
    let (path, query) = reference.split_at(reference.find('?').unwrap_or(reference.len()));
    if has_stray_percent(path) || has_stray_percent(fragment) || reference.contains(|c: char| c.is_ascii_control()) {
        // What does not parse as a URL is, for the kubelet, all path.
        return format!("/{}", utf8_percent_encode(text, ESCAPED_IN_PATH));
    }
    let query = utf8_percent_encode(query, ESCAPED_IN_QUERY);
    if path.bytes().all(|byte| byte.is_ascii_alphanumeric() || KEPT_IN_PATH.contains(&byte)) {
        return format!("/{path}{query}");
    }
    let decoded: Vec<u8> = percent_decode_str(path).collect();
    format!("/{}{query}", percent_encode(&decoded, ESCAPED_IN_PATH))
}

fn has_stray_percent(text: &str) -> bool {
    let is_escape =
        |after: &str| after.get(..2).is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    !text.split('%').skip(1).all(is_escape)
}

fn without_dots(resource: &str) -> String {
    let (path, query) = resource.split_at(resource.find('?').unwrap_or(resource.len()));
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => {
                segments.pop();
            }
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
            ("//other", "http://other/"),
            ("HTTPS://other?q", "https://other/?q"),
        ] {
            assert_eq!(base.join(location).unwrap().to_string(), expected);
        }
        assert!(base.join("ftp://other/").is_err() && base.join("http://other:99999/").is_err());
    }

    #[test]
    fn paths_are_escaped_as_go_escapes_them() {
        for (path, expected) in [
            ("/health/{db|queue}", "/health/%7Bdb%7Cqueue%7D"),
            ("/load/90%", "/load/90%25"),
            ("/90%?a=b", "/90%25%3Fa=b"),
            ("/a%2Fb(1)?q={x}%", "/a%2Fb(1)?q={x}%"),
            ("a%2Fb (1)\\é#top", "/a/b%20%281%29%5C%C3%A9"),
            ("", "/"),
        ] {
            assert_eq!(resource(path), expected);
        }
    }

    #[test]
    fn port_has_a_default_and_the_password_is_never_shown() {
        let url = Url::with_default_scheme("me:p%40ss@[::1]/base", "https").unwrap();
        assert_eq!(url.address(), Address { host: "::1".into(), port: 443 });
        assert_eq!(url.basic_authorization().unwrap(), "Basic bWU6cEBzcw==");
        assert_eq!(url.to_string(), "https://[::1]/base");
        assert!(!format!("{url:?}").contains("bWU6"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_path_stays_on_one_request_line(path in "[/?#:.%a \r\né]{0,12}") {
            let url = Url::new(false, &Address { host: "h".into(), port: 1 }, &path).unwrap();
            prop_assert!(url.resource().bytes().all(|byte| byte.is_ascii_graphic()));
            prop_assert!(url.join(&path).map_or(true, |next| next.resource().starts_with('/')));
        }

        #[test]
        fn no_url_can_forge_a_request_line(text in "(http://|a|:|80|@|\\[::1\\]|/|\r\n| |é|%){0,7}") {
            let shown = Url::with_default_scheme(&text, "https").map(|url| url.to_string()).unwrap_or_default();
            prop_assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()));
        }
    }
}
