//! Keeps each running container's log within its size and number of files.
//!
//! A log that nobody writes costs nothing. A write rings a one-shot alarm; the size is then checked after a pause that
//! depends on how soon the file would be full, and only then is the alarm set again.

use std::{
    collections::HashMap,
    fs, io,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::future::BoxFuture;
use keelet_host::{fs::if_present, standing};
use keelet_model::{ContainerId, Failure, PodUid};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, Semaphore, oneshot},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    alarms::Alarms,
    disk::{COMPRESSIONS, ROTATIONS},
    files::{LogFiles, SetAside},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How long a steady writer that turns fast can go unnoticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const REOPEN_DEADLINE: Duration = Duration::from_secs(30);

/// When a log is rotated, and how much of it is kept.
#[derive(Clone, Debug)]
pub struct RotationSettings {
    /// `containerLogMaxSize`, in bytes.
    pub max_size: u64,
    /// `containerLogMaxFiles`, the live file included.
    pub max_files: usize,
    /// `containerLogMaxWorkers`: how many logs are compressed at once.
    pub max_workers: usize,
    /// `containerLogMonitorInterval`: the longest wait before a written log is checked, or a failure is tried again.
    /// Collectors count on having this long for a rotated file, so it stays as it is unless `max_files` forbids.
    pub monitor_interval: Duration,
}

/// Asks the runtime to open a container's log path again.
pub type Reopen = Box<dyn Fn(ContainerId) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>;

/// Hears how many bytes of a log were deleted before collectors had had their time.
pub type OnDropped = Box<dyn Fn(u64) + Send + Sync>;

/// Rotates the logs that it is told of. Rotation stops when this is dropped.
pub struct Rotator {
    shared: Arc<Shared>,
    watched: Mutex<HashMap<PodUid, Vec<Watched>>>,
}

struct Watched {
    id: ContainerId,
    /// The container's task ends when this is dropped, but never in the middle of a rotation.
    _alive: oneshot::Receiver<()>,
}

struct Shared {
    settings: RotationSettings,
    reopen: Reopen,
    on_dropped: OnDropped,
    alarms: OnceLock<Option<Alarms>>,
    compressors: Semaphore,
}

impl Rotator {
    /// Watches nothing yet.
    pub fn new(settings: RotationSettings, reopen: Reopen, on_dropped: OnDropped) -> Self {
        let compressors = Semaphore::new(settings.max_workers.clamp(1, 64));
        let shared = Arc::new(Shared { settings, reopen, on_dropped, alarms: OnceLock::new(), compressors });
        Self { shared, watched: Mutex::default() }
    }

    /// From now on, rotates these logs of the pod and no others. Call it inside the tokio runtime.
    pub fn set_logs(&self, pod: &PodUid, logs: Vec<(ContainerId, PathBuf)>) {
        let mut pods = self.watched.lock();
        let mut watched = pods.remove(pod).unwrap_or_default();
        watched.retain(|each| logs.iter().any(|(id, _)| *id == each.id));
        for (id, path) in logs {
            if !watched.iter().any(|each| each.id == id) {
                watched.reserve_exact(1);
                watched.push(self.watch(id, path));
            }
        }
        if !watched.is_empty() {
            pods.insert(pod.clone(), watched);
        }
    }

    fn watch(&self, id: ContainerId, path: PathBuf) -> Watched {
        self.shared.alarms.get_or_init(|| {
            Alarms::start().inspect_err(|error| tracing::warn!(%error, "no inotify: polling container logs")).ok()
        });
        let (forgotten, _alive) = oneshot::channel();
        let log = Log {
            id: id.clone(),
            files: Arc::new(LogFiles::new(path)),
            bell: Arc::default(),
            shared: self.shared.clone(),
            compressing: None,
            dropped: Dropped::default(),
        };
        standing::spawn_finite("the rotation of a container's log", log.run(forgotten));
        Watched { id, _alive }
    }
}

struct Log {
    id: ContainerId,
    files: Arc<LogFiles>,
    bell: Arc<Notify>,
    shared: Arc<Shared>,
    compressing: Option<JoinHandle<()>>,
    dropped: Dropped,
}

/// What was deleted of one log before collectors had had their time.
#[derive(Default)]
struct Dropped {
    times: u64,
    bytes: u64,
}

struct Check {
    /// Bytes written since the previous check.
    growth: u64,
    size: u64,
    armed: bool,
}

impl Log {
    async fn run(mut self, mut forgotten: oneshot::Sender<()>) {
        let RotationSettings { max_size, monitor_interval, .. } = self.shared.settings;
        let longest = monitor_interval.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let (mut size, mut pause, mut failures) = (0, SHORTEST_PAUSE, 0_u32);
        loop {
            // Boxed, so that the many tasks that only wait stay small.
            let check = Box::pin(self.check(size)).await;
            let wait = async {
                match check {
                    Ok(check) => {
                        size = check.size;
                        failures = 0;
                        pause = next_pause(pause, check.growth, max_size.saturating_sub(size)).min(longest);
                        if check.armed {
                            let quiet_since = Instant::now();
                            self.bell.notified().await;
                            if quiet_since.elapsed() > longest {
                                pause = SHORTEST_PAUSE;
                            }
                        }
                        sleep(pause).await;
                    }
                    Err(error) => {
                        failures = failures.saturating_add(1);
                        // A first failure is usual for a container that has just exited.
                        if failures > 1 && failures.is_power_of_two() {
                            let path = self.files.live.display();
                            tracing::warn!(%path, %error, failures, "cannot rotate a container log");
                        }
                        sleep(LONGEST_PAUSE.saturating_mul(failures).min(monitor_interval.max(SHORTEST_PAUSE))).await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = forgotten.closed() => return,
                () = wait => {}
            }
        }
    }

    /// Sets the alarm, and rotates the log if it is full.
    async fn check(&mut self, previous_size: u64) -> io::Result<Check> {
        let found = self.arm_and_measure().await?;
        let growth = found.map_or(0, |(size, _)| size.saturating_sub(previous_size));
        if let Some((size, armed)) = found.filter(|(size, _)| *size < self.shared.settings.max_size.max(1)) {
            return Ok(Check { growth, size, armed });
        }
        Box::pin(self.rotate(found.is_some())).await?;
        let (size, _) = self.arm_and_measure().await?.ok_or(io::Error::other("the runtime made no new log file"))?;
        Ok(Check { growth, size, armed: false })
    }

    /// The live file's size, and whether the alarm is set.
    async fn arm_and_measure(&self) -> io::Result<Option<(u64, bool)>> {
        let (files, bell, shared) = (self.files.clone(), self.bell.clone(), self.shared.clone());
        ROTATIONS
            .run(&self.files.live, move || {
                let alarms = shared.alarms.get().and_then(Option::as_ref);
                let armed = alarms.is_some_and(|alarms| alarms.arm(&files.live, bell).is_ok());
                // A link is Docker's, which rotates its own logs.
                let metadata = if_present(fs::symlink_metadata(&files.live))?;
                Ok(metadata.map(|metadata| (if metadata.is_file() { metadata.len() } else { 0 }, armed)))
            })
            .await
    }

    /// Without a live file, an earlier rotation was cut short, and only its second half is left to do.
    async fn rotate(&mut self, live_exists: bool) -> io::Result<()> {
        let rotated = if live_exists { Some(self.set_aside().await?) } else { None };
        let reopened = timeout(REOPEN_DEADLINE, (self.shared.reopen)(self.id.clone())).await;
        if let Err(failure) = reopened.unwrap_or_else(|_| Err(Failure::unknown("the runtime did not answer"))) {
            if let Some(rotated) = rotated {
                let files = self.files.clone();
                ROTATIONS.run(&self.files.live, move || files.put_back(&rotated)).await?;
            }
            return Err(io::Error::other(failure.context("reopening the log")));
        }
        self.compress_in_background();
        Ok(())
    }

    async fn set_aside(&mut self) -> io::Result<PathBuf> {
        let RotationSettings { max_files, monitor_interval: grace, .. } = self.shared.settings;
        let files = self.files.clone();
        let SetAside { rotated, dropped_bytes } =
            ROTATIONS.run(&self.files.live, move || files.set_aside(max_files, grace)).await?;
        if dropped_bytes > 0 {
            (self.shared.on_dropped)(dropped_bytes);
            self.dropped.times += 1;
            self.dropped.bytes += dropped_bytes;
            if self.dropped.times.is_power_of_two() {
                tracing::warn!(
                    path = %self.files.live.display(),
                    dropped_bytes = self.dropped.bytes,
                    "a container writes so fast that its rotated logs are deleted before collectors may have read \
                     them: raise containerLogMaxSize or containerLogMaxFiles"
                );
            }
        }
        Ok(rotated)
    }

    /// Rotation never waits for this: a writer can be faster than gzip. The next round takes what this one misses.
    fn compress_in_background(&mut self) {
        if self.compressing.as_ref().is_some_and(|task| !task.is_finished()) {
            return;
        }
        self.compressing = Some(tokio::spawn(compress(self.files.clone(), self.shared.clone())));
    }
}

async fn compress(files: Arc<LogFiles>, shared: Arc<Shared>) {
    let grace = shared.settings.monitor_interval;
    loop {
        let turn = shared.compressors.acquire().await;
        let to_compress = files.clone();
        match COMPRESSIONS.run(&files.live, move || to_compress.compress_older(grace)).await {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => {
                return tracing::warn!(path = %files.live.display(), %error, "cannot compress a rotated container log");
            }
        }
        drop(turn);
        sleep(grace).await;
    }
}

/// Half the time that `room` lasts at the rate of `growth` in `last`, and at most twice `last`.
fn next_pause(last: Duration, growth: u64, room: u64) -> Duration {
    let factor = (room as f64 / growth.max(1) as f64 / 2.0).min(2.0);
    last.mul_f64(if growth == 0 { 2.0 } else { factor }).max(SHORTEST_PAUSE)
}
