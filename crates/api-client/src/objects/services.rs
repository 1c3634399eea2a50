//! Every Service that has a cluster IP, cut down to what environment variables need.

use std::{collections::HashMap, sync::Arc, time::Duration};

use keelet_model::{
    Failure, Peer, Pod,
    objects::{ServiceLink, ServicePort},
};
use serde::Deserialize;
use tokio::{sync::watch, time::timeout};

use crate::{
    ApiClient,
    client::{Encoding, decode},
    retry::Task,
    watch::{Change, Metadata},
};

/// How long a pod waits for the first list.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(10);
const API_SERVER: &str = "kubernetes";

pub(super) struct Services {
    /// An error until the first list is complete.
    index: watch::Receiver<Result<Index, Failure>>,
    _watch: Task,
}

/// By namespace, then sorted by name.
#[derive(Default)]
struct Index(HashMap<String, Vec<Arc<ServiceLink>>>);

#[derive(Deserialize)]
struct Service<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Port {
    name: Box<str>,
    port: u16,
    protocol: String,
}

impl Services {
    pub(super) fn new(api_client: ApiClient) -> Self {
        let (sender, index) = watch::channel(Err(Failure::away(Peer::ApiServer, "no answer yet")));
        let follow = async move {
            let mut listed = Index::default();
            let mut sink = |change: Change<'_>| match change {
                Change::Listing => listed = Index::default(),
                Change::Item(object) => listed.apply(object, true),
                Change::Listed => sender.send_modify(|index| *index = Ok(std::mem::take(&mut listed))),
                Change::Put(object) | Change::Deleted(object) => sender.send_modify(|index| {
                    if let Ok(index) = index {
                        index.apply(object, matches!(change, Change::Put(_)));
                    }
                }),
                Change::Failed(failure) if sender.borrow().is_err() => {
                    sender.send_modify(|index| *index = Err(failure.clone()));
                }
                Change::Failed(_) => {}
            };
            api_client.follow_in(Encoding::Protobuf, "/api/v1/services", "spec.clusterIP%21%3DNone", &mut sink).await;
        };
        Self { index, _watch: Task::spawn("the watch of Services", follow) }
    }

    pub(super) async fn of(&self, pod: &Pod) -> Result<Vec<Arc<ServiceLink>>, Failure> {
        if !pod.is_static() {
            let _ = timeout(FIRST_LIST_TIMEOUT, self.index.clone().wait_for(Result::is_ok)).await;
        }
        match &*self.index.borrow() {
            Ok(index) => Ok(index.links(pod.namespace(), pod.spec().enable_service_links != Some(false))),
            Err(_) if pod.is_static() => Ok(Vec::new()),
            Err(failure) => Err(failure.clone().context("services have not yet been read at least once")),
        }
    }
}

impl Index {
    fn apply(&mut self, object: &[u8], exists: bool) {
        let Service { metadata: Metadata { name, namespace, .. }, spec } = match decode(object) {
            Ok(service) => service,
            Err(failure) => return tracing::warn!("ignoring a service: {failure}"),
        };
        let port = |Port { name, port, protocol }| ServicePort::new(name, port, &protocol);
        let links = self.0.entry(namespace.clone()).or_default();
        let place = match search(links, &name) {
            Ok(place) => {
                links.remove(place);
                place
            }
            Err(place) => place,
        };
        if exists && let Ok(ip) = spec.cluster_ip.parse() {
            let ports = spec.ports.into_iter().map(port).collect();
            links.insert(place, Arc::new(ServiceLink { name: name.into(), ip, ports }));
        } else if links.is_empty() {
            self.0.remove(&namespace);
        }
    }

    fn links(&self, namespace: &str, service_links: bool) -> Vec<Arc<ServiceLink>> {
        let mut links = if service_links { self.0.get(namespace).cloned().unwrap_or_default() } else { Vec::new() };
        let api_server = self.0.get("default").and_then(|links| links.get(search(links, API_SERVER).ok()?));
        // A Service of the same name in the pod's namespace wins.
        if let (Err(place), Some(api_server)) = (search(&links, API_SERVER), api_server) {
            links.insert(place, api_server.clone());
        }
        links
    }
}

fn search(links: &[Arc<ServiceLink>], name: &str) -> Result<usize, usize> {
    links.binary_search_by(|link| (*link.name).cmp(name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pod_sees_its_neighbours_and_the_api_server() {
        let mut index = Index::default();
        for (namespace, name, ip, exists) in [
            ("default", "kubernetes", "10.96.0.1", true),
            ("default", "other", "10.96.0.2", true),
            ("ns", "web", "10.96.0.3", true),
            ("ns", "web", "10.96.0.4", true),
            ("ns", "external", "", true),
            ("ns", "gone", "10.96.0.5", true),
            ("ns", "gone", "10.96.0.5", false),
        ] {
            let service = json!({"metadata": {"namespace": namespace, "name": name}, "spec": {"clusterIP": ip}});
            index.apply(service.to_string().as_bytes(), exists);
        }
        let ips = |neighbours| index.links("ns", neighbours).iter().map(|link| link.ip.to_string()).collect::<Vec<_>>();
        assert_eq!(ips(true), ["10.96.0.1", "10.96.0.4"]);
        assert_eq!(ips(false), ["10.96.0.1"]);
    }
}
