//! The messages of `proto/cri.proto`.

#![allow(unreachable_pub, clippy::enum_variant_names, reason = "generated code")]

use std::fmt;

include!(concat!(env!("OUT_DIR"), "/runtime.v1.rs"));

impl Text {
    pub fn of(value: impl fmt::Display) -> Self {
        Self { value: value.to_string() }
    }
}

impl fmt::Debug for AuthConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthConfig").finish_non_exhaustive()
    }
}

impl fmt::Debug for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValue").field("key", &self.key).finish_non_exhaustive()
    }
}
