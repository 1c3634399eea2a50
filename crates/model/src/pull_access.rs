//! Which pods may use an image that is on the node already, without showing the registry their credentials.

use serde::{Deserialize, Serialize};

use crate::observation::Image;

/// The most Secrets, and the most service accounts, that are remembered for an image. One that is forgotten pulls again.
const MOST_REMEMBERED: usize = 256;

/// `imagePullCredentialsVerificationPolicy`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verification {
    /// Every image is open to every pod.
    Never,
    /// An image that no agent has pulled is open.
    UnlessPreloaded,
    /// The images with these names are open. A name that ends in `/*` stands for all that begin so.
    UnlessListed(Vec<String>),
    /// No image is open but by its record.
    Always,
}

/// An image that is on the node, and how it came there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoundImage {
    pub image: Image,
    /// Who has pulled it under the name that was asked for. `None` if no agent is known to have pulled it at all.
    pub access: Option<PullAccess>,
}

/// Whose credentials a login is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LoginSource {
    /// The node's own, which every pod has the use of.
    #[default]
    Node,
    /// One of the pod's `imagePullSecrets`.
    Secret(PullSecret),
    /// A credential provider's, in exchange for the pod's token.
    ServiceAccount(ObjectIdentity),
}

/// An API object. One that is deleted and made again is another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ObjectIdentity {
    pub uid: String,
    pub namespace: String,
    pub name: String,
}

/// A Secret, and which login of it was used.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PullSecret {
    #[serde(flatten)]
    pub secret: ObjectIdentity,
    /// A weak password can be guessed from it, so `Debug` does not show it.
    pub credential_hash: String,
}

/// Who has shown that they may pull an image. It is stored as the kubelet's `ImagePullCredentials`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PullAccess {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kubernetes_secrets: Vec<PullSecret>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kubernetes_service_accounts: Vec<ObjectIdentity>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    node_pods_accessible: bool,
}

impl Verification {
    /// Whether any pod may use the image that a spec names as `reference`.
    pub fn leaves_open(&self, reference: &str, access: Option<&PullAccess>) -> bool {
        let is_exempt = match self {
            Self::Never => true,
            Self::UnlessPreloaded => access.is_none(),
            Self::UnlessListed(patterns) => patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
                Some(prefix) => untagged(reference).starts_with(prefix),
                None => untagged(reference) == pattern,
            }),
            Self::Always => false,
        };
        is_exempt || access.is_some_and(|access| access.node_pods_accessible)
    }
}

impl PullAccess {
    /// Whether a login from this source has pulled the image. A Secret counts after its login has been changed, and so
    /// does another Secret that has the same login.
    pub fn admits(&self, source: &LoginSource) -> bool {
        match source {
            LoginSource::Node => self.node_pods_accessible,
            LoginSource::Secret(offered) => self.kubernetes_secrets.iter().any(|known| {
                let same_login = !known.credential_hash.is_empty() && known.credential_hash == offered.credential_hash;
                same_login || known.secret == offered.secret
            }),
            LoginSource::ServiceAccount(account) => self.kubernetes_service_accounts.contains(account),
        }
    }

    /// A pull has succeeded with a login from this source. One that needed no login counts as the node's.
    pub fn grant(&mut self, source: LoginSource) {
        match source {
            _ if self.node_pods_accessible => {}
            LoginSource::Node => *self = Self { node_pods_accessible: true, ..Self::default() },
            LoginSource::Secret(new) => {
                remember(&mut self.kubernetes_secrets, new, |one, other| one.secret == other.secret)
            }
            LoginSource::ServiceAccount(new) => remember(&mut self.kubernetes_service_accounts, new, PartialEq::eq),
        }
    }
}

fn remember<T>(known: &mut Vec<T>, new: T, is_same: impl Fn(&T, &T) -> bool) {
    known.retain(|old| !is_same(old, &new));
    known.push(new);
    known.drain(..known.len().saturating_sub(MOST_REMEMBERED));
}

/// An image's name as it was written, without its tag and digest.
pub fn untagged(reference: &str) -> &str {
    let name = reference.split_once('@').map_or(reference, |(name, _digest)| name);
    match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => name,
        _ => name,
    }
}

impl std::fmt::Debug for PullSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PullSecret").field("secret", &self.secret).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(uid: &str, hash: &str) -> LoginSource {
        let secret = ObjectIdentity { uid: uid.into(), namespace: "a".into(), name: "login".into() };
        LoginSource::Secret(PullSecret { secret, credential_hash: hash.into() })
    }

    #[test]
    fn a_secret_is_known_by_its_identity_or_by_its_login() {
        let mut access = PullAccess::default();
        access.grant(secret("1", "old"));
        access.grant(secret("2", ""));
        assert!(access.admits(&secret("1", "new")) && access.admits(&secret("3", "old")));
        assert!(!access.admits(&secret("3", "new")) && !access.admits(&secret("3", "")));
        assert!(!access.admits(&LoginSource::Node));
    }

    #[test]
    fn each_policy_opens_what_it_names() {
        let (private, mut public) = (PullAccess::default(), PullAccess::default());
        public.grant(LoginSource::Node);
        let listed = Verification::UnlessListed(vec!["r.lab:5000/base/*".into(), "tool".into()]);
        for (policy, reference, access, open) in [
            (&Verification::Never, "a", Some(&private), true),
            (&Verification::UnlessPreloaded, "a", None, true),
            (&Verification::UnlessPreloaded, "a", Some(&private), false),
            (&Verification::Always, "a", None, false),
            (&Verification::Always, "a", Some(&public), true),
            (&listed, "r.lab:5000/base/os:1", None, true),
            (&listed, "r.lab:5000/baseball", None, false),
            (&listed, "tool:1@sha256:00", None, true),
            (&listed, "tools", None, false),
        ] {
            assert_eq!(policy.leaves_open(reference, access), open, "{policy:?} {reference}");
        }
    }
}
