//! The owner of the node's cgroups: which driver they have, and whether those above the pods' are in place.

use std::sync::Arc;

use keelet_model::{
    Failure,
    eviction::{Signal, Threshold},
    observation::{RuntimeHealth, RuntimeUpdate},
    resources::{CgroupLimits, QosClass},
};
use tokio::sync::watch;

use super::{CgroupDriver, CgroupSettings, Cgroups, MemoryScope};

/// The limits that follow from the machine and its reservations, and so last as long as the agent.
#[derive(Clone, Debug, Default)]
pub struct NodeLimits {
    /// For the cgroup of all pods.
    pub pods: CgroupLimits,
    /// For the cgroups of the reservations that are enforced, by name.
    pub reserved: Vec<(String, CgroupLimits)>,
}

/// A handle that is cheap to clone. Ask it for [`Cgroups`] at each use, since the runtime can change their driver.
#[derive(Clone)]
pub struct CgroupManager(Arc<Shared>);

struct Shared {
    settings: CgroupSettings,
    limits: NodeLimits,
    state: watch::Sender<State>,
}

struct State {
    cgroups: Cgroups,
    /// The [`NodeLimits`] have been applied under this driver.
    node_is_set_up: bool,
}

impl CgroupManager {
    /// Takes over `cgroups`, which were made from `settings`. It changes nothing yet.
    pub fn new(settings: CgroupSettings, cgroups: Cgroups, limits: NodeLimits) -> Self {
        let state = watch::Sender::new(State { cgroups, node_is_set_up: false });
        Self(Arc::new(Shared { settings, limits, state }))
    }

    /// The cgroups under the current driver.
    pub fn cgroups(&self) -> Cgroups {
        self.0.state.borrow().cgroups.clone()
    }

    /// Changes to the driver that the runtime says it uses, which overrides `cgroupDriver`. If that fails, the update
    /// that is returned says that the runtime is down: pods in another driver's cgroups would escape their limits.
    pub fn follow_runtime(&self, update: RuntimeUpdate) -> RuntimeUpdate {
        if let RuntimeUpdate::Health(RuntimeHealth::Up(info)) = &update
            && let Some(is_systemd) = info.systemd_cgroups
            && let Err(failure) = self.use_driver(CgroupDriver::from_systemd(is_systemd))
        {
            return RuntimeUpdate::Health(RuntimeHealth::Down(format!("cannot use its cgroup driver: {failure}")));
        }
        update
    }

    fn use_driver(&self, driver: CgroupDriver) -> Result<(), Failure> {
        if self.cgroups().0.driver != driver {
            tracing::info!(?driver, "using the runtime's cgroup driver in place of cgroupDriver");
            let cgroups = Cgroups::new(&self.0.settings, driver)?;
            self.0.state.send_replace(State { cgroups, node_is_set_up: false });
        }
        Ok(())
    }

    /// Gives the QoS classes these limits. The first call that succeeds also applies the [`NodeLimits`].
    pub async fn ensure(&self, classes: &[(QosClass, CgroupLimits)]) -> Result<(), Failure> {
        let cgroups = self.cgroups();
        if !self.0.state.borrow().node_is_set_up {
            cgroups.ensure_node(&self.0.limits.pods).await?;
            for (cgroup, limits) in &self.0.limits.reserved {
                cgroups.limit_reserved(cgroup, limits).await?;
            }
            // The driver may have changed meanwhile.
            self.0.state.send_modify(|state| state.node_is_set_up = state.cgroups.0.driver == cgroups.0.driver);
        }
        for (class, limits) in classes {
            cgroups.set_qos(*class, limits).await?;
        }
        Ok(())
    }

    /// Calls `notify` each time that available memory falls under `threshold`, from when the node's cgroups exist.
    /// It returns only for a threshold that is not on memory, since the kernel announces no other.
    pub async fn watch_threshold(self, threshold: Threshold, notify: impl Fn()) {
        let scope = match threshold.signal {
            Signal::Memory => MemoryScope::Node,
            Signal::AllocatableMemory => MemoryScope::Pods,
            _ => return,
        };
        let mut states = self.0.state.subscribe();
        loop {
            let alarm = {
                let state = states.borrow_and_update();
                let supply = if state.node_is_set_up { state.cgroups.available_memory(scope) } else { None };
                supply.map(|supply| state.cgroups.memory_alarm(scope, threshold.below.of(supply.capacity)))
            };
            // `self` holds the sender, so `changed` cannot fail.
            let Some(mut alarm) = alarm else {
                let _ = states.changed().await;
                continue;
            };
            loop {
                tokio::select! {
                    () = alarm.fallen() => notify(),
                    _ = states.changed() => break,
                }
            }
        }
    }
}
