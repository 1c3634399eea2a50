//! `doctor --cluster`: what would keep keelet off any node of a cluster, as far as the API server can tell.
//!
//! It lists nodes, pods, volumes and classes, a page at a time, and names a few of the objects that share a finding.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::PathBuf,
};

use keelet_api_client::{ApiClient, ApiClientSettings, escape};
use keelet_model::{
    Compact, Failure, Pod, VolumeSpec, api,
    release::{KubeletVersion, Release, Skew},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;

use super::{Check, Level, Report, pods, read, releases, with_timeout};
use crate::units::count;

const PAGE: usize = 500;
const MOST_EXAMPLES: usize = 3;
/// The provisioners that make in-tree volumes, and the field that each one's volumes have.
const PROVISIONERS: [(&str, &str); 13] = [
    ("kubernetes.io/aws-ebs", "awsElasticBlockStore"),
    ("kubernetes.io/azure-disk", "azureDisk"),
    ("kubernetes.io/azure-file", "azureFile"),
    ("kubernetes.io/cinder", "cinder"),
    ("kubernetes.io/flocker", "flocker"),
    ("kubernetes.io/gce-pd", "gcePersistentDisk"),
    ("kubernetes.io/glusterfs", "glusterfs"),
    ("kubernetes.io/portworx-volume", "portworxVolume"),
    ("kubernetes.io/quobyte", "quobyte"),
    ("kubernetes.io/rbd", "rbd"),
    ("kubernetes.io/scaleio", "scaleIO"),
    ("kubernetes.io/storageos", "storageos"),
    ("kubernetes.io/vsphere-volume", "vsphereVolume"),
];

#[derive(Deserialize)]
struct Page<T> {
    metadata: Continuation,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Continuation {
    #[serde(default, rename = "continue")]
    token: String,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

/// A PersistentVolume's spec names its kind as a pod's volume does.
#[derive(Deserialize)]
struct PersistentVolume {
    metadata: Named,
    spec: api::Volume,
}

#[derive(Deserialize)]
struct StorageClass {
    metadata: Named,
    provisioner: String,
}

/// Uses `kubeconfig`, or else the one that kubectl would, and runs its exec plugin.
pub(crate) async fn survey(kubeconfig: Option<PathBuf>) -> Result<Report, Failure> {
    let kubeconfig = kubeconfig.map_or_else(usual_kubeconfig, Ok)?;
    let settings = ApiClientSettings { kubeconfig, ..ApiClientSettings::default() };
    let client = read("the kubeconfig", move || ApiClient::connect(settings).map_err(Failure::failed)).await?;
    let server = with_timeout(releases::server_version(&client)).await;
    let server = server.map_err(|failure| failure.context("cannot ask the API server"))?;

    let mut report = Report::default();
    report.pass(Check::Releases, format_args!("the API server is {}", releases::short(server)));
    let left_out = nodes(&client, server, &mut report).await;
    features(&client, &left_out, &mut report).await;
    volumes(&client, &mut report).await;
    classes(&client, &mut report).await;
    Ok(report)
}

fn usual_kubeconfig() -> Result<PathBuf, Failure> {
    let mut listed = Vec::from_iter(env::split_paths(&env::var_os("KUBECONFIG").unwrap_or_default()));
    listed.retain(|path| !path.as_os_str().is_empty());
    match (listed.as_slice(), env::home_dir()) {
        ([only], _) => Ok(only.clone()),
        ([], Some(home)) => Ok(home.join(".kube/config")),
        _ => Err(Failure::failed("KUBECONFIG must name one file: choose it with --kubeconfig")),
    }
}

/// Returns the names of the nodes that do not run Linux.
async fn nodes(client: &ApiClient, server: KubeletVersion, report: &mut Report) -> BTreeSet<String> {
    let (mut tally, mut left_out) = (Tally::new(Check::Releases, "node"), BTreeSet::new());
    let listed = list(client, "/api/v1/nodes", |node: api::Node| {
        let name = node.metadata.name.unwrap_or_default();
        let info = node.status.and_then(|status| status.node_info).unwrap_or_default();
        if matches!(info.operating_system.as_str(), "linux" | "") {
            let (level, message) = release(&info.kubelet_version, server.release);
            tally.add(level, message, name);
        } else {
            tally.add(Level::Warning, format!("keelet does not run on {}", info.operating_system), name.clone());
            left_out.insert(name);
        }
    });
    let listed = listed.await;
    tally.finish(listed, report);
    left_out
}

pub(super) fn release(reported: &str, server: Release) -> (Level, String) {
    let Ok(KubeletVersion { release, .. }) = reported.parse() else {
        return (Level::Warning, "the kubelet's release is unknown".into());
    };
    let agent = if reported.contains("+keelet") { "keelet as" } else { "kubelet" };
    let (oldest, newest) = (Release::OLDEST, Release::NEWEST);
    let trouble = match release.skew(server) {
        _ if !release.is_supported() => format!("keelet stands in for {oldest} to {newest} only"),
        Skew::TooNew => "it may not be newer than the API server".into(),
        Skew::TooOld => "it may be at most three releases older than the API server".into(),
        Skew::Supported => return (Level::Ok, format!("{agent} {release}")),
    };
    (Level::Blocker, format!("{agent} {release}, and {trouble}"))
}

async fn features(client: &ApiClient, left_out: &BTreeSet<String>, report: &mut Report) {
    let mut tally = Tally::new(Check::Features, "pod");
    let listed = list(client, "/api/v1/pods", |object: api::Pod| {
        let phase = object.status.as_ref().and_then(|status| status.phase.as_deref());
        let node = object.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        if matches!(phase, Some("Succeeded" | "Failed")) || node.is_some_and(|node| left_out.contains(node)) {
            return;
        }
        let [namespace, name] = [&object.metadata.namespace, &object.metadata.name].map(Option::as_deref);
        let name = format!("{}/{}", namespace.unwrap_or_default(), name.unwrap_or_default());
        let findings = match Pod::new(object) {
            Ok(pod) => pods::unsupported(&pod),
            Err(error) => vec![(Level::Blocker, format!("keelet cannot run it: {error}"))],
        };
        for (level, message) in findings {
            tally.add(level, message, name.clone());
        }
    });
    let listed = listed.await;
    tally.finish(listed, report);
}

async fn volumes(client: &ApiClient, report: &mut Report) {
    let mut tally = Tally::new(Check::Volumes, "PersistentVolume");
    let listed = list(client, "/api/v1/persistentvolumes", |volume: PersistentVolume| {
        if let Some(kind) = keelet_volumes::unsupported_kind(&VolumeSpec::pack(volume.spec)) {
            tally.add(Level::Blocker, format!("keelet cannot mount {kind} volumes"), volume.metadata.name);
        }
    });
    let listed = listed.await;
    tally.finish(listed, report);
}

async fn classes(client: &ApiClient, report: &mut Report) {
    let mut tally = Tally::new(Check::Classes, "StorageClass");
    let listed = list(client, "/apis/storage.k8s.io/v1/storageclasses", |class: StorageClass| {
        if let Some(kind) = unsupported_product(&class.provisioner) {
            tally.add(
                Level::Warning,
                format!("keelet cannot mount the {kind} volumes that it provisions"),
                class.metadata.name,
            );
        }
    });
    let listed = listed.await;
    tally.finish(listed, report);
}

/// The kind of volume that the provisioner makes, if keelet cannot mount it.
pub(super) fn unsupported_product(provisioner: &str) -> Option<&'static str> {
    let (_, field) = PROVISIONERS.into_iter().find(|(name, _)| *name == provisioner)?;
    keelet_volumes::unsupported_kind(&VolumeSpec::pack(serde_json::from_value(json!({field: {}})).ok()?))
}

/// Returns how many objects there were.
async fn list<T: DeserializeOwned>(client: &ApiClient, path: &str, mut each: impl FnMut(T)) -> Result<usize, Failure> {
    let (mut token, mut total) = (String::new(), 0);
    loop {
        let query = format!("{path}?limit={PAGE}&continue={}", escape(&token));
        let page = with_timeout(client.get::<Page<T>>(&query)).await?;
        let page = page.ok_or_else(|| Failure::failed("the server has no such list"))?;
        for item in page.items.unwrap_or_default() {
            total += 1;
            each(item);
        }
        token = page.metadata.token;
        if token.is_empty() {
            return Ok(total);
        }
    }
}

/// The objects of one kind, by finding.
struct Tally {
    check: Check,
    noun: &'static str,
    groups: BTreeMap<String, Group>,
}

struct Group {
    level: Level,
    size: usize,
    examples: Vec<String>,
}

impl Tally {
    fn new(check: Check, noun: &'static str) -> Self {
        Self { check, noun, groups: BTreeMap::new() }
    }

    fn add(&mut self, level: Level, message: String, name: String) {
        let group = self.groups.entry(message).or_insert(Group { level, size: 0, examples: Vec::new() });
        group.size += 1;
        if group.examples.len() < MOST_EXAMPLES {
            group.examples.push(name);
        }
    }

    /// A list that could not be read is a blocker, so that a script does not take it for a clean one.
    fn finish(self, listed: Result<usize, Failure>, report: &mut Report) {
        let Self { check, noun, groups } = self;
        for (message, Group { level, size, examples }) in groups {
            let more = if size > examples.len() { ", …" } else { "" };
            report.note(check, level, format_args!("{} ({}{more}): {message}", count(size, noun), examples.join(", ")));
        }
        match listed {
            Ok(total) => report.pass_if_silent(check, format_args!("nothing unsupported in {}", count(total, noun))),
            Err(failure) => report.block(check, format_args!("cannot list each {noun}: {failure}")),
        }
    }
}
