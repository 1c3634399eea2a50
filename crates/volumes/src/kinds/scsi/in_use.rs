//! The LUNs in the Node's `status.volumesInUse`.
//!
//! The attach/detach controller does nothing to a LUN, but it gives one that is `ReadWriteOnce` to a single node at a
//! time. So a LUN is listed before it is connected, and until it is disconnected.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use keelet_model::{Failure, PodUid, node::NodeObject};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{device::names, fc, iscsi::Target};
use crate::{
    kinds::Request,
    layout::{self, Layout},
};

/// After this the set-up fails, says what it waits for, and is tried again.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct InUse {
    /// The pods that have asked this agent for each LUN, by its unique name.
    wanted: Mutex<BTreeMap<String, BTreeSet<PodUid>>>,
    /// `None` until the Node has said which names an earlier agent listed.
    listed: watch::Sender<Option<BTreeSet<String>>>,
}

impl Default for InUse {
    fn default() -> Self {
        Self { wanted: Mutex::default(), listed: watch::Sender::new(None) }
    }
}

impl InUse {
    pub(crate) fn subscribe(&self) -> watch::Receiver<Option<BTreeSet<String>>> {
        self.listed.subscribe()
    }

    pub(super) fn want(&self, pod: &PodUid, name: String) {
        let mut wanted = self.wanted.lock();
        wanted.entry(name.clone()).or_default().insert(pod.clone());
        self.listed.send_if_modified(|listed| listed.as_mut().is_some_and(|listed| listed.insert(name)));
    }

    /// Takes over the names on the Node whose LUNs are still on the node. This blocks.
    pub(crate) fn recover(&self, layout: &Layout, on_node: BTreeSet<String>) {
        let held: Vec<_> = on_node.into_iter().filter(|name| has_directory(layout, name)).collect();
        let mut wanted = self.wanted.lock();
        for name in held {
            wanted.entry(name).or_default();
        }
        self.listed.send_replace(Some(wanted.keys().cloned().collect()));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.wanted.lock().is_empty()
    }

    /// For a pod whose volumes have been torn down. This blocks.
    pub(super) fn forget(&self, layout: &Layout, pod: &PodUid) {
        let mut unwanted = Vec::new();
        for (name, pods) in self.wanted.lock().iter_mut() {
            pods.remove(pod);
            unwanted.extend(pods.is_empty().then(|| name.clone()));
        }
        unwanted.retain(|name| !has_directory(layout, name));
        let mut wanted = self.wanted.lock();
        for name in unwanted {
            if wanted.get(&name).is_some_and(BTreeSet::is_empty) {
                wanted.remove(&name);
                self.listed.send_if_modified(|listed| listed.as_mut().is_some_and(|listed| listed.remove(&name)));
            }
        }
    }
}

pub(super) async fn wait_until_attached(request: Request<'_>, name: &str) -> Result<(), Failure> {
    let Some(mut node) = request.context.attachments.clone() else { return Ok(()) };
    let is_attached =
        |node: &Option<NodeObject>| node.as_ref().is_some_and(|node| node.volumes_attached.contains(name));
    let is_in_use = |node: &Option<NodeObject>| node.as_ref().is_some_and(|node| node.volumes_in_use.contains(name));
    let _ = tokio::time::timeout(ATTACH_TIMEOUT, node.wait_for(|node| is_attached(node) && is_in_use(node))).await;
    match &*node.borrow() {
        node if !is_attached(node) => Err(Failure::unavailable("Volume not attached according to node status")),
        node if !is_in_use(node) => Err(Failure::unavailable("Volume has not been added to the list of VolumesInUse")),
        _ => Ok(()),
    }
}

fn has_directory(layout: &Layout, unique_name: &str) -> bool {
    let inside = |place: &Path| names(place).into_iter().map(|name| place.join(name)).collect::<Vec<_>>();
    let of = |plugin| [false, true].into_iter().flat_map(move |is_block| inside(&layout.luns(plugin, is_block)));
    if let Some(name) = unique_name.strip_prefix("kubernetes.io/iscsi/") {
        let mut luns = of(layout::ISCSI).flat_map(|interface| inside(&interface));
        return luns.any(|directory| Target::named_by(&directory).is_some_and(|target| target.is_named(name)));
    }
    unique_name.strip_prefix("kubernetes.io/fc/").is_some_and(|name| {
        of(layout::FC).any(|directory| fc::is_named(&directory.file_name().unwrap_or_default().to_string_lossy(), name))
    })
}
