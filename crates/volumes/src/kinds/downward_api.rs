//! `downwardAPI`: the pod's own metadata and resources as files.

use keelet_model::{Failure, api, fields};

use super::{Request, generated};
use crate::atomic::Content;

pub(super) fn content(
    request: Request<'_>,
    items: &[api::DownwardAPIVolumeFile],
    default_mode: Option<i32>,
) -> Result<Content, Failure> {
    let mut content = Content::default();
    for item in items {
        let text = match (&item.field_ref, &item.resource_field_ref) {
            (Some(selector), _) => fields::field(request.pod, &selector.field_path)?,
            (None, Some(selector)) => fields::resource(request.pod, "", selector, &request.context.allocatable)?,
            (None, None) => {
                return Err(Failure::failed(format_args!("downwardAPI item {:?} has no source", item.path)));
            }
        };
        content.add(&item.path, generated::file(text, item.mode.or(default_mode)))?;
    }
    Ok(content)
}
