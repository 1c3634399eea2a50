//! `configMap`: a file for each key.

use keelet_model::{Failure, api};

use super::{
    Request,
    generated::{Data, Selection},
};
use crate::atomic::Content;

impl<'a> From<&'a api::ConfigMapVolumeSource> for Selection<'a> {
    fn from(source: &'a api::ConfigMapVolumeSource) -> Self {
        Self::new(&source.name, &source.items, source.optional, source.default_mode)
    }
}

impl Data for api::ConfigMap {
    fn keys(&self) -> impl Iterator<Item = &String> {
        self.data.iter().flat_map(|text| text.keys()).chain(self.binary_data.iter().flat_map(|binary| binary.keys()))
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        let text = self.data.as_ref().and_then(|text| text.get(key));
        text.map(String::as_bytes).or_else(|| Some(&self.binary_data.as_ref()?.get(key)?.0))
    }
}

pub(super) async fn content(request: Request<'_>, selection: Selection<'_>) -> Result<Content, Failure> {
    let Some(object) = request.shared.objects.config_map(request.pod, selection.object).await? else {
        return selection.absent("configmap");
    };
    selection.pick(&object, "configmap references non-existent config key")
}
