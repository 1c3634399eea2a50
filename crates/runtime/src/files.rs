//! The files that go with sandboxes and containers: logs, their links, `/etc/hosts` and termination messages.
//!
//! All but the methods of [`Runtime`] block.

use std::{
    collections::BTreeSet,
    fs::{self, DirEntry, File, Permissions},
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, PermissionsExt, symlink},
    path::{Component, Path, PathBuf},
};

use keelet_host::{
    fs::{OrCannot, if_present},
    layout::{NAME_MAX, pod_of_log_dir},
};
use keelet_model::{
    ContainerId, ContainerSpec, Failure, Pod, PodUid, hash::fnv1a, items, launch::ContainerLaunch, text::truncate,
};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use crate::{
    Runtime, RuntimeSettings,
    config::{self, path_text, text},
    cri, keys,
};

const ETC_HOSTS: &str = "/etc/hosts";
const LONGEST_MESSAGE: u64 = 4096;
const LARGEST_ENV_FILE: u64 = 1 << 20;

impl Runtime {
    /// Removes the logs of a pod that has nothing left in the runtime, and the links to them.
    pub async fn remove_logs(&self, pod: &Pod) -> Result<(), Failure> {
        let (directory, uid) = (self.0.settings.log_dir(pod), pod.uid().clone());
        self.on_disk(pod.uid(), move |settings| {
            // As a rule the logs have gone with their containers, and the links too, so nothing needs searching for.
            if entries(&directory)?.iter().chain([&directory]).all(|each| fs::remove_dir(each).is_ok()) {
                return Ok(());
            }
            // By UID, since the name of a pod that was found on the node may not be known.
            for directory in entries(&settings.pod_logs_dir)? {
                if pod_of_log_dir(&directory).as_ref() == Some(&uid) {
                    remove(&directory)?;
                }
            }
            remove_orphaned_links(settings)
        })
        .await
    }

    /// Removes the links of containers that someone else has removed, once their pod's logs have gone.
    pub async fn sweep_log_links(&self) -> Result<(), Failure> {
        self.on_disk_for_node("the links to container logs", remove_orphaned_links).await
    }

    /// The pods that have a log directory.
    pub async fn log_dir_uids(&self) -> Result<BTreeSet<PodUid>, Failure> {
        self.on_disk_for_node("podLogsDir", |settings| {
            Ok(entries(&settings.pod_logs_dir)?.iter().filter_map(|path| pod_of_log_dir(path)).collect())
        })
        .await
    }
}

/// What must be on the disk before a container is created.
pub(crate) struct ContainerFiles {
    log_dir: PathBuf,
    hosts: Option<Hosts>,
    message: Option<PathBuf>,
}

struct Hosts {
    path: PathBuf,
    from_node: bool,
    own_lines: String,
}

impl ContainerFiles {
    pub(crate) fn plan(
        settings: &RuntimeSettings,
        pod: &Pod,
        container: &ContainerSpec,
        launch: &ContainerLaunch,
    ) -> Self {
        let brings_hosts = items(&container.volume_mounts).iter().any(|mount| mount.mount_path == ETC_HOSTS);
        let hosts = (!brings_hosts && (pod.host_network() || !launch.pod_ips.is_empty())).then(|| Hosts {
            path: settings.root_dir.pod_hosts_file(pod.uid()),
            from_node: pod.host_network(),
            own_lines: config::hosts(settings, pod, &launch.pod_ips),
        });
        // A retry gets the same name, so that failed creations do not pile up files.
        let name = format!("{:08x}", fnv1a(format!("{}/{}", launch.sandbox, launch.attempt).as_bytes()));
        let wants_message = !text(&container.termination_message_path).is_empty();
        let message =
            wants_message.then(|| settings.root_dir.pod_containers(pod.uid()).join(&container.name).join(name));
        Self { log_dir: settings.log_dir(pod).join(&container.name), hosts, message }
    }

    pub(crate) fn mounts(&self, settings: &RuntimeSettings, container: &ContainerSpec) -> Vec<cri::Mount> {
        let hosts = self.hosts.as_ref().map(|hosts| (ETC_HOSTS, &hosts.path));
        let message = self.message.as_ref().map(|path| (text(&container.termination_message_path), path));
        let mount = |(inside, outside): (&str, &PathBuf)| cri::Mount {
            container_path: inside.to_owned(),
            host_path: path_text(outside),
            selinux_relabel: settings.selinux_enabled,
            ..Default::default()
        };
        hosts.into_iter().chain(message).map(mount).collect()
    }

    pub(crate) fn make(&self) -> Result<(), Failure> {
        make_dir(&self.log_dir, 0o755)?;
        if let Some(path) = &self.message {
            open_for_mounting(path, 0o666)?;
        }
        let Some(Hosts { path, from_node, own_lines }) = &self.hosts else { return Ok(()) };
        let content = if *from_node {
            format!("# Kubernetes-managed hosts file (host network).\n{}{own_lines}", read_text(ETC_HOSTS.as_ref())?)
        } else {
            format!("# Kubernetes-managed hosts file.\n{own_lines}")
        };
        // In place and never empty: the pod's running containers have this very file mounted.
        let file = open_for_mounting(path, 0o644)?;
        let written = file.write_all_at(content.as_bytes(), 0).and_then(|()| file.set_len(content.len() as u64));
        written.or_cannot("write", path)
    }
}

/// The container's own last words. Empty if it left none.
pub(crate) fn termination_message(status: &cri::ContainerStatus) -> String {
    let from_file = message_file(status).map_or(Ok(String::new()), |path| match read_end(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        outcome => outcome,
    });
    let message = from_file.unwrap_or_else(|error| format!("Error on reading termination log: {error}"));
    let falls_back = status.annotations.get(keys::MESSAGE_POLICY).is_some_and(|it| it == "FallbackToLogsOnError");
    if !message.is_empty() || !falls_back || status.exit_code == 0 || status.reason == "ContainerCannotRun" {
        return message;
    }
    match keelet_logs::tail_for_message(status.log_path.as_ref()) {
        Ok(tail) => tail,
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => format!("Error on reading termination message from logs: {error}"),
    }
}

/// Removes a container's files. The paths come from the runtime, so only those in keelet's own directories are touched.
pub(crate) fn remove_container_files(
    settings: &RuntimeSettings,
    pod: &PodUid,
    id: &ContainerId,
    status: &cri::ContainerStatus,
) -> Result<(), Failure> {
    let within = |path: &Path, directory: &Path| {
        path.starts_with(directory) && !path.components().any(|part| part == Component::ParentDir)
    };
    let label = |key: &str| status.labels.get(key).map_or("", String::as_str);
    let link = log_link(settings, label(keys::POD_NAME), label(keys::POD_NAMESPACE), label(keys::CONTAINER_NAME), id);
    if link.parent() == Some(&settings.container_logs_dir) {
        remove(&link)?;
    }
    let log = Path::new(&status.log_path);
    if let Some(directory) = log.parent().filter(|directory| within(directory, &settings.pod_logs_dir)) {
        let rotated = format!("{}.", file_name(log));
        let its_own = |path: &&PathBuf| *path == log || file_name(path).starts_with(&rotated);
        entries(directory)?.iter().filter(its_own).try_for_each(|path| remove(path))?;
    }
    match message_file(status) {
        Some(message) if within(message, &settings.root_dir.pod_containers(pod)) => remove(message),
        _ => Ok(()),
    }
}

/// A link also dangles while its log is rotated, so what counts is the log's directory.
fn remove_orphaned_links(settings: &RuntimeSettings) -> Result<(), Failure> {
    let orphaned = |log: PathBuf| log.is_absolute() && log.parent().is_some_and(|directory| !directory.exists());
    let links = entries(&settings.container_logs_dir)?;
    links.iter().filter(|link| fs::read_link(link).is_ok_and(orphaned)).try_for_each(|link| remove(link))
}

pub(crate) fn log_link(
    settings: &RuntimeSettings,
    pod: &str,
    namespace: &str,
    container: &str,
    id: &ContainerId,
) -> PathBuf {
    let stem = format!("{pod}_{namespace}_{container}-{id}");
    settings.container_logs_dir.join(format!("{}.log", truncate(&stem, NAME_MAX - ".log".len())))
}

pub(crate) fn make_link(target: &Path, link: &Path) -> Result<(), Failure> {
    if symlink(target, link).is_ok() {
        return Ok(());
    }
    if let Some(directory) = link.parent() {
        make_dir(directory, 0o755)?;
    }
    remove(link)?;
    symlink(target, link).or_cannot("link", link)
}

pub(crate) fn make_dir(path: &Path, mode: u32) -> Result<(), Failure> {
    keelet_host::fs::make_dirs(path, mode).map_err(Failure::failed)
}

/// Empty if pods are to get nothing of the node's resolver.
pub(crate) fn read_resolv_conf(settings: &RuntimeSettings) -> Result<String, Failure> {
    settings.resolv_conf.as_deref().map_or(Ok(String::new()), read_text)
}

/// A file that the pod has written, or `None` if there is none. Links in `path` resolve as if `volume` were the root.
pub(crate) fn read_env_file(volume: &Path, path: &str) -> Result<Option<Vec<u8>>, Failure> {
    let read = || {
        // Without NONBLOCK, opening a FIFO would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let file = File::from(rustix::fs::openat2(File::open(volume)?, path, flags, Mode::empty(), confined)?);
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > LARGEST_ENV_FILE {
            return Err(io::Error::other("it is not a regular file of at most 1 MiB"));
        }
        let mut content = Vec::new();
        file.take(LARGEST_ENV_FILE).read_to_end(&mut content)?;
        Ok(content)
    };
    if_present(read()).map_err(|error| Failure::failed(format_args!("cannot read env file {path:?}: {error}")))
}

fn read_text(path: &Path) -> Result<String, Failure> {
    Ok(String::from_utf8_lossy(&fs::read(path).or_cannot("read", path)?).trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn remove(path: &Path) -> Result<(), Failure> {
    keelet_host::fs::remove_tree(path).map_err(Failure::failed)
}

/// A directory that is absent is empty.
pub(crate) fn entries(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    Ok(keelet_host::fs::entries(directory).map_err(Failure::failed)?.iter().map(DirEntry::path).collect())
}

fn open_for_mounting(path: &Path, mode: u32) -> Result<File, Failure> {
    if let Some(directory) = path.parent() {
        make_dir(directory, 0o750)?;
    }
    let file = File::options().write(true).create(true).truncate(false).open(path).or_cannot("create", path)?;
    file.set_permissions(Permissions::from_mode(mode)).or_cannot("set the mode of", path)?;
    Ok(file)
}

/// The last mount at that path is keelet's own, and hides any volume that the pod put there.
fn message_file(status: &cri::ContainerStatus) -> Option<&Path> {
    let inside = status.annotations.get(keys::MESSAGE_PATH)?;
    status.mounts.iter().rfind(|mount| mount.container_path == *inside).map(|mount| mount.host_path.as_ref())
}

fn read_end(path: &Path) -> io::Result<String> {
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_file() || metadata.len() == 0 {
        return Ok(String::new());
    }
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(metadata.len().saturating_sub(LONGEST_MESSAGE)))?;
    file.take(LONGEST_MESSAGE).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub(crate) fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_env_file_is_a_small_regular_file_inside_its_volume() {
        let node = tempfile::tempdir().unwrap();
        let volume = node.path().join("volume");
        fs::create_dir(&volume).unwrap();
        fs::write(node.path().join("outside"), "the node's").unwrap();
        fs::write(volume.join("inside"), "the pod's").unwrap();
        File::create(volume.join("huge")).unwrap().set_len(LARGEST_ENV_FILE + 1).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, volume.join("fifo"), Mode::RWXU).unwrap();
        for (link, target) in
            [("up", "../outside".into()), ("absolute", node.path().join("outside")), ("own", "/inside".into())]
        {
            symlink::<PathBuf, _>(target, volume.join(link)).unwrap();
        }
        assert_eq!(read_env_file(&volume, "own"), Ok(Some(b"the pod's".to_vec())));
        for path in ["up", "absolute", "absent"] {
            assert_eq!(read_env_file(&volume, path), Ok(None), "{path}");
        }
        for path in ["huge", "fifo", "."] {
            assert!(read_env_file(&volume, path).unwrap_err().message.contains("not a regular file"), "{path}");
        }
    }
}
