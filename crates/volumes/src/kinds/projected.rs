//! `projected`: several sources in one directory, tokens and certificates among them.

use keelet_model::{
    Failure, FailureKind, Pod, api, certificates::Projection, items, objects::unless_standalone, resources,
};

use super::{
    Request, config_map, downward_api,
    generated::{self, Selection},
    secret,
};
use crate::{
    atomic::{Content, File},
    ownership::Ownership,
};

const DEFAULT_TOKEN_SECONDS: i64 = 3600;

/// Fetches all sources at once, and to the end: each read also subscribes the pod. A later source wins a path.
pub(super) async fn content(request: Request<'_>, volume: &api::ProjectedVolumeSource) -> Result<Content, Failure> {
    let sources = items(&volume.sources).iter().enumerate();
    let parts = sources.map(|(index, source)| part(request, index, source, volume.default_mode));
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

async fn part(
    request: Request<'_>,
    index: usize,
    source: &api::VolumeProjection,
    mode: Option<i32>,
) -> Result<Content, Failure> {
    if let Some(source) = &source.service_account_token {
        token(request, source, mode).await
    } else if let Some(source) = &source.config_map {
        config_map::content(request, Selection::new(&source.name, &source.items, source.optional, mode)).await
    } else if let Some(source) = &source.secret {
        secret::content(request, Selection::new(&source.name, &source.items, source.optional, mode)).await
    } else if let Some(source) = &source.downward_api {
        downward_api::content(request, items(&source.items), mode)
    } else if let Some(source) = &source.cluster_trust_bundle {
        let certificates = unless_standalone(&request.shared.certificates, "a ClusterTrustBundle")?;
        let anchors = certificates.trust_anchors(request.pod, source).await?;
        credentials(request.pod, [(&*source.path, anchors)], mode)
    } else if let Some(source) = &source.pod_certificate {
        pod_certificate(request, index, source, mode).await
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
    credentials(request.pod, [(&*source.path, token.value.to_string())], mode)
}

async fn pod_certificate(
    request: Request<'_>,
    index: usize,
    source: &api::PodCertificateProjection,
    mode: Option<i32>,
) -> Result<Content, Failure> {
    let certificates = unless_standalone(&request.shared.certificates, "a signer")?;
    let issued =
        certificates.pod_certificate(request.pod, Projection { volume: request.name.into(), index }, source).await?;
    let files = [
        (&source.credential_bundle_path, format!("{}{}", issued.key, issued.chain)),
        (&source.key_path, issued.key.clone()),
        (&source.certificate_chain_path, issued.chain.clone()),
    ];
    let wanted =
        files.into_iter().filter_map(|(path, text)| Some((path.as_deref().filter(|path| !path.is_empty())?, text)));
    credentials(request.pod, wanted, mode)
}

/// Where it is known who will read the files, nobody else may.
fn credentials<'a>(
    pod: &Pod,
    files: impl IntoIterator<Item = (&'a str, String)>,
    mode: Option<i32>,
) -> Result<Content, Failure> {
    let user = sole_user(pod);
    let mode = if user.is_some() || Ownership::of(pod, true).is_some() { Some(0o600) } else { mode };
    let mut content = Content::default();
    for (path, text) in files {
        content.add(path, File { user, ..generated::file(text, mode) })?;
    }
    Ok(content)
}

/// The user that all of the pod's containers are told to run as.
fn sole_user(pod: &Pod) -> Option<u32> {
    let default = pod.spec().security_context.as_ref().and_then(|context| context.run_as_user);
    let mut users = resources::sized_containers(pod)
        .map(|(_, container)| container.security_context.as_ref().and_then(|context| context.run_as_user).or(default));
    let first = users.next()??;
    if users.all(|user| user == Some(first)) { first.try_into().ok() } else { None }
}
