//! The API server, as the node API needs it.

use async_trait::async_trait;
use keelet_cluster::{Cluster, UserInfo};
use keelet_model::Failure;
use keelet_server::{Reviews, User};

pub(crate) struct ApiReviews(pub(crate) Cluster);

#[async_trait]
impl Reviews for ApiReviews {
    async fn review_token(&self, token: &str) -> Result<Option<User>, Failure> {
        let user = self.0.review_token(token).await?;
        Ok(user.map(|UserInfo { username, uid, groups, extra }| User { name: username, uid, groups, extra }))
    }

    async fn review_access(&self, user: &User, verb: &str, _node: &str, subresource: &str) -> Result<bool, Failure> {
        let User { name, uid, groups, extra } = user.clone();
        Ok(self.0.review_access(&UserInfo { username: name, uid, groups, extra }, verb, subresource).await?.allowed)
    }
}
