//! `/pods` and `/runningpods`, encoded one pod at a time.

use std::{io, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use keelet_model::{api, meta::ObjectMeta, observation::InstanceState, view::PodView};

use crate::reply::{self, JSON, Reply};

pub(super) fn assigned(views: Vec<PodView>) -> Reply {
    pod_list(views, |view| Some(view.pod.to_object(Some(Arc::unwrap_or_clone(view.status)))))
}

/// Names and images only, of what the runtime runs.
pub(super) fn running(views: Vec<PodView>) -> Reply {
    pod_list(views, |PodView { pod, observation, .. }| {
        let instances = observation.instances.into_iter().filter(|instance| instance.state == InstanceState::Running);
        let containers: Vec<_> = instances
            .map(|instance| api::Container { name: instance.name, image: Some(instance.image), ..Default::default() })
            .collect();
        (!containers.is_empty() || observation.sandboxes.iter().any(|sandbox| sandbox.ready)).then(|| api::Pod {
            metadata: ObjectMeta {
                name: Some(pod.name().into()),
                namespace: Some(pod.namespace().into()),
                uid: Some(pod.uid().to_string()),
                ..Default::default()
            },
            spec: Some(api::PodSpec { containers, ..Default::default() }),
            status: Some(Default::default()),
        })
    })
}

fn pod_list(views: Vec<PodView>, show: fn(PodView) -> Option<api::Pod>) -> Reply {
    let items = views.into_iter().filter_map(show).enumerate().map(|(index, pod)| {
        let mut json = serde_json::to_vec(&pod)?;
        if index > 0 {
            json.insert(0, b',');
        }
        io::Result::Ok(Bytes::from(json))
    });
    let fixed = |text| std::iter::once(Ok(Bytes::from(text)));
    let chunks =
        fixed(r#"{"kind":"PodList","apiVersion":"v1","metadata":{},"items":["#).chain(items).chain(fixed("]}\n"));
    reply::streamed(JSON, stream::iter(chunks).boxed())
}
