//! The operations on the node as a whole.

use std::collections::BTreeSet;

use keelet_core::{NodeAction, Outcome};
use keelet_host::cgroup::MemoryScope;
use keelet_model::{Failure, PodUid};

use super::{Executor, Pending, done, yielding};

impl Executor {
    pub(super) fn for_node<'a>(&'a self, action: &'a NodeAction) -> Pending<'a> {
        let (runtime, store) = (&self.runtime, &self.store);
        match action {
            NodeAction::EnsureCgroups(classes) => done(self.cgroup_manager.ensure(classes)),
            NodeAction::SetPodCidrs(cidrs) => done(runtime.update_pod_cidr(cidrs)),
            NodeAction::FindOrphans => yielding(self.find_orphans(), Outcome::Orphans),
            NodeAction::MeasureNode => yielding(self.stats.node_usage(), |usage| Outcome::NodeUsage(Box::new(usage))),
            NodeAction::MeasurePods { pods, disk: true } => {
                yielding(async { Ok(self.stats.pod_disk_usage(pods).await) }, Outcome::PodUsage)
            }
            NodeAction::MeasurePods { pods, disk: false } => {
                yielding(self.stats.pod_cgroup_usage(pods.clone()), Outcome::PodUsage)
            }
            NodeAction::ReclaimCache { of_pods, bytes } => {
                let scope = if *of_pods { MemoryScope::Pods } else { MemoryScope::Node };
                done(async move { self.cgroup_manager.cgroups().reclaim_cache(scope, *bytes).await })
            }
            NodeAction::OpenStore => yielding(async { self.offline()?.open().await }, Outcome::Stored),
            NodeAction::CloseStore => done(async { self.offline().map(|offline| offline.store.close()) }),
            NodeAction::ListImages => Box::pin(async {
                Ok(Outcome::Images { images: runtime.images().await?, in_use: runtime.images_in_use().await? })
            }),
            NodeAction::RemoveImage(id) => done(runtime.remove_image(id)),
            NodeAction::PrunePullRecords => done(runtime.prune_pull_records()),
            NodeAction::CheckpointResources { allocated, actuated } => {
                done(store.checkpoint_resources(allocated.clone(), actuated.clone()))
            }
            NodeAction::CheckpointPlacement { cpus, memory, devices, .. } => done(async move {
                let placement = store.checkpoint_placement(cpus.clone(), memory.clone()).await;
                self.plugins.devices.write_ledger(devices).await.and(placement)
            }),
        }
    }

    async fn find_orphans(&self) -> Result<BTreeSet<PodUid>, Failure> {
        if let Err(failure) = self.runtime.sweep_log_links().await {
            tracing::warn!(error = failure.message, "cannot remove the links to old container logs");
        }
        let mut uids = self.cgroup_manager.cgroups().pod_uids().await?;
        uids.extend(self.volumes.pod_uids().await?);
        uids.extend(self.runtime.log_dir_uids().await?);
        uids.extend(self.plugins.dra.pod_uids());
        Ok(uids)
    }
}
