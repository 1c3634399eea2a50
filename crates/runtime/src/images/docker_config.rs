//! Docker's config formats, read as leniently as Go reads them: a key may be in any case, and `null` is nothing.

use std::collections::BTreeMap;

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use keelet_model::launch::RegistryLogin;
use serde_json::{Map, Value};

use crate::config::lossy_text;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// Logins by registry pattern.
pub(super) type Logins = BTreeMap<String, RegistryLogin>;

/// Why a config cannot be used. It never quotes a value, which could be a secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum ConfigError {
    #[error("it is not JSON, from line {line}, column {column}")]
    Syntax { line: usize, column: usize },
    #[error("{field} is not {expected}")]
    Field { field: String, expected: &'static str },
}

/// A `config.json`, or a Secret's `.dockerconfigjson`.
pub(super) fn parse(json: &[u8]) -> Result<Logins, ConfigError> {
    let document = parse_json(json)?;
    logins(field(object(&document, "the document")?, "auths"))
}

/// A `.dockercfg`, which has the logins at its top.
pub(super) fn parse_legacy(json: &[u8]) -> Result<Logins, ConfigError> {
    logins(&parse_json(json)?)
}

pub(super) fn parse_json(json: &[u8]) -> Result<Value, ConfigError> {
    let text = lossy_text(json);
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| ConfigError::Syntax { line: error.line(), column: error.column() })
}

/// An object that has an entry for each registry. One whose `auth` cannot be decoded is passed over.
pub(super) fn logins(auths: &Value) -> Result<Logins, ConfigError> {
    let mut logins = Logins::new();
    for (registry, entry) in object(auths, "auths")?.into_iter().flatten() {
        let entry = object(entry, &format!("the entry of {registry:?}"))?;
        let text = |name| match field(entry, name) {
            Value::Null => Ok(""),
            Value::String(text) => Ok(text.as_str()),
            _ => Err(ConfigError::Field { field: format!("{name} of {registry:?}"), expected: "a string" }),
        };
        let login = match text("auth")? {
            "" => Some((text("username")?.into(), text("password")?.into())),
            encoded => decode_auth(encoded),
        };
        match login {
            Some((username, password)) => {
                let email = field(entry, "email").as_str().unwrap_or_default().into();
                logins.insert(registry.clone(), RegistryLogin { username, password, email, ..Default::default() });
            }
            None => tracing::warn!(registry, "ignoring a registry login whose auth is not username:password in base64"),
        }
    }
    Ok(logins)
}

/// The user's name and the password.
fn decode_auth(encoded: &str) -> Option<(String, String)> {
    let pair = lossy_text(&BASE64.decode(encoded.trim().replace(['\r', '\n', '='], "")).ok()?);
    let (username, password) = pair.split_once(':')?;
    Some((username.into(), password.into()))
}

fn object<'a>(value: &'a Value, field: &str) -> Result<Option<&'a Map<String, Value>>, ConfigError> {
    match value {
        Value::Null => Ok(None),
        Value::Object(object) => Ok(Some(object)),
        _ => Err(ConfigError::Field { field: field.to_owned(), expected: "an object" }),
    }
}

/// Of several spellings of the name, the one in lower case wins: it sorts last.
fn field<'a>(object: Option<&'a Map<String, Value>>, name: &str) -> &'a Value {
    let spellings =
        object.into_iter().flatten().filter(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null());
    spellings.max_by_key(|(key, _)| *key).map_or(&Value::Null, |(_, value)| value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn login_of(json: &[u8]) -> Option<String> {
        parse(json).unwrap().get("r.lab").map(|login| format!("{}:{}", login.username, login.password))
    }

    #[test]
    fn whatever_go_reads_is_read() {
        for json in [
            &br#"{"auths": {"r.lab": {"Username": "u", "PASSWORD": "p", "Email": "e"}}, "HttpHeaders": null}"#[..],
            br#"{"Auths": {"other": null, "r.lab": {"username": "u", "password": "p", "auth": null}}}"#,
            br#"{"auths": {"r.lab": {"username": "old", "Auth": "dTpw\n"}, "bad": {"auth": "!"}}}"#,
            br#"{"auths": {"r.lab": {"username": "first", "username": "u", "password": "p"}}}"#,
            b"\xef\xbb\xbf{\"auths\":\r\n{\"r.lab\": {\"auth\": \"dTpw\", \"email\": \"\xff\"}}}",
        ] {
            assert_eq!(login_of(json).as_deref(), Some("u:p"), "{}", json.escape_ascii());
        }
        for json in [&b"null"[..], b"{}", br#"{"auths": null}"#] {
            assert_eq!(login_of(json), None);
        }
    }

    #[test]
    fn an_error_names_the_field_and_not_its_value() {
        let error = |json: &[u8]| parse(json).unwrap_err().to_string();
        assert_eq!(error(br#"{"auths": "hunter2"}"#), "auths is not an object");
        assert_eq!(error(br#"{"auths": {"r": {"password": 1234}}}"#), r#"password of "r" is not a string"#);
        assert_eq!(error(b"hunter2"), "it is not JSON, from line 1, column 1");
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn auth_gives_back_any_login(username in "[^:]{0,12}", password in ".{0,12}") {
            let login = decode_auth(&BASE64.encode(format!("{username}:{password}"))).unwrap();
            prop_assert_eq!(login, (username, password));
        }
    }
}
