//! A sub-allocator as a memory resource.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use super::{Backing, Found, Refusal, RoomMakers, Suballocator};
use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Request;
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource};
use crate::stream::{Stream, release_after};

/// A [`Backing`] of real memory.
pub(crate) trait Store: Backing<Stream> + Send + Sync + 'static {
    fn reserved_bytes(&self) -> usize;

    fn leased_bytes(&self) -> usize;

    /// The stream on which the memory is given back, if that is done in stream order.
    fn exit(&self) -> Option<&Stream> {
        None
    }

    /// Adds what is live in reservations to `report`, and what they have yet to use.
    fn add_reservations(&self, _report: &mut MemoryReport) {}

    /// Those who can be asked to free memory.
    fn room_makers(&self) -> Option<&RoomMakers> {
        None
    }

    /// The block that serves `layout`.
    #[inline]
    fn request(&self, layout: Layout) -> Result<Request> {
        Ok(Request::of(layout))
    }
}

pub(crate) struct Pooled<B: Store> {
    pub(crate) name: String,
    device: Device,
    kind: MemoryKind,
    pub(crate) core: Arc<Suballocator<Stream, B>>,
}

impl<B: Store> Pooled<B> {
    pub(crate) fn new(
        name: String,
        device: &Device,
        kind: MemoryKind,
        core: Suballocator<Stream, B>,
    ) -> Self {
        Self { name, device: device.clone(), kind, core: Arc::new(core) }
    }

    pub(crate) fn figures(&self) -> MemoryReport {
        let (mut report, store) = (self.core.figures(), &self.core.backing);
        store.add_reservations(&mut report);
        MemoryReport {
            limit_bytes: Some(self.core.limit).filter(|&limit| limit != usize::MAX),
            reserved_bytes: store.reserved_bytes(),
            leased_bytes: store.leased_bytes().min(report.live_bytes),
            ..report
        }
    }

    pub(crate) fn trim(&self) -> Result<usize> {
        self.device.check()?;
        self.core.trim()
    }

    /// Repeats `attempt` for as long as it lacks `bytes` of room and somebody makes room, and `go_on` allows.
    pub(crate) fn with_room<T>(
        &self,
        bytes: usize,
        attempt: impl Fn() -> Result<T, Refusal>,
        mut go_on: impl FnMut() -> bool,
    ) -> Result<T, Refusal> {
        loop {
            let outcome = attempt();
            let lacks_room = outcome.as_ref().is_err_and(Refusal::is_for_room) && bytes <= self.core.limit;
            let Some(makers) =
                self.core.backing.room_makers().filter(|makers| lacks_room && makers.can_ask() && go_on())
            else {
                return outcome;
            };
            // If the limit has room, the free memory is in pieces, and there is no telling how much more would join them.
            let over_limit = (self.core.central.lock().claimed_bytes + bytes).saturating_sub(self.core.limit);
            // After a refusal, one more attempt finds any room that another thread has made meanwhile.
            match makers.ask(over_limit.max(bytes.div_ceil(8))) {
                Ok(true) => {}
                Ok(false) => return attempt(),
                Err(error) => {
                    let error = Error::new(ErrorKind::OutOfMemory, format!("no room could be made: {error}"));
                    return attempt()
                        .map_err(|refusal| if refusal.is_for_room() { error.into() } else { refusal });
                }
            }
        }
    }

    /// The error for a request of `size` bytes to the resource `name`, with the figures of this one.
    pub(crate) fn explain(&self, refusal: Refusal, size: usize, name: &str) -> Error {
        let cause = match refusal {
            Refusal::Full => None,
            Refusal::Failed(error) if error.kind() == ErrorKind::OutOfMemory => Some(error.to_string()),
            Refusal::Failed(error) => return error,
        };
        self.figures().refuse(size, &self.device, name, cause.as_deref())
    }

    #[inline(never)]
    fn allocate_after_own_heap_missed(
        &self,
        request: Request,
        layout: Layout,
        stream: &Stream,
    ) -> Result<Allocation> {
        if let Some(found) = self.core.allocate_quickly(request, stream) {
            return Ok(found.allocation(layout));
        }
        let found = self.with_room(request.len, || self.core.allocate_slowly(request, stream), || true);
        found
            .map(|found| found.allocation(layout))
            .map_err(|refusal| self.explain(refusal, layout.size(), &self.name))
    }
}

impl Found {
    #[inline]
    pub(crate) fn allocation(self, layout: Layout) -> Allocation {
        Allocation::new(self.address, layout, self.token, self.region)
    }
}

// SAFETY: the heap hands out disjoint, aligned blocks of the store's memory, and the sub-allocator orders
// each reuse after the last free. The store outlives the work that was pending at any free: see `drop`.
unsafe impl<B: Store> MemoryResource for Pooled<B> {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let request = self.core.backing.request(layout)?;
        match self.core.allocate_from_own_heap(request, stream) {
            Some(found) => Ok(found.allocation(layout)),
            None => self.allocate_after_own_heap_missed(request, layout, stream),
        }
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.core.free(allocation.token(), stream);
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.figures())
    }
}

impl<B: Store> Drop for Pooled<B> {
    fn drop(&mut self) {
        release_after(self.core.pending(), self.core.backing.exit(), self.core.clone());
    }
}

impl<B: Store> fmt::Debug for Pooled<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}
