//! Turns the changes of the pod watch into pods.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
};

use keelet_model::{
    Failure, InvalidPod, Pod, PodUid, SharedSpec, Source, Timestamp, annotation, api,
    meta::ObjectMeta,
    node::{ApiPod, PodUpdate},
    text::printable,
};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    client::decode,
    watch::{Change, Header},
};

#[derive(Default)]
pub(super) struct Reader {
    known: HashMap<PodUid, Known>,
    hasher: RandomState,
    last_decoded: Option<SharedSpec>,
    listed: Vec<ApiPod>,
}

struct Known {
    first_seen: Timestamp,
    spec: SharedSpec,
    /// Of the spec's text. Most changes leave it as it is, and it is not decoded again.
    spec_hash: u64,
}

#[derive(Deserialize)]
struct Object<'a> {
    metadata: ObjectMeta,
    #[serde(borrow)]
    spec: Option<&'a RawValue>,
    status: Option<Box<api::PodStatus>>,
}

impl Reader {
    pub(super) fn update(&mut self, change: Change<'_>) -> Option<PodUpdate> {
        match change {
            Change::Listing => self.listed = Vec::new(),
            Change::Failed(_) => {}
            Change::Item(object) => {
                let pod = self.read(object)?;
                self.listed.push(pod);
            }
            Change::Listed => {
                let mut pods = std::mem::take(&mut self.listed);
                pods.sort_by_key(|each| each.pod.meta().creation_timestamp.as_ref().map(|time| time.0));
                self.known = pods.iter().filter_map(|each| self.known.remove_entry(each.pod.uid())).collect();
                return Some(PodUpdate::Listed(pods));
            }
            Change::Put(object) => return self.read(object).map(PodUpdate::Changed),
            Change::Deleted(object) => {
                let last = self.read(object)?;
                self.known.remove(last.pod.uid());
                return Some(PodUpdate::Deleted(last));
            }
        }
        None
    }

    fn read(&mut self, object: &[u8]) -> Option<ApiPod> {
        let report = |failure: &Failure| {
            let meta = decode::<Header<'_>>(object).unwrap_or_default().metadata;
            tracing::error!("{}", printable(&format!("ignoring pod {}/{}: {failure}", meta.namespace, meta.name)));
        };
        self.try_read(object).inspect_err(report).ok()
    }

    fn try_read(&mut self, object: &[u8]) -> Result<ApiPod, Failure> {
        let Object { mut metadata, spec, status } = decode(object)?;
        let uid = PodUid::new(metadata.uid.as_deref().unwrap_or_default()).map_err(Failure::failed)?;
        let (spec, seen) =
            self.remember(uid, spec.ok_or_else(|| Failure::failed(InvalidPod::Missing("spec")))?.get())?;
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert(annotation::SOURCE.into(), Source::Api.as_str().into());
        annotations.insert(annotation::SEEN.into(), format!("{seen:.9}"));
        let mut status = status.unwrap_or_default();
        // A decoded list has room to spare, and these elements are large.
        for list in [&mut status.container_statuses, &mut status.init_container_statuses].into_iter().flatten() {
            list.shrink_to_fit();
        }
        let pod = Pod::from_parts(metadata, spec).map_err(Failure::failed)?;
        Ok(ApiPod { pod: pod.with_extended_resource_claim(status.extended_resource_claim_status.as_ref()), status })
    }

    /// Returns the spec that has this text, and when the pod was first seen.
    fn remember(&mut self, uid: PodUid, text: &str) -> Result<(SharedSpec, Timestamp), Failure> {
        let (known, spec_hash) = (self.known.get(&uid), self.hasher.hash_one(text));
        let first_seen = known.map_or_else(Timestamp::now, |known| known.first_seen);
        if let Some(known) = known.filter(|known| known.spec_hash == spec_hash) {
            return Ok((known.spec.clone(), first_seen));
        }
        let mut spec = SharedSpec::from(decode::<api::PodSpec>(text.as_bytes())?);
        if let Some(last) = &self.last_decoded {
            spec = spec.sharing_with(last);
        }
        self.last_decoded = Some(spec.clone());
        self.known.insert(uid, Known { first_seen, spec: spec.clone(), spec_hash });
        Ok((spec, first_seen))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_spec_is_decoded_again_only_when_it_has_changed() {
        let mut reader = Reader::default();
        let mut read = |label: &str, image: &str| {
            let metadata = json!({"name": "p", "namespace": "ns", "uid": "u", "labels": {"l": label}});
            let object = json!({"metadata": metadata, "spec": {"containers": [{"name": "c", "image": image}]}});
            reader.read(object.to_string().as_bytes()).unwrap().pod
        };
        let (first, relabelled, changed) = (read("1", "a"), read("2", "a"), read("2", "b"));
        assert!(std::ptr::eq(first.spec(), relabelled.spec()));
        assert_eq!(relabelled.meta().labels.as_ref().unwrap()["l"], "2");
        assert_eq!(changed.spec().containers[0].image.as_deref(), Some("b"));
        assert_eq!(changed.annotation(annotation::SEEN), first.annotation(annotation::SEEN));
    }
}
