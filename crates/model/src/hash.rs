//! The hashes that keelet must compute exactly as the kubelet does.

use std::{collections::BTreeMap, fmt::Display};

use crate::api::Container;

/// 32-bit FNV-1a, which the kubelet uses for container hashes and checkpoint checksums.
pub fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}

/// The value of `io.kubernetes.container.hash`. A container is replaced when its spec's hash changes.
pub fn container_hash(container: &Container) -> u32 {
    let json = serde_json::json!({"image": container.image.as_deref().unwrap_or_default(), "name": container.name});
    fnv1a(format!("([]uint8){}", dump_list(json.to_string().bytes())).as_bytes())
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
            let container = Container { name: name.into(), image: Some(image.into()), ..Container::default() };
            assert_eq!(container_hash(&container), expected, "{name}");
        }
    }
}
