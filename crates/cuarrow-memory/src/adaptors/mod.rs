//! Adaptors: resources that wrap an *upstream* resource and add one feature to it.

mod fail_nth;
mod leaks;
mod limit;
mod logging;
mod meter;
mod poison;
mod retry;
mod statistics;
mod tracking;

use std::alloc::Layout;
use std::fmt;

pub use fail_nth::FailNth;
pub use leaks::describe_leaks;
pub use limit::Limit;
pub use logging::Logging;
pub use meter::Meter;
pub use poison::Poison;
pub use retry::Retry;
pub use statistics::{Statistics, Usage};
pub use tracking::{BadFree, BadFreeKind, LiveAllocation, Tracking};

use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource, Resource, TypedResource};
use crate::stream::Stream;

/// What an adaptor does around its upstream's calls. A method that is left out just forwards.
///
/// # Safety
///
/// Allocations keep the promises of [`MemoryResource`], as they do when passed through unchanged.
pub(crate) unsafe trait Adaptor: Send + Sync + 'static {
    const NAME: &str;
    /// Whether the wrapped resource's `Debug` text includes [`Self::NAME`].
    const IS_NAMED: bool = true;

    #[inline]
    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        upstream.allocate(layout, stream)
    }

    /// # Safety
    ///
    /// As [`MemoryResource::deallocate`].
    #[inline]
    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { upstream.deallocate(allocation, stream) }
    }

    fn report(&self, upstream: &Resource) -> Option<MemoryReport> {
        upstream.report()
    }

    /// The out-of-memory error for a request that the adaptor itself refuses.
    fn refuse(&self, upstream: &Resource, layout: Layout, cause: Option<&str>) -> Error {
        self.report(upstream).unwrap_or_default().refuse(layout.size(), upstream.device(), Self::NAME, cause)
    }
}

/// An adaptor together with its upstream, as a memory resource.
pub(crate) struct Adapted<A> {
    upstream: Resource,
    adaptor: A,
}

impl<A: Adaptor> TypedResource<Adapted<A>> {
    fn over(upstream: &Resource, adaptor: A) -> Self {
        Self::new(Adapted { upstream: upstream.clone(), adaptor })
    }

    fn adaptor(&self) -> &A {
        &self.inner.adaptor
    }
}

// SAFETY: the device and kind are the upstream's, and the adaptor vouches for its allocations.
unsafe impl<A: Adaptor> MemoryResource for Adapted<A> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        self.adaptor.allocate(&self.upstream, layout, stream)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.adaptor.deallocate(&self.upstream, allocation, stream) }
    }

    fn report(&self) -> Option<MemoryReport> {
        self.adaptor.report(&self.upstream)
    }
}

impl<A: Adaptor> fmt::Debug for Adapted<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if A::IS_NAMED { write!(f, "{} over {:?}", A::NAME, self.upstream) } else { self.upstream.fmt(f) }
    }
}
