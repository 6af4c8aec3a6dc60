//! A sub-allocator as a memory resource.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use super::{Backing, Refusal, Suballocator};
use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::heap::{Block, BlockId, Request};
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource};
use crate::resources::RoomMakers;
use crate::stream::{Stream, release_after};

/// A [`Backing`] of real memory.
pub(crate) trait Store: Backing<Stream> + Send + Sync + 'static {
    fn reserved_bytes(&self) -> usize;

    fn leased_bytes(&self) -> usize;

    /// The stream on which the memory is given back, if that is done in stream order.
    fn exit(&self) -> Option<&Stream> {
        None
    }

    /// The block that serves `layout`.
    #[inline]
    fn request(&self, layout: Layout) -> Result<Request> {
        Ok(Request::of(layout))
    }
}

pub(crate) struct Pooled<B: Store> {
    name: String,
    device: Device,
    kind: MemoryKind,
    pub(crate) core: Arc<Suballocator<Stream, B>>,
    pub(crate) room_makers: RoomMakers,
}

impl<B: Store> Pooled<B> {
    pub(crate) fn new(
        name: String,
        device: &Device,
        kind: MemoryKind,
        core: Suballocator<Stream, B>,
    ) -> Self {
        Self { name, device: device.clone(), kind, core: Arc::new(core), room_makers: RoomMakers::default() }
    }

    pub(crate) fn figures(&self) -> MemoryReport {
        let (live_bytes, live_count, largest_free_bytes) =
            self.core.lanes.read(|lanes| (lanes.live_bytes, lanes.live_count, lanes.heap.largest_free()));
        MemoryReport {
            limit_bytes: Some(self.core.limit).filter(|&limit| limit != usize::MAX),
            reserved_bytes: self.core.backing.reserved_bytes(),
            live_bytes,
            live_count,
            leased_bytes: self.core.backing.leased_bytes().min(live_bytes),
            largest_free_bytes,
        }
    }

    pub(crate) fn trim(&self) -> Result<usize> {
        self.device.check()?;
        self.core.trim()
    }

    #[cold]
    fn allocate_slowly(&self, request: Request, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let cause = loop {
            let cause = match self.core.allocate_slowly(request, stream) {
                Ok(block) => return Ok(allocation(block, layout)),
                Err(Refusal::OverLimit) => None,
                Err(Refusal::Failed(error)) if error.kind() == ErrorKind::OutOfMemory => {
                    Some(error.to_string())
                }
                Err(Refusal::Failed(error)) => return Err(error),
            };
            match if request.len > self.core.limit { Ok(false) } else { self.room_makers.ask(request.len) } {
                Ok(true) => {}
                Ok(false) => break cause,
                Err(error) => break Some(format!("no room could be made: {error}")),
            }
        };
        Err(self.figures().refuse(layout.size(), &self.device, &self.name, cause.as_deref()))
    }
}

#[inline]
fn allocation(block: Block, layout: Layout) -> Allocation {
    Allocation::new(block.address, layout, block.id as usize, block.region)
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
        match self.core.allocate_quickly(request, stream) {
            Some(block) => Ok(allocation(block, layout)),
            None => self.allocate_slowly(request, layout, stream),
        }
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.core.free(allocation.token() as BlockId, stream);
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.figures())
    }
}

impl<B: Store> Drop for Pooled<B> {
    fn drop(&mut self) {
        let pending = self.core.lanes.lock().pending();
        release_after(pending, self.core.backing.exit(), self.core.clone());
    }
}

impl<B: Store> fmt::Debug for Pooled<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}
