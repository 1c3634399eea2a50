use std::{fs, path::Path};

use serde_json::json;

use super::*;

const SECRET: &[u8] = b"0123456789abcdef0123456789abcdef";

/// The content of a file of format 1.
fn content(uid: &str) -> Vec<u8> {
    let snapshot = json!({
        "pod": {"metadata": {"name": uid, "namespace": "n", "uid": uid}, "spec": {"containers": []}, "status": {}},
        "lastContact": "2026-01-01T00:00:00Z",
        "node": {"uid": "node", "labels": {"zone": "a"}, "podCidrs": [], "addresses": [], "volumesAttached": [uid]},
        "needs": {
            "secrets": {"login": {"metadata": {}, "data": {"password": "aHVudGVyMg=="}}},
            "services": [{"name": "db", "ip": "10.0.0.1", "ports": [["dns", 53, "udp"]]}],
            "forPlugins": {"csidrivers/absent": null},
            "hasAttachedDisk": true,
        },
    });
    snapshot.to_string().into_bytes()
}

fn store_with(root: &Path, uids: &[&str]) -> OfflineStore {
    let no_api_server = Arc::new(None::<OfflineStore>);
    let store = OfflineStore::new(RootDir::new(root), Key::derive(SECRET).unwrap(), "node", no_api_server);
    for uid in uids {
        fs::create_dir_all(root.join("pods").join(uid)).unwrap();
        store.files.write(&PodUid::new(uid).unwrap(), content(uid)).unwrap();
    }
    store
}

async fn names(store: &OfflineStore) -> Vec<String> {
    let mut names: Vec<_> = store.open().await.unwrap().pods.iter().map(|it| it.object.pod.name().to_owned()).collect();
    names.sort();
    names
}

#[tokio::test]
async fn an_open_store_answers_for_its_pods_and_a_closed_one_does_not() {
    let root = tempfile::tempdir().unwrap();
    let store = store_with(root.path(), &["a", "b"]);
    let later = "2026-02-01T00:00:00Z".parse().unwrap();
    store.note_contact(later).await.unwrap();
    let Opened { pods, node } = store.open().await.unwrap();
    let StoredPod { object, last_contact, has_attached_disk } = &pods[0];
    assert_eq!((*last_contact, *has_attached_disk, node.unwrap().volumes_attached.len()), (later, true, 2));
    let secret = store.secret(&object.pod, "login").await.unwrap().unwrap();
    assert_eq!(secret.0.data.as_ref().unwrap()["password"].0, b"hunter2");
    assert_eq!(store.services(&object.pod).await.unwrap()[0].ports[0].protocol, "udp");
    let absent = keelet_model::objects::ObjectKey::CsiDriver("absent");
    assert_eq!(store.request(absent, keelet_model::objects::Verb::Get).await, Ok(None));
    store.close();
    assert!(store.secret(&object.pod, "login").await.is_err());
}

#[tokio::test]
async fn a_file_that_is_torn_changed_or_anothers_costs_its_own_pod() {
    let root = tempfile::tempdir().unwrap();
    let store = store_with(root.path(), &["a", "b"]);
    let [own, other] = ["a", "b"].map(|uid| root.path().join("pods").join(uid).join("keelet.store"));
    let good = fs::read(&own).unwrap();
    assert!(!String::from_utf8_lossy(&good).contains("aHVudGVyMg"));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut damaged = vec![fs::read(other).unwrap(), Vec::new()];
    for _ in 0..20 {
        let (at, mut flipped) = (rng.usize(..good.len()), good.clone());
        flipped[at] ^= 1 << rng.u8(..8);
        damaged.extend([good[..at].to_vec(), flipped]);
    }
    for bytes in damaged {
        fs::write(&own, bytes).unwrap();
        assert_eq!(names(&store).await, ["b"]);
    }
    store.remove(&PodUid::new("b").unwrap()).await.unwrap();
    store.remove(&PodUid::new("never-stored").unwrap()).await.unwrap();
    assert!(names(&store).await.is_empty());
}

#[test]
fn a_key_file_gives_the_same_key_however_its_line_ends_and_a_short_one_is_refused() {
    let (directory, uid) = (tempfile::tempdir().unwrap(), PodUid::new("a").unwrap());
    let key = |bytes: &[u8]| {
        fs::write(directory.path().join("key"), bytes).unwrap();
        Key::read(&directory.path().join("key"))
    };
    let sealed = key(SECRET).unwrap().seal(&uid, b"text".into()).unwrap();
    assert_eq!(key(&[SECRET, b"\r\n"].concat()).unwrap().open(&uid, sealed.clone()).unwrap(), b"text");
    assert!(key(&[SECRET, b"x"].concat()).unwrap().open(&uid, sealed).is_err());
    assert!(key(b"hunter2").err().unwrap().to_string().ends_with("key: it must hold 32 to 4096 bytes"));
}

/// Sealed by another implementation of HKDF and ChaCha20-Poly1305.
#[test]
fn the_first_format_opens() {
    let body = "070707070707070707070707d51f87d0f63ad3ee723fa48bce7bddb08afd";
    let body = (0..body.len()).step_by(2).map(|at| u8::from_str_radix(&body[at..at + 2], 16).unwrap());
    let sealed = b"keelet offline store 1\n".iter().copied().chain(body).collect();
    assert_eq!(Key::derive(SECRET).unwrap().open(&PodUid::new("a").unwrap(), sealed).unwrap(), b"{}");
}
