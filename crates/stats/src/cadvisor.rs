//! `/metrics/cadvisor`: cAdvisor's series, straight from the cgroups.

mod descriptors;
mod disk_stats;
mod layers;
mod series;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use keelet_host::{
    cgroup::{Cgroup, Cpu, CpuSettings, DeviceIo, Memory, MemoryDetails, Pressure, Resource, Swap},
    machine::{self, Interface},
};
use keelet_model::{
    Failure, Pod, Timestamp, observation::ContainerInstance, resources::QosClass, usage::Filesystem, view::PodView,
};

use self::{descriptors::Descriptors, disk_stats::DiskStats, layers::Layers};
use crate::{
    Node, Stats,
    disks::Disks,
    pods::created,
    runtime::LOCATION_AGE,
    text::{Family, Labels, NO_LABELS, Text, gauge, seconds},
};

/// One reading of a cgroup. The format wants each family in one piece, so all are read before any is written.
struct Row {
    labels: Labels,
    unix_millis: i64,
    started: Option<Timestamp>,
    cpu_nanos: Option<u64>,
    cpu: Option<Cpu>,
    cpu_settings: CpuSettings,
    memory: Memory,
    memory_limit: Option<u64>,
    details: MemoryDetails,
    swap: Option<Swap>,
    processes: Option<u64>,
    descriptors: Descriptors,
    tasks: Option<u64>,
    task_limit: Option<u64>,
    /// CPU, memory and I/O.
    pressure: [Option<Pressure>; 3],
    io: BTreeMap<(u32, u32), DeviceIo>,
    layer: Option<Filesystem>,
}

/// One reading of a network namespace.
struct Network {
    labels: Labels,
    unix_millis: i64,
    interfaces: Vec<(Labels, Interface)>,
}

impl Stats {
    /// `/metrics/cadvisor`
    pub async fn cadvisor_metrics(&self) -> Result<String, Failure> {
        let disks = self.disks(&self.runtime_filesystems(LOCATION_AGE).await).await;
        let pods = self.pods().await;
        let layers = self.layers(&pods, &disks).await;
        self.read("/metrics/cadvisor", move |node| {
            let (mut rows, networks) = node.read_cgroups(&pods, &layers);
            let counters = disk_stats::read(&node.settings.host_root);
            add_node_disks(&mut rows, &disks, &counters);
            let mut text = Text::default();
            node.write_machine(&mut text);
            node.write_filesystems(&mut text, &disks, &counters, &rows);
            write_cgroups(&mut text, &rows);
            node.write_devices(&mut text, &rows);
            write_networks(&mut text, &networks);
            text.sample(&series::SCRAPE_ERROR, NO_LABELS, u8::from(rows.is_empty()));
            text.finish()
        })
        .await
    }
}

impl Node {
    fn read_cgroups(&self, pods: &[PodView], layers: &Layers) -> (Vec<Row>, Vec<Network>) {
        let cgroups = self.cgroups();
        let classes = [QosClass::Burstable, QosClass::BestEffort].into_iter().filter_map(|class| cgroups.class(class));
        let mut seen = BTreeSet::new();
        let mut rows: Vec<_> = std::iter::once(cgroups.at("/"))
            .chain(self.system_cgroups().map(|(_, cgroup)| cgroup))
            .chain(classes)
            .filter(|cgroup| seen.insert(cgroup.path().to_owned()))
            .filter_map(|cgroup| self.row(&cgroup, None, None, created(&cgroup)))
            .collect();
        let host = machine::interfaces(&self.settings.host_root, 1);
        let mut networks = Vec::from_iter(host.map(|found| Network::new(labels("/", None, "", "", ""), found)));

        for live in self.live_pods(pods) {
            let view = live.view;
            let pod = Some(&view.pod);
            rows.extend(live.cgroup.iter().filter_map(|it| self.row(it, pod, None, Some(live.sandbox.created_at))));
            rows.extend(live.containers.iter().filter_map(|(instance, it)| {
                Some(Row { layer: layers.of(&instance.id), ..self.row(it, pod, Some(instance), instance.started_at)? })
            }));
            networks.extend(self.network(&live).map(|(cgroup, interfaces)| {
                // Dashboards ask for `image!=""` here. The CRI does not name the sandbox's image, so the app's stands in.
                let image = view.pod.spec().containers.first().and_then(|it| it.image.as_deref()).unwrap_or("pause");
                Network::new(labels(cgroup.path(), pod, "", image, live.sandbox.id.as_str()), interfaces)
            }));
        }
        (rows, networks)
    }

    fn row(
        &self,
        cgroup: &Cgroup,
        pod: Option<&Pod>,
        instance: Option<&ContainerInstance>,
        started: Option<Timestamp>,
    ) -> Option<Row> {
        let cgroup = cgroup.held_open();
        let (memory, cpu_settings) = (cgroup.memory()?, cgroup.cpu_settings());
        let pressure = |resource| self.settings.pressure_stalls.then(|| cgroup.pressure(resource)).flatten();
        // The other cgroups hold the same processes again, or all of the machine's.
        let pids = instance.map(|_| cgroup.processes());
        Some(Row {
            labels: match instance {
                Some(instance) => labels(cgroup.path(), pod, &instance.name, &instance.image, instance.id.as_str()),
                None => labels(cgroup.path(), pod, "", "", ""),
            },
            cpu_nanos: cgroup.cpu_nanos(),
            unix_millis: Timestamp::now().as_millisecond(),
            started,
            cpu: cgroup.cpu(&cpu_settings),
            cpu_settings,
            memory,
            memory_limit: cgroup.memory_limit(),
            details: cgroup.memory_details(&memory),
            swap: cgroup.swap(&memory),
            processes: pids.as_ref().map(|pids| pids.len() as u64),
            descriptors: Descriptors::read(&self.settings.host_root, &pids.unwrap_or_default()),
            tasks: cgroup.tasks(),
            task_limit: cgroup.task_limit(),
            pressure: [Resource::Cpu, Resource::Memory, Resource::Io].map(pressure),
            io: cgroup.io(),
            layer: None,
        })
    }

    fn write_machine(&self, text: &mut Text) {
        let machine = &self.sources.machine;
        let cpus = || machine.topology.cpus.values();
        let cores = cpus().map(|cpu| cpu.core).collect::<BTreeSet<_>>().len() as u64;
        let sockets = cpus().map(|cpu| cpu.socket).collect::<BTreeSet<_>>().len() as u64;
        let ids = Labels::new(&[
            ("boot_id", &machine.boot_id),
            ("machine_id", &machine.machine_id),
            ("system_uuid", &machine.system_uuid),
        ]);
        for (name, help, value) in [
            ("machine_cpu_cores", "Logical CPUs.", machine.cpus),
            ("machine_cpu_physical_cores", "Physical cores.", cores),
            ("machine_cpu_sockets", "CPU sockets.", sockets),
            ("machine_memory_bytes", "Memory.", machine.memory_bytes),
            ("machine_swap_bytes", "Swap.", machine.swap_bytes),
        ] {
            text.sample(&gauge(name, help), &ids, value);
        }
        let versions = Labels::new(&[("kernelVersion", &machine.kernel_version), ("osVersion", &machine.os_image)]);
        text.sample(&gauge("cadvisor_version_info", "Always 1. The labels give the system's versions."), &versions, 1);
    }

    fn write_filesystems(
        &self,
        text: &mut Text,
        disks: &Disks,
        counters: &BTreeMap<(u32, u32), DiskStats>,
        rows: &[Row],
    ) {
        let all = [disks.node, disks.images, disks.containers].into_iter().flatten();
        let name = |device| Labels::new(&[("device", &self.device_name(machine::device_numbers(device)))]);
        let by_device: BTreeMap<_, _> = all.map(|disk| (name(disk.device), disk)).collect();
        let (root, of_layers) = (labels("/", None, "", "", ""), disks.containers.map(|disk| name(disk.device)));
        for (family, get) in series::FILESYSTEMS {
            for (device, value) in by_device.iter().filter_map(|(device, disk)| Some((device, get(disk)?))) {
                text.line(family, "", [&root, device], &value, None);
            }
            if let Some(device) = &of_layers {
                for row in rows {
                    row.write(text, family, device, row.layer.as_ref().and_then(get));
                }
            }
        }
        for (family, get) in series::DISKS {
            for (device, disk) in &by_device {
                if let Some(stats) = counters.get(&machine::device_numbers(disk.device)) {
                    text.line(family, "", [&root, device], &get(stats), None);
                }
            }
        }
    }

    fn write_devices(&self, text: &mut Text, rows: &[Row]) {
        let all = || rows.iter().flat_map(|row| row.io.iter().map(move |(device, io)| (row, *device, io)));
        let mut devices = BTreeMap::new();
        for (_, numbers, _) in all() {
            devices.entry(numbers).or_insert_with(|| {
                let (name, major, minor) = (self.device_name(numbers), numbers.0.to_string(), numbers.1.to_string());
                let with = |operation| {
                    Labels::new(&[("device", &name), ("major", &major), ("minor", &minor), ("operation", operation)])
                };
                [Labels::new(&[("device", &name)]), with("Read"), with("Write")]
            });
        }
        let labelled = || all().filter_map(|(row, numbers, io)| Some((row, devices.get(&numbers)?, io)));
        for (family, get) in series::DEVICES {
            for (row, [device, ..], io) in labelled() {
                row.write(text, family, device, Some(get(io)));
            }
        }
        for (row, [_, read, write], io) in labelled() {
            row.write(text, &series::BLOCK_BYTES, read, Some(io.read_bytes));
            row.write(text, &series::BLOCK_BYTES, write, Some(io.written_bytes));
        }
    }

    fn device_name(&self, (major, minor): (u32, u32)) -> String {
        machine::block_device(&self.settings.host_root, (major, minor)).unwrap_or_else(|| format!("{major}:{minor}"))
    }
}

impl Row {
    fn write(&self, text: &mut Text, family: &Family, more: &Labels, value: Option<impl Display>) {
        if let Some(value) = value {
            text.line(family, "", [&self.labels, more], &value, Some(self.unix_millis));
        }
    }
}

impl Network {
    fn new(labels: Labels, interfaces: Vec<Interface>) -> Self {
        let interfaces = interfaces.into_iter().map(|it| (Labels::new(&[("interface", &it.name)]), it)).collect();
        Self { labels, unix_millis: Timestamp::now().as_millisecond(), interfaces }
    }
}

/// Recording rules add up the series that have an image, so a pod's cgroup must have none.
fn labels(id: &str, pod: Option<&Pod>, container: &str, image: &str, name: &str) -> Labels {
    Labels::new(&[
        ("container", container),
        ("id", id),
        ("image", image),
        ("name", name),
        ("namespace", pod.map_or("", Pod::namespace)),
        ("pod", pod.map_or("", Pod::name)),
    ])
}

/// The root cgroup does not count the I/O of a partition, nor on v1 that of a disk that was never throttled.
fn add_node_disks(rows: &mut [Row], disks: &Disks, counters: &BTreeMap<(u32, u32), DiskStats>) {
    let root = labels("/", None, "", "", "");
    let Some(row) = rows.iter_mut().find(|row| row.labels == root) else { return };
    for disk in [disks.node, disks.images, disks.containers].into_iter().flatten() {
        let device = machine::device_numbers(disk.device);
        if let Some(stats) = counters.get(&device) {
            row.io.entry(device).or_insert_with(|| stats.io());
        }
    }
}

/// The kubelet runs cAdvisor with its load reader off, and NodeConformance wants the zeros that this gives.
fn write_load(text: &mut Text, rows: &[Row]) {
    let containers = || rows.iter().filter(|row| row.processes.is_some());
    for row in containers() {
        row.write(text, &series::LOAD, NO_LABELS, Some(0));
    }
    for state in ["iowaiting", "running", "sleeping", "stopped", "uninterruptible"] {
        let state = Labels::new(&[("state", state)]);
        for row in containers() {
            row.write(text, &series::TASK_STATES, &state, Some(0));
        }
    }
}

fn write_cgroups(text: &mut Text, rows: &[Row]) {
    let total = Labels::new(&[("cpu", "total")]);
    for row in rows {
        row.write(text, &series::CPU_USAGE, &total, row.cpu_nanos.map(seconds));
    }
    for (family, get) in series::TIMES {
        for row in rows {
            row.write(text, family, NO_LABELS, get(row));
        }
    }
    for (family, get) in series::COUNTS {
        for row in rows {
            row.write(text, family, NO_LABELS, get(row));
        }
    }
    let [minor, major] =
        ["pgfault", "pgmajfault"].map(|it| Labels::new(&[("failure_type", it), ("scope", "container")]));
    for row in rows {
        row.write(text, &series::PAGE_FAULTS, &minor, Some(row.memory.page_faults));
        row.write(text, &series::PAGE_FAULTS, &major, Some(row.memory.major_page_faults));
    }
    let open_files = Labels::new(&[("ulimit", "max_open_files")]);
    for row in rows {
        row.write(text, &series::ULIMITS, &open_files, row.descriptors.limit);
    }
    write_load(text, rows);
    for (family, get) in series::SPEC {
        for (row, value) in rows.iter().filter_map(|row| Some((row, get(row)?))) {
            text.sample(family, &row.labels, value);
        }
    }
}

fn write_networks(text: &mut Text, networks: &[Network]) {
    for (family, get) in series::INTERFACES {
        for network in networks {
            for (name, interface) in &network.interfaces {
                text.line(family, "", [&network.labels, name], &get(interface), Some(network.unix_millis));
            }
        }
    }
}
