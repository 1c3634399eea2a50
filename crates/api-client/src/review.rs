//! Asks the API server who a caller of the node API is, and what it may do. Nothing is cached here.

use async_trait::async_trait;
use keelet_model::{
    Failure,
    access::{Reviews, User},
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ApiClient,
    client::{Call, Lane, decode},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Access {
    allowed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Authentication {
    authenticated: bool,
    user: User,
}

#[derive(Deserialize)]
struct Review<T> {
    status: T,
}

#[async_trait]
impl Reviews for ApiClient {
    async fn review_token(&self, token: &str) -> Result<Option<User>, Failure> {
        let answer = self.review("/apis/authentication.k8s.io/v1/tokenreviews", json!({"token": token})).await?;
        let Review::<Authentication> { status } = decode(&answer)?;
        Ok(status.authenticated.then_some(status.user))
    }

    async fn review_access(&self, user: &User, verb: &str, node: &str, subresource: &str) -> Result<bool, Failure> {
        let spec = json!({
            "user": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra,
            "resourceAttributes": {
                "verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": node,
            },
        });
        let answer = self.review("/apis/authorization.k8s.io/v1/subjectaccessreviews", spec).await?;
        Ok(decode::<Review<Access>>(&answer)?.status.allowed)
    }
}

impl ApiClient {
    async fn review(&self, path: &str, spec: Value) -> Result<Vec<u8>, Failure> {
        self.call(&Call::post(path, &json!({"spec": spec}))?.lane(Lane::Review)).await?.success()
    }
}
