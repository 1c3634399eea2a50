//! What a cgroup uses, read from its files at the moment of asking. `None` is a cgroup or a file that is not there.

use std::{
    collections::BTreeMap,
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use rustix::fs::CWD;

use super::{
    held::Directories,
    kill,
    tree::{Tree, controller_of},
};
use crate::kernel::{self, field, kibibytes, ticks_to_nanos};

/// v1 shows no limit as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone)]
pub struct Cgroup {
    tree: Arc<Tree>,
    path: String,
    /// See [`Cgroup::held_open`].
    held: Option<Arc<Directories>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    pub user_nanos: u64,
    pub system_nanos: u64,
    pub throttling: Throttling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_nanos: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CpuSettings {
    /// On v2, the shares that the weight stands for.
    pub shares: Option<u64>,
    pub quota_us: Option<u64>,
    pub period_us: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub usage_bytes: u64,
    /// The usage, less the cached files that have not been used lately.
    pub working_set_bytes: u64,
    pub rss_bytes: u64,
    pub cache_bytes: u64,
    pub mapped_file_bytes: u64,
    pub active_file_bytes: u64,
    pub inactive_file_bytes: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
    /// v1 has the first among the other figures, and v2 the second.
    swap_bytes: Option<u64>,
    kernel_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryDetails {
    pub peak_bytes: Option<u64>,
    /// How often the usage met the limit.
    pub limit_hits: Option<u64>,
    pub oom_kills: Option<u64>,
    pub kernel_bytes: Option<u64>,
    /// `memory.min`, or on v1 the soft limit.
    pub reservation_bytes: Option<u64>,
    /// Only v1 limits the two together.
    pub memory_and_swap_limit_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Swap {
    pub usage_bytes: u64,
    /// Only v2 limits swap apart from memory.
    pub limit_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceIo {
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub reads: u64,
    pub writes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
    Io,
}

/// Pressure stall information: the time in which some, or all, of the tasks waited for a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pressure {
    pub some: Stall,
    pub full: Stall,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stall {
    pub total_us: u64,
    /// Percentages over 10, 60 and 300 seconds.
    pub averages: [f64; 3],
}

impl Cgroup {
    pub(super) fn new(tree: Arc<Tree>, path: String) -> Self {
        Self { tree, path, held: None }
    }

    /// For reading many files at once. The copy holds descriptors, so it is not for keeping.
    pub fn held_open(&self) -> Self {
        let held = self.held.clone().unwrap_or_else(|| Directories::new(&self.tree, None, &self.path));
        Self { held: Some(held), ..self.clone() }
    }

    /// It is held open if this one is.
    pub(super) fn child(&self, name: &str) -> Self {
        let held = self.held.clone().map(|parent| Directories::new(&self.tree, Some(parent), name));
        Self { tree: self.tree.clone(), path: [self.path.trim_end_matches('/'), name].join("/"), held }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn exists(&self) -> bool {
        match &self.held {
            Some(held) => held.of(&self.tree, "memory").is_some(),
            None => self.tree.directory("memory", &self.path).is_some_and(|directory| directory.exists()),
        }
    }

    /// When the kernel first showed the cgroup's files.
    pub fn created(&self) -> Option<SystemTime> {
        self.tree.directory("memory", &self.path)?.join("cgroup.procs").metadata().ok()?.modified().ok()
    }

    /// All the CPU time that it has used.
    pub fn cpu_nanos(&self) -> Option<u64> {
        if !self.tree.is_v2() {
            return self.number("cpuacct.usage");
        }
        let counted = self.read("cpu.stat").and_then(|stat| field(&stat, "usage_usec"));
        counted.map(|micros| micros.saturating_mul(1000)).or_else(|| {
            // The root has no such file before Linux 5.8. Idle time, I/O waits and stolen time are left out.
            let stat = self.for_root("proc/stat")?;
            let columns = stat.lines().next()?.split_ascii_whitespace().skip(1).take(7).enumerate();
            let busy = columns.filter(|(at, _)| !matches!(at, 3 | 4)).filter_map(|(_, ticks)| ticks.parse().ok());
            Some(ticks_to_nanos(busy.fold(0, u64::saturating_add)))
        })
    }

    /// `settings` is this cgroup's own reading.
    pub fn cpu(&self, settings: &CpuSettings) -> Option<Cpu> {
        // On v1 this file tells only of throttling.
        let is_needed = self.tree.is_v2() || settings.quota_us.is_some();
        let stat = is_needed.then(|| self.read("cpu.stat")).flatten().unwrap_or_default();
        let count = |key| field(&stat, key).unwrap_or_default();
        let nanos = |key| field(&stat, key).map(|micros| micros.saturating_mul(1000));
        let throttling = Throttling {
            periods: count("nr_periods"),
            throttled_periods: count("nr_throttled"),
            throttled_nanos: nanos("throttled_usec").unwrap_or_else(|| count("throttled_time")),
        };
        if self.tree.is_v2() {
            return Some(Cpu { user_nanos: nanos("user_usec")?, system_nanos: nanos("system_usec")?, throttling });
        }
        let ticks = self.read("cpuacct.stat")?;
        let [user, system] = ["user", "system"].map(|key| field(&ticks, key).map(ticks_to_nanos));
        Some(Cpu { user_nanos: user?, system_nanos: system?, throttling })
    }

    pub fn cpu_settings(&self) -> CpuSettings {
        if !self.tree.is_v2() {
            let [shares, quota_us, period_us] =
                ["cpu.shares", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|name| self.number(name));
            return CpuSettings { shares, quota_us, period_us };
        }
        let max = self.read("cpu.max").unwrap_or_default();
        let mut halves = max.split_ascii_whitespace().map(|half| half.parse().ok());
        CpuSettings {
            shares: self.number("cpu.weight").map(|weight| 2 + (weight.clamp(1, 10_000) - 1) * 262_142 / 9999),
            quota_us: halves.next().flatten(),
            period_us: halves.next().flatten(),
        }
    }

    pub fn memory(&self) -> Option<Memory> {
        let Some(stat) = self.read("memory.stat") else { return self.machine_memory() };
        let mut memory = Memory::default();
        // On v1, only the totals count the cgroups below.
        let prefix = self.either("total_", "");
        for (key, value) in stat.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' ')) {
            let slot = match key {
                "anon" | "rss" => &mut memory.rss_bytes,
                "file" | "cache" => &mut memory.cache_bytes,
                "file_mapped" | "mapped_file" => &mut memory.mapped_file_bytes,
                "active_file" => &mut memory.active_file_bytes,
                "inactive_file" => &mut memory.inactive_file_bytes,
                "pgfault" => &mut memory.page_faults,
                "pgmajfault" => &mut memory.major_page_faults,
                "swap" => memory.swap_bytes.insert(0),
                "kernel" => memory.kernel_bytes.insert(0),
                _ => continue,
            };
            *slot = value.parse().ok()?;
        }
        let of_root = || (self.path == "/").then_some(memory.rss_bytes.saturating_add(memory.cache_bytes));
        memory.usage_bytes = self.number(self.either("memory.usage_in_bytes", "memory.current")).or_else(of_root)?;
        memory.working_set_bytes = memory.usage_bytes.saturating_sub(memory.inactive_file_bytes);
        Some(memory)
    }

    pub fn memory_limit(&self) -> Option<u64> {
        self.limit(self.either("memory.limit_in_bytes", "memory.max"))
    }

    /// `memory` is this cgroup's own reading.
    pub fn memory_details(&self, memory: &Memory) -> MemoryDetails {
        let events = self.read(self.either("memory.oom_control", "memory.events")).unwrap_or_default();
        MemoryDetails {
            peak_bytes: self.number(self.either("memory.max_usage_in_bytes", "memory.peak")),
            limit_hits: if self.tree.is_v2() { field(&events, "max") } else { self.number("memory.failcnt") },
            oom_kills: field(&events, "oom_kill"),
            kernel_bytes: memory.kernel_bytes.or_else(|| self.number("memory.kmem.usage_in_bytes")),
            reservation_bytes: self.limit(self.either("memory.soft_limit_in_bytes", "memory.min")),
            memory_and_swap_limit_bytes: self.limit("memory.memsw.limit_in_bytes"),
        }
    }

    /// `memory` is this cgroup's own reading.
    pub fn swap(&self, memory: &Memory) -> Option<Swap> {
        if let Some(info) = self.for_root("proc/meminfo") {
            let (total, free) = (kibibytes(&info, "SwapTotal:")?, kibibytes(&info, "SwapFree:")?);
            return Some(Swap { usage_bytes: total.saturating_sub(free), limit_bytes: Some(total) });
        }
        if !self.tree.is_v2() {
            return Some(Swap { usage_bytes: memory.swap_bytes?, limit_bytes: None });
        }
        Some(Swap { usage_bytes: self.number("memory.swap.current")?, limit_bytes: self.limit("memory.swap.max") })
    }

    /// Threads, which is what a PID limit counts.
    pub fn tasks(&self) -> Option<u64> {
        self.number("pids.current")
    }

    pub fn task_limit(&self) -> Option<u64> {
        self.limit("pids.max")
    }

    /// The processes in it and under it.
    pub fn processes(&self) -> Vec<u32> {
        // Each directory in it adds a link.
        if let Some(directory) = self.held.as_ref().and_then(|held| held.of(&self.tree, "memory"))
            && rustix::fs::fstat(directory).is_ok_and(|stat| stat.st_nlink == 2)
        {
            return kill::members_at(directory, Path::new("cgroup.procs"));
        }
        let directories = self.tree.directory("memory", &self.path).into_iter().flat_map(kill::subtree);
        directories.flat_map(|directory| kill::members(&directory)).collect()
    }

    /// By major and minor device number.
    pub fn io(&self) -> BTreeMap<(u32, u32), DeviceIo> {
        let mut devices = BTreeMap::new();
        let mut note = |device: &str, key: &str, value: &str| {
            let (major, minor) = device.split_once(':')?;
            let io: &mut DeviceIo = devices.entry((major.parse().ok()?, minor.parse().ok()?)).or_default();
            *match key {
                "rbytes" => &mut io.read_bytes,
                "wbytes" => &mut io.written_bytes,
                "rios" => &mut io.reads,
                "wios" => &mut io.writes,
                _ => return None,
            } = value.parse().ok()?;
            Some(())
        };
        if self.tree.is_v2() {
            for (device, pairs) in
                self.read("io.stat").iter().flat_map(|it| it.lines()).flat_map(|it| it.split_once(' '))
            {
                for (key, value) in pairs.split(' ').filter_map(|pair| pair.split_once('=')) {
                    note(device, key, value);
                }
            }
        } else {
            for (name, read, write) in [("io_service_bytes", "rbytes", "wbytes"), ("io_serviced", "rios", "wios")] {
                let text = self.read(&format!("blkio.throttle.{name}_recursive"));
                let text = text.or_else(|| self.read(&format!("blkio.throttle.{name}"))).unwrap_or_default();
                for line in text.lines() {
                    let mut words = line.split(' ');
                    match [words.next(), words.next(), words.next()] {
                        [Some(device), Some("Read"), Some(value)] => note(device, read, value),
                        [Some(device), Some("Write"), Some(value)] => note(device, write, value),
                        _ => None,
                    };
                }
                // A cgroup that has used no device is in neither file.
                if !text.contains(':') {
                    break;
                }
            }
        }
        devices.retain(|_, io| *io != DeviceIo::default());
        devices
    }

    /// Only on v2, in a kernel that has it switched on.
    pub fn pressure(&self, resource: Resource) -> Option<Pressure> {
        let (own, machine) = match resource {
            _ if !self.tree.is_v2() => return None,
            Resource::Cpu => ("cpu.pressure", "proc/pressure/cpu"),
            Resource::Memory => ("memory.pressure", "proc/pressure/memory"),
            Resource::Io => ("io.pressure", "proc/pressure/io"),
        };
        let text = self.read(own).or_else(|| self.for_root(machine))?;
        let stall = |kind| {
            let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
            let mut values = line.split(' ').filter_map(|pair| Some(pair.split_once('=')?.1));
            let mut average = || values.next()?.parse().ok();
            let averages = [average()?, average()?, average()?];
            Some(Stall { averages, total_us: values.next()?.parse().ok()? })
        };
        Some(Pressure { some: stall("some")?, full: stall("full").unwrap_or_default() })
    }

    pub(super) fn file(&self, name: &str) -> Option<PathBuf> {
        self.tree.file(&self.path, name)
    }

    pub(super) fn for_root(&self, file: &str) -> Option<String> {
        if self.path == "/" { kernel::read(self.tree.host_root().join(file)) } else { None }
    }

    /// For a v2 root that has no `memory.stat`.
    fn machine_memory(&self) -> Option<Memory> {
        let info = self.for_root("proc/meminfo")?;
        let bytes = |key| kibibytes(&info, key).unwrap_or_default();
        let usage_bytes = kibibytes(&info, "MemTotal:")?.saturating_sub(bytes("MemFree:"));
        Some(Memory {
            usage_bytes,
            working_set_bytes: usage_bytes.saturating_sub(bytes("Inactive(file):")),
            rss_bytes: bytes("AnonPages:"),
            cache_bytes: bytes("Cached:"),
            mapped_file_bytes: bytes("Mapped:"),
            active_file_bytes: bytes("Active(file):"),
            inactive_file_bytes: bytes("Inactive(file):"),
            ..Memory::default()
        })
    }

    fn either(&self, v1: &'static str, v2: &'static str) -> &'static str {
        if self.tree.is_v2() { v2 } else { v1 }
    }

    fn read(&self, name: &str) -> Option<String> {
        kernel::record_of(self.open(name)?)
    }

    fn number(&self, name: &str) -> Option<u64> {
        kernel::number_of(self.open(name)?)
    }

    fn open(&self, name: &str) -> Option<File> {
        match &self.held {
            Some(held) => kernel::open(held.of(&self.tree, controller_of(name))?, Path::new(name)),
            None => kernel::open(CWD, &self.file(name)?),
        }
    }

    fn limit(&self, name: &str) -> Option<u64> {
        self.number(name).filter(|limit| *limit < UNLIMITED)
    }
}
