//! Reports of a resource's usage, and the out-of-memory error that is built from one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cuarrow_base::{Count, Size};

use crate::device::Device;
use crate::error::Error;

/// A resource's usage at one moment. Pools and arenas count each allocation rounded up to 256 bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryReport {
    /// The most bytes that can be live at once, if the resource has a limit.
    pub limit_bytes: Option<usize>,
    /// Memory taken from the device, in use or not. It includes trimmed chunks that a peer still has mapped.
    pub reserved_bytes: usize,
    /// Bytes allocated and not yet freed.
    pub live_bytes: usize,
    /// Allocations not yet freed.
    pub live_count: usize,
    /// Bytes that [reservations](crate::Pool::reserve) keep from other requests, and have yet to use.
    pub set_aside_bytes: usize,
    /// Live bytes that other processes hold through channels. Only a pool counts them, so a resource built
    /// over a pool reports the pool's figure, capped at its own live bytes.
    pub leased_bytes: usize,
    /// The largest free block in the reserved memory, or zero where the driver does not say.
    pub largest_free_bytes: usize,
}

/// The details of an [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size of the request.
    pub requested_bytes: usize,
    /// The state of the resource that refused it.
    pub report: MemoryReport,
}

impl MemoryReport {
    /// Builds the out-of-memory error for a resource of your own. `self` is the resource's state, and
    /// `resource` is its name. Give a `cause` if the report alone would not explain the failure.
    #[cold]
    pub fn refuse(
        self,
        requested_bytes: usize,
        device: &Device,
        resource: &str,
        cause: Option<&str>,
    ) -> Error {
        let message = format!(
            "out of memory on {device}: asked for {} from {resource} ({}{} live in {} buffer{}, {}\
             {} leased to other processes, largest free block {}){}",
            Size(requested_bytes),
            self.limit_bytes.map(|limit| format!("limit {}, ", Size(limit))).unwrap_or_default(),
            Size(self.live_bytes),
            Count(self.live_count),
            if self.live_count == 1 { "" } else { "s" },
            match self.set_aside_bytes {
                0 => String::new(),
                bytes => format!("{} more set aside for reservations, ", Size(bytes)),
            },
            Size(self.leased_bytes),
            Size(self.largest_free_bytes),
            cause.map(|cause| format!(": {cause}")).unwrap_or_default(),
        );
        Error::with_out_of_memory(message, OutOfMemory { requested_bytes, report: self })
    }
}

/// Counts live bytes and allocations, for a resource that has no other bookkeeping.
#[derive(Default)]
pub(crate) struct LiveCounter {
    bytes: AtomicUsize,
    count: AtomicUsize,
}

impl LiveCounter {
    /// Counts an allocation and returns true, unless the live bytes would then exceed `limit`.
    pub(crate) fn try_add(&self, size: usize, limit: usize) -> bool {
        let added = self
            .bytes
            .fetch_update(Relaxed, Relaxed, |bytes| bytes.checked_add(size).filter(|&sum| sum <= limit));
        self.count.fetch_add(usize::from(added.is_ok()), Relaxed);
        added.is_ok()
    }

    pub(crate) fn remove(&self, size: usize) {
        self.bytes.fetch_sub(size, Relaxed);
        self.count.fetch_sub(1, Relaxed);
    }

    /// A report with only the live figures.
    pub(crate) fn report(&self) -> MemoryReport {
        MemoryReport {
            live_bytes: self.bytes.load(Relaxed),
            live_count: self.count.load(Relaxed),
            ..Default::default()
        }
    }
}
