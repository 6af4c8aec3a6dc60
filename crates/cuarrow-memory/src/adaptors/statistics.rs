//! Counting what passes through a resource.

use std::alloc::Layout;

use cuarrow_base::SpinLock;

use super::{Adapted, Adaptor};
use crate::allocation::Allocation;
use crate::error::Result;
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// Counts the allocations made through it. There is no reset: to measure one stretch of a program, create a
/// new `Statistics` for it.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Pool, Statistics};
///
/// let device = Device::detect();
/// let out = Statistics::new(&*Pool::new(&device)?);
/// drop(BufferMut::zeroed(1000, &ExecContext::new(&device)?, &out)?);
/// let usage = out.usage();
/// assert_eq!((usage.current_bytes, usage.peak_bytes, usage.total_count), (0, 1000, 1));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Statistics(TypedResource<Adapted<StatisticsAdaptor>>);

resource_handle!(Statistics);

/// The figures of a [`Statistics`] at one moment. Bytes are as asked for, with no rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes allocated and not yet freed.
    pub current_bytes: usize,
    /// The most that `current_bytes` has been.
    pub peak_bytes: usize,
    /// All the bytes ever allocated. Stops at `usize::MAX`.
    pub total_bytes: usize,
    /// Allocations not yet freed.
    pub current_count: usize,
    /// The most that `current_count` has been.
    pub peak_count: usize,
    /// All the allocations ever made.
    pub total_count: usize,
}

impl Statistics {
    /// Starts counting from zero.
    pub fn new(upstream: &Resource) -> Self {
        Self(TypedResource::over(upstream, StatisticsAdaptor::default()))
    }

    /// The current usage.
    pub fn usage(&self) -> Usage {
        self.0.adaptor().usage()
    }
}

/// One lock is cheaper than six atomic counters, and keeps the figures consistent with each other.
#[derive(Default)]
pub(super) struct StatisticsAdaptor(SpinLock<Usage>);

impl StatisticsAdaptor {
    pub(super) fn usage(&self) -> Usage {
        self.0.read(|usage| *usage)
    }
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for StatisticsAdaptor {
    const NAME: &str = "Statistics";

    #[inline]
    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        upstream.allocate(layout, stream).inspect(|_| {
            let mut usage = self.0.lock();
            usage.current_bytes += layout.size();
            usage.peak_bytes = usage.peak_bytes.max(usage.current_bytes);
            usage.total_bytes = usage.total_bytes.saturating_add(layout.size());
            usage.current_count += 1;
            usage.peak_count = usage.peak_count.max(usage.current_count);
            usage.total_count += 1;
        })
    }

    #[inline]
    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let size = allocation.size();
        // Counted first, so that the peak never includes a block and its successor at once.
        let mut usage = self.0.lock();
        usage.current_bytes = usage.current_bytes.saturating_sub(size);
        usage.current_count = usage.current_count.saturating_sub(1);
        drop(usage);
        // SAFETY: the caller's promise.
        unsafe { upstream.deallocate(allocation, stream) }
    }
}
