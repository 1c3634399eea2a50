//! Learns from the kernel that memory is running short, between two periodic measurements.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    time::Duration,
};

use keelet_model::usage::Supply;
use rustix::event::{EventfdFlags, eventfd};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

use super::{Cgroup, Cgroups, Memory};
use crate::kernel;

/// The least time between two measurements, however often the kernel calls.
const SHORTEST_PERIOD: Duration = Duration::from_millis(250);
/// About as fast as a process can fill memory, in bytes a second.
const FILL_RATE: u64 = 2 << 30;

/// Whose memory is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryScope {
    /// `memory.available`
    Node,
    /// `allocatableMemory.available`
    Pods,
}

/// v1 signals when usage crosses a level, and when it reclaims. v2 has no levels: it signals stalls and a limit that is
/// met, and in between the alarm measures again as soon as the remaining room could have been filled.
pub struct MemoryAlarm {
    cgroups: Cgroups,
    scope: MemoryScope,
    threshold_bytes: u64,
    signals: Vec<AsyncFd<OwnedFd>>,
    /// The usage at which v1 was asked to signal.
    level: Option<u64>,
    was_short: bool,
    next_measurement: Instant,
}

impl Cgroups {
    /// The capacity less the working set. For the pods, the capacity is the limit of `kubepods`.
    pub fn available_memory(&self, scope: MemoryScope) -> Option<Supply> {
        self.measure(scope).map(|(_, _, supply)| supply)
    }

    /// The cgroup whose memory it is. `None` for the pods' without `cgroupsPerQOS`.
    pub fn of_scope(&self, scope: MemoryScope) -> Option<Cgroup> {
        if scope == MemoryScope::Node { Some(self.at("/")) } else { self.all_pods() }
    }

    /// An alarm for when less than `threshold_bytes` is available.
    pub fn memory_alarm(&self, scope: MemoryScope, threshold_bytes: u64) -> MemoryAlarm {
        MemoryAlarm {
            cgroups: self.clone(),
            scope,
            threshold_bytes,
            signals: Vec::new(),
            level: None,
            was_short: false,
            next_measurement: Instant::now(),
        }
    }

    fn measure(&self, scope: MemoryScope) -> Option<(Cgroup, Memory, Supply)> {
        let machine = || kernel::kibibytes(&self.at("/").for_root("proc/meminfo")?, "MemTotal:");
        let cgroup = self.of_scope(scope)?;
        let memory = cgroup.memory()?;
        let capacity = match scope {
            MemoryScope::Node => machine()?.saturating_sub(self.unavailable_bytes()),
            MemoryScope::Pods => cgroup.memory_limit().or_else(machine)?,
        };
        Some((cgroup, memory, Supply { available: capacity.saturating_sub(memory.working_set_bytes), capacity }))
    }
}

impl MemoryAlarm {
    /// Returns each time that the available memory falls under the threshold. Cancel safe.
    pub async fn fallen(&mut self) {
        loop {
            sleep_until(self.next_measurement).await;
            let now = Instant::now();
            let Some((cgroup, memory, supply)) = self.cgroups.measure(self.scope) else {
                self.next_measurement = now + Duration::from_secs(10);
                continue;
            };
            self.next_measurement = now + SHORTEST_PERIOD;
            let short = supply.available < self.threshold_bytes;
            if !std::mem::replace(&mut self.was_short, short) && short {
                return;
            }
            // The kernel's usage counts inactive files, which the working set does not.
            let level = supply.capacity.saturating_sub(self.threshold_bytes).saturating_add(memory.inactive_file_bytes);
            if self.arm(cgroup, level).await {
                // The level may have been crossed meanwhile.
                continue;
            }
            let room = supply.available.saturating_sub(self.threshold_bytes);
            let time_limit = match self.cgroups.is_v2() || self.signals.is_empty() {
                true => Duration::from_millis((room / (FILL_RATE / 1000)).clamp(500, 10_000)),
                false => Duration::from_secs(10),
            };
            let _ = tokio::time::timeout(time_limit, signalled(&self.signals)).await;
        }
    }

    /// Whether the signals were set up anew.
    async fn arm(&mut self, cgroup: Cgroup, level: u64) -> bool {
        let v2 = self.cgroups.is_v2();
        if self.level.is_some_and(|armed| v2 || armed.abs_diff(level) <= self.threshold_bytes / 16) {
            return false;
        }
        // Registering waits for every CPU.
        let opened = self.cgroups.blocking(move |_| if v2 { Ok(open_v2(&cgroup)) } else { open_v1(&cgroup, level) });
        let opened = opened.await.unwrap_or_else(|failure| {
            tracing::debug!(%failure, "the kernel will not signal memory shortage");
            Vec::new()
        });
        let interest = if v2 { Interest::PRIORITY } else { Interest::READABLE };
        self.signals = opened.into_iter().filter_map(|fd| crate::socket::register(fd, interest).ok()).collect();
        self.level = Some(level);
        true
    }
}

async fn signalled(signals: &[AsyncFd<OwnedFd>]) {
    if signals.is_empty() {
        return std::future::pending().await;
    }
    // Readiness is edge-triggered, so each signal wakes this once and nothing needs reading.
    let waits = signals.iter().map(|signal| Box::pin(signal.ready(Interest::READABLE | Interest::PRIORITY)));
    if let (Ok(mut ready), ..) = futures::future::select_all(waits).await {
        ready.clear_ready();
    }
}

fn open_v1(cgroup: &Cgroup, level: u64) -> io::Result<Vec<OwnedFd>> {
    let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let register = |name, argument: &str| {
        let path = cgroup.file(name).ok_or(io::ErrorKind::NotFound)?;
        let watched = File::open(&path)?;
        let request = format!("{} {} {argument}", signal.as_raw_fd(), watched.as_raw_fd());
        kernel::write(&path.with_file_name("cgroup.event_control"), request)
    };
    register("memory.usage_in_bytes", &level.to_string())?;
    // Usage stands still while a process grows at the expense of the cache. Not every kernel has this signal.
    let _ = register("memory.pressure_level", "low,local");
    Ok(vec![signal])
}

fn open_v2(cgroup: &Cgroup) -> Vec<OwnedFd> {
    let stalls = cgroup.file("memory.pressure").and_then(|path| {
        let mut trigger = File::options().read(true).write(true).open(path).ok()?;
        // 20 ms of stalls within 2 s, the shortest window that needs no CAP_SYS_RESOURCE.
        trigger.write_all(b"some 20000 2000000\0").ok().map(|()| trigger)
    });
    let events = cgroup.file("memory.events.local").and_then(|path| File::open(path).ok());
    stalls.into_iter().chain(events).map(OwnedFd::from).collect()
}
