//! The hashes that keelet must compute exactly as the kubelet does.

use std::{collections::BTreeMap, fmt::Display};

use crate::ContainerSpec;

/// 32-bit FNV-1a, which the kubelet uses for container hashes and checkpoint checksums.
pub fn fnv1a(bytes: &[u8]) -> u32 {
    fnv1a_from(0x811c_9dc5, bytes)
}

fn fnv1a_from(hash: u32, bytes: &[u8]) -> u32 {
    bytes.iter().fold(hash, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}

/// The value of `io.kubernetes.container.hash`. A container is replaced when its spec's hash changes.
///
/// It hashes the dump of a JSON text's bytes, `([]uint8)[123 34 …]`. Every sync needs it for every
/// container, so the dump is hashed as it goes and never built.
pub fn container_hash(container: &ContainerSpec) -> u32 {
    #[derive(serde::Serialize)]
    struct Hashed<'a> {
        image: &'a str,
        name: &'a str,
    }
    let hashed = Hashed { image: container.image.as_deref().unwrap_or_default(), name: &container.name };
    let mut hash = fnv1a(b"([]uint8)");
    for (index, byte) in serde_json::to_vec(&hashed).unwrap_or_default().into_iter().enumerate() {
        let digits = [b'0' + byte / 100, b'0' + byte / 10 % 10, b'0' + byte % 10];
        let leading_zeros = usize::from(byte < 100) + usize::from(byte < 10);
        hash = fnv1a_from(hash, if index == 0 { b"[" } else { b" " });
        hash = fnv1a_from(hash, &digits[leading_zeros..]);
    }
    fnv1a_from(hash, b"]")
}

/// A slice, as it stands in the dump of a Go value that the kubelet hashes.
pub fn dump_list(items: impl IntoIterator<Item: Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

/// A map, as it stands in such a dump.
pub fn dump_map<K: Display, V>(entries: &BTreeMap<K, V>, dump: impl Fn(&V) -> String) -> String {
    format!("map{}", dump_list(entries.iter().map(|(key, value)| format!("{key}:{}", dump(value)))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn container_hash_matches_the_kubelets() {
        for (name, image, expected) in [
            ("main", "registry.lab/busybox:1", 0xbaa4_7110),
            ("app", "busybox", 0x3ada_567e),
            ("side-car-2", "quay.io/team/app:v2.1", 0xf766_1e19_u32),
        ] {
            let container = ContainerSpec { name: name.into(), image: Some(image.into()), ..ContainerSpec::default() };
            assert_eq!(container_hash(&container), expected, "{name}");
        }
    }
}
