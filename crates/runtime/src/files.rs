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

use keelet_host::fs::OrCannot;
use keelet_model::{
    ContainerId, Failure, Pod, PodUid, api, hash::fnv1a, items, launch::ContainerLaunch, text::truncate,
};

use crate::{
    Runtime, RuntimeSettings, Shared,
    config::{self, path_text, text},
    cri, keys, userns,
};

const ETC_HOSTS: &str = "/etc/hosts";
const LONGEST_MESSAGE: u64 = 4096;
const LONGEST_FILE_NAME: usize = 255;

impl Runtime {
    /// Removes what is kept for a pod that has nothing left in the runtime: logs, their links, and its id range.
    pub async fn release_pod(&self, uid: &PodUid) -> Result<(), Failure> {
        let uid = uid.clone();
        self.blocking(move |shared| {
            let settings = &shared.settings;
            let directories = entries(&settings.pod_logs_dir)?;
            directories.iter().filter(|path| log_dir_uid(path).as_ref() == Some(&uid)).try_for_each(|it| remove(it))?;
            remove_orphaned_links(settings)?;
            userns::release(settings, &uid)
        })
        .await
    }

    /// As [`Self::release_pod`], but without a search through every pod's logs if the pod's have gone with its
    /// containers, as their links then have.
    pub async fn release_named_pod(&self, pod: &Pod) -> Result<(), Failure> {
        let (directory, uid) = (self.0.settings.log_dir(pod), pod.uid().clone());
        let release_if_empty = move |shared: &Shared| {
            let removed = entries(&directory)?.iter().chain([&directory]).all(|each| fs::remove_dir(each).is_ok());
            removed.then(|| userns::release(&shared.settings, &uid)).transpose()
        };
        match self.blocking(release_if_empty).await? {
            Some(()) => Ok(()),
            None => self.release_pod(pod.uid()).await,
        }
    }

    /// Removes the links of containers that someone else has removed, once their pod's logs have gone.
    pub async fn sweep_log_links(&self) -> Result<(), Failure> {
        self.blocking(|shared| remove_orphaned_links(&shared.settings)).await
    }

    /// The pods that have a log directory.
    pub async fn log_dir_uids(&self) -> Result<BTreeSet<PodUid>, Failure> {
        self.blocking(|shared| {
            Ok(entries(&shared.settings.pod_logs_dir)?.iter().filter_map(|path| log_dir_uid(path)).collect())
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
        container: &api::Container,
        launch: &ContainerLaunch,
    ) -> Self {
        let pod_dir = settings.pod_dir(pod.uid());
        let brings_hosts = items(&container.volume_mounts).iter().any(|mount| mount.mount_path == ETC_HOSTS);
        let hosts = (!brings_hosts && (pod.host_network() || !launch.pod_ips.is_empty())).then(|| Hosts {
            path: pod_dir.join("etc-hosts"),
            from_node: pod.host_network(),
            own_lines: config::hosts(settings, pod, &launch.pod_ips),
        });
        // A retry gets the same name, so that failed creations do not pile up files.
        let name = format!("{:08x}", fnv1a(format!("{}/{}", launch.sandbox, launch.attempt).as_bytes()));
        let wants_message = !text(&container.termination_message_path).is_empty();
        let message = wants_message.then(|| pod_dir.join("containers").join(&container.name).join(name));
        Self { log_dir: settings.log_dir(pod).join(&container.name), hosts, message }
    }

    pub(crate) fn mounts(&self, settings: &RuntimeSettings, container: &api::Container) -> Vec<cri::Mount> {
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
pub(crate) fn remove_traces(
    settings: &RuntimeSettings,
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
    let is_message = |path: &&Path| {
        let below_pods = path.strip_prefix(settings.pods_dir()).ok().and_then(|rest| rest.iter().nth(1));
        within(path, &settings.pods_dir()) && below_pods.is_some_and(|directory| directory == "containers")
    };
    message_file(status).filter(is_message).map_or(Ok(()), remove)
}

/// A link also dangles while its log is rotated, so it is judged by the log's directory.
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
    settings.container_logs_dir.join(format!("{}.log", truncate(&stem, LONGEST_FILE_NAME - ".log".len())))
}

pub(crate) fn make_link(target: &Path, link: &Path) -> Result<(), Failure> {
    link.parent().map(|directory| make_dir(directory, 0o755)).transpose()?;
    remove(link)?;
    symlink(target, link).or_cannot("link", link)
}

pub(crate) fn make_dir(path: &Path, mode: u32) -> Result<(), Failure> {
    keelet_host::fs::make_dirs(path, mode).map_err(Failure::failed)
}

pub(crate) fn read_text(path: &Path) -> Result<String, Failure> {
    Ok(String::from_utf8_lossy(&fs::read(path).or_cannot("read", path)?).into_owned())
}

pub(crate) fn remove(path: &Path) -> Result<(), Failure> {
    keelet_host::fs::remove_tree(path).map_err(Failure::failed)
}

/// A directory that is absent is empty.
pub(crate) fn entries(directory: &Path) -> Result<Vec<PathBuf>, Failure> {
    Ok(keelet_host::fs::entries(directory).map_err(Failure::failed)?.iter().map(DirEntry::path).collect())
}

fn open_for_mounting(path: &Path, mode: u32) -> Result<File, Failure> {
    path.parent().map(|directory| make_dir(directory, 0o750)).transpose()?;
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

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// From `<namespace>_<name>_<uid>`. Only the UID can have underscores of its own.
fn log_dir_uid(directory: &Path) -> Option<PodUid> {
    PodUid::new(file_name(directory).splitn(3, '_').nth(2)?).ok()
}
