//! From the bytes of a manifest to pods that are ready to run on this node.

use std::{borrow::Cow, path::Path};

use keelet_model::{InvalidPod, Pod, PodName, Source, Timestamp, annotation, api};
use keelet_yaml::{Document, Outline};
use serde_json::Value;

use crate::{
    Problem, StaticPodSettings,
    adoption::Adoption,
    conform::{Conformer, canonicalize},
    defaults,
    field::{Field, child_path},
    problem::Findings,
    references,
    store::UidRecord,
    uid, validate,
};

/// A pod's objects take far more memory than their text.
const MOST_PODS: usize = 1000;
const MOST_ITEMS: usize = 10_000;
const LONGEST_NAME: usize = 253;

#[derive(Clone)]
pub(crate) struct StaticPod {
    pub pod: Pod,
    /// A hash of what the manifest says and where it came from. Comments, order and spelling do not count.
    meaning: String,
}

impl StaticPod {
    pub(crate) fn uid_record(&self) -> UidRecord {
        UidRecord { meaning: self.meaning.clone(), uid: self.pod.uid().to_string() }
    }
}

/// Where a manifest came from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// An inherited file was there when the agent started.
    File { path: &'a Path, is_inherited: bool },
    /// `shown` is the URL without the parts that can hold credentials.
    Url { url: &'a str, shown: &'a str },
}

impl<'a> Origin<'a> {
    fn source(self) -> Source {
        match self {
            Self::File { .. } => Source::File,
            Self::Url { .. } => Source::Http,
        }
    }

    /// As messages name it.
    fn shown(self) -> Cow<'a, str> {
        match self {
            Self::File { path, .. } => path.to_string_lossy(),
            Self::Url { shown, .. } => shown.into(),
        }
    }

    /// As it goes into the UID.
    fn hashed(self, node: &str) -> String {
        match self {
            Self::File { path, .. } => format!("host:{node}file:{}", path.display()),
            Self::Url { url, .. } => format!("url:{url}"),
        }
    }
}

/// Why a manifest that has passed validation still makes no pod.
#[derive(Debug, thiserror::Error)]
enum BindError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Pod(#[from] InvalidPod),
}

pub(crate) struct Decoder<'a> {
    pub settings: &'a StaticPodSettings,
    pub origin: Origin<'a>,
    /// A pod whose meaning has not changed is taken from here.
    pub earlier: &'a [StaticPod],
}

impl Decoder<'_> {
    /// One error refuses the whole document. This blocks, since a UID depends on the pods that are on the node.
    pub(crate) fn decode(&self, bytes: &[u8]) -> (Option<Vec<StaticPod>>, Vec<Problem>) {
        let origin = self.origin.shown();
        let Document { value: document, outline, second_document } = match keelet_yaml::read(bytes) {
            Ok(document) => document,
            Err(error) => {
                return (None, vec![Problem { line: error.line(), ..Problem::error(&origin, error.cause()) }]);
            }
        };
        let mut findings = Findings::default();
        for path in outline.repeated() {
            findings.warning(path, "is written twice: the last one counts");
        }
        // The kubelet takes this for the sign of JSON, whose numbers reach the quantity parser as they were written.
        let spellings = bytes.trim_ascii_start().starts_with(b"{").then_some(&outline);
        let items = self.split(document, &mut findings).into_iter();
        let pods: Option<_> = items.map(|(path, pod)| self.pod(pod, &path, spellings, &mut findings)).collect();
        let pods = if findings.has_errors() { None } else { pods };
        let mut problems: Vec<_> = findings.locate(&origin, &outline).collect();
        if second_document.is_some() {
            let warning = Problem::warning(&origin, keelet_yaml::SECOND_DOCUMENT);
            problems.push(Problem { line: second_document, ..warning });
        }
        (pods, problems)
    }

    /// Each pod with its path. As for the kubelet, only a URL may serve a list.
    fn split(&self, mut document: Value, findings: &mut Findings) -> Vec<(String, Value)> {
        let lists = self.origin.source() == Source::Http;
        let mut type_field = |name| keelet_yaml::take_type_field(document.as_object_mut()?, name);
        let (api_version, kind) =
            (type_field("apiVersion").unwrap_or_default(), type_field("kind").unwrap_or_default());
        match (api_version.as_str(), kind.as_str()) {
            _ if document.is_null() => findings.error("", "is empty"),
            _ if !document.is_object() => {
                findings.error("", "is not a manifest: it must be a map with apiVersion and kind")
            }
            (Some("v1"), Some("Pod")) => return vec![(String::new(), document)],
            (Some("v1"), Some("PodList")) if lists => match document["items"].take() {
                Value::Null => {}
                Value::Array(pods) if pods.len() <= MOST_PODS => {
                    return pods.into_iter().enumerate().map(|(index, pod)| (format!("items[{index}]"), pod)).collect();
                }
                _ => findings.error("items", format_args!("must be a list of at most {MOST_PODS} pods")),
            },
            (_, Some("Pod")) => findings.error("apiVersion", "must be v1"),
            _ if lists => findings.error("kind", "must be Pod or PodList, with apiVersion v1"),
            _ => findings.error("kind", "must be Pod: a file holds one pod"),
        }
        Vec::new()
    }

    fn pod(
        &self,
        mut pod: Value,
        path: &str,
        spellings: Option<&Outline>,
        findings: &mut Findings,
    ) -> Option<StaticPod> {
        if list_items(&pod) > MOST_ITEMS {
            findings.error(path, format_args!("is too large: a pod's lists may hold {MOST_ITEMS} items in all"));
            return None;
        }
        let [.., status] = ["apiVersion", "kind", "status"].map(|name| pod.as_object_mut()?.remove(name));
        let mut pod = Conformer { release: self.settings.release, findings, spellings }.fit(pod, "Pod", path);
        if findings.has_errors() {
            return None;
        }
        let root = Field { value: &pod, path: path.to_owned() };
        validate::pod(&root, findings);
        references::refuse(&root.get("spec"), self.settings.allow_api_references, findings);
        let name = root.get("metadata").get("name");
        if name.text().len() + 1 + self.settings.node_name.len() > LONGEST_NAME {
            findings.error(&name.path, format_args!("with the node's name, is longer than {LONGEST_NAME} characters"));
        }
        if findings.has_errors() {
            return None;
        }
        let exported = status.is_some_and(|status| status.as_object().is_some_and(|status| !status.is_empty()))
            || !root.find("metadata.creationTimestamp|deletionTimestamp|managedFields").is_empty();
        if exported && root.find("metadata.uid").is_empty() {
            let cause = "is not set, and with a status, timestamp or managedFields the kubelet would compute another";
            findings.warning(&child_path(path, "metadata.uid"), cause);
        }

        let origin = self.origin.hashed(&self.settings.node_name);
        let meaning = uid::meaning(&pod, &origin);
        if let Some(unchanged) = self.earlier.iter().find(|earlier| earlier.meaning == meaning) {
            return Some(unchanged.clone());
        }
        let name = PodName {
            namespace: pod["metadata"]["namespace"].as_str().unwrap_or("default").to_owned(),
            name: format!("{}-{}", name.text(), self.settings.node_name.to_lowercase()),
        };
        let inherited_file = match self.origin {
            Origin::File { path, is_inherited: true } => Some(path),
            _ => None,
        };
        let uid = match pod["metadata"]["uid"].as_str() {
            Some(given) => given.to_owned(),
            None => Adoption { settings: self.settings, name: name.clone(), meaning: &meaning, inherited_file }
                .choose(|release| uid::compute(&pod, &origin, release)),
        };
        // This comes after the meaning, so that a pod keeps its UID when the release moves forward.
        if self.settings.default_pod_limits
            && let Value::Object(spec) = &mut pod["spec"]
        {
            defaults::complete_pod_resources(spec);
        }
        canonicalize(&mut pod, "Pod");
        let pod = self.bind(&pod, name, uid).map_err(|cause| findings.error(path, cause)).ok()?;
        Some(StaticPod { pod, meaning })
    }

    /// Adds what ties the pod to this node and to its source.
    fn bind(&self, pod: &Value, name: PodName, uid: String) -> Result<Pod, BindError> {
        let mut pod = keelet_model::decode_pod(&serde_json::to_vec(pod)?)?;
        let (meta, spec, node) = (&mut pod.metadata, pod.spec.get_or_insert_default(), &self.settings.node_name);
        meta.uid = Some(uid.clone());
        meta.name = Some(name.name);
        meta.namespace = Some(name.namespace);
        let notes = [
            (annotation::HASH, uid),
            (annotation::SOURCE, self.origin.source().as_str().to_owned()),
            (annotation::SEEN, format!("{:.9}", Timestamp::now())),
        ];
        meta.annotations.get_or_insert_default().extend(notes.map(|(key, value)| (key.to_owned(), value)));
        spec.node_name = Some(node.clone());
        if self.origin.source() == Source::File {
            tolerate_no_execute(spec.tolerations.get_or_insert_default());
        }
        Ok(Pod::new(pod)?)
    }
}

fn tolerate_no_execute(tolerations: &mut Vec<api::Toleration>) {
    let forever =
        api::Toleration { operator: Some("Exists".into()), effect: Some("NoExecute".into()), ..Default::default() };
    for toleration in tolerations.iter_mut() {
        if forever == (api::Toleration { toleration_seconds: None, ..toleration.clone() }) {
            toleration.toleration_seconds = None;
        }
    }
    if !tolerations.contains(&forever) {
        tolerations.push(forever);
    }
}

fn list_items(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len() + items.iter().map(list_items).sum::<usize>(),
        Value::Object(members) => members.values().map(list_items).sum(),
        _ => 0,
    }
}

/// Whether only one of the two can run.
pub(crate) fn clash(one: &Pod, other: &Pod) -> bool {
    one.full_name() == other.full_name() || one.uid() == other.uid()
}
