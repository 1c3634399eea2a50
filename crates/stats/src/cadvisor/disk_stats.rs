//! The counters of whole block devices, from `/proc/diskstats`.

use std::{collections::BTreeMap, fs, path::Path};

use keelet_host::cgroup::DeviceIo;

/// The kernel counts in these, whatever the device's own sectors are.
const SECTOR_BYTES: u64 = 512;

/// One device's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DiskStats {
    pub(super) reads: u64,
    pub(super) reads_merged: u64,
    pub(super) sectors_read: u64,
    pub(super) read_millis: u64,
    pub(super) writes: u64,
    pub(super) writes_merged: u64,
    pub(super) sectors_written: u64,
    pub(super) write_millis: u64,
    pub(super) in_progress: u64,
    pub(super) busy_millis: u64,
    pub(super) weighted_millis: u64,
}

impl DiskStats {
    /// The counters that a cgroup has too.
    pub(super) fn io(&self) -> DeviceIo {
        DeviceIo {
            reads: self.reads,
            writes: self.writes,
            read_bytes: self.sectors_read.saturating_mul(SECTOR_BYTES),
            written_bytes: self.sectors_written.saturating_mul(SECTOR_BYTES),
        }
    }
}

/// By major and minor device number.
pub(super) fn read(host_root: &Path) -> BTreeMap<(u32, u32), DiskStats> {
    fs::read_to_string(host_root.join("proc/diskstats")).unwrap_or_default().lines().filter_map(parse).collect()
}

fn parse(line: &str) -> Option<((u32, u32), DiskStats)> {
    let mut words = line.split_ascii_whitespace();
    let device = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    // The device's name comes before the counters.
    let counters: Vec<u64> = words.skip(1).map_while(|word| word.parse().ok()).collect();
    let columns: &[u64; 11] = counters.first_chunk()?;
    let stats = DiskStats {
        reads: columns[0],
        reads_merged: columns[1],
        sectors_read: columns[2],
        read_millis: columns[3],
        writes: columns[4],
        writes_merged: columns[5],
        sectors_written: columns[6],
        write_millis: columns[7],
        in_progress: columns[8],
        busy_millis: columns[9],
        weighted_millis: columns[10],
    };
    Some((device, stats))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_read_by_column_and_a_short_line_is_left_out() {
        let (device, stats) = parse(" 259  3 nvme0n1p2 1 2 3 4 5 6 7 8 9 10 11 12 13").unwrap();
        assert_eq!((device, stats.reads_merged, stats.sectors_written, stats.weighted_millis), ((259, 3), 2, 7, 11));
        assert_eq!(parse("8 1 sda1 1 2 3 4"), None);
    }
}
