use std::{
    fs,
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
};

use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::*;

/// The periodic scan is too slow to pass any of these tests.
fn scratch() -> (TempDir, StaticPodSettings) {
    let scratch = TempDir::new().unwrap();
    let (path, state_dir) = (scratch.path().join("etc/manifests"), scratch.path().join("state"));
    fs::create_dir_all(&path).unwrap();
    (scratch, StaticPodSettings { path, state_dir, file_check_frequency: Duration::from_secs(3600), ..settings() })
}

fn watch(settings: &StaticPodSettings) -> mpsc::Receiver<Update> {
    let (channel, updates) = mpsc::channel(8);
    tokio::spawn(watch_dir(settings.clone(), channel));
    updates
}

async fn next(updates: &mut mpsc::Receiver<Update>) -> Vec<Pod> {
    tokio::time::timeout(Duration::from_secs(20), updates.recv()).await.unwrap().unwrap().1
}

fn names(pods: &[Pod]) -> Vec<&str> {
    pods.iter().map(|pod| pod.name().trim_end_matches("-node1")).collect()
}

fn write(settings: &StaticPodSettings, file: &str, name: &str) {
    fs::write(settings.path.join(file), PLAIN.replace("web", name)).unwrap();
}

#[tokio::test]
async fn dir_may_come_late_be_replaced_and_go() {
    let (scratch, settings) = scratch();
    fs::remove_dir_all(scratch.path().join("etc")).unwrap();
    let mut updates = watch(&settings);
    assert_eq!(next(&mut updates).await, []);
    for name in ["first", "second"] {
        let _ = fs::rename(&settings.path, scratch.path().join("old"));
        fs::create_dir_all(&settings.path).unwrap();
        write(&settings, "web.yaml", name);
        assert_eq!(names(&next(&mut updates).await), [name]);
    }
    fs::remove_dir_all(&settings.path).unwrap();
    assert_eq!(next(&mut updates).await, []);
    assert_eq!(fs::read_dir(&settings.state_dir).unwrap().count(), 0);
}

#[tokio::test]
async fn single_file_and_link_target_are_followed() {
    let (scratch, settings) = scratch();
    let target = scratch.path().join("target.yaml");
    fs::write(&target, PLAIN).unwrap();
    symlink(&target, settings.path.join("link.yaml")).unwrap();
    let single =
        StaticPodSettings { path: target.clone(), state_dir: scratch.path().join("other"), ..settings.clone() };
    let mut watchers = [watch(&settings), watch(&single)];
    for name in ["web", "replaced", "again"] {
        fs::write(scratch.path().join("new"), PLAIN.replace("web", name)).unwrap();
        fs::rename(scratch.path().join("new"), &target).unwrap();
        for updates in &mut watchers {
            assert_eq!(names(&next(updates).await), [name]);
        }
    }
}

#[tokio::test]
async fn editors_save_and_a_valid_half_change_nothing() {
    let (_scratch, settings) = scratch();
    let (file, text) = (settings.path.join("web.yaml"), format!("{PLAIN}    args: [a]\n"));
    fs::write(&file, &text).unwrap();
    let mut updates = watch(&settings);
    let before = next(&mut updates).await.remove(0);

    fs::rename(&file, settings.path.join("web.yaml~")).unwrap();
    let mut writer = fs::File::create(&file).unwrap();
    writer.write_all(PLAIN.as_bytes()).unwrap();
    fs::remove_file(settings.path.join("web.yaml~")).unwrap();
    write(&settings, "x.yaml", "x");
    assert_eq!(next(&mut updates).await[0], before);

    writer.write_all(b"    args: [a] # the same\n").unwrap();
    drop(writer);
    write(&settings, "z.yaml", "z");
    let pods = next(&mut updates).await;
    assert_eq!((&pods[0], names(&pods)), (&before, vec!["web", "x", "z"]));
}

#[tokio::test]
async fn broken_file_keeps_its_pod_across_a_restart() {
    let (_scratch, settings) = scratch();
    write(&settings, "web.yaml", "web");
    let before = next(&mut watch(&settings)).await;
    let copy = fs::read_dir(&settings.state_dir).unwrap().next().unwrap().unwrap();
    assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for broken in ["", "kind: [", &PLAIN[..PLAIN.len() - 13]] {
        fs::write(settings.path.join("web.yaml"), broken).unwrap();
        assert_eq!(next(&mut watch(&settings)).await[0].uid(), before[0].uid());
    }
    fs::write(copy.path(), "damaged").unwrap();
    assert_eq!(next(&mut watch(&settings)).await, []);
}

#[tokio::test]
async fn unreadable_dir_is_not_an_empty_one() {
    let (scratch, mut settings) = scratch();
    write(&settings, "web.yaml", "web");
    let real = std::mem::replace(&mut settings.path, scratch.path().join("loop"));
    symlink(&settings.path, &settings.path).unwrap();
    assert_eq!(load_dir(&settings).problems.len(), 1);
    let mut updates = watch(&settings);
    assert!(tokio::time::timeout(Duration::from_millis(100), updates.recv()).await.is_err());
    symlink(real, scratch.path().join("mended")).unwrap();
    fs::rename(scratch.path().join("mended"), &settings.path).unwrap();
    assert_eq!(names(&next(&mut updates).await), ["web"]);
}

#[test]
fn one_shot_skips_what_is_no_manifest_and_writes_nothing() {
    let (_scratch, settings) = scratch();
    fs::create_dir(settings.path.join("old")).unwrap();
    for (file, name) in [("web.yaml", "web"), ("web.yaml.bak", "web"), (".a", "a"), ("#b#", "b"), ("old/c", "c")] {
        write(&settings, file, name);
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, settings.path.join("fifo"), rustix::fs::Mode::RWXU).unwrap();
    fs::File::create(settings.path.join("huge")).unwrap().set_len(1 << 30).unwrap();
    let Loaded { pods, problems } = load_dir(&settings);
    let prefix = format!("{}/", settings.path.display());
    assert_eq!(
        problems.iter().map(|problem| problem.to_string().replace(&prefix, "")).collect::<Vec<_>>(),
        [
            "fifo: is not a regular file",
            "huge: is too large: the limit is 4 MiB",
            "web.yaml.bak: is ignored: web.yaml comes first, with the name or UID of default/web-node1"
        ]
    );
    assert!(pods.len() == 1 && pods[0].0.ends_with("web.yaml") && !settings.state_dir.exists());
}

#[tokio::test]
async fn url_keeps_its_pods_through_errors() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://me:pw@{}/pods", listener.local_addr().unwrap());
    let (channel, mut updates) = mpsc::channel(8);
    tokio::spawn(watch_url(
        StaticPodSettings { url, url_headers: [("X-Token".into(), vec!["abc".into()])].into(), ..settings() },
        channel,
    ));
    for (code, body) in [(503, ""), (200, PLAIN), (500, ""), (200, "not a pod"), (200, PLAIN), (200, "")] {
        let (mut stream, mut request) = (listener.accept().await.unwrap().0, [0; 1024]);
        let length = stream.read(&mut request).await.unwrap();
        let request = String::from_utf8_lossy(&request[..length]);
        assert!(request.contains("X-Token: abc\r\n") && request.contains("Authorization: Basic bWU6cHc=\r\n"));
        stream.write_all(format!("HTTP/1.0 {code} X\r\n\r\n{body}").as_bytes()).await.unwrap();
    }
    assert_eq!(names(&next(&mut updates).await), ["web"]);
    assert_eq!(next(&mut updates).await, []);
}
