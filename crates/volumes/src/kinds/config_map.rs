//! `configMap`: a file for each key.

use keelet_model::{Failure, api};

use super::{Request, generated::Selection};
use crate::atomic::Content;

impl<'a> From<&'a api::ConfigMapVolumeSource> for Selection<'a> {
    fn from(source: &'a api::ConfigMapVolumeSource) -> Self {
        Self::new(&source.name, &source.items, source.optional, source.default_mode)
    }
}

pub(super) async fn content(request: Request<'_>, selection: Selection<'_>) -> Result<Content, Failure> {
    let Some(object) = request.shared.objects.config_map(request.pod, selection.object).await? else {
        return selection.absent("configmap");
    };
    let text = object.data.iter().flatten().map(|(key, value)| (key.as_str(), value.as_bytes()));
    let binary = object.binary_data.iter().flatten().map(|(key, value)| (key.as_str(), value.0.as_slice()));
    selection.pick(&text.chain(binary).collect::<Vec<_>>(), "configmap references non-existent config key")
}
