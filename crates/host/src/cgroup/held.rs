//! Cgroups whose directories are held open for the length of one report.
//!
//! Most of the cost of reading a cgroup's file is the walk down its path, so each directory is opened once, from its
//! parent's. A cgroup that is held does not see one that is made anew under its name, so it is not for keeping.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, OnceLock},
};

use keelet_model::{PodUid, resources::QosClass};
use rustix::fs::{Mode, OFlags};

use super::{CLASSES, Cgroup, Cgroups, tree::Tree};

/// The cgroups of the QoS classes. Those of their pods, and so of the containers, are held open too.
pub struct HeldClasses {
    cgroups: Cgroups,
    classes: [Option<Cgroup>; CLASSES.len()],
}

/// One cgroup's directory in each hierarchy, from its first use.
pub(super) struct Directories {
    parent: Option<Arc<Self>>,
    /// From the parent, or else from the root of the hierarchy.
    path: String,
    opened: Box<[OnceLock<Option<OwnedFd>>]>,
}

impl Cgroups {
    /// For reading many pods at once. It opens nothing yet.
    pub fn held_classes(&self) -> HeldClasses {
        HeldClasses { cgroups: self.clone(), classes: CLASSES.map(|class| Some(self.class(class)?.held_open())) }
    }
}

impl HeldClasses {
    /// As [`Cgroups::pod`].
    pub fn pod(&self, uid: &PodUid, class: QosClass) -> Option<Cgroup> {
        let parent = self.classes.iter().zip(CLASSES).find(|(_, each)| *each == class)?.0.as_ref()?;
        Some(parent.child(&self.cgroups.pod_name(uid, class)?.last_step(self.cgroups.0.driver)))
    }
}

impl Directories {
    pub(super) fn new(tree: &Tree, parent: Option<Arc<Self>>, path: &str) -> Arc<Self> {
        let opened = (0..tree.hierarchy_count()).map(|_| OnceLock::new()).collect();
        Arc::new(Self { parent, path: path.to_owned(), opened })
    }

    /// The directory in the hierarchy that has this controller.
    pub(super) fn of(&self, tree: &Tree, controller: &str) -> Option<BorrowedFd<'_>> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let directory = self.opened.get(tree.hierarchy_of(controller)?)?.get_or_init(|| match &self.parent {
            Some(parent) => rustix::fs::openat(parent.of(tree, controller)?, &self.path, flags, Mode::empty()).ok(),
            None => rustix::fs::open(tree.directory(controller, &self.path)?, flags, Mode::empty()).ok(),
        });
        directory.as_ref().map(AsFd::as_fd)
    }
}
