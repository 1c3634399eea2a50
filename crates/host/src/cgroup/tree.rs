//! The mounted hierarchies, and the directories that a cgroup has in them.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use crate::{fs::failed, kernel};

/// The v2 controllers that pods are limited or measured by.
const CONTROLLERS: [&str; 6] = ["cpu", "cpuset", "memory", "pids", "io", "hugetlb"];

pub(super) struct Tree {
    host_root: PathBuf,
    mount: PathBuf,
    /// On v1, the directories under `mount`: `memory`, `cpu,cpuacct`, `systemd`, `unified`… On v2, one empty name.
    hierarchies: Vec<String>,
    /// On v1, each controller with its place among the hierarchies.
    controllers: Vec<(String, usize)>,
}

impl Tree {
    pub(super) fn find(host_root: &Path) -> io::Result<Self> {
        let mount = host_root.join("sys/fs/cgroup");
        let mut hierarchies = vec![String::new()];
        if !mount.join("cgroup.controllers").exists() {
            hierarchies = kernel::directories(&mount).map_err(|error| failed("list", &mount, error))?;
            hierarchies.retain(|name| mount.join(name).join("cgroup.procs").exists());
        }
        let places = hierarchies.iter().zip(0..);
        let controllers = places.flat_map(|(name, at)| name.split(',').map(move |it| (it.to_owned(), at))).collect();
        let tree = Self { host_root: host_root.to_owned(), mount, hierarchies, controllers };
        match ["cpu", "memory"].into_iter().find(|needed| tree.directory(needed, "/").is_none()) {
            Some(missing) => Err(failed("use", &tree.mount, io::Error::other(format!("no {missing} controller")))),
            None => Ok(tree),
        }
    }

    pub(super) fn host_root(&self) -> &Path {
        &self.host_root
    }

    pub(super) fn is_v2(&self) -> bool {
        self.hierarchies.first().is_some_and(String::is_empty)
    }

    /// The cgroup's directory in the hierarchy that has this controller.
    pub(super) fn directory(&self, controller: &str, path: &str) -> Option<PathBuf> {
        Some(self.inside(&self.hierarchies[self.hierarchy_of(controller)?], path))
    }

    pub(super) fn hierarchy_count(&self) -> usize {
        self.hierarchies.len()
    }

    /// Controllers with the same number share their directories.
    pub(super) fn hierarchy_of(&self, controller: &str) -> Option<usize> {
        if self.is_v2() {
            return Some(0);
        }
        self.controllers.iter().find(|(name, _)| name == controller).map(|(_, place)| *place)
    }

    /// One of the cgroup's files.
    pub(super) fn file(&self, path: &str, name: &str) -> Option<PathBuf> {
        let mut file = self.directory(controller_of(name), path)?;
        file.push(name);
        Some(file)
    }

    /// The cgroup's directory in every hierarchy, whether it exists or not.
    pub(super) fn directories(&self, path: &str) -> impl Iterator<Item = PathBuf> {
        self.hierarchies.iter().map(move |hierarchy| self.inside(hierarchy, path))
    }

    /// The names of the children that these cgroups have in any hierarchy.
    pub(super) fn children(&self, paths: &[String]) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for directory in paths.iter().flat_map(|path| self.directories(path)) {
            match kernel::directories(&directory) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                found => names.extend(found.map_err(|error| failed("list", &directory, error))?),
            }
        }
        Ok(names)
    }

    /// Makes the cgroup in every hierarchy, ready for processes.
    pub(super) fn create(&self, path: &str) -> io::Result<()> {
        for hierarchy in &self.hierarchies {
            let has = |controller| hierarchy.split(',').any(|each| each == controller);
            let made = if self.is_v2() {
                self.create_by_steps(path)
            } else {
                let directory = self.inside(hierarchy, path);
                let made = std::fs::create_dir_all(&directory).map_err(|error| failed("create", &directory, error));
                let settings = if has("cpuset") { &["cpuset.cpus", "cpuset.mems"][..] } else { &[] };
                made.and_then(|()| settings.iter().try_for_each(|name| inherit(&directory, name).map(drop)))
            };
            match made {
                // In a container, a hierarchy that pods can do without may be out of reach.
                Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem && !self.is_v2() && !has("memory") => {}
                made => made?,
            }
        }
        Ok(())
    }

    fn create_by_steps(&self, path: &str) -> io::Result<()> {
        let mut parent = self.mount.clone();
        for step in path.split('/').filter(|step| !step.is_empty()) {
            let directory = parent.join(step);
            hand_down_controllers(&parent);
            match std::fs::create_dir(&directory) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(failed("create", &directory, error));
                }
                _ => parent = directory,
            }
        }
        Ok(())
    }

    fn inside(&self, hierarchy: &str, path: &str) -> PathBuf {
        let mut directory = PathBuf::with_capacity(256);
        directory.extend([self.mount.as_path(), Path::new(hierarchy), Path::new(path.trim_start_matches('/'))]);
        directory
    }
}

/// A file's name starts with its controller's.
pub(super) fn controller_of(file: &str) -> &str {
    file.split_once('.').map_or(file, |(controller, _)| controller)
}

/// A controller that cannot be handed down matters only once a limit needs it, and writing that limit then fails.
fn hand_down_controllers(parent: &Path) {
    let control = parent.join("cgroup.subtree_control");
    let [offered, enabled] = [&parent.join("cgroup.controllers"), &control].map(kernel::read);
    let lists = |list: &Option<String>, name| list.iter().flat_map(|list| list.split_whitespace()).any(|it| it == name);
    for name in CONTROLLERS.into_iter().filter(|name| lists(&offered, *name) && !lists(&enabled, *name)) {
        if let Err(error) = kernel::write(&control, format_args!("+{name}")) {
            tracing::debug!(%error, "a cgroup controller is not available");
        }
    }
}

/// On v1 a new cpuset is empty, and takes no process. Fills the file `name` from above, and returns what it holds.
fn inherit(directory: &Path, name: &str) -> io::Result<Option<String>> {
    let file = directory.join(name);
    let own = kernel::read(&file);
    let Some(parent) = directory.parent().filter(|_| own.as_ref().is_some_and(|own| own.trim().is_empty())) else {
        return Ok(own);
    };
    let inherited = inherit(parent, name)?;
    if let Some(inherited) = &inherited {
        kernel::write(&file, inherited.trim())?;
    }
    Ok(inherited)
}
