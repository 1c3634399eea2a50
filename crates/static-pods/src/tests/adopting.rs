//! A pod that is on the node keeps its UID until its manifest changes.

use std::{collections::BTreeSet, fs};

use keelet_model::PodUid;

use super::*;
use crate::adoption::last_change;

/// One that no release in the layout computes.
const FOREIGN: &str = "0123456789abcdef0123456789abcdef";

impl Node {
    /// Starts an agent of this release, and gives the UID of its first pod.
    async fn uid_under(&mut self, minor: u16) -> PodUid {
        self.settings.release = Release::new(minor);
        next(&mut self.watch()).await[0].uid().clone()
    }

    /// Leaves what an agent leaves that starts the pod now. File times are coarse, so this waits for the next tick.
    fn run(&self, uid: &PodUid) {
        fs::create_dir_all(self.settings.pod_logs_dir.join(format!("default_web-node1_{uid}"))).unwrap();
        let directory = self.settings.root_dir.pod(uid);
        loop {
            fs::create_dir_all(&directory).unwrap();
            if Some(fs::metadata(&directory).unwrap().created().unwrap()) > last_change(&self.path.join("web.yaml")) {
                return;
            }
            fs::remove_dir(&directory).unwrap();
        }
    }

    fn edit(&self, added: &str) {
        fs::write(self.path.join("web.yaml"), format!("{PLAIN}{added}")).unwrap();
    }

    fn lose_state(&self) {
        fs::remove_dir_all(self.settings.root_dir.manifest_copies()).unwrap();
    }
}

#[tokio::test]
async fn the_uid_of_any_release_is_adopted_by_every_other() {
    let mut uids = BTreeSet::new();
    let mut node = Node::new();
    for first in Release::supported() {
        node.edit("");
        let uid = node.uid_under(first.minor()).await;
        node.run(&uid);
        node.edit("# Saved again, so that the file's time proves nothing.");
        for later in Release::supported() {
            node.lose_state();
            assert_eq!(node.uid_under(later.minor()).await, uid, "from {first} to {later}");
        }
        fs::remove_dir(node.settings.root_dir.pod(&uid)).unwrap();
        uids.insert(uid);
    }
    assert_eq!(uids.len(), Release::supported().count());
}

#[tokio::test]
async fn an_unknown_uid_is_adopted_and_kept_until_the_manifest_changes() {
    let (mut node, foreign) = (Node::new(), PodUid::new(FOREIGN).unwrap());
    node.edit("");
    node.run(&foreign);
    assert_eq!(node.uid_under(37).await, foreign);
    for same in ["# a comment", "broken: ["] {
        node.edit(same);
        assert_eq!(node.uid_under(37).await, foreign, "{same}");
    }
    node.edit("    args: [changed]");
    assert_ne!(node.uid_under(37).await, foreign);
}

#[tokio::test]
async fn a_pod_that_is_older_than_its_file_is_not_adopted() {
    let (mut node, foreign) = (Node::new(), PodUid::new(FOREIGN).unwrap());
    node.edit("");
    node.run(&foreign);
    node.edit("    args: [changed]");
    assert_ne!(node.uid_under(37).await, foreign);
}

#[tokio::test]
async fn a_backup_that_takes_over_does_not_inherit_the_pod() {
    let mut node = Node::new();
    fs::write(node.path.join("web.yaml.bak"), format!("{PLAIN}    args: [old]")).unwrap();
    node.edit("");
    let uid = node.uid_under(34).await;
    node.run(&uid);
    fs::remove_file(node.path.join("web.yaml")).unwrap();
    assert_ne!(node.uid_under(34).await, uid);
}

#[tokio::test]
async fn an_edit_that_the_older_release_cannot_see_still_replaces_the_pod() {
    let mut node = Node::new();
    node.edit("");
    let uid = node.uid_under(35).await;
    node.run(&uid);
    node.edit("  schedulingGroup: {podGroupName: g}");
    assert_ne!(node.uid_under(36).await, uid);
}
