//! `/stats/summary`

mod wire;

use keelet_host::{
    cgroup::{Cgroup, Resource},
    machine,
};
use keelet_model::{
    Failure, Timestamp,
    usage::{ContainerUsage, DiskUsage, Filesystem},
    view::PodView,
};

use self::wire::{Entity, Psi, Reference, Space, Time, now};
use crate::{
    Node, RuntimeFilesystem, RuntimeFilesystems, Stats, VolumeUsage,
    disks::{Disks, Layers, USAGE_AGE},
    pods::{LivePod, created},
    rates::SHORTEST_WINDOW,
    volumes::mounted,
};

/// What the summary has beyond CPU and memory.
struct Storage {
    runtime: RuntimeFilesystems,
    disks: Disks,
    layers: Layers,
}

impl Stats {
    /// The reply's JSON. The first request in a while takes half a second, to measure CPU rates.
    pub async fn summary(&self, only_cpu_and_memory: bool) -> Result<Vec<u8>, Failure> {
        self.0.rates.expire();
        if !self.0.rates.knows("/") {
            let pods = self.pods().await;
            self.blocking(move |node| node.summary(&pods, None).map(drop)).await?.map_err(Failure::failed)?;
            tokio::time::sleep(SHORTEST_WINDOW).await;
        }
        let pods = self.pods().await;
        let mut from_runtime = None;
        if !only_cpu_and_memory {
            let volumes = self.measure_volumes(&pods, false);
            from_runtime = Some(tokio::join!(self.runtime_filesystems(USAGE_AGE), self.writable_layers(), volumes));
        }
        let json = self.blocking(move |node| {
            let storage =
                from_runtime.map(|(runtime, layers, ())| Storage { disks: node.disks(&runtime), runtime, layers });
            node.summary(&pods, storage.as_ref())
        });
        json.await?.map_err(Failure::failed)
    }
}

impl Node {
    /// Each pod is written as soon as it is read, so only one is held at a time.
    fn summary(&self, pods: &[PodView], storage: Option<&Storage>) -> serde_json::Result<Vec<u8>> {
        let mut json = b"{\"node\":".to_vec();
        serde_json::to_writer(&mut json, &self.node_entity(storage))?;
        json.extend(b",\"pods\":[");
        for (index, pod) in pods.iter().filter_map(|view| self.live_pod(view)).enumerate() {
            if index > 0 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, &self.pod_entity(&pod, storage))?;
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

    fn pod_entity(&self, pod: &LivePod<'_>, storage: Option<&Storage>) -> Entity {
        let (view, uid, started) = (pod.view, pod.view.pod.uid().as_str(), Some(pod.sandbox.created_at));
        let used = storage.map(|storage| self.container_disks(view, &storage.layers)).unwrap_or_default();
        let containers = pod.containers.iter().map(|(instance, cgroup)| {
            let used = storage.zip(used.get(&instance.name));
            Entity {
                name: Some(instance.name.clone()),
                rootfs: used.and_then(|(storage, used)| files(&storage.disks.containers, used.writable_layer)),
                logs: used.and_then(|(storage, used)| files(&storage.disks.node, used.logs)),
                ..self.measure(cgroup, instance.id.as_str(), instance.started_at, storage.is_some())
            }
        });
        let containers = Some(containers.collect());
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
        entity.containers = containers;
        entity.pod_ref = Some(Reference { uid: Some(uid.to_owned()), ..reference(view, view.pod.name().to_owned()) });
        let Some(storage) = storage else { return entity };

        let mut ephemeral: Vec<_> = used.values().map(ContainerUsage::total).collect();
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
        let limit =
            if is_root { Some(self.sources.machine.memory_bytes) } else { memory.and_then(|it| it.limit_bytes) };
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
