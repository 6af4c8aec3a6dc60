//! A sub-allocator as a memory resource.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use super::{AllocFailure, AllocatedBlock, Backing, RoomMakers, Suballocator};
use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Request;
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource};
use crate::stream::{Stream, release_memory_after};

/// A [`Backing`] of real memory, with what a [`PooledResource`] needs for its reports and its drop.
pub(crate) trait ResourceBacking: Backing<Stream> + Send + Sync + 'static {
    fn reserved_bytes(&self) -> usize;

    fn leased_bytes(&self) -> usize;

    /// The stream on which the memory goes back to its upstream, if it is freed in stream order.
    fn free_stream(&self) -> Option<&Stream> {
        None
    }

    /// Adds the live and the unused bytes of reservations to `report`.
    fn add_reservations(&self, _report: &mut MemoryReport) {}

    /// The holders that can be asked to free memory.
    fn room_makers(&self) -> Option<&RoomMakers> {
        None
    }

    /// The size and alignment of the block to allocate for `layout`.
    #[inline]
    fn request(&self, layout: Layout) -> Result<Request> {
        Ok(Request::of(layout))
    }
}

/// A [`Suballocator`] with a name, a device and a kind of memory. Pools and most arenas are made of this.
pub(crate) struct PooledResource<B: ResourceBacking> {
    pub(crate) name: String,
    device: Device,
    kind: MemoryKind,
    pub(crate) allocator: Arc<Suballocator<Stream, B>>,
}

impl<B: ResourceBacking> PooledResource<B> {
    pub(crate) fn new(
        name: String,
        device: &Device,
        kind: MemoryKind,
        allocator: Suballocator<Stream, B>,
    ) -> Self {
        Self { name, device: device.clone(), kind, allocator: Arc::new(allocator) }
    }

    pub(crate) fn current_report(&self) -> MemoryReport {
        let (mut report, backing) = (self.allocator.current_report(), &self.allocator.backing);
        backing.add_reservations(&mut report);
        MemoryReport {
            limit_bytes: Some(self.allocator.limit).filter(|&limit| limit != usize::MAX),
            reserved_bytes: backing.reserved_bytes(),
            leased_bytes: backing.leased_bytes().min(report.live_bytes),
            ..report
        }
    }

    pub(crate) fn trim(&self) -> Result<usize> {
        self.device.check()?;
        self.allocator.trim()
    }

    /// Calls `attempt`, which needs `bytes`. While that runs out of memory and `keep_trying` returns true,
    /// this asks the room makers to free memory and tries again. It stops when they free nothing.
    pub(crate) fn retry_making_room<T>(
        &self,
        bytes: usize,
        attempt: impl Fn() -> Result<T, AllocFailure>,
        mut keep_trying: impl FnMut() -> bool,
    ) -> Result<T, AllocFailure> {
        loop {
            let outcome = attempt();
            let lacks_room =
                outcome.as_ref().is_err_and(AllocFailure::is_out_of_memory) && bytes <= self.allocator.limit;
            let Some(makers) = self
                .allocator
                .backing
                .room_makers()
                .filter(|makers| lacks_room && makers.can_ask() && keep_trying())
            else {
                return outcome;
            };
            // Ask for the bytes by which the request exceeds the limit. If it does not exceed the limit, the
            // free memory is fragmented and the amount needed is unknown, so ask for an eighth of the
            // request.
            let over_limit =
                (self.allocator.central.lock().claimed_bytes + bytes).saturating_sub(self.allocator.limit);
            // If nobody frees anything, one last attempt finds any memory that another thread has freed
            // meanwhile.
            match makers.ask(over_limit.max(bytes.div_ceil(8))) {
                Ok(true) => {}
                Ok(false) => return attempt(),
                Err(error) => {
                    let error = Error::new(ErrorKind::OutOfMemory, format!("no room could be made: {error}"));
                    return attempt()
                        .map_err(|failure| if failure.is_out_of_memory() { error.into() } else { failure });
                }
            }
        }
    }

    /// The error for a failed request of `size` bytes. It calls the resource `name`, and includes this
    /// resource's report.
    pub(crate) fn error_for(&self, failure: AllocFailure, size: usize, name: &str) -> Error {
        let cause = match failure {
            AllocFailure::Full => None,
            AllocFailure::Failed(error) if error.kind() == ErrorKind::OutOfMemory => Some(error.to_string()),
            AllocFailure::Failed(error) => return error,
        };
        self.current_report().refuse(size, &self.device, name, cause.as_deref())
    }

    #[inline(never)]
    fn allocate_after_own_heap_missed(
        &self,
        request: Request,
        layout: Layout,
        stream: &Stream,
    ) -> Result<Allocation> {
        if let Some(found) = self.allocator.allocate_quickly(request, stream) {
            return Ok(found.allocation(layout));
        }
        let found =
            self.retry_making_room(request.len, || self.allocator.allocate_slowly(request, stream), || true);
        found
            .map(|found| found.allocation(layout))
            .map_err(|failure| self.error_for(failure, layout.size(), &self.name))
    }
}

impl AllocatedBlock {
    #[inline]
    pub(crate) fn allocation(self, layout: Layout) -> Allocation {
        Allocation::new(self.address, layout, self.token, self.region)
    }
}

// SAFETY: the heap hands out disjoint, aligned blocks of the backing's memory, and the sub-allocator orders
// each reuse after the last free. `drop` keeps the backing until the work that was pending at any free has
// finished.
unsafe impl<B: ResourceBacking> MemoryResource for PooledResource<B> {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let request = self.allocator.backing.request(layout)?;
        match self.allocator.allocate_from_own_heap(request, stream) {
            Some(found) => Ok(found.allocation(layout)),
            None => self.allocate_after_own_heap_missed(request, layout, stream),
        }
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.allocator.free(allocation.token(), stream);
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.current_report())
    }
}

impl<B: ResourceBacking> Drop for PooledResource<B> {
    fn drop(&mut self) {
        release_memory_after(
            self.allocator.pending(),
            self.allocator.backing.free_stream(),
            self.allocator.clone(),
        );
    }
}

impl<B: ResourceBacking> fmt::Debug for PooledResource<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}
