//! Signals a container's main process. The CRI has no call for that, so the process is found in the container's cgroup.

use std::io;

use keelet_model::{ContainerId, Failure, PodUid, reload::ReloadSignal, resources::QosClass};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Cgroups;
use crate::{blocking_io, kernel};

impl Cgroups {
    /// Fails for a container that has no cgroup on the node, as in a virtual machine.
    pub async fn signal(
        &self,
        pod: &PodUid,
        class: QosClass,
        id: &ContainerId,
        signal: ReloadSignal,
    ) -> Result<(), Failure> {
        let (this, pod, id) = (self.clone(), self.pod(pod, class), id.clone());
        let signal = match signal {
            ReloadSignal::Hup => Signal::HUP,
            ReloadSignal::Usr1 => Signal::USR1,
            ReloadSignal::Usr2 => Signal::USR2,
        };
        blocking_io(move || {
            let absent = || io::Error::other("the container has no process on this node");
            let cgroup = this.container(pod.as_ref(), &id).ok_or_else(absent)?;
            let main = this.main_process(&cgroup.processes()).ok_or_else(absent)?;
            let process = pidfd_open(Pid::from_raw(main.cast_signed()).ok_or_else(absent)?, PidfdFlags::empty())?;
            // The number may have gone to another process before it was opened.
            if !cgroup.processes().contains(&main) {
                return Err(absent());
            }
            Ok(pidfd_send_signal(process, signal)?)
        })
        .await
    }

    /// The oldest of those whose parent is outside. The others of them came by `exec`.
    fn main_process(&self, members: &[u32]) -> Option<u32> {
        let started = |pid: &u32| {
            let stat = kernel::read(self.0.tree.host_root().join(format!("proc/{pid}/stat")))?;
            let parent = kernel::stat_column(&stat, 4)?.try_into().ok()?;
            (!members.contains(&parent)).then_some((kernel::stat_column(&stat, 22)?, *pid))
        };
        members.iter().filter_map(started).min().map(|(_, pid)| pid)
    }
}
