use std::{
    fs,
    io::Write,
    os::unix::fs::{PermissionsExt, symlink},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::*;

fn names(pods: &[Pod]) -> Vec<&str> {
    pods.iter().map(|pod| pod.name().trim_end_matches("-node1")).collect()
}

#[tokio::test]
async fn dir_may_come_late_be_replaced_and_go() {
    let node = Node::new();
    fs::remove_dir_all(node.scratch.path().join("etc")).unwrap();
    let mut updates = node.watch();
    assert_eq!(next(&mut updates).await, []);
    for name in ["first", "second"] {
        let _ = fs::rename(&node.path, node.scratch.path().join("old"));
        fs::create_dir_all(&node.path).unwrap();
        node.write("web.yaml", name);
        assert_eq!(names(&next(&mut updates).await), [name]);
    }
    fs::remove_dir_all(&node.path).unwrap();
    assert_eq!(next(&mut updates).await, []);
    assert_eq!(fs::read_dir(node.settings.root_dir.manifest_copies()).unwrap().count(), 0);
}

#[tokio::test]
async fn single_file_and_link_target_are_followed() {
    let node = Node::new();
    let target = node.scratch.path().join("target.yaml");
    fs::write(&target, PLAIN).unwrap();
    symlink(&target, node.path.join("link.yaml")).unwrap();
    let single = Node { path: target.clone(), ..Node::new() };
    let mut watchers = [node.watch(), single.watch()];
    for name in ["web", "replaced", "again"] {
        fs::write(node.scratch.path().join("new"), PLAIN.replace("web", name)).unwrap();
        fs::rename(node.scratch.path().join("new"), &target).unwrap();
        for updates in &mut watchers {
            assert_eq!(names(&next(updates).await), [name]);
        }
    }
}

#[tokio::test]
async fn editors_save_and_a_valid_half_change_nothing() {
    let node = Node::new();
    let (file, text) = (node.path.join("web.yaml"), format!("{PLAIN}    args: [a]\n"));
    fs::write(&file, &text).unwrap();
    let mut updates = node.watch();
    let before = next(&mut updates).await.remove(0);

    fs::rename(&file, node.path.join("web.yaml~")).unwrap();
    let mut writer = fs::File::create(&file).unwrap();
    writer.write_all(PLAIN.as_bytes()).unwrap();
    fs::remove_file(node.path.join("web.yaml~")).unwrap();
    node.write("x.yaml", "x");
    assert_eq!(next(&mut updates).await[0], before);

    writer.write_all(b"    args: [a] # the same\n").unwrap();
    drop(writer);
    node.write("z.yaml", "z");
    let pods = next(&mut updates).await;
    assert_eq!((&pods[0], names(&pods)), (&before, vec!["web", "x", "z"]));
}

#[tokio::test]
async fn broken_file_keeps_its_pod_across_a_restart() {
    let node = Node::new();
    node.write("web.yaml", "web");
    let before = next(&mut node.watch()).await;
    let mut stored = fs::read_dir(node.settings.root_dir.manifest_copies()).unwrap().map(Result::unwrap);
    let copy = stored.find(|entry| entry.path().extension().unwrap() == "last-good").unwrap();
    assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    for broken in ["", "kind: [", &PLAIN[..PLAIN.len() - 13]] {
        fs::write(node.path.join("web.yaml"), broken).unwrap();
        assert_eq!(next(&mut node.watch()).await[0].uid(), before[0].uid());
    }
    fs::write(copy.path(), "damaged").unwrap();
    assert_eq!(next(&mut node.watch()).await, []);
}

#[tokio::test]
async fn unreadable_dir_is_not_an_empty_one() {
    let mut node = Node::new();
    node.write("web.yaml", "web");
    let real = std::mem::replace(&mut node.path, node.scratch.path().join("loop"));
    symlink(&node.path, &node.path).unwrap();
    assert_eq!(load_dir(node.settings.clone(), &node.source()).await.problems.len(), 1);
    let mut updates = node.watch();
    assert!(tokio::time::timeout(Duration::from_millis(100), updates.recv()).await.is_err());
    symlink(real, node.scratch.path().join("mended")).unwrap();
    fs::rename(node.scratch.path().join("mended"), &node.path).unwrap();
    assert_eq!(names(&next(&mut updates).await), ["web"]);
}

#[tokio::test]
async fn one_shot_skips_what_is_no_manifest_and_writes_nothing() {
    let node = Node::new();
    fs::create_dir(node.path.join("old")).unwrap();
    for (file, name) in [("web.yaml", "web"), ("web.yaml.bak", "web"), (".a", "a"), ("#b#", "b"), ("old/c", "c")] {
        node.write(file, name);
    }
    symlink("old", node.path.join("linked")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, node.path.join("fifo"), rustix::fs::Mode::RWXU).unwrap();
    fs::File::create(node.path.join("huge")).unwrap().set_len(1 << 30).unwrap();
    let Loaded { pods, problems } = load_dir(node.settings.clone(), &node.source()).await;
    let prefix = format!("{}/", node.path.display());
    assert_eq!(
        problems.iter().map(|problem| problem.to_string().replace(&prefix, "")).collect::<Vec<_>>(),
        [
            "fifo: is not a regular file",
            "huge: is too large: the limit is 4 MiB",
            "web.yaml.bak: is ignored: web.yaml comes first, with the name or UID of default/web-node1"
        ]
    );
    assert_eq!(names(&pods.unwrap()), ["web"]);
    assert!(!node.settings.root_dir.path().exists());
}

#[tokio::test]
async fn url_keeps_its_pods_through_errors() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://me:pw@{}/pods", listener.local_addr().unwrap());
    let (channel, mut updates) = mpsc::channel(8);
    let source = UrlSource { url, headers: vec![("X-Token".into(), "abc".into())], check_frequency: Duration::ZERO };
    tokio::spawn(watch_url(settings(), source, channel));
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
