//! What pods and containers that are gone have left on the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use keelet_config::Config;
use keelet_host::{cgroup::Cgroups, layout::RootDir, mount::MountTable};
use keelet_model::{Failure, PodUid, Source, resources::QosClass};
use keelet_volumes::Volumes;

use super::{Check, Report, node::Found, pods::is_running, read, sources::Wanted, with_timeout};
use crate::units::count;

/// The runtimes' ids have this many hex digits.
const ID_LENGTH: usize = 64;

#[derive(Default)]
pub(super) struct Traces {
    /// The pods that have a cgroup or a slice. `None` if pods get none, or they cannot be listed.
    pub(super) cgroups: Option<BTreeSet<PodUid>>,
    /// The names of the scopes and cgroups inside those of pods.
    pub(super) scopes: BTreeSet<String>,
    pub(super) directories: BTreeMap<PodUid, PathBuf>,
    pub(super) mounts: BTreeMap<PodUid, Vec<PathBuf>>,
}

impl Traces {
    pub(super) async fn read(
        root: &Path,
        config: &Config,
        volumes: &Volumes,
        cgroups: Option<&Cgroups>,
        report: &mut Report,
    ) -> Self {
        let mut traces = Self::default();
        if config.cgroups.per_qos
            && let Some(cgroups) = cgroups
        {
            let listed = with_timeout(cgroups.pod_uids()).await;
            traces.cgroups = report
                .require(Check::Cgroups, listed.map_err(|failure| failure.context("cannot list the pods' cgroups")));
            traces.scopes = traces.cgroups.iter().flatten().flat_map(|uid| children(root, cgroups, uid)).collect();
            traces.scopes.extend(transient_scopes(root));
        }
        match with_timeout(volumes.pod_uids()).await {
            Ok(uids) => traces.directories.extend(uids.into_iter().map(|uid| (uid.clone(), volumes.pod_dir(&uid)))),
            Err(failure) => report.warn(Check::Leaks, failure.context("pod directories were not checked")),
        }
        let pods = RootDir::new(&config.root_dir).pods();
        let pods = read("the pods' directory", move || pods.canonicalize().map_err(Failure::failed)).await;
        match (MountTable::read(), pods) {
            (Ok(table), Ok(pods)) => traces.mounts = mounts_by_pod(&table, &pods),
            (Ok(_), Err(_)) => {}
            (Err(error), _) => report.warn(Check::Leaks, Failure::failed(error).context("mounts were not checked")),
        }
        traces
    }
}

fn names(directory: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

fn children(root: &Path, cgroups: &Cgroups, uid: &PodUid) -> Vec<String> {
    let hierarchy = root.join(if cgroups.is_v2() { "sys/fs/cgroup" } else { "sys/fs/cgroup/memory" });
    let classes = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];
    let places = classes.into_iter().filter_map(|class| cgroups.pod(uid, class));
    places.flat_map(|cgroup| names(&hierarchy.join(cgroup.path().trim_start_matches('/')))).collect()
}

/// systemd keeps a file for each scope that it knows, even one whose cgroup is gone.
pub(super) fn transient_scopes(root: &Path) -> Vec<String> {
    let directory = root.join("run/systemd/transient");
    let is_in_a_pod = |unit: String| unit.lines().any(|line| line.starts_with("Slice=") && line.contains("kubepods"));
    names(&directory)
        .filter(|name| name.ends_with(".scope") && fs::read_to_string(directory.join(name)).is_ok_and(is_in_a_pod))
        .collect()
}

pub(super) fn mounts_by_pod(table: &MountTable, pods: &Path) -> BTreeMap<PodUid, Vec<PathBuf>> {
    let mut mounts = BTreeMap::<_, Vec<_>>::new();
    for mount in table.beneath(pods) {
        let directory = mount.point.strip_prefix(pods).ok().and_then(|rest| rest.iter().next()?.to_str());
        if let Some(uid) = directory.and_then(|name| PodUid::new(name).ok()) {
            mounts.entry(uid).or_default().push(mount.point.clone());
        }
    }
    mounts
}

/// If no running pod has a cgroup where keelet looks, the kubelet has another driver or root.
pub(super) fn misplaced_cgroups(traces: &Traces, found: &Found, report: &mut Report) {
    let Some(cgroups) = &traces.cgroups else { return };
    let running = Vec::from_iter(found.iter().filter(|(_, seen)| is_running(seen)).map(|(uid, _)| uid));
    if !running.is_empty() && !running.iter().any(|uid| cgroups.contains(uid)) {
        let advice = "compare cgroupDriver and cgroupRoot with those that the pods were started with";
        report.block(Check::Cgroups, format_args!("no running pod has a cgroup where keelet would look: {advice}"));
    }
}

pub(super) fn check(traces: &Traces, wanted: &Wanted, found: &Found, report: &mut Report) {
    let traced = traces.cgroups.iter().flatten().chain(traces.directories.keys()).chain(traces.mounts.keys());
    for uid in BTreeSet::from_iter(traced.chain(found.keys())) {
        let seen = found.get(uid);
        let owner = seen.and_then(|seen| seen.owner.as_ref());
        let subject = owner.map_or_else(|| format!("pod {uid}"), |(name, _)| format!("pod {name} ({uid})"));
        let is_gone = match owner {
            _ if wanted.has(uid) => false,
            // A static pod that still runs is reported as a restart.
            Some((_, source)) => {
                wanted.synced.contains(source) && (*source == Source::Api || !seen.is_some_and(is_running))
            }
            None => wanted.is_complete(),
        };
        let ready = seen.map_or(0, |seen| seen.sandboxes.iter().filter(|sandbox| sandbox.ready).count());
        if is_gone {
            report.warn(
                Check::Leaks,
                format_args!("{subject} is gone, and left {}", remains(uid, traces, found).join("; ")),
            );
        } else if ready > 1 {
            report.warn(Check::Leaks, format_args!("{subject} has {ready} running sandboxes"));
        }
    }
    let sandboxes = found.values().flat_map(|seen| &seen.sandboxes).map(|sandbox| sandbox.id.as_str());
    let ids: BTreeSet<_> =
        sandboxes.chain(found.values().flat_map(|seen| &seen.instances).map(|instance| instance.id.as_str())).collect();
    for scope in traces.scopes.iter().filter(|scope| container_id(scope).is_some_and(|id| !ids.contains(id))) {
        report.warn(Check::Leaks, format_args!("cgroup {scope} belongs to no container that the runtime knows"));
    }
    let caveat = wanted.caveat();
    report
        .pass_if_silent(Check::Leaks, format_args!("no leaked sandbox, slice, scope, mount or pod directory{caveat}"));
}

fn remains(uid: &PodUid, traces: &Traces, found: &Found) -> Vec<String> {
    let mut remains = Vec::new();
    if let Some(seen) = found.get(uid) {
        let held = [(seen.sandboxes.len(), "sandbox"), (seen.instances.len(), "container")];
        remains.extend(held.into_iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(number, noun)));
    }
    if traces.cgroups.as_ref().is_some_and(|cgroups| cgroups.contains(uid)) {
        remains.push("its cgroup or slice".into());
    }
    remains.extend(traces.mounts.get(uid).into_iter().flatten().map(|point| format!("the mount {}", point.display())));
    remains.extend(traces.directories.get(uid).map(|directory| format!("the directory {}", directory.display())));
    remains
}

/// From a name such as `cri-containerd-<id>.scope`, `crio-conmon-<id>` or `<id>`.
fn container_id(name: &str) -> Option<&str> {
    let id = name.trim_end_matches(".scope").rsplit('-').next()?;
    (id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}
