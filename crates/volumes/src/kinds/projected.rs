//! `projected`: several sources in one directory, service-account tokens among them.

use keelet_model::{Failure, FailureKind, Pod, api, items, resources};

use super::{
    Request, config_map, downward_api,
    generated::{self, Selection},
    secret,
};
use crate::{atomic::Content, ownership::Ownership};

const DEFAULT_TOKEN_SECONDS: i64 = 3600;

pub(super) fn unsupported_source(source: &api::VolumeProjection) -> Option<&'static str> {
    let bundle = source.cluster_trust_bundle.as_ref().map(|_| "projected clusterTrustBundle");
    bundle.or(source.pod_certificate.as_ref().map(|_| "projected podCertificate"))
}

/// Fetches all sources at once, and to the end: each read also subscribes the pod. A later source wins a path.
pub(super) async fn content(request: Request<'_>, volume: &api::ProjectedVolumeSource) -> Result<Content, Failure> {
    let parts = items(&volume.sources).iter().map(|source| part(request, source, volume.default_mode));
    let (mut content, mut failures) = (Content::default(), Vec::new());
    for part in futures::future::join_all(parts).await {
        match part {
            Ok(part) => content.merge(part),
            Err(failure) => failures.push(failure),
        }
    }
    match failures.as_slice() {
        [] => Ok(content),
        [only] => Err(only.clone()),
        [first, ..] => {
            let is_refused = failures.iter().any(|failure| failure.kind == FailureKind::Failed);
            let messages: Vec<_> = failures.iter().map(|failure| failure.message.as_str()).collect();
            Err(Failure::new(
                if is_refused { FailureKind::Failed } else { first.kind },
                format!("[{}]", messages.join(", ")),
            ))
        }
    }
}

async fn part(request: Request<'_>, source: &api::VolumeProjection, mode: Option<i32>) -> Result<Content, Failure> {
    if let Some(source) = &source.service_account_token {
        token(request, source, mode).await
    } else if let Some(source) = &source.config_map {
        config_map::content(request, Selection::new(&source.name, &source.items, source.optional, mode)).await
    } else if let Some(source) = &source.secret {
        secret::content(request, Selection::new(&source.name, &source.items, source.optional, mode)).await
    } else if let Some(source) = &source.downward_api {
        downward_api::content(request, items(&source.items), mode)
    } else {
        Ok(Content::default())
    }
}

async fn token(
    request: Request<'_>,
    source: &api::ServiceAccountTokenProjection,
    mode: Option<i32>,
) -> Result<Content, Failure> {
    let audience = source.audience.clone().filter(|audience| !audience.is_empty());
    let lifetime = source.expiration_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS);
    let token = request.shared.objects.token(request.pod, audience.as_slice(), Some(lifetime)).await;
    let token = token.map_err(|failure| failure.context("failed to fetch token"))?;
    let mut file = generated::file(token.value.as_bytes(), mode);
    // Where it is known who will read the token, nobody else may.
    file.user = sole_user(request.pod);
    if file.user.is_some() || Ownership::of(request.pod, true).is_some() {
        file.mode = 0o600;
    }
    let mut content = Content::default();
    content.add(&source.path, file).map(|()| content)
}

/// The user that all of the pod's containers are told to run as.
fn sole_user(pod: &Pod) -> Option<u32> {
    let default = pod.spec().security_context.as_ref().and_then(|context| context.run_as_user);
    let mut users = resources::sized_containers(pod)
        .map(|(_, container)| container.security_context.as_ref().and_then(|context| context.run_as_user).or(default));
    let first = users.next()??;
    if users.all(|user| user == Some(first)) { first.try_into().ok() } else { None }
}
