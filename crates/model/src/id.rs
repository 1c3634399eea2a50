//! Identifiers that cannot be mistaken for one another.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$attribute:meta])* $name:ident) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        $(#[$attribute])*
        pub struct $name(Arc<str>);

        impl $name {
            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

identifier! {
    /// The UID under which a pod runs. It is always safe as one path component and inside a systemd unit name.
    #[serde(try_from = "String")]
    PodUid
}
identifier! {
    /// The runtime's id of a sandbox.
    SandboxId
}
identifier! {
    /// The runtime's id of one run of a container, without the `containerd://` prefix.
    ContainerId
}

/// Text that is not safe as a [`PodUid`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a pod UID: it takes 1 to 128 letters, digits, '-', '_' or '.', and cannot begin with '.'")]
pub struct InvalidUid(String);

impl PodUid {
    /// Checks that `text` is safe in a path and in a unit name.
    pub fn new(text: &str) -> Result<Self, InvalidUid> {
        let harmless = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if harmless && (1..=128).contains(&text.len()) && !text.starts_with('.') {
            Ok(Self(text.into()))
        } else {
            Err(InvalidUid(text.to_owned()))
        }
    }
}

impl TryFrom<String> for PodUid {
    type Error = InvalidUid;

    fn try_from(text: String) -> Result<Self, InvalidUid> {
        Self::new(&text)
    }
}

impl SandboxId {
    /// Takes the runtime's word for it.
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }
}

impl ContainerId {
    /// Takes the runtime's word for it.
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }
}

/// What people call a pod. Pods with different UIDs can share one for a while.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uid_cannot_leave_its_dir() {
        for bad in ["", ".", "..", "a/b", "a b", "a\0", &"a".repeat(129)] {
            assert!(PodUid::new(bad).is_err(), "{bad:?}");
        }
        assert!(serde_json::from_str::<PodUid>(r#""../etc""#).is_err());
        assert_eq!(PodUid::new("0fce9043-7e95").unwrap().as_str(), "0fce9043-7e95");
    }
}
