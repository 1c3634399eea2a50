//! The cgroups of the node, its QoS classes and its pods: under either driver, on cgroup v1 or v2.

mod alarm;
mod held;
mod kill;
mod limits;
mod manager;
mod name;
mod reclaim;
mod signal;
mod systemd;
#[cfg(test)]
mod tests;
mod tree;
mod usage;

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc};

use keelet_model::{
    ContainerId, Failure, PodUid,
    resources::{CgroupLimits, QosClass},
};

pub use self::{
    alarm::{MemoryAlarm, MemoryScope},
    held::HeldClasses,
    manager::{CgroupManager, NodeLimits},
    usage::{Cgroup, Cpu, CpuSettings, DeviceIo, Memory, MemoryDetails, Pressure, Resource, Stall, Swap, Throttling},
};
use self::{limits::Absent, name::Name, systemd::Systemd, tree::Tree};
use crate::kernel;

const CLASSES: [QosClass; 3] = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];

/// Where runtimes put containers when they are given no parent.
const RUNTIME_PARENTS: [&str; 5] = ["/k8s.io", "/system.slice", "/crio", "/docker", "/machine.slice"];

/// `cgroupDriver`: whether cgroups are made directly, or as systemd's slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
}

impl CgroupDriver {
    /// For the settings that say only whether the driver is systemd.
    pub fn from_systemd(is_systemd: bool) -> Self {
        if is_systemd { Self::Systemd } else { Self::Cgroupfs }
    }
}

/// Where the cgroups are.
#[derive(Clone, Debug)]
pub struct CgroupSettings {
    /// The directory that holds `sys`, `proc` and `run`: `/`, outside tests.
    pub host_root: PathBuf,
    /// `cgroupRoot`
    pub cgroup_root: String,
    /// `cgroupsPerQOS`. Without it, there is no cgroup for a pod or a class.
    pub per_qos: bool,
    /// The part of the machine's memory that never counts as available: its huge pages, or nothing.
    pub unavailable_bytes: u64,
}

/// A handle that is cheap to clone. Every change can be repeated, or dropped half-way and repeated.
#[derive(Clone)]
pub struct Cgroups(Arc<Inner>);

struct Inner {
    tree: Arc<Tree>,
    driver: CgroupDriver,
    systemd: Option<Systemd>,
    /// `None` without `cgroupsPerQOS`.
    kubepods: Option<Name>,
    unavailable_bytes: u64,
}

impl Cgroups {
    /// Finds the mounted hierarchies. It changes nothing, and does not connect to systemd yet.
    pub fn new(settings: &CgroupSettings, driver: CgroupDriver) -> Result<Self, Failure> {
        let tree = Tree::find(&settings.host_root).map_err(Failure::failed)?;
        let root = Name::parse(&settings.cgroup_root, driver).map_err(|failure| failure.context("cgroupRoot"))?;
        Ok(Self(Arc::new(Inner {
            systemd: (driver == CgroupDriver::Systemd).then(|| Systemd::new(&settings.host_root, tree.is_v2())),
            tree: Arc::new(tree),
            driver,
            unavailable_bytes: settings.unavailable_bytes,
            kubepods: settings.per_qos.then(|| root.child("kubepods")),
        })))
    }

    /// Whether the host has the unified hierarchy.
    pub fn is_v2(&self) -> bool {
        self.0.tree.is_v2()
    }

    /// [`CgroupSettings::unavailable_bytes`]
    pub fn unavailable_bytes(&self) -> u64 {
        self.0.unavailable_bytes
    }

    /// Whether the kernel can limit a cgroup's swap. The root does not show that, so keelet's own is looked at.
    pub fn accounts_for_swap(&self) -> bool {
        let cgroup = self.own().unwrap_or_else(|| self.at("/"));
        cgroup.memory().is_some_and(|memory| cgroup.swap(&memory).is_some())
    }

    /// Makes `kubepods` with these limits, and the cgroups of the QoS classes. A class that exists keeps its limits.
    pub async fn ensure_node(&self, limits: &CgroupLimits) -> Result<(), Failure> {
        self.ensure(self.0.kubepods.clone(), limits).await?;
        for class in [QosClass::Burstable, QosClass::BestEffort] {
            if self.class(class).is_some_and(|cgroup| !cgroup.exists()) {
                self.set_qos(class, &CgroupLimits { cpu_shares: 2, ..CgroupLimits::default() }).await?;
            }
        }
        Ok(())
    }

    /// Guaranteed pods sit directly in `kubepods`, so for that class what `limits` leaves out stays as it is.
    pub async fn set_qos(&self, class: QosClass, limits: &CgroupLimits) -> Result<(), Failure> {
        match self.class_name(class) {
            Some(kubepods) if class == QosClass::Guaranteed => self.amend(kubepods.path(self.0.driver), limits).await,
            name => self.ensure(name, limits).await,
        }
    }

    /// Limits `kubeReservedCgroup` or `systemReservedCgroup`, which must exist. What `limits` leaves out, zero shares
    /// included, stays as it is.
    pub async fn limit_reserved(&self, cgroup: &str, limits: &CgroupLimits) -> Result<(), Failure> {
        let path = name::reserved_path(cgroup, self.0.driver)?;
        if !self.at(&path).exists() {
            return Err(Failure::failed(format!("the reserved cgroup {path:?} does not exist")));
        }
        self.amend(path, limits).await
    }

    async fn amend(&self, path: String, limits: &CgroupLimits) -> Result<(), Failure> {
        if let Some(systemd) = &self.0.systemd {
            systemd.set_limits(name::last(&path), limits, Absent::Keep).await?;
        }
        let limits = limits.clone();
        self.blocking(move |tree| limits::write(tree, &path, &limits, Absent::Keep)).await
    }

    /// Makes the pod's cgroup, or moves it to these limits. If the new memory limit is lower than what the pod is
    /// using, nothing is changed, since the kernel would kill the pod to meet it.
    pub async fn ensure_pod(&self, uid: &PodUid, class: QosClass, limits: &CgroupLimits) -> Result<(), Failure> {
        if let Some(wanted) = limits.memory_bytes
            && let Some(cgroup) = self.pod(uid, class)
            && let Some(now) = cgroup.memory()
            && cgroup.memory_limit().is_none_or(|limit| wanted < limit)
            && wanted < now.working_set_bytes
        {
            let usage = now.working_set_bytes;
            let message = format!("attempting to set pod memory limit ({wanted}) below current usage ({usage})");
            return Err(Failure::failed(message));
        }
        self.ensure(self.pod_name(uid, class), limits).await
    }

    /// The sandbox's `cgroup_parent`. It is empty without `cgroupsPerQOS`, which leaves the choice to the runtime.
    pub fn pod_parent(&self, uid: &PodUid, class: QosClass) -> String {
        self.pod_name(uid, class).map(|name| name.path(self.0.driver)).unwrap_or_default()
    }

    /// Kills whatever is left in the pod's cgroup, and removes it with all that systemd has of it. Unless it is in the
    /// class where it is `expected`, every class is searched.
    pub async fn remove_pod(&self, uid: &PodUid, expected: QosClass) -> Result<(), Failure> {
        let is_there = self.pod(uid, expected).is_some_and(|cgroup| cgroup.exists());
        let classes = CLASSES.into_iter().filter(|class| !is_there || *class == expected);
        let paths: Arc<[String]> =
            classes.filter_map(|class| Some(self.pod_name(uid, class)?.path(self.0.driver))).collect();
        if let Some(systemd) = &self.0.systemd
            && !paths.is_empty()
        {
            // systemd would ask a straggler to leave, and wait 90 s for it.
            let doomed = paths.clone();
            self.blocking(move |tree| doomed.iter().try_for_each(|path| kill::empty(tree, path))).await?;
            let names: Vec<_> = paths.iter().map(|path| name::last(path)).collect();
            let slices =
                if is_there { names.into_iter().map(str::to_owned).collect() } else { systemd.units(&names).await? };
            for slice in slices {
                systemd.remove_slice(&slice).await?;
            }
        }
        let driver = self.0.driver;
        self.blocking(move |tree| {
            paths.iter().try_for_each(|path| {
                kill::remove(tree, path)?;
                match driver {
                    CgroupDriver::Systemd => systemd::remove_settings(tree.host_root(), name::last(path)),
                    CgroupDriver::Cgroupfs => Ok(()),
                }
            })
        })
        .await
    }

    /// The pods that have a cgroup in any hierarchy, or a slice that systemd still knows.
    pub async fn pod_uids(&self) -> Result<BTreeSet<PodUid>, Failure> {
        let driver = self.0.driver;
        let classes: Vec<_> = CLASSES.iter().filter_map(|class| self.class_name(*class)).collect();
        let parents: Vec<_> = classes.iter().map(|class| class.path(driver)).collect();
        let mut names = self.blocking(move |tree| tree.children(&parents)).await?;
        if let Some(systemd) = &self.0.systemd
            && !classes.is_empty()
        {
            let patterns: Vec<_> = classes.iter().map(Name::pod_slice_pattern).collect();
            names.extend(systemd.units(&patterns.iter().map(String::as_str).collect::<Vec<_>>()).await?);
        }
        Ok(names.iter().filter_map(|name| classes.iter().find_map(|class| class.pod_uid(name, driver))).collect())
    }

    /// The cgroup at a path such as `/` or `/system.slice`, to read from.
    pub fn at(&self, path: &str) -> Cgroup {
        Cgroup::new(self.0.tree.clone(), format!("/{}", path.trim_matches('/')))
    }

    /// The cgroup that this process is in, unless that lies outside its cgroup namespace.
    pub fn own(&self) -> Option<Cgroup> {
        let listing = kernel::read(self.0.tree.host_root().join("proc/self/cgroup"))?;
        let wanted = if self.is_v2() { "" } else { "memory" };
        listing.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let ours = controllers.split(',').any(|controller| controller == wanted);
            (ours && !path.starts_with("/..")).then(|| self.at(path))
        })
    }

    /// `kubepods`
    pub fn all_pods(&self) -> Option<Cgroup> {
        self.class(QosClass::Guaranteed)
    }

    /// The cgroup of a QoS class, whether or not it exists. `None` without `cgroupsPerQOS`.
    pub fn class(&self, class: QosClass) -> Option<Cgroup> {
        self.class_name(class).map(|name| self.at(&name.path(self.0.driver)))
    }

    /// The cgroup of a pod, whether or not it exists. `None` without `cgroupsPerQOS`.
    pub fn pod(&self, uid: &PodUid, class: QosClass) -> Option<Cgroup> {
        self.pod_name(uid, class).map(|name| self.at(&name.path(self.0.driver)))
    }

    /// The cgroup of a running container in the cgroup that [`Self::pod`] gave, whichever runtime named it.
    pub fn container(&self, pod: Option<&Cgroup>, id: &ContainerId) -> Option<Cgroup> {
        self.runtime_child(pod, id.as_str())
    }

    /// As [`Self::container`]. Some runtimes keep no process, and so no cgroup, for a sandbox.
    pub fn sandbox(&self, pod: Option<&Cgroup>, id: &keelet_model::SandboxId) -> Option<Cgroup> {
        self.runtime_child(pod, id.as_str())
    }

    fn runtime_child(&self, pod: Option<&Cgroup>, id: &str) -> Option<Cgroup> {
        if id.is_empty() || id.contains(['/', '.']) {
            return None;
        }
        let (prefixes, suffix): (&[&str], _) = match self.0.driver {
            CgroupDriver::Cgroupfs => (&["", "crio-"], ""),
            CgroupDriver::Systemd => (&["cri-containerd-", "crio-", "docker-"], ".scope"),
        };
        let under = |parent: &Cgroup| {
            prefixes.iter().map(|prefix| parent.child(&[prefix, id, suffix].concat())).find(Cgroup::exists)
        };
        match pod {
            Some(pod) => under(pod),
            None => RUNTIME_PARENTS.into_iter().find_map(|parent| under(&self.at(parent))),
        }
    }

    fn class_name(&self, class: QosClass) -> Option<Name> {
        let kubepods = self.0.kubepods.as_ref()?;
        Some(match class {
            QosClass::Guaranteed => kubepods.clone(),
            QosClass::Burstable => kubepods.child("burstable"),
            QosClass::BestEffort => kubepods.child("besteffort"),
        })
    }

    fn pod_name(&self, uid: &PodUid, class: QosClass) -> Option<Name> {
        Some(self.class_name(class)?.child(&format!("pod{uid}")))
    }

    /// systemd is told the limits, so that a reload keeps them. The files are written as well, because systemd rounds
    /// quotas, knows no huge pages, and reports no refusal by the kernel.
    async fn ensure(&self, name: Option<Name>, limits: &CgroupLimits) -> Result<(), Failure> {
        let Some(name) = name else { return Ok(()) };
        let path = name.path(self.0.driver);
        let existed = self.at(&path).exists();
        if let Some(systemd) = &self.0.systemd {
            systemd.ensure_slice(name::last(&path), limits, existed).await?;
        }
        let limits = limits.clone();
        self.blocking(move |tree| {
            tree.create(&path)?;
            if existed {
                kill::thaw(tree, &path);
            }
            limits::write(tree, &path, &limits, if existed { Absent::Lift } else { Absent::Keep })
        })
        .await
    }

    /// Changes to cgroups queue for a lock that the whole machine shares.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Tree) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let tree = self.0.tree.clone();
        crate::blocking_io(move || work(&tree)).await
    }
}
