//! The pods of `staticPodURL`.

use std::{sync::Arc, time::Duration};

use http::StatusCode;
use keelet_model::{Pod, Source};
use keelet_net::{
    Url,
    fetch::{self, Get},
    tls,
};
use md5::{Digest, Md5};
use rustls::{ClientConfig, RootCertStore};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Problem, Publisher, SHORTEST_PERIOD, StaticPodSettings, Update,
    decode::{Decoder, StaticPod, clash},
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Polls `settings.url`. Sends nothing until the URL has given a valid answer.
pub async fn watch_url(settings: StaticPodSettings, channel: mpsc::Sender<Update>) {
    let url: Url = match settings.url.parse() {
        Ok(url) => url,
        Err(cause) => return tracing::error!("static pods: staticPodURL: {cause}"),
    };
    // A query can hold a token.
    let origin: Arc<str> = url.to_string().split('?').next().unwrap_or_default().into();
    let settings = Arc::new(settings);
    let roots = Arc::new(tokio::task::spawn_blocking(system_roots).await.unwrap_or_else(|_| RootCertStore::empty()));
    let mut publisher = Publisher::new(Source::Http, channel);
    let (mut current, mut digest) = (Arc::<[StaticPod]>::default(), None);
    loop {
        match download(&settings, &url, &roots).await {
            Ok(body) if digest == Some(Md5::digest(&body)) => {}
            Ok(body) => {
                digest = Some(Md5::digest(&body));
                let (settings, name, earlier) = (settings.clone(), origin.clone(), current.clone());
                let decoding = tokio::task::spawn_blocking(move || decode(&settings, &name, &earlier, &body));
                let (decoded, mut problems) =
                    decoding.await.unwrap_or_else(|error| (None, vec![Problem::error(&origin, error)]));
                let pods = decoded.map(|decoded| {
                    current = decoded.into();
                    distinct(&current, &origin, &mut problems)
                });
                publisher.publish(pods, problems).await;
            }
            Err(cause) => {
                digest = None;
                publisher.publish(None, vec![Problem::error(&origin, cause)]).await;
            }
        }
        let period = settings.http_check_frequency.max(SHORTEST_PERIOD);
        if tokio::time::timeout(period, publisher.channel.closed()).await.is_ok() {
            return;
        }
    }
}

fn decode(
    settings: &StaticPodSettings,
    origin: &str,
    earlier: &[StaticPod],
    body: &[u8],
) -> (Option<Vec<StaticPod>>, Vec<Problem>) {
    // That is how a server tells the kubelet that there are no pods.
    if body.is_empty() {
        return (Some(Vec::new()), Vec::new());
    }
    Decoder { settings, source: Source::Http, origin, earlier }.decode(body)
}

fn distinct(all: &[StaticPod], origin: &str, problems: &mut Vec<Problem>) -> Vec<Pod> {
    let mut pods = Vec::new();
    for (index, StaticPod { pod, .. }) in all.iter().enumerate() {
        if pods.iter().any(|chosen| clash(chosen, pod)) {
            let cause =
                format!("items[{index}]: is ignored: an earlier item has the name or UID of {}", pod.full_name());
            problems.push(Problem::warning(origin, cause));
        } else {
            pods.push(pod.clone());
        }
    }
    pods
}

async fn download(settings: &StaticPodSettings, url: &Url, roots: &Arc<RootCertStore>) -> Result<Vec<u8>, String> {
    let given = settings
        .url_headers
        .iter()
        .flat_map(|(name, values)| values.iter().map(|value| (name.as_str(), value.as_str())));
    let mut headers = fetch::headers(given).map_err(|failure| format!("staticPodURLHeader: {failure}"))?;
    if let Some(credentials) = url.basic_authorization().cloned() {
        headers.entry(http::header::AUTHORIZATION).or_insert(credentials);
    }
    let tls = move || {
        let builder = ClientConfig::builder_with_provider(tls::provider().into());
        Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots.clone()).with_no_client_auth())
    };
    let deadline = Some(Instant::now() + TIMEOUT);
    let mut get =
        Get { url: url.clone(), headers, tls: &tls, leave_host: true, body_limit: keelet_yaml::MAX_BYTES, deadline };
    let reply = get.send().await.map_err(|error| error.to_string())?;
    if reply.status != StatusCode::OK {
        return Err(format!("the server answered {}", reply.status));
    }
    reply.body.map_err(|error| error.to_string())
}

fn system_roots() -> RootCertStore {
    tls::system_roots().unwrap_or_else(RootCertStore::empty)
}
