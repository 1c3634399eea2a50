//! Hides the secrets that can be told by their form. A secret in free text that has no known form stays.

use std::ffi::OsString;

use keelet_model::Failure;
use regex_lite::Regex;
use serde_json::Value;

const MASK: &str = "<masked>";
/// The flags whose whole value is a secret.
const SECRET_FLAGS: [&str; 2] = ["--manifest-url-header", "--storage-driver-password"];

/// In each pattern the group `keep` stays, and the rest of the match is the secret.
const PATTERNS: [&str; 8] = [
    r"(?s)(?<keep>-----BEGIN [A-Z ]*PRIVATE KEY-----)[A-Za-z0-9+/=\s\\]*",
    // A URL's user and password, and its query, which holds the signature of a registry's redirect.
    r#"(?<keep>://)[^\s/"]*@"#,
    r#"(?<keep>://[^\s?"]*\?)[^\s"]+"#,
    r"(?i)(?<keep>\b(bearer|basic) )[A-Za-z0-9._~+/=-]{8,}",
    // A JSON web token, such as a service account's, and a bootstrap token.
    r"(?<keep>)eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]*",
    r"(?<keep>\b[a-z0-9]{6}\.)[a-z0-9]{16}\b",
    // The value of a name that suggests a secret: after `=`, and as JSON has it, with its quotes escaped or not.
    r#"(?i)(?<keep>(passw(or)?d|secret|token|credential|key)s?=)(\\?"[^"]*"|'[^']*'|[^\s"]+)"#,
    r#"(?i)(?<keep>(passw(or)?d|secret|token|credential|auth|(api|access|private)[_-]?key|key-data)s?\\?": ?)\\?"[^"]*""#,
];

pub(crate) struct Masker {
    patterns: Vec<Regex>,
}

impl Masker {
    pub(crate) fn new() -> Result<Self, Failure> {
        let patterns = PATTERNS.into_iter().map(Regex::new).collect::<Result<_, _>>();
        Ok(Self { patterns: patterns.map_err(Failure::failed)? })
    }

    pub(crate) fn text(&self, text: &str) -> String {
        let replacement = format!("${{keep}}{MASK}");
        let mut masked = text.to_owned();
        for pattern in &self.patterns {
            masked = pattern.replace_all(&masked, &replacement).into_owned();
        }
        masked
    }

    /// Masks each string by itself, so that the result is still JSON.
    pub(crate) fn json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => {
                for item in items {
                    self.json(item);
                }
            }
            Value::Object(members) => {
                for member in members.values_mut() {
                    self.json(member);
                }
            }
            _ => {}
        }
    }
}

/// The arguments of a kubelet, without the values of its secret flags.
pub(crate) fn flags(args: &[OsString]) -> Vec<String> {
    let is_secret = |name: &str| SECRET_FLAGS.contains(&name.replace('_', "-").as_str());
    let mut masked = Vec::<String>::new();
    for arg in args.iter().map(|arg| arg.to_string_lossy()) {
        let follows_secret_flag = masked.last().is_some_and(|last| is_secret(last));
        masked.push(match arg.split_once('=') {
            _ if follows_secret_flag => MASK.to_owned(),
            Some((name, _)) if is_secret(name) => format!("{name}={MASK}"),
            _ => arg.into_owned(),
        });
    }
    masked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_known_form_of_secret_is_masked() {
        let masker = Masker::new().unwrap();
        for text in [
            "GET https://me:hunter2@example.com/pods",
            "Get \"https://bucket.example/blob?X-Amz-Signature=hunter2\": EOF",
            "Authorization: Bearer hunter2hunter2",
            "token eyJhbGciOi.hunter2.c2ln was refused",
            "abcdef.hunter2000000000 has expired",
            "DB_PASSWORD=hunter2 --api-key='a hunter2' secret=\"b hunter2\"",
            r#"{"password": "a hunter2"} and {\"auth\":\"hunter2\"}"#,
            "-----BEGIN EC PRIVATE KEY-----\nAAAA\nhunter2=\n-----END EC PRIVATE KEY-----",
        ] {
            let masked = masker.text(text);
            assert!(!masked.contains("hunter2") && masked.contains(MASK), "{masked}");
        }
    }

    #[test]
    fn what_a_bug_report_needs_stays() {
        let masker = Masker::new().unwrap();
        for text in [
            "secret \"db\" not found",
            "couldn't find key password in Secret shop/db",
            "pull registry.lab/app@sha256:0123 from https://registry.lab/v2/app",
            "unix:///run/containerd/containerd.sock",
            "--anonymous-auth=false --authentication-token-webhook=true",
        ] {
            assert_eq!(masker.text(text), text);
        }
    }

    #[test]
    fn a_secret_flag_is_masked_in_either_spelling() {
        let args = ["--manifest-url-header=A:b", "--manifest_url_header", "C:d=e", "--v", "2"].map(OsString::from);
        let expected = ["--manifest-url-header=<masked>", "--manifest_url_header", MASK, "--v", "2"];
        assert_eq!(flags(&args), expected);
    }
}
