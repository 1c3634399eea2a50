//! Image names, by the grammar of the OCI distribution project.

use keelet_model::{Failure, WaitingReason};

const LONGEST_PATH: usize = 255;
const LONGEST_TAG: usize = 128;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Reference {
    /// As written, with `:latest` if it has neither tag nor digest. The runtime decides where short names lead.
    pub(super) tagged: String,
    /// The registry and the path, by which credentials are chosen: `docker.io/library/busybox`.
    pub(super) repository: String,
}

impl Reference {
    pub(super) fn parse(image: &str) -> Result<Self, Failure> {
        parse(image).map_err(|cause| {
            Failure::failed(format_args!(
                "Failed to apply default image tag {image:?}: couldn't parse image name {image:?}: {cause}"
            ))
            .with_reason(WaitingReason::InvalidImageName)
        })
    }

    /// Whether the two lead to the same image, however each is spelt. A digest overrides a tag.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.repository == other.repository && self.tagged.rsplit(':').next() == other.tagged.rsplit(':').next()
    }
}

fn parse(image: &str) -> Result<Reference, &'static str> {
    if is_hex(image, 64) {
        return Err("invalid repository name, cannot specify 64-byte hexadecimal strings");
    }
    let (rest, digest) = image.split_once('@').map_or((image, None), |(rest, digest)| (rest, Some(digest)));
    let tagged = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (name, tag) = tagged.map_or((rest, None), |(name, tag)| (name, Some(tag)));
    let names_a_host =
        |first: &str| first == "localhost" || first.contains(|c: char| matches!(c, '.' | ':' | 'A'..='Z'));
    let (registry, path) = name.split_once('/').filter(|(first, _)| names_a_host(first)).unwrap_or(("docker.io", name));
    if path.contains(|c: char| c.is_ascii_uppercase()) {
        return Err("invalid reference format: repository name must be lowercase");
    }
    // A first part such as `my_org.v2` is no host name, but passes as part of the path.
    let registry_is_fine = is_registry(registry) || is_path_component(registry);
    if !registry_is_fine || !path.split('/').all(is_path_component) || !tag.is_none_or(is_tag) {
        return Err("invalid reference format");
    }
    if path.len() > LONGEST_PATH {
        return Err("repository name must not be more than 255 characters");
    }
    if !digest.is_none_or(is_digest) {
        return Err("invalid checksum digest format");
    }
    let registry = if registry == "index.docker.io" { "docker.io" } else { registry };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    Ok(Reference {
        tagged: [image, if tag.or(digest).is_none() { ":latest" } else { "" }].concat(),
        repository: format!("{registry}/{library}{path}"),
    })
}

/// Splits `host:port`, where the host may be an IPv6 address in brackets.
pub(super) fn host_and_port(registry: &str) -> (&str, Option<&str>) {
    let split = registry.rsplit_once(':').filter(|(_, port)| !port.contains(']'));
    split.map_or((registry, None), |(host, port)| (host, Some(port)))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = host_and_port(registry);
    let is_label =
        |label: &str| made_of(label, |c| c.is_ascii_alphanumeric() || c == '-') && label.trim_matches('-') == label;
    let host_is_fine = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => made_of(address, |c| c.is_ascii_hexdigit() || c == ':'),
        None => host.split('.').all(is_label),
    };
    host_is_fine && port.is_none_or(|port| made_of(port, |c| c.is_ascii_digit()))
}

fn is_path_component(component: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let separates = |run: &str| matches!(run, "." | "_" | "__") || run.chars().all(|c| c == '-');
    component.starts_with(plain) && component.ends_with(plain) && component.split(plain).all(separates)
}

fn is_tag(tag: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-');
    made_of(tag, allowed) && !tag.starts_with(['.', '-']) && tag.len() <= LONGEST_TAG
}

fn is_digest(digest: &str) -> bool {
    let algorithms = [("sha256:", 64), ("sha384:", 96), ("sha512:", 128)];
    algorithms.iter().any(|(name, length)| digest.strip_prefix(name).is_some_and(|hex| is_hex(hex, *length)))
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && made_of(text, |c| matches!(c, '0'..='9' | 'a'..='f'))
}

fn made_of(text: &str, allowed: impl Fn(char) -> bool) -> bool {
    !text.is_empty() && text.chars().all(allowed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn names_get_a_tag_and_a_repository() {
        let pinned = format!("r.lab/a:1@sha256:{}", "a".repeat(64));
        for (image, tagged, repository) in [
            ("busybox", "busybox:latest", "docker.io/library/busybox"),
            ("team/a__b--c:V1.0", "team/a__b--c:V1.0", "docker.io/team/a__b--c"),
            ("localhost:5000/a", "localhost:5000/a:latest", "localhost:5000/a"),
            ("[fd00::1]:5000/a:1", "[fd00::1]:5000/a:1", "[fd00::1]:5000/a"),
            (&pinned, &pinned, "r.lab/a"),
        ] {
            assert_eq!(parse(image), Ok(Reference { tagged: tagged.into(), repository: repository.into() }));
        }
        for image in ["", "r.lab/Not Valid", "a:", "a//b", "a..b", "a@sha256:12", "a:-x", " a", &"a".repeat(64)] {
            assert_eq!(Reference::parse(image).unwrap_err().reason, Some(WaitingReason::InvalidImageName), "{image}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_tagged_name_parses_to_itself(image in "[ab1./:@_é-]{0,8}") {
            if let Ok(reference) = parse(&image) {
                prop_assert_eq!(parse(&reference.tagged), Ok(reference));
            }
        }
    }
}
