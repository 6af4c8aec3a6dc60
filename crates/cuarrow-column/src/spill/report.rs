//! What a spill store reports about where its batches are.

use std::fmt;

use cuarrow_base::{Count, Size};

/// Where a [`Spillable`](super::Spillable) is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tier {
    /// In the device's memory, ready for use.
    Device,
    /// In pinned host memory.
    Host,
    /// In the store's file.
    File,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Host => "host",
            Self::File => "file",
        })
    }
}

/// What a [`SpillStore`](super::SpillStore) has in each [`Tier`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpillReport {
    /// The batches on the device.
    pub device_batches: usize,
    /// The size of the allocations that the store keeps alive on the device.
    pub device_bytes: usize,
    /// The batches in host memory.
    pub host_batches: usize,
    /// The size of the batches in host memory.
    pub host_bytes: usize,
    /// All the host memory that the store holds, which is at most its limit. That includes memory kept for reuse, and
    /// copies of batches that are back on the device.
    pub host_reserved_bytes: usize,
    /// The batches in the file.
    pub file_batches: usize,
    /// The size of the batches in the file.
    pub file_bytes: usize,
    /// All the disk space that the store holds. That includes copies of batches that are back on the device.
    pub file_reserved_bytes: usize,
}

impl fmt::Display for SpillReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let batches = |count: usize, bytes: usize| {
            format!("{} in {} {}", Size(bytes), Count(count), if count == 1 { "batch" } else { "batches" })
        };
        write!(
            f,
            "{} on the device, {} on the host, {} in the file",
            batches(self.device_batches, self.device_bytes),
            batches(self.host_batches, self.host_bytes),
            batches(self.file_batches, self.file_bytes)
        )
    }
}
