//! Slices, through systemd's D-Bus API.

use std::{
    fmt::Write,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use keelet_model::{Failure, FailureKind, Peer, resources::CgroupLimits};
use keelet_retry::Backoff;
use serde::Serialize;
use tokio::sync::Mutex;
use zbus::{Connection, DynamicType, Message, ObjectPath, Variant};

use super::limits::{Absent, weight};
use crate::bus::{self, Object, SYSTEMD, error_name};

const DEFAULT_PERIOD_US: u64 = 100_000;
const JOB_TIMEOUT: Duration = Duration::from_secs(30);

type Properties = Vec<(&'static str, Variant<'static>)>;
/// An entry of `ListUnitsByPatterns`. The unit's name comes first.
type Listed<'a> = (&'a str, &'a str, &'a str, &'a str, &'a str, &'a str, ObjectPath<'a>, u32, &'a str, ObjectPath<'a>);

pub(super) struct Systemd {
    host_root: PathBuf,
    v2: bool,
    connection: Mutex<Option<Connection>>,
}

impl Systemd {
    pub(super) fn new(host_root: &Path, v2: bool) -> Self {
        Self { host_root: host_root.to_owned(), v2, connection: Mutex::new(None) }
    }

    /// `running` is whether the slice's cgroup exists.
    pub(super) async fn ensure_slice(&self, slice: &str, limits: &CgroupLimits, running: bool) -> Result<(), Failure> {
        let io = if self.v2 { "IOAccounting" } else { "BlockIOAccounting" };
        let mut properties = self.properties(limits, Absent::Keep);
        properties.extend(["CPUAccounting", "MemoryAccounting", "TasksAccounting", io].map(|it| (it, true.into())));
        // With the default dependencies, a shutdown would stop the pods in no order.
        properties.push(("DefaultDependencies", false.into()));
        let others: &[(&str, Properties)] = &[];
        let started = match self.call("StartTransientUnit", &(slice, "replace", properties, others)).await {
            Err(error) if error_name(&error).as_deref() == Some("UnitExists") => {
                self.set_limits(slice, limits, Absent::Lift).await?;
                if running {
                    return Ok(());
                }
                self.call("StartUnit", &(slice, "replace")).await
            }
            started => started,
        };
        self.finish(started).await.map_err(|error| failure("start", slice, &error))
    }

    pub(super) async fn set_limits(&self, unit: &str, limits: &CgroupLimits, absent: Absent) -> Result<(), Failure> {
        let set = self.call("SetUnitProperties", &(unit, true, self.properties(limits, absent))).await;
        set.map(drop).map_err(|error| failure("limit", unit, &error))
    }

    /// The loaded units that match any of the patterns, in whatever state.
    pub(super) async fn units(&self, patterns: &[&str]) -> Result<Vec<String>, Failure> {
        self.list(patterns).await.map_err(|error| failure("list", "its units", &error))
    }

    async fn list(&self, patterns: &[&str]) -> zbus::Result<Vec<String>> {
        let reply = self.call("ListUnitsByPatterns", &(Vec::<&str>::new(), patterns)).await?;
        Ok(reply.body().deserialize::<Vec<Listed<'_>>>()?.iter().map(|unit| unit.0.to_owned()).collect())
    }

    /// Stops a slice that has no processes. A failed unit in it would stay loaded for good, and the slice with it.
    pub(super) async fn remove_slice(&self, slice: &str) -> Result<(), Failure> {
        let removal = async {
            let stopping = self.call("StopUnit", &(slice, "replace")).await;
            // As a rule the job is over by the next call, and systemd has forgotten the slice.
            if stopping.is_ok() && self.list(&[slice]).await?.is_empty() {
                return Ok(());
            }
            unless_gone(self.finish(stopping).await)?;
            let path = unit_path(slice);
            let unit = Object { path: &path, interface: "org.freedesktop.systemd1.Unit", ..SYSTEMD };
            let members = unit.property(&self.connection().await?, "RequiredBy").await?;
            let members = Vec::<String>::try_from(members.body().deserialize::<Variant<'_>>()?)?;
            for unit in members.iter().map(String::as_str).chain([slice]) {
                unless_gone(self.call("ResetFailedUnit", &unit).await.map(drop))?;
            }
            Ok(())
        };
        unless_gone(removal.await).map_err(|error| failure("stop", slice, &error))
    }

    fn properties(&self, limits: &CgroupLimits, absent: Absent) -> Properties {
        let shares = Some(limits.cpu_shares).filter(|shares| *shares > 0);
        // systemd stores whole percents. Rounding up keeps the quota at least that of the containers.
        let quota = limits.cpu_quota.map(|quota| {
            (quota.quota_us.saturating_mul(1_000_000) / quota.period_us.max(1)).div_ceil(10_000).saturating_mul(10_000)
        });
        let period = limits.cpu_quota.map(|quota| quota.period_us).filter(|period| *period != DEFAULT_PERIOD_US);
        let limit = |value: Option<u64>| value.or((absent == Absent::Lift).then_some(u64::MAX));
        let protection = limits.memory_protection.filter(|_| self.v2);
        let values = [
            ("MemoryMin", protection.map(|protection| protection.min)),
            ("MemoryLow", protection.map(|protection| protection.low)),
            if self.v2 { ("CPUWeight", shares.map(weight)) } else { ("CPUShares", shares) },
            (if self.v2 { "MemoryMax" } else { "MemoryLimit" }, limit(limits.memory_bytes)),
            ("CPUQuotaPerSecUSec", limit(quota)),
            ("CPUQuotaPeriodUSec", period),
            ("TasksMax", limit(limits.pids)),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect()
    }

    /// Waits for the job that a call queued. A slice's job is over almost at once, so asking costs less than a
    /// subscription, which has systemd announce every change to every unit.
    async fn finish(&self, queued: zbus::Result<Message>) -> zbus::Result<()> {
        let path = queued?.body().deserialize::<ObjectPath<'_>>()?.to_string();
        let job = Object { path: &path, interface: "org.freedesktop.systemd1.Job", ..SYSTEMD };
        let started = Instant::now();
        let mut backoff = Backoff::new(Duration::from_millis(2), Duration::from_millis(500));
        while started.elapsed() < JOB_TIMEOUT {
            if let Err(error) = job.property(&self.connection().await?, "State").await {
                return unless_gone(Err(error));
            }
            backoff.wait().await;
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("the job {path} has not finished")).into())
    }

    async fn call(&self, method: &str, arguments: &(impl Serialize + DynamicType + Sync)) -> zbus::Result<Message> {
        let reply = SYSTEMD.call(&self.connection().await?, method, arguments).await;
        if reply.as_ref().is_err_and(|error| kind(error) != FailureKind::Failed) {
            *self.connection.lock().await = None;
        }
        reply
    }

    /// The bus is preferred, because on its private socket systemd sends every signal unasked.
    async fn connection(&self) -> zbus::Result<Connection> {
        let mut current = self.connection.lock().await;
        if let Some(open) = current.as_ref().filter(|connection| !connection.is_closed()) {
            return Ok(open.clone());
        }
        let through_bus = async {
            let connection = bus::system_bus(&self.host_root).await?;
            SYSTEMD.property(&connection, "Version").await.map(|_| connection)
        };
        let connection = match tokio::time::timeout(Duration::from_secs(5), through_bus).await {
            Ok(Ok(connection)) => connection,
            _ => bus::private_socket(&self.host_root).await?,
        };
        Ok(current.insert(connection).clone())
    }
}

/// Removes the limits that systemd keeps for a slice that it made itself, for a container that named it.
pub(super) fn remove_settings(host_root: &Path, slice: &str) -> io::Result<()> {
    crate::fs::remove_tree(&host_root.join(format!("run/systemd/system.control/{slice}.d")))
}

fn unit_path(unit: &str) -> String {
    let mut path = format!("{}/unit/", SYSTEMD.path);
    for byte in unit.bytes() {
        let _ = if byte.is_ascii_alphanumeric() { path.write_char(byte.into()) } else { write!(path, "_{byte:02x}") };
    }
    path
}

fn unless_gone(result: zbus::Result<()>) -> zbus::Result<()> {
    result.or_else(|error| match error_name(&error).as_deref() {
        Some("NoSuchUnit" | "NoSuchJob" | "UnknownObject" | "UnknownInterface") => Ok(()),
        _ => Err(error),
    })
}

fn kind(error: &zbus::Error) -> FailureKind {
    match (error, error_name(error).as_deref()) {
        (zbus::Error::InputOutput(error), _) if error.kind() == io::ErrorKind::TimedOut => FailureKind::Unknown,
        (_, Some("NoReply" | "Timeout" | "TimedOut")) => FailureKind::Unknown,
        (_, None | Some("ServiceUnknown" | "NameHasNoOwner" | "Disconnected")) => FailureKind::Unavailable,
        _ => FailureKind::Failed,
    }
}

fn failure(verb: &str, unit: &str, error: &zbus::Error) -> Failure {
    Failure::new(kind(error), format!("cannot have systemd {verb} {unit}: {error}")).with_peer(Peer::Systemd)
}
