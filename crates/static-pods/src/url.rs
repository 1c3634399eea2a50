//! The pods of `staticPodURL`.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use keelet_model::{Failure, Pod, Source};
use keelet_net::{
    Resolver, Url,
    fetch::{self, Get},
    tcp::Dialer,
    tls,
};
use md5::{Digest, Md5};
use rustls::{ClientConfig, RootCertStore};
use tokio::{sync::mpsc, task::spawn_blocking, time::Instant};

use crate::{
    Loaded, Problem, SHORTEST_PERIOD, StaticPodSettings, Update, UrlSource,
    decode::{Decoder, Origin, StaticPod, clash},
    publisher::Publisher,
};

/// For a whole request, from the lookup of the name to the end of the body.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Reads the source once.
pub async fn load_url(settings: StaticPodSettings, source: UrlSource) -> Loaded {
    let mut endpoint = match Endpoint::new(settings, source).await {
        Ok(endpoint) => endpoint,
        Err(problem) => return Loaded::unreadable(problem),
    };
    match endpoint.download().await {
        Ok(body) => endpoint.decode(body).await,
        Err(problem) => Loaded::unreadable(problem),
    }
}

/// Polls the source. Sends nothing until it has given a valid answer, and ends at once if its settings are unusable.
pub async fn watch_url(settings: StaticPodSettings, source: UrlSource, channel: mpsc::Sender<Update>) {
    let period = source.check_frequency.max(SHORTEST_PERIOD);
    let mut publisher = Publisher::new(Source::Http, channel);
    let mut endpoint = match Endpoint::new(settings, source).await {
        Ok(endpoint) => endpoint,
        Err(problem) => return publisher.publish(Loaded::unreadable(problem)).await,
    };
    let mut digest = None;
    loop {
        match endpoint.download().await {
            Ok(body) if digest == Some(Md5::digest(&body)) => {}
            Ok(body) => {
                digest = Some(Md5::digest(&body));
                publisher.publish(endpoint.decode(body).await).await;
            }
            Err(problem) => {
                digest = None;
                publisher.publish(Loaded::unreadable(problem)).await;
            }
        }
        if tokio::time::timeout(period, publisher.closed()).await.is_ok() {
            return;
        }
    }
}

struct Endpoint {
    settings: StaticPodSettings,
    /// The URL as it was given.
    given: String,
    url: Url,
    /// The URL without its query, which can hold a token.
    shown: String,
    headers: HeaderMap,
    roots: Arc<RootCertStore>,
    resolver: Resolver,
    /// Those of the last valid answer.
    pods: Vec<StaticPod>,
}

impl Endpoint {
    async fn new(settings: StaticPodSettings, source: UrlSource) -> Result<Self, Problem> {
        let url: Url = source.url.parse().map_err(|cause| Problem::error("staticPodURL", cause))?;
        let given = source.headers.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut headers = fetch::headers(given).map_err(|cause| Problem::error("staticPodURLHeader", cause))?;
        if let Some(credentials) = url.basic_authorization().cloned() {
            headers.entry(AUTHORIZATION).or_insert(credentials);
        }
        let roots = spawn_blocking(tls::system_roots).await.ok().flatten().unwrap_or_else(RootCertStore::empty);
        let shown = url.to_string().split('?').next().unwrap_or_default().to_owned();
        Ok(Self {
            settings,
            given: source.url,
            url,
            shown,
            headers,
            roots: Arc::new(roots),
            resolver: Resolver::default(),
            pods: Vec::new(),
        })
    }

    async fn download(&self) -> Result<Vec<u8>, Problem> {
        self.get().await.map_err(|cause| Problem::error(&self.shown, cause))
    }

    async fn get(&self) -> Result<Vec<u8>, Failure> {
        let tls = || {
            let builder = ClientConfig::builder_with_provider(tls::provider().into());
            let builder = builder.with_safe_default_protocol_versions()?;
            Ok(builder.with_root_certificates(self.roots.clone()).with_no_client_auth())
        };
        let mut get = Get {
            dialer: Dialer { resolver: &self.resolver, owner: "staticPodURL" },
            url: self.url.clone(),
            headers: self.headers.clone(),
            tls: &tls,
            leave_host: true,
            body_limit: keelet_yaml::MAX_BYTES,
            deadline: Some(Instant::now() + TIMEOUT),
        };
        let reply = get.send().await.map_err(Failure::failed)?;
        if reply.status != StatusCode::OK {
            return Err(Failure::failed(format_args!("the server answered {}", reply.status)));
        }
        reply.body.map_err(Failure::failed)
    }

    async fn decode(&mut self, body: Vec<u8>) -> Loaded {
        let (settings, earlier) = (self.settings.clone(), self.pods.clone());
        let (url, shown) = (self.given.clone(), self.shown.clone());
        let decoding = spawn_blocking(move || {
            // That is how a server tells the kubelet that there are no pods.
            if body.is_empty() {
                return (Some(Vec::new()), Vec::new());
            }
            let origin = Origin::Url { url: &url, shown: &shown };
            Decoder { settings: &settings, origin, earlier: &earlier }.decode(&body)
        });
        match decoding.await {
            Ok((Some(pods), mut problems)) => {
                self.pods = pods;
                Loaded { pods: Some(distinct(&self.pods, &self.shown, &mut problems)), problems }
            }
            Ok((None, problems)) => Loaded { pods: None, problems },
            Err(error) => Loaded::unreadable(Problem::error(&self.shown, error)),
        }
    }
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
