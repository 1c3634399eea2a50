//! `/stats/summary`

mod wire;

use keelet_host::{
    cgroup::{Cgroup, Resource},
    machine,
};
use keelet_model::{
    Failure, Timestamp,
    observation::ContainerInstance,
    usage::{ContainerStats, DiskUsage, Filesystem},
    view::PodView,
};

use self::wire::{Entity, Psi, Reference, Space, Time, now};
use crate::{
    Node, RuntimeFilesystem, RuntimeFilesystems, Stats, VolumeUsage,
    disks::Disks,
    logs::LogUsage,
    pods::{LivePod, created},
    rates::SHORTEST_WINDOW,
    runtime::{Containers, USAGE_AGE},
    volumes::mounted,
};

const ENDPOINT: &str = "/stats/summary";

/// What the summary has beyond CPU and memory.
struct Storage {
    runtime: RuntimeFilesystems,
    disks: Disks,
    logs: LogUsage,
}

impl Stats {
    /// The reply's JSON. The first request in a while takes half a second, to measure CPU rates.
    pub async fn summary(&self, only_cpu_and_memory: bool) -> Result<Vec<u8>, Failure> {
        self.0.rates.expire();
        if !self.0.rates.knows("/") {
            let pods = self.pods().await;
            let first_reading = move |node: &Node| node.summary(&pods, &Containers::new(), None);
            self.read(ENDPOINT, first_reading).await?.map_err(Failure::failed)?;
            tokio::time::sleep(SHORTEST_WINDOW).await;
        }
        let pods = self.pods().await;
        let (containers, storage) = if only_cpu_and_memory {
            (self.runtime_containers_if_needed(&pods).await, None)
        } else {
            let volumes = self.measure_volumes(&pods, false);
            let (runtime, containers, logs, ()) = tokio::join!(
                self.runtime_filesystems(USAGE_AGE),
                self.runtime_containers(),
                self.measure_logs(&pods),
                volumes
            );
            (containers, Some(Storage { disks: self.disks(&runtime).await, runtime, logs }))
        };
        let json = self.read(ENDPOINT, move |node| node.summary(&pods, &containers, storage.as_ref()));
        json.await?.map_err(Failure::failed)
    }
}

impl Node {
    /// Each pod is written as soon as it is read, so only one is held at a time.
    fn summary(
        &self,
        pods: &[PodView],
        from_runtime: &Containers,
        storage: Option<&Storage>,
    ) -> serde_json::Result<Vec<u8>> {
        let mut json = b"{\"node\":".to_vec();
        serde_json::to_writer(&mut json, &self.node_entity(storage))?;
        json.extend(b",\"pods\":[");
        for (index, pod) in self.live_pods(pods).enumerate() {
            if index > 0 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, &self.pod_entity(&pod, from_runtime, storage))?;
        }
        json.extend(b"]}");
        Ok(json)
    }

    fn node_entity(&self, storage: Option<&Storage>) -> Entity {
        let (machine, root) = (&self.sources.machine, &self.settings.host_root);
        let system = self.system_cgroups().map(|(name, cgroup)| Entity {
            name: Some(name.to_owned()),
            start_time: created(&cgroup).map(Time),
            ..self.measure(&cgroup, name, None, storage.is_some())
        });
        let mut node = Entity {
            node_name: Some(self.settings.node_name.clone()),
            start_time: machine.booted_at.map(Time),
            system_containers: Some(system.collect()),
            ..self.measure(&self.cgroups().at("/"), "/", None, storage.is_some())
        };
        let Some(Storage { runtime, disks, .. }) = storage else { return node };
        let share = |disk: &Option<Filesystem>, of: &Option<RuntimeFilesystem>| files(disk, Some(of.as_ref()?.used));
        node.network = machine::interfaces(root, 1).map(Into::into);
        node.fs = disks.node.map(|disk| VolumeUsage::of(Some(&disk), None).into());
        node.runtime = Some(wire::Runtime {
            image_fs: share(&disks.images, &runtime.images),
            container_fs: share(&disks.containers, &runtime.containers),
        });
        node.rlimit = machine::pids(root).map(|pids| wire::Rlimit {
            time: now(),
            maxpid: Some(pids.capacity),
            curproc: Some(pids.capacity.saturating_sub(pids.available)),
        });
        node
    }

    fn pod_entity(&self, pod: &LivePod<'_>, from_runtime: &Containers, storage: Option<&Storage>) -> Entity {
        let (view, uid, started) = (pod.view, pod.view.pod.uid().as_str(), Some(pod.sandbox.created_at));
        let mut containers = Vec::new();
        let mut ephemeral = Vec::new();
        let mut add = |instance: &ContainerInstance, mut container: Entity| {
            container.name = Some(instance.name.clone());
            if let Some(Storage { disks, logs, .. }) = storage {
                let layer = from_runtime.get(&instance.id).and_then(|stats| stats.writable_layer);
                let logs = logs.of(&view.pod, &instance.name);
                container.rootfs = files(&disks.containers, layer);
                container.logs = files(&disks.node, logs);
                ephemeral.extend(layer.into_iter().chain(logs));
            }
            containers.push(container);
        };
        for (instance, cgroup) in &pod.containers {
            add(instance, self.measure(cgroup, instance.id.as_str(), instance.started_at, storage.is_some()));
        }
        for instance in &pod.without_cgroup {
            if let Some(stats) = from_runtime.get(&instance.id) {
                add(instance, self.reported(instance, stats));
            }
        }
        let mut entity = match &pod.cgroup {
            Some(cgroup) => self.measure(cgroup, uid, started, storage.is_some()),
            None => Entity {
                start_time: started.map(Time),
                cpu: pod.total(Cgroup::cpu_nanos).map(|nanos| self.cpu(uid, nanos, started)),
                memory: Some(wire::Memory {
                    time: now(),
                    working_set_bytes: pod.working_set_bytes(),
                    ..<_>::default()
                }),
                ..Entity::default()
            },
        };
        entity.containers = Some(containers);
        entity.pod_ref = Some(Reference { uid: Some(uid.to_owned()), ..reference(view, view.pod.name().to_owned()) });
        let Some(storage) = storage else { return entity };

        for volume in mounted(view) {
            let Some((time, usage)) = self.volumes.get(view, &volume) else { continue };
            if volume.is_on_node_disk() {
                ephemeral
                    .extend(usage.used_bytes.zip(usage.inodes_used).map(|(bytes, inodes)| DiskUsage { bytes, inodes }));
            }
            entity.volume.get_or_insert_default().push(Space {
                time: Some(Time(time)),
                name: Some(volume.spec.name.clone()),
                pvc_ref: volume.claim(view).map(|claim| reference(view, claim)),
                ..usage.into()
            });
        }
        entity.ephemeral_storage = files(&storage.disks.node, Some(ephemeral.into_iter().sum()));
        entity.network = self.network(pod).map(|(_, interfaces)| interfaces.into());
        entity.process_stats = Some(wire::Processes { process_count: pod.processes() });
        entity
    }

    /// What a cgroup's own files say. `key` names it from one request to the next.
    fn measure(&self, cgroup: &Cgroup, key: &str, started: Option<Timestamp>, with_io: bool) -> Entity {
        let psi = |resource| self.settings.pressure_stalls.then(|| cgroup.pressure(resource)).flatten().map(Psi);
        let memory = cgroup.memory();
        let is_root = cgroup.path() == "/";
        let of_node = || self.sources.machine.memory_bytes.saturating_sub(self.cgroups().unavailable_bytes());
        let limit = if is_root { Some(of_node()) } else { cgroup.memory_limit() };
        Entity {
            start_time: started.map(Time),
            cpu: cgroup.cpu_nanos().map(|nanos| wire::Cpu { psi: psi(Resource::Cpu), ..self.cpu(key, nanos, started) }),
            memory: memory.map(|memory| wire::Memory {
                time: now(),
                available_bytes: limit.map(|limit| limit.saturating_sub(memory.working_set_bytes)),
                usage_bytes: Some(memory.usage_bytes),
                working_set_bytes: Some(memory.working_set_bytes),
                rss_bytes: Some(memory.rss_bytes),
                page_faults: Some(memory.page_faults),
                major_page_faults: Some(memory.major_page_faults),
                psi: psi(Resource::Memory),
            }),
            swap: memory.and_then(|memory| cgroup.swap(&memory)).map(|swap| wire::Swap {
                time: now(),
                swap_available_bytes: swap.limit_bytes.map(|limit| limit.saturating_sub(swap.usage_bytes)),
                swap_usage_bytes: Some(swap.usage_bytes),
            }),
            io: with_io.then(|| psi(Resource::Io)).flatten().map(|psi| wire::Io { time: now(), psi: Some(psi) }),
            ..Entity::default()
        }
    }

    /// What the runtime says of a container that has no cgroup on the node.
    fn reported(&self, instance: &ContainerInstance, stats: &ContainerStats) -> Entity {
        let time = || stats.measured_at.map(Time).or_else(now);
        let cpu = stats.cpu_nanos.map(|nanos| {
            let own = self.cpu(instance.id.as_str(), nanos, instance.started_at);
            wire::Cpu { time: time(), usage_nano_cores: stats.nano_cores.or(own.usage_nano_cores), ..own }
        });
        let memory = stats.working_set_bytes.map(|working_set| wire::Memory {
            time: time(),
            available_bytes: stats.available_bytes,
            usage_bytes: stats.usage_bytes,
            working_set_bytes: Some(working_set),
            rss_bytes: stats.rss_bytes,
            page_faults: stats.page_faults,
            major_page_faults: stats.major_page_faults,
            psi: None,
        });
        Entity { start_time: instance.started_at.map(Time), cpu, memory, ..Entity::default() }
    }

    fn cpu(&self, key: &str, nanos: u64, started: Option<Timestamp>) -> wire::Cpu {
        let usage_nano_cores = self.rates.nano_cores(key, nanos, started);
        wire::Cpu { time: now(), usage_nano_cores, usage_core_nano_seconds: Some(nanos), psi: None }
    }
}

fn files(disk: &Option<Filesystem>, used: Option<DiskUsage>) -> Option<Space> {
    used.map(|used| VolumeUsage::of(disk.as_ref(), Some(used)).into())
}

/// Something in the pod's namespace.
fn reference(view: &PodView, name: String) -> Reference {
    Reference { name: Some(name), namespace: Some(view.pod.namespace().to_owned()), uid: None }
}
