//! The families of `/metrics/cadvisor`, each with the way to get its value.

use keelet_host::{
    cgroup::{DeviceIo, Pressure, Throttling},
    machine::Interface,
};
use keelet_model::usage::Filesystem;

use super::{Row, disk_stats::DiskStats};
use crate::text::{Family, counter, gauge, seconds};

type Series<T, V> = (Family, fn(&T) -> V);

/// Settings, which carry no timestamp.
#[rustfmt::skip]
pub(super) const SPEC: &[Series<Row, Option<u64>>] = &[
    (gauge("container_spec_cpu_period", "CFS period, in microseconds."), |row| row.cpu_settings.period_us),
    (gauge("container_spec_cpu_quota", "CFS quota, in microseconds."), |row| row.cpu_settings.quota_us),
    (gauge("container_spec_cpu_shares", "CPU shares."), |row| row.cpu_settings.shares),
    (gauge("container_spec_memory_limit_bytes", "Memory limit, or 0."), |row| Some(row.memory_limit.unwrap_or(0))),
    (gauge("container_spec_memory_reservation_limit_bytes", "Memory that is kept from reclaim, or 0."),
        |row| Some(row.details.reservation_bytes.unwrap_or(0))),
    (gauge("container_spec_memory_swap_limit_bytes", "Swap limit, or 0. On cgroup v1 it includes memory."),
        |row| Some(row.swap.and_then(|swap| swap.limit_bytes).or(row.details.memory_and_swap_limit_bytes).unwrap_or(0))),
    (gauge("container_start_time_seconds", "Start, in Unix time."), |row| row.started?.as_second().try_into().ok()),
];

#[rustfmt::skip]
pub(super) const COUNTS: &[Series<Row, Option<u64>>] = &[
    (counter("container_cpu_cfs_periods_total", "CFS periods that have passed."), |row| Some(throttling(row)?.periods)),
    (counter("container_cpu_cfs_throttled_periods_total", "CFS periods in which the quota ran out."),
        |row| Some(throttling(row)?.throttled_periods)),
    (gauge("container_file_descriptors", "Open file descriptors."), |row| row.descriptors.open),
    (gauge("container_last_seen", "This reading, in Unix time."), |row| (row.unix_millis / 1000).try_into().ok()),
    (gauge("container_memory_cache", "Page cache, in bytes."), |row| Some(row.memory.cache_bytes)),
    (counter("container_memory_failcnt", "Times that usage met the limit."), |row| row.details.limit_hits),
    (gauge("container_memory_kernel_usage", "Kernel memory, in bytes."), |row| row.details.kernel_bytes),
    (gauge("container_memory_mapped_file", "Mapped files, in bytes."), |row| Some(row.memory.mapped_file_bytes)),
    (gauge("container_memory_max_usage_bytes", "Highest usage so far."), |row| row.details.peak_bytes),
    (gauge("container_memory_rss", "Anonymous memory, in bytes."), |row| Some(row.memory.rss_bytes)),
    (gauge("container_memory_swap", "Swap in use, in bytes."), |row| Some(row.swap?.usage_bytes)),
    (gauge("container_memory_total_active_file_bytes", "Cache used lately."), |row| Some(row.memory.active_file_bytes)),
    (gauge("container_memory_total_inactive_file_bytes", "Cache not used lately."),
        |row| Some(row.memory.inactive_file_bytes)),
    (gauge("container_memory_usage_bytes", "All memory in use."), |row| Some(row.memory.usage_bytes)),
    (gauge("container_memory_working_set_bytes", "Working set."), |row| Some(row.memory.working_set_bytes)),
    (counter("container_oom_events_total", "Processes killed for lack of memory."), |row| row.details.oom_kills),
    (gauge("container_processes", "Processes."), |row| row.processes),
    (gauge("container_sockets", "Open sockets."), |row| row.descriptors.sockets),
    (gauge("container_threads", "Threads."), |row| row.tasks),
    (gauge("container_threads_max", "Thread limit, or 0."), |row| row.tasks.map(|_| row.task_limit.unwrap_or(0))),
];

#[rustfmt::skip]
pub(super) const TIMES: &[Series<Row, Option<f64>>] = &[
    (counter("container_cpu_cfs_throttled_seconds_total", "Time spent throttled."),
        |row| Some(seconds(throttling(row)?.throttled_nanos))),
    (counter("container_cpu_system_seconds_total", "CPU time in the kernel."), |row| Some(seconds(row.cpu?.system_nanos))),
    (counter("container_cpu_user_seconds_total", "CPU time in user mode."), |row| Some(seconds(row.cpu?.user_nanos))),
    (counter("container_pressure_cpu_stalled_seconds_total", "Time in which all tasks waited for CPU."),
        |row| stalled(row.pressure[0])),
    (counter("container_pressure_cpu_waiting_seconds_total", "Time in which some task waited for CPU."),
        |row| waiting(row.pressure[0])),
    (counter("container_pressure_memory_stalled_seconds_total", "Time in which all tasks waited for memory."),
        |row| stalled(row.pressure[1])),
    (counter("container_pressure_memory_waiting_seconds_total", "Time in which some task waited for memory."),
        |row| waiting(row.pressure[1])),
    (counter("container_pressure_io_stalled_seconds_total", "Time in which all tasks waited for I/O."),
        |row| stalled(row.pressure[2])),
    (counter("container_pressure_io_waiting_seconds_total", "Time in which some task waited for I/O."),
        |row| waiting(row.pressure[2])),
];

#[rustfmt::skip]
pub(super) const DEVICES: &[Series<DeviceIo, u64>] = &[
    (counter("container_fs_reads_bytes_total", "Bytes read."), |io| io.read_bytes),
    (counter("container_fs_reads_total", "Reads completed."), |io| io.reads),
    (counter("container_fs_writes_bytes_total", "Bytes written."), |io| io.written_bytes),
    (counter("container_fs_writes_total", "Writes completed."), |io| io.writes),
];

#[rustfmt::skip]
pub(super) const FILESYSTEMS: &[Series<Filesystem, Option<u64>>] = &[
    (gauge("container_fs_inodes_free", "Inodes that are free."), |disk| Some(disk.inodes?.available)),
    (gauge("container_fs_inodes_total", "Inodes."), |disk| Some(disk.inodes?.capacity)),
    (gauge("container_fs_limit_bytes", "Size of the filesystem."), |disk| Some(disk.bytes.capacity)),
    (gauge("container_fs_usage_bytes", "Bytes in use on the filesystem."), |disk| Some(disk.used_bytes)),
];

#[rustfmt::skip]
pub(super) const DISKS: &[Series<DiskStats, f64>] = &[
    (gauge("container_fs_io_current", "Requests in progress."), |disk| disk.in_progress as f64),
    (counter("container_fs_io_time_seconds_total", "Time with a request in progress."), |disk| disk.busy_millis as f64 / 1e3),
    (counter("container_fs_io_time_weighted_seconds_total", "That time, weighted by the number of requests."),
        |disk| disk.weighted_millis as f64 / 1e3),
    (counter("container_fs_read_seconds_total", "Time spent on reads."), |disk| disk.read_millis as f64 / 1e3),
    (counter("container_fs_reads_merged_total", "Reads that were merged."), |disk| disk.reads_merged as f64),
    (counter("container_fs_sector_reads_total", "Sectors read."), |disk| disk.sectors_read as f64),
    (counter("container_fs_sector_writes_total", "Sectors written."), |disk| disk.sectors_written as f64),
    (counter("container_fs_write_seconds_total", "Time spent on writes."), |disk| disk.write_millis as f64 / 1e3),
    (counter("container_fs_writes_merged_total", "Writes that were merged."), |disk| disk.writes_merged as f64),
];

#[rustfmt::skip]
pub(super) const INTERFACES: &[Series<Interface, u64>] = &[
    (counter("container_network_receive_bytes_total", "Bytes received."), |link| link.received.bytes),
    (counter("container_network_receive_errors_total", "Errors in receiving."), |link| link.received.errors),
    (counter("container_network_receive_packets_dropped_total", "Packets dropped in receiving."),
        |link| link.received.dropped),
    (counter("container_network_receive_packets_total", "Packets received."), |link| link.received.packets),
    (counter("container_network_transmit_bytes_total", "Bytes sent."), |link| link.sent.bytes),
    (counter("container_network_transmit_errors_total", "Errors in sending."), |link| link.sent.errors),
    (counter("container_network_transmit_packets_dropped_total", "Packets dropped in sending."), |link| link.sent.dropped),
    (counter("container_network_transmit_packets_total", "Packets sent."), |link| link.sent.packets),
];

pub(super) const CPU_USAGE: Family = counter("container_cpu_usage_seconds_total", "CPU time used.");
pub(super) const PAGE_FAULTS: Family = counter("container_memory_failures_total", "Page faults.");
pub(super) const ULIMITS: Family = gauge("container_ulimits_soft", "A soft limit of the container's first process.");
pub(super) const LOAD: Family = gauge("container_cpu_load_average_10s", "Always 0: not measured, as on the kubelet.");
pub(super) const TASK_STATES: Family = gauge("container_tasks_state", "Always 0: not measured, as on the kubelet.");
pub(super) const SCRAPE_ERROR: Family = gauge("container_scrape_error", "1 if no cgroup could be read.");
pub(super) const BLOCK_BYTES: Family =
    counter("container_blkio_device_usage_total", "Bytes moved to or from a device.");

/// Only a cgroup with a quota has these series.
fn throttling(row: &Row) -> Option<Throttling> {
    row.cpu_settings.quota_us.and(row.cpu).map(|cpu| cpu.throttling)
}

fn stalled(pressure: Option<Pressure>) -> Option<f64> {
    Some(pressure?.full.total_us as f64 / 1e6)
}

fn waiting(pressure: Option<Pressure>) -> Option<f64> {
    Some(pressure?.some.total_us as f64 / 1e6)
}
