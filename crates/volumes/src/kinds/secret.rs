//! `secret`: a file for each key, in memory.

use keelet_model::{Failure, api};

use super::{
    Request,
    generated::{Data, Selection},
};
use crate::atomic::Content;

impl<'a> From<&'a api::SecretVolumeSource> for Selection<'a> {
    fn from(source: &'a api::SecretVolumeSource) -> Self {
        Self::new(
            source.secret_name.as_deref().unwrap_or_default(),
            &source.items,
            source.optional,
            source.default_mode,
        )
    }
}

impl Data for api::Secret {
    fn keys(&self) -> impl Iterator<Item = &String> {
        self.data.iter().flat_map(|data| data.keys())
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        Some(&self.data.as_ref()?.get(key)?.0)
    }
}

pub(super) async fn content(request: Request<'_>, selection: Selection<'_>) -> Result<Content, Failure> {
    let Some(secret) = request.shared.objects.secret(request.pod, selection.object).await? else {
        return selection.absent("secret");
    };
    selection.pick(&secret.0, "references non-existent secret key")
}
