//! `secret`: a file for each key, in memory.

use keelet_model::{Failure, api};

use super::{Request, generated::Selection};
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

pub(super) async fn content(request: Request<'_>, selection: Selection<'_>) -> Result<Content, Failure> {
    let Some(secret) = request.shared.objects.secret(request.pod, selection.object).await? else {
        return selection.absent("secret");
    };
    let data: Vec<_> = secret.0.data.iter().flatten().map(|(key, value)| (key.as_str(), value.0.as_slice())).collect();
    selection.pick(&data, "references non-existent secret key")
}
