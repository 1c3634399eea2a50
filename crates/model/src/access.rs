//! Who calls the node API and what they may do, and the certificates by which the node is known.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::Failure;

/// The API server's verdicts. An error means that there is none; it must not hold the token.
#[async_trait]
pub trait Reviews: Send + Sync {
    /// A TokenReview. `None` if the token is not valid.
    async fn review_token(&self, token: &str) -> Result<Option<User>, Failure>;

    /// A SubjectAccessReview of `verb` on a subresource of `nodes` (core group, `v1`) named `node`.
    async fn review_access(&self, user: &User, verb: &str, node: &str, subresource: &str) -> Result<bool, Failure>;
}

/// A caller of the node API, as authentication names it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    #[serde(rename = "username")]
    pub name: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

/// Which of the node's two certificates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certificate {
    Client,
    Server,
}
