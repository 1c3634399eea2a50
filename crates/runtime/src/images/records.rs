//! The kubelet's records of who has pulled each image, in `image_manager/`.
//!
//! An *intent* is on the disk before a pull begins, and gives way to a *record* when the pull has ended. So an image
//! that a crash leaves without a record is still not taken for a preloaded one. Every method blocks.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use keelet_host::fs::{OrCannot, entries, if_present, make_dirs, write_atomic};
use keelet_model::{
    Failure, Timestamp, meta,
    observation::Image,
    pull_access::{LoginSource, PullAccess, untagged},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Reference, sha256};

/// Every release reads this version. The later one has the same fields.
const API_VERSION: &str = "kubelet.config.k8s.io/v1alpha1";
const FILE_PREFIX: &str = "sha256-";

pub(crate) struct PullRecords {
    intents: PathBuf,
    records: PathBuf,
    /// How many pulls each intent stands for. One whose end is unknown is never taken off.
    pulls: BTreeMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
struct Intent {
    image: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    last_updated_time: Option<meta::Time>,
    image_ref: String,
    /// By the image's name without its tag: the same image can be public under one name and private under another.
    credential_mapping: BTreeMap<String, PullAccess>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Document<'a, T> {
    kind: &'a str,
    api_version: &'a str,
    #[serde(flatten)]
    content: &'a T,
}

impl PullRecords {
    pub(crate) fn new(directory: &Path) -> Self {
        Self { intents: directory.join("pulling"), records: directory.join("pulled"), pulls: BTreeMap::new() }
    }

    /// Who may use `image` under the name `reference`. `None` if no agent has pulled it, or may have.
    pub(super) fn access(&self, reference: &str, image: &Image) -> Result<Option<PullAccess>, Failure> {
        for key in record_keys(image) {
            if let Some(mut record) = self.record(key)? {
                return Ok(Some(record.credential_mapping.remove(untagged(reference)).unwrap_or_default()));
            }
        }
        let is_intended =
            file(&self.intents, reference).exists() || self.intents()?.iter().any(|(_, intent)| intent.is_for(image));
        Ok(is_intended.then(PullAccess::default))
    }

    pub(super) fn begin_pull(&mut self, reference: &str) -> Result<(), Failure> {
        let path = file(&self.intents, reference);
        // An intent that an earlier agent left stands for a pull of its own, which a refused one must not wipe out.
        let earlier = usize::from(path.exists());
        write(&path, "ImagePullIntent", &Intent { image: reference.to_owned() })?;
        *self.pulls.entry(reference.to_owned()).or_insert(earlier) += 1;
        Ok(())
    }

    /// `pulled` is the image's id and the source of the login that got it. It is `None` if the pull surely failed.
    pub(super) fn end_pull(&mut self, reference: &str, pulled: Option<(String, LoginSource)>) -> Result<(), Failure> {
        if let Some((id, source)) = pulled {
            let mut record = self.record(&id)?.unwrap_or_default();
            record.credential_mapping.entry(untagged(reference).to_owned()).or_default().grant(source);
            self.write_record(&id, record)?;
        }
        if let Some(pulls) = self.pulls.get_mut(reference)
            && *pulls > 1
        {
            *pulls -= 1;
            return Ok(());
        }
        self.pulls.remove(reference);
        remove(&file(&self.intents, reference))
    }

    /// Turns the intents of pulls that cannot be under way any more into records that admit nobody, and removes the
    /// records of images that are gone. `images` is a listing that was begun at `listed_at`.
    pub(super) fn prune(&mut self, images: &[Image], listed_at: SystemTime, longest: Duration) -> Result<(), Failure> {
        let age = |path: &Path| {
            let written = path.metadata().and_then(|file| file.modified()).ok();
            written.and_then(|written| listed_at.duration_since(written).ok()).unwrap_or_default()
        };
        for (path, intent) in self.intents()?.into_iter().filter(|(path, _)| age(path) > longest) {
            for image in images.iter().filter(|image| intent.is_for(image)) {
                self.write_record(&image.id, self.record(&image.id)?.unwrap_or_default())?;
            }
            self.pulls.remove(&intent.image);
            remove(&path)?;
        }
        // A runtime that is starting can list fewer images than it has, and an image without its record is open to all.
        if images.is_empty() {
            return Ok(());
        }
        let wanted: Vec<_> = images.iter().flat_map(record_keys).map(|key| file(&self.records, key)).collect();
        let stale = files(&self.records)?.into_iter().filter(|path| !wanted.contains(path) && age(path) > longest);
        stale.into_iter().try_for_each(|path| remove(&path))
    }

    /// A record that is damaged admits nobody, until the next pull replaces it.
    fn record(&self, id: &str) -> Result<Option<Record>, Failure> {
        Ok(read(&file(&self.records, id))?.map(Option::unwrap_or_default))
    }

    fn write_record(&self, id: &str, record: Record) -> Result<(), Failure> {
        let record = Record { last_updated_time: Some(meta::Time(Timestamp::now())), image_ref: id.into(), ..record };
        write(&file(&self.records, id), "ImagePulledRecord", &record)
    }

    fn intents(&self) -> Result<Vec<(PathBuf, Intent)>, Failure> {
        let mut intents = Vec::new();
        for path in files(&self.intents)? {
            if let Some(Some(intent)) = read(&path)? {
                intents.push((path, intent));
            }
        }
        Ok(intents)
    }
}

impl Intent {
    fn is_for(&self, image: &Image) -> bool {
        let Ok(wanted) = Reference::parse(&self.image) else { return false };
        image.names.iter().filter_map(|name| Reference::parse(name).ok()).any(|name| name.is_same_as(&wanted))
    }
}

/// The kubelet files a record under what `PullImage` has answered: for CRI-O that is a name with a digest.
fn record_keys(image: &Image) -> impl Iterator<Item = &str> {
    let digests = image.names.iter().filter(|name| name.contains('@'));
    std::iter::once(&image.id).chain(digests).map(String::as_str)
}

fn file(directory: &Path, key: &str) -> PathBuf {
    directory.join(format!("{FILE_PREFIX}{}", sha256(key)))
}

fn files(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    let all = entries(directory).map_err(Failure::failed)?.into_iter();
    let whole = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(FILE_PREFIX));
    Ok(whole.map(|entry| entry.path()).filter(|path| path.extension().is_none()).collect())
}

/// `None` if there is no such file, and `Some(None)` if it is damaged.
fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<Option<T>>, Failure> {
    let Some(bytes) = if_present(fs::read(path)).or_cannot("read", path)? else { return Ok(None) };
    let parsed = serde_json::from_slice(&bytes);
    if let Err(error) = &parsed {
        tracing::warn!(?path, %error, "a record of an image pull is damaged");
    }
    Ok(Some(parsed.ok()))
}

fn write<T: Serialize>(path: &Path, kind: &str, content: &T) -> Result<(), Failure> {
    let json = serde_json::to_vec(&Document { kind, api_version: API_VERSION, content }).map_err(Failure::failed)?;
    make_dirs(path.parent().unwrap_or(path), 0o700).map_err(Failure::failed)?;
    write_atomic(path, &json, 0o600).map_err(Failure::failed)
}

fn remove(path: &Path) -> Result<(), Failure> {
    if_present(fs::remove_file(path)).or_cannot("remove", path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn image(id: &str, name: &str) -> Image {
        Image { id: id.into(), names: vec![name.into()], ..Image::default() }
    }

    #[test]
    fn an_image_whose_pull_was_cut_short_is_closed_under_every_spelling_of_its_name() {
        let directory = tempfile::tempdir().unwrap();
        PullRecords::new(directory.path()).begin_pull("ledger").unwrap();
        let mut records = PullRecords::new(directory.path());
        records.begin_pull("ledger").unwrap();
        records.end_pull("ledger", None).unwrap();

        let (pulled, other) = (image("1", "docker.io/library/ledger:latest"), image("2", "docker.io/library/ledger:2"));
        let check = |records: &PullRecords| {
            assert_eq!(records.access("library/ledger:latest", &pulled), Ok(Some(PullAccess::default())));
            assert_eq!(records.access("ledger:2", &other), Ok(None));
        };
        check(&records);
        records.prune(&[pulled.clone(), other.clone()], SystemTime::now() + 2 * HOUR, HOUR).unwrap();
        assert_eq!(files(&records.intents), Ok(Vec::new()));
        check(&records);
    }

    #[test]
    fn a_record_that_the_kubelet_filed_under_a_digest_counts_and_is_kept() {
        let (directory, digest) = (tempfile::tempdir().unwrap(), "r.lab/a@sha256:12");
        let (mut records, pulled) = (PullRecords::new(directory.path()), image("1", digest));
        records.end_pull("r.lab/a:1", Some((digest.into(), LoginSource::Node))).unwrap();
        records.prune(std::slice::from_ref(&pulled), SystemTime::now() + 2 * HOUR, HOUR).unwrap();
        assert!(records.access("r.lab/a:1", &pulled).unwrap().unwrap().admits(&LoginSource::Node));
    }

    #[test]
    fn an_intent_stays_until_the_last_pull_of_its_name_has_ended() {
        let directory = tempfile::tempdir().unwrap();
        let (mut records, image) = (PullRecords::new(directory.path()), image("1", "r.lab/a:1"));
        records.begin_pull("r.lab/a:1").unwrap();
        records.begin_pull("r.lab/a:1").unwrap();
        records.end_pull("r.lab/a:1", None).unwrap();
        assert!(records.access("r.lab/a:1", &image).unwrap().is_some());
        records.end_pull("r.lab/a:1", None).unwrap();
        assert_eq!(records.access("r.lab/a:1", &image), Ok(None));
    }

    #[test]
    fn a_record_admits_under_its_own_name_while_it_is_whole_and_goes_with_its_image() {
        let directory = tempfile::tempdir().unwrap();
        let (mut records, pulled) = (PullRecords::new(directory.path()), image("1", "r.lab/a:1"));
        records.begin_pull("r.lab/a:1").unwrap();
        records.end_pull("r.lab/a:1", Some(("1".into(), LoginSource::Node))).unwrap();
        let admits = |name| records.access(name, &pulled).unwrap().unwrap().admits(&LoginSource::Node);
        assert!(admits("r.lab/a:2") && !admits("r.lab/b:1"));

        fs::write(file(&records.records, "1"), "{\"credentialMapp").unwrap();
        assert!(!admits("r.lab/a:1"));

        let others = [image("2", "r.lab/b:1")];
        records.prune(&others, SystemTime::now(), HOUR).unwrap();
        assert!(records.access("r.lab/a:1", &pulled).unwrap().is_some());
        records.prune(&others, SystemTime::now() + 2 * HOUR, HOUR).unwrap();
        assert_eq!(records.access("r.lab/a:1", &pulled), Ok(None));
    }
}
