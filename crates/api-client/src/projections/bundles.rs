//! Every ClusterTrustBundle, watched for as long as some pod projects one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use keelet_model::{Failure, Peer, PodUid, api, meta::ObjectMeta, objects::Dependency, selector};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{FIRST_ANSWER_TIMEOUT, Fed, Shared, blocks, discover, encode_pem};
use crate::{
    client::decode,
    retry::{Retry, Task, jitter},
    watch::Change,
};

const RESOURCE: &str = "clustertrustbundles";
/// An upgrade of the API server can take away the version that is being watched.
const REDISCOVERY: Duration = Duration::from_secs(300);

/// By name. An error until the first list is complete.
type Index = Result<BTreeMap<String, Bundle>, Failure>;
type Pods = Arc<Mutex<BTreeSet<PodUid>>>;

pub(super) struct Bundles {
    shared: Arc<Shared>,
    pods: Pods,
    watch: Mutex<Option<Fed<Index>>>,
}

#[derive(Deserialize)]
struct Bundle {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    signer_name: String,
    trust_bundle: String,
}

impl Bundles {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, pods: Pods::default(), watch: Mutex::default() }
    }

    pub(super) fn release(&self, pod: &PodUid) {
        let mut pods = self.pods.lock();
        if pods.remove(pod) && pods.is_empty() {
            self.watch.lock().take();
        }
    }

    pub(super) async fn trust_anchors(
        &self,
        pod: &PodUid,
        source: &api::ClusterTrustBundleProjection,
    ) -> Result<String, Failure> {
        let is_new = self.pods.lock().insert(pod.clone());
        let start = || {
            let (sender, index) = watch::channel(Err(Failure::away(Peer::ApiServer, "no answer yet")));
            (index, Task::spawn("the watch of trust bundles", follow(self.shared.clone(), self.pods.clone(), sender)))
        };
        let mut index = self.watch.lock().get_or_insert_with(start).0.clone();
        if is_new {
            let _ = timeout(FIRST_ANSWER_TIMEOUT, index.wait_for(Result::is_ok)).await;
        }
        match &*index.borrow() {
            Ok(bundles) => anchors(bundles, source),
            Err(failure) => Err(failure.clone().context("ClusterTrustBundles have not yet been read")),
        }
    }
}

/// They are sorted, so that the file changes only if they do.
fn anchors(bundles: &BTreeMap<String, Bundle>, source: &api::ClusterTrustBundleProjection) -> Result<String, Failure> {
    let is_selected = |bundle: &&Bundle| {
        let labels = bundle.metadata.labels.clone().unwrap_or_default();
        source.signer_name.as_ref() == Some(&bundle.spec.signer_name)
            && source.label_selector.as_ref().is_some_and(|each| selector::matches_labels(each, &labels))
    };
    let chosen: Vec<_> = match &source.name {
        Some(name) => bundles.get(name).into_iter().collect(),
        None => bundles.values().filter(is_selected).collect(),
    };
    if chosen.is_empty() && source.optional != Some(true) {
        return Err(Failure::failed(match &source.name {
            Some(name) => format!("clustertrustbundle {name:?} not found"),
            None => "combination of signerName and labelSelector matched zero ClusterTrustBundles".into(),
        }));
    }
    let mut anchors = BTreeSet::new();
    for bundle in chosen {
        anchors.extend(blocks(&bundle.spec.trust_bundle)?);
    }
    Ok(anchors.iter().map(|anchor| encode_pem("CERTIFICATE", anchor)).collect())
}

async fn follow(shared: Arc<Shared>, pods: Pods, index: watch::Sender<Index>) {
    let api_client = &shared.api_client;
    let mut listed = BTreeMap::new();
    let mut sink = |change: Change<'_>| {
        match change {
            Change::Listing => return listed.clear(),
            Change::Item(object) => return apply(&mut listed, object, true),
            Change::Failed(failure) if index.borrow().is_err() => {
                return index.send_modify(|index| *index = Err(failure.clone()));
            }
            Change::Failed(_) => return,
            Change::Listed => index.send_modify(|index| *index = Ok(std::mem::take(&mut listed))),
            Change::Put(object) | Change::Deleted(object) => index.send_modify(|index| {
                if let Ok(bundles) = index {
                    apply(bundles, object, matches!(change, Change::Put(_)));
                }
            }),
        }
        for pod in pods.lock().iter() {
            let _ = shared.changed.send((pod.clone(), Dependency::TrustBundle));
        }
    };
    let mut retry = Retry::new("find the API of ClusterTrustBundles");
    loop {
        let version = match discover(api_client, RESOURCE).await {
            Ok(version) => version,
            Err(failure) => {
                sink(Change::Failed(&failure));
                retry.failed(failure).await;
                continue;
            }
        };
        let superseded = async {
            loop {
                sleep(jitter(REDISCOVERY, 1.0, 2.0)).await;
                if discover(api_client, RESOURCE).await.is_ok_and(|now| now != version) {
                    return;
                }
            }
        };
        let collection = format!("{version}/{RESOURCE}");
        tokio::select! {
            () = api_client.follow(&collection, "", &mut sink) => {}
            () = superseded => {}
        }
    }
}

fn apply(bundles: &mut BTreeMap<String, Bundle>, object: &[u8], exists: bool) {
    let bundle: Bundle = match decode(object) {
        Ok(bundle) => bundle,
        Err(failure) => return tracing::warn!("ignoring a ClusterTrustBundle: {failure}"),
    };
    let name = bundle.metadata.name.clone().unwrap_or_default();
    if exists {
        bundles.insert(name, bundle);
    } else {
        bundles.remove(&name);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn anchors_are_chosen_by_name_or_by_signer_and_labels_and_appear_once() {
        let pem = |anchors: &str| anchors.bytes().map(|each| encode_pem("CERTIFICATE", &[each])).collect::<String>();
        let mut bundles = BTreeMap::new();
        for (name, signer, stage, anchors) in
            [("one", "s", "live", "ba"), ("two", "s", "next", "cb"), ("three", "t", "live", "d")]
        {
            let spec = json!({"signerName": signer, "trustBundle": format!("A comment.\n{}", pem(anchors))});
            let bundle = json!({"metadata": {"name": name, "labels": {"stage": stage}}, "spec": spec});
            apply(&mut bundles, bundle.to_string().as_bytes(), true);
        }
        let of = |source: Value| anchors(&bundles, &decode(source.to_string().as_bytes()).unwrap()).ok();
        assert_eq!(of(json!({"name": "one"})), Some(pem("ab")));
        assert_eq!(of(json!({"signerName": "s", "labelSelector": {}})), Some(pem("abc")));
        assert_eq!(
            of(json!({"signerName": "s", "labelSelector": {"matchLabels": {"stage": "next"}}})),
            Some(pem("bc"))
        );
        assert_eq!((of(json!({"signerName": "s"})), of(json!({"name": "four"}))), (None, None));
        assert_eq!(of(json!({"name": "four", "optional": true})), Some(String::new()));
    }
}
