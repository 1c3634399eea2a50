//! Rules about a single field.

use std::net::IpAddr;

use keelet_model::Quantity;

use crate::{field::Field, problem::Findings};

const DNS_NAME: &str = "lower-case letters, digits and '-', beginning and ending with a letter or digit";

/// Alternatives and lists of names are separated by `|`.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Has(&'static str),
    ExactlyOne(&'static str),
    Forbidden(&'static str),
    OneOf(&'static str),
    Between(i64, i64),
    NotNegative,
    Label,
    Subdomain,
    /// It is a subdomain once a hyphen and the node's name follow it.
    PodName,
    QualifiedName,
    Labels,
    Port,
    IpAddress,
    VariableName,
    HeaderName,
    SysctlName,
    NoBackstep,
    RelativePath,
    /// One of these, or a single label or annotation.
    FieldPath(&'static str),
    ResourcePath,
}

impl Rule {
    pub(super) fn check(self, field: &Field<'_>, findings: &mut Findings) {
        match self {
            Self::Has(names) => {
                for member in names.split('|').map(|name| field.get(name)).filter(|member| !member.is_set()) {
                    findings.error(&member.path, "is required");
                }
            }
            Self::ExactlyOne(names) if field.find(names).len() != 1 => {
                findings.error(&field.path, format_args!("must have exactly one of {}", names.replace('|', ", ")));
            }
            Self::Forbidden(cause) => findings.error(&field.path, cause),
            Self::Labels => {
                for (key, value) in field.entries() {
                    if !is_qualified_name(key) || !(value.text().is_empty() || is_name(value.text())) {
                        findings.error(
                            &value.path,
                            "a label's name and value take at most 63 letters, digits, '-', '_' and '.'",
                        );
                    }
                }
            }
            _ => {
                if let Some(expected) = self.unmet(field) {
                    findings.error(&field.path, format_args!("{} is not {expected}", field.value));
                }
            }
        }
    }

    /// What the value should have been.
    fn unmet(self, field: &Field<'_>) -> Option<String> {
        let text = field.text();
        let among = |choices: &str| choices.split('|').any(|choice| choice == text);
        let listed = |choices: &str| format!("one of {}", choices.trim_start_matches('|').replace('|', ", "));
        let descends = !text.split('/').any(|part| part == "..");
        let (met, expected) = match self {
            Self::OneOf(choices) => (among(choices), listed(choices)),
            Self::Between(least, most) => {
                ((least..=most).contains(&field.number()), format!("between {least} and {most}"))
            }
            Self::NotNegative => (field.number() >= 0 && quantity(field) >= Quantity::ZERO, "zero or more".into()),
            Self::Label => (text.len() <= 63 && is_dns_part(text), format!("a name of at most 63 {DNS_NAME}")),
            Self::Subdomain => (is_subdomain(text), format!("a DNS name of at most 253 {DNS_NAME}")),
            Self::PodName => (is_subdomain(&format!("{text}-n")), format!("a DNS name of at most 253 {DNS_NAME}")),
            Self::QualifiedName => (is_qualified_name(text), "a name such as example.com/my-name".into()),
            Self::Port if field.value.is_string() => {
                let valid =
                    text.len() <= 15 && is_dns_part(text) && text.contains(char::is_alphabetic) && !text.contains("--");
                (valid, "a port name of at most 15 lower-case letters, digits and '-', with a letter".into())
            }
            Self::Port => return Self::Between(1, 65535).unmet(field),
            Self::IpAddress => {
                // The API still takes leading zeros.
                let dotted = text.split('.').count() == 4 && text.split('.').all(|part| part.parse::<u8>().is_ok());
                (dotted || text.parse::<IpAddr>().is_ok(), "an IP address".into())
            }
            Self::VariableName => (
                text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'='),
                "printable ASCII without '='".into(),
            ),
            Self::HeaderName => (made_of(text, "-"), "an HTTP header name".into()),
            Self::SysctlName => (made_of(text, "-_./") && !text.contains(".."), "a sysctl name".into()),
            Self::NoBackstep => (descends, "a path without '..'".into()),
            Self::RelativePath => (descends && !text.starts_with('/'), "a relative path without '..'".into()),
            Self::FieldPath(choices) => {
                let entry = text.strip_suffix("']").and_then(|rest| rest.split_once("['"));
                (
                    among(choices) || matches!(entry, Some(("metadata.labels" | "metadata.annotations", _))),
                    listed(choices),
                )
            }
            Self::ResourcePath => {
                let name = text.strip_prefix("limits.").or(text.strip_prefix("requests."));
                (name.is_some_and(is_standard_resource), "a resource such as limits.cpu or requests.memory".into())
            }
            Self::Has(_) | Self::ExactlyOne(_) | Self::Forbidden(_) | Self::Labels => return None,
        };
        (!met).then_some(expected)
    }
}

pub(super) fn quantity(field: &Field<'_>) -> Quantity {
    crate::conform::to_millis(field.text().parse().unwrap_or_default())
}

pub(super) fn is_standard_resource(name: &str) -> bool {
    matches!(name, "cpu" | "memory" | "ephemeral-storage") || keelet_model::resources::hugepage_size(name).is_some()
}

pub(super) fn is_qualified_name(text: &str) -> bool {
    text.split_once('/').map_or(is_name(text), |(prefix, name)| is_subdomain(prefix) && is_name(name))
}

fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_part)
}

fn is_dns_part(text: &str) -> bool {
    is_word(text, "-") && !text.contains(char::is_uppercase)
}

fn is_word(text: &str, inner: &str) -> bool {
    made_of(text, inner) && text.starts_with(char::is_alphanumeric) && text.ends_with(char::is_alphanumeric)
}

fn made_of(text: &str, others: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}
