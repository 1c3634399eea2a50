//! What the agent demands of its machine before it starts. Each check only reads.

use std::{fmt::Display, path::Path};

use keelet_config::{EXTENSIONS_FILE, StoreKey};
use keelet_host::{
    cgroup::{Cgroups, Resource},
    fs, machine, process,
};
use keelet_model::Failure;
use keelet_node_status::Capacity;
use keelet_offline::Key;
use keelet_placement::Placer;

use crate::AgentSettings;

impl AgentSettings {
    /// Fails if `failSwapOn` is set and the machine has swap.
    pub fn check_swap(&self) -> Result<(), Failure> {
        let areas = machine::swap_areas(&self.host_root).join(", ");
        if self.config.process.fail_swap_on && !areas.is_empty() {
            let advice = "turn it off, or set failSwapOn to false";
            return Err(Failure::failed(format_args!("failSwapOn: swap is on ({areas}); {advice}")));
        }
        Ok(())
    }

    /// Fails if `failCgroupV1` is set and the machine has cgroup v1.
    pub fn check_cgroup_version(&self, cgroups: &Cgroups) -> Result<(), Failure> {
        if self.config.process.fail_cgroup_v1 && !cgroups.is_v2() {
            let advice = "move it to cgroup v2, or set failCgroupV1 to false";
            return Err(Failure::failed(format_args!("failCgroupV1: this machine has cgroup v1; {advice}")));
        }
        Ok(())
    }

    /// Fails if keelet's own settings ask for what this node cannot do.
    pub fn check_extensions(&self, cgroups: &Cgroups) -> Result<(), Failure> {
        let refuse =
            |field, cause: &dyn Display| Err(Failure::failed(format_args!("{EXTENSIONS_FILE}: {field}: {cause}")));
        if self.extensions.memory_stalls.is_some() {
            if cgroups.at("/").pressure(Resource::Memory).is_none() {
                return refuse(
                    "memoryStalls",
                    &"needs cgroup v2, and a kernel with pressure stall information (psi=1)",
                );
            }
            if !self.config.cgroups.per_qos {
                return refuse("memoryStalls", &"needs cgroupsPerQOS");
            }
        }
        match self.extensions.offline_start.as_ref().map(|offline| &offline.key) {
            Some(_) if self.config.cluster.is_none() => refuse("offlineStart", &"needs --kubeconfig"),
            Some(StoreKey::File(path)) if let Err(error) = Key::read(path) => refuse("offlineStart.keyFile", &error),
            _ => Ok(()),
        }
    }

    /// Fails if `protectKernelDefaults` is set and a kernel setting is not what pods need.
    pub fn check_kernel_defaults(&self) -> Result<(), Failure> {
        if self.config.process.protect_kernel_defaults {
            // Told to protect the defaults, it only compares.
            process::apply_kernel_tunables(&self.host_root, true).map_err(Failure::failed)?;
        }
        Ok(())
    }

    /// Fails if the CPU, memory or topology policy does not fit the machine.
    pub fn placer(&self) -> Result<Placer, Failure> {
        Placer::new(self.config.placement.clone(), self.machine.topology.clone()).map_err(Failure::failed)
    }

    /// Fails if more is reserved than the machine has. The root directory need not exist yet.
    pub fn capacity(&self) -> Result<Capacity, Failure> {
        let root_dir = &self.config.root_dir;
        let existing = root_dir.ancestors().find(|path| Path::exists(path)).unwrap_or(root_dir);
        let disk = fs::filesystem(existing).map_err(Failure::failed)?;
        Capacity::new(&self.config, &self.machine, disk.bytes.capacity)
    }
}
