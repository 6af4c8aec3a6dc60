//! A cap on live bytes.

use std::alloc::Layout;

use super::{Adapted, Adaptor};
use crate::allocation::Allocation;
use crate::error::Result;
use crate::report::{LiveCounter, MemoryReport};
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// Refuses a request that would take the live bytes allocated through it past a limit.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Limit};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let error = BufferMut::zeroed(1001, &ctx, &Limit::new(ctx.temp(), 1000)).unwrap_err();
/// assert_eq!(error.out_of_memory().unwrap().report.limit_bytes, Some(1000));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Limit(TypedResource<Adapted<LimitAdaptor>>);

resource_handle!(Limit);

impl Limit {
    /// Allows `bytes`, counted as asked for, with no rounding.
    pub fn new(upstream: &Resource, bytes: usize) -> Self {
        Self(TypedResource::over(upstream, LimitAdaptor { limit: bytes, live: LiveCounter::default() }))
    }

    /// The limit and what is live under it, with the upstream's other figures.
    pub fn report(&self) -> MemoryReport {
        self.0.resource.report().unwrap_or_default()
    }
}

struct LimitAdaptor {
    limit: usize,
    live: LiveCounter,
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for LimitAdaptor {
    const NAME: &str = "Limit";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        if !self.live.try_add(layout.size(), self.limit) {
            return Err(self.refuse(upstream, layout, None));
        }
        upstream.allocate(layout, stream).inspect_err(|_| self.live.remove(layout.size()))
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let size = allocation.size();
        // SAFETY: the caller's promise.
        unsafe { upstream.deallocate(allocation, stream) };
        self.live.remove(size);
    }

    fn report(&self, upstream: &Resource) -> Option<MemoryReport> {
        let (live, below) = (self.live.report(), upstream.report().unwrap_or_default());
        Some(MemoryReport {
            limit_bytes: Some(self.limit),
            reserved_bytes: below.reserved_bytes,
            leased_bytes: below.leased_bytes.min(live.live_bytes),
            largest_free_bytes: below.largest_free_bytes.min(self.limit.saturating_sub(live.live_bytes)),
            ..live
        })
    }
}
