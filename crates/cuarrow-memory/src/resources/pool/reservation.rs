//! A granted reservation, as a memory resource.

use std::alloc::Layout;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use cuarrow_base::Size;

use super::Pool;
use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::Result;
use crate::heap::Request;
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource, Resource, TypedResource};
use crate::stream::Stream;
use crate::suballocator::ReservationHeap;

/// Room in a pool that no other request can take, from [`Pool::reserve`]. It is a resource: use it as `out`,
/// and as a context's `temp`.
///
/// Each allocation counts as rounded up to 256 bytes, and its room can be used again once it is freed. An
/// allocation that does not fit takes room that nobody has reserved, as any allocation from the pool would,
/// or fails. It never waits for other requests to finish.
///
/// Dropping the reservation ends it and gives its unused room back, so keep it in a variable: a context or an
/// adaptor that uses it does not keep it open. Buffers that outlive it stay valid, and count as the pool's.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
///
/// let device = Device::detect();
/// let (ctx, pool) = (ExecContext::new(&device)?, Pool::builder(&device).limit(64 << 20).build()?);
///
/// let reservation = pool.reserve(48 << 20, None)?;
/// assert!(BufferMut::zeroed(32 << 20, &ctx, &pool).is_err());
/// let result = BufferMut::zeroed(1 << 20, &ctx, &reservation)?;
/// drop(reservation);
/// assert_eq!((pool.report().live_bytes, pool.report().set_aside_bytes), (result.len(), 0));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[must_use = "a reservation ends when it is dropped"]
pub struct Reservation(TypedResource<ReservationResource>);

impl Reservation {
    pub(super) fn new(pool: &Pool, size: usize, reserved: Arc<ReservationHeap<Stream>>) -> Self {
        Self(TypedResource::new(ReservationResource { pool: pool.clone(), size, reserved }))
    }

    /// The reserved bytes.
    pub fn size(&self) -> usize {
        self.0.inner.size
    }

    /// The reservation's live bytes, and the bytes that it has yet to use. The report's `reserved_bytes` are
    /// the sum of the two.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }
}

impl Deref for Reservation {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        &self.0.resource
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let ReservationResource { pool, reserved, .. } = &*self.0.inner;
        if !pool.device().is_inherited() {
            reserved.close(&pool.0.inner.allocator);
            pool.reservations().note_end();
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.inner.fmt(f)
    }
}

struct ReservationResource {
    pool: Pool,
    size: usize,
    reserved: Arc<ReservationHeap<Stream>>,
}

impl ReservationResource {
    fn current_report(&self) -> MemoryReport {
        let (mut report, (bytes, count)) = (self.reserved.current_report(), self.reserved.pooled_blocks());
        report.reserved_bytes += bytes;
        report.live_bytes += bytes;
        report.live_count += count;
        MemoryReport { leased_bytes: self.pool.leased_bytes().min(report.live_bytes), ..report }
    }

    fn name(&self) -> String {
        let article = if self.reserved.is_open() { "a" } else { "an ended" };
        format!("{article} reservation of {} in {}", Size(self.size), self.pool.0.inner.name)
    }
}

// SAFETY: the blocks are the pool's, lent to this reservation alone or allocated from the pool. Each reuse is
// ordered after the last free, and each block goes back to the pool with the stream and tick of its last
// free. `pool` keeps the memory.
unsafe impl MemoryResource for ReservationResource {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.pool.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (pool, request) = (&self.pool.0.inner, Request::of(layout));
        let found = pool.retry_making_room(
            request.len,
            || self.reserved.allocate(&pool.allocator, request, stream),
            || true,
        );
        found.map(|found| found.allocation(layout)).map_err(|failure| {
            let name =
                format!("{}, which has {} in use", self.name(), Size(self.current_report().live_bytes));
            pool.error_for(failure, layout.size(), &format!("{name}, and from the rest of the pool"))
        })
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.reserved.free(
            &self.pool.0.inner.allocator,
            allocation.token(),
            Request::of(allocation.layout()).len,
            stream,
        );
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.current_report())
    }
}

impl Drop for ReservationResource {
    /// An allocation that raced with the end of the reservation may have left free blocks behind.
    fn drop(&mut self) {
        self.reserved.close(&self.pool.0.inner.allocator);
    }
}

impl fmt::Debug for ReservationResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.reserved.is_open() { "" } else { ", ended" };
        write!(f, "Reservation({}{state}) of {:?}", Size(self.size), self.pool)
    }
}
