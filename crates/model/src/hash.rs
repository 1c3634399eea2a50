//! The hashes that keelet must compute exactly as the kubelet does.

use std::fmt::Write;

use crate::api::Container;

/// 32-bit FNV-1a, which the kubelet uses for container hashes and checkpoint checksums.
pub fn fnv1a(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}

/// The value of `io.kubernetes.container.hash`. A container is replaced when its spec's hash changes.
pub fn container_hash(container: &Container) -> u32 {
    let json = serde_json::json!({"image": container.image.as_deref().unwrap_or_default(), "name": container.name});
    let mut dump = String::from("([]uint8)[");
    for (index, byte) in json.to_string().bytes().enumerate() {
        let _ = write!(dump, "{}{byte}", if index == 0 { "" } else { " " });
    }
    dump.push(']');
    fnv1a(dump.as_bytes())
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
