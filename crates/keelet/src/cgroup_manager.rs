//! The node's cgroups and the statistics that are read from them. The runtime has the last word on their driver.

use std::sync::Arc;

use keelet_core::Input;
use keelet_host::{
    cgroup::{CgroupDriver, Cgroups, MemoryScope},
    machine::Machine,
};
use keelet_model::{
    Failure,
    eviction::{Signal, Threshold},
    observation::{RuntimeHealth, RuntimeUpdate},
};
use keelet_stats::{Metrics, Sources, Stats, Storage};
use parking_lot::Mutex;

use crate::{settings::AgentSettings, sync_loop::CoreHandle};

pub(crate) struct CgroupManager {
    current: Mutex<(CgroupDriver, Cgroups, Stats)>,
    settings: Arc<AgentSettings>,
    core: CoreHandle,
    storage: Arc<dyn Storage>,
    metrics: Metrics,
}

pub(crate) fn driver(systemd: bool) -> CgroupDriver {
    if systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs }
}

impl CgroupManager {
    /// `cgroups` has the configured driver.
    pub(crate) fn new(
        settings: Arc<AgentSettings>,
        cgroups: Cgroups,
        core: CoreHandle,
        storage: Arc<dyn Storage>,
        metrics: Metrics,
    ) -> Self {
        let stats = stats(&settings, &cgroups, &core, &storage, &metrics);
        let current = Mutex::new((driver(settings.config.cgroups.systemd), cgroups, stats));
        Self { current, settings, core, storage, metrics }
    }

    pub(crate) fn cgroups(&self) -> Cgroups {
        self.current.lock().1.clone()
    }

    pub(crate) fn stats(&self) -> Stats {
        self.current.lock().2.clone()
    }

    /// Takes the runtime's driver, before the core hears that the runtime is up. If that fails, the runtime counts as
    /// down: pods in another driver's cgroups would escape their limits.
    pub(crate) fn follow(&self, update: RuntimeUpdate) -> RuntimeUpdate {
        let RuntimeUpdate::Health(RuntimeHealth::Up(info)) = &update else { return update };
        match info.systemd_cgroups.map_or(Ok(()), |systemd| self.adopt(driver(systemd))) {
            Ok(()) => update,
            Err(failure) => {
                RuntimeUpdate::Health(RuntimeHealth::Down(format!("cannot use its cgroup driver: {failure}")))
            }
        }
    }

    fn adopt(&self, driver: CgroupDriver) -> Result<(), Failure> {
        let mut current = self.current.lock();
        if current.0 != driver {
            tracing::info!(?driver, "using the runtime's cgroup driver in place of cgroupDriver");
            let cgroups = Cgroups::new(&self.settings.cgroups(), driver)?;
            let stats = stats(&self.settings, &cgroups, &self.core, &self.storage, &self.metrics);
            *current = (driver, cgroups, stats);
        }
        Ok(())
    }

    /// Has the kernel wake the core when memory falls to a threshold. The cgroup of all pods must exist.
    pub(crate) fn raise_memory_alarms(&self) {
        let cgroups = self.cgroups();
        for Threshold { signal, below, .. } in &self.settings.config.eviction.thresholds {
            let scope = match signal {
                Signal::Memory => MemoryScope::Node,
                Signal::AllocatableMemory => MemoryScope::Pods,
                _ => continue,
            };
            let Some(supply) = cgroups.available_memory(scope) else { continue };
            let (mut alarm, core) = (cgroups.memory_alarm(scope, below.of(supply.capacity)), self.core.clone());
            tokio::spawn(async move {
                loop {
                    alarm.fallen().await;
                    core.tell(Input::MemoryAlarm);
                }
            });
        }
    }
}

fn stats(
    settings: &AgentSettings,
    cgroups: &Cgroups,
    core: &CoreHandle,
    storage: &Arc<dyn Storage>,
    metrics: &Metrics,
) -> Stats {
    let sources = Sources {
        machine: Machine::clone(&settings.machine),
        cgroups: cgroups.clone(),
        pods: Arc::new(core.clone()),
        storage: storage.clone(),
        metrics: metrics.clone(),
    };
    Stats::new(settings.stats(), sources)
}
