//! Asks the API server who a caller of the node API is, and what it may do. Nothing is cached here.

use std::collections::BTreeMap;

use keelet_model::Failure;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    Cluster,
    client::{Call, Lane, decode},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct UserInfo {
    pub username: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Access {
    pub allowed: bool,
    pub reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Authentication {
    authenticated: bool,
    user: UserInfo,
}

#[derive(Deserialize)]
struct Review<T> {
    status: T,
}

impl Cluster {
    /// `None` if the token is not valid.
    pub async fn review_token(&self, token: &str) -> Result<Option<UserInfo>, Failure> {
        let answer = self.review("/apis/authentication.k8s.io/v1/tokenreviews", json!({"token": token})).await?;
        let Review::<Authentication> { status } = decode(&answer)?;
        Ok(status.authenticated.then_some(status.user))
    }

    /// Whether the user may apply the verb to a subresource of this Node, such as `proxy` or `stats`.
    pub async fn review_access(&self, user: &UserInfo, verb: &str, subresource: &str) -> Result<Access, Failure> {
        let spec = json!({
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": {
                "verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": self.node_name(),
            },
        });
        let answer = self.review("/apis/authorization.k8s.io/v1/subjectaccessreviews", spec).await?;
        Ok(decode::<Review<Access>>(&answer)?.status)
    }

    async fn review(&self, path: &str, spec: Value) -> Result<Vec<u8>, Failure> {
        self.call(&Call::post(path, &json!({"spec": spec}))?.lane(Lane::Review)).await?.success()
    }
}
