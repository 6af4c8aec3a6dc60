//! A resource that divides one fixed range of addresses, by a placement policy.

use std::alloc::Layout;
use std::any::Any;
use std::fmt;
use std::ops::{Deref, Range};

use super::segments::Segment;
use crate::allocation::{ALIGNMENT, Allocation, RegionRef};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::heap::{Owner, Request};
use crate::placement::{Placement, Segregated};
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource, Resource};
use crate::stream::{Stream, Timeline, release_memory_after};
use crate::suballocator::{Backing, PlacementAllocator, PooledResource, ResourceBacking, Suballocator};

/// Serves allocations from one fixed range, in the places that a [`Placement`] chooses.
///
/// Over a [`Pool`](crate::Pool), its memory can be sent without a copy. With the default policy, each stream
/// has a heap of its own, as in a pool. With any other, all streams share one lock, and a stream that is
/// given memory near another's unfinished frees waits for that stream.
///
/// ```
/// use cuarrow_memory::{Arena, BufferMut, Bump, Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let scratch = Arena::with_placement(ctx.temp(), 1 << 20, Bump::default())?;
/// let _first = BufferMut::zeroed(1000, &ctx, &scratch)?;
/// assert_eq!(scratch.report().largest_free_bytes, (1 << 20) - 1024);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Arena(Resource);

impl Arena {
    /// Takes `len` bytes from `upstream`, rounded up to 256, and divides them by the default policy.
    pub fn new(upstream: &Resource, len: usize) -> Result<Self> {
        Self::with_placement(upstream, len, Segregated::default())
    }

    /// As [`new`](Self::new), with another policy.
    pub fn with_placement(upstream: &Resource, len: usize, placement: impl Placement) -> Result<Self> {
        let stream = Stream::new(upstream.device())?;
        let len = len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len);
        // SAFETY: the arena treats the whole range as freed on this stream. When the arena is dropped, it
        // makes the stream wait for the work pending at every free, or keeps the segment until that work has
        // finished.
        let segment =
            unsafe { Segment::take(upstream, Request { len, align: ALIGNMENT }, &stream, &stream) }?;
        let (range, region) = (segment.range(), segment.region());
        let memory = ArenaMemory {
            range,
            region,
            upstream: Some((upstream.clone(), stream)),
            _owner: Box::new(segment),
        };
        Ok(Self::over(upstream.device(), upstream.kind(), memory, placement))
    }

    /// Divides memory that you own, apart from any ends that are not aligned to 256 bytes. `owner` is
    /// dropped, perhaps on a background thread, when the arena and its buffers have been dropped and their
    /// streams have finished.
    ///
    /// # Safety
    ///
    /// `range` is memory of this kind that `device` can read and write. No work on it is pending, and nothing
    /// else uses it until `owner` is dropped.
    pub unsafe fn from_raw(
        device: &Device,
        kind: MemoryKind,
        range: Range<usize>,
        owner: impl Send + Sync + 'static,
        placement: impl Placement,
    ) -> Result<Self> {
        device.check()?;
        let end = range.end / ALIGNMENT * ALIGNMENT;
        let start = range.start.checked_next_multiple_of(ALIGNMENT).filter(|&start| start < end);
        let start = start
            .ok_or_else(|| Error::invalid(format!("{range:#x?} holds no aligned block of 256 bytes")))?;
        let memory = ArenaMemory { range: start..end, region: None, upstream: None, _owner: Box::new(owner) };
        Ok(Self::over(device, kind.on(device), memory, placement))
    }

    /// What the arena holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.report().unwrap_or_default()
    }

    fn over(device: &Device, kind: MemoryKind, memory: ArenaMemory, placement: impl Placement) -> Self {
        let (name, range) = (format!("Arena({placement:?})"), memory.range.clone());
        let writer = memory.free_stream().map(|stream| stream.timeline().clone());
        if (&placement as &dyn Any).is::<Segregated>() {
            let allocator = Suballocator::with_stream_heaps(range.len(), memory);
            if !range.is_empty() {
                let mut central = allocator.central.lock();
                let owner = writer.as_ref().map_or(Owner::NOBODY, |writer| central.owner(writer));
                central.heap.add_span(range, allocator.backing.region, owner);
            }
            return Self(Resource::new(PooledResource::new(name, device, kind, allocator)));
        }
        let (placed, region) = (PlacementAllocator::new(placement, &range, writer.as_ref()), memory.region);
        // The arena is complete before the policy first runs, so that the memory is still freed in stream
        // order if the policy panics.
        let arena = PolicyArena { name, device: device.clone(), kind, region, memory: Some(memory), placed };
        arena.placed.start(range);
        Self(Resource::new(arena))
    }
}

impl Deref for Arena {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        &self.0
    }
}

impl From<Arena> for Resource {
    fn from(arena: Arena) -> Self {
        arena.0
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An arena's address range, and the owner of its memory.
struct ArenaMemory {
    range: Range<usize>,
    region: Option<RegionRef>,
    /// The resource that the range came from, and the stream on which it is allocated and freed.
    upstream: Option<(Resource, Stream)>,
    _owner: Box<dyn Send + Sync>,
}

impl Backing<Stream> for ArenaMemory {}

impl ResourceBacking for ArenaMemory {
    fn reserved_bytes(&self) -> usize {
        self.range.len()
    }

    fn leased_bytes(&self) -> usize {
        self.upstream.as_ref().map_or(0, |(upstream, _)| upstream.leased_bytes())
    }

    fn free_stream(&self) -> Option<&Stream> {
        self.upstream.as_ref().map(|(_, free_stream)| free_stream)
    }
}

/// An arena with any policy but the default.
struct PolicyArena {
    name: String,
    device: Device,
    kind: MemoryKind,
    region: Option<RegionRef>,
    /// It is `None` only during the drop.
    memory: Option<ArenaMemory>,
    placed: PlacementAllocator<Timeline>,
}

impl PolicyArena {
    fn current_report(&self) -> MemoryReport {
        let (report, leased_bytes) =
            (self.placed.current_report(), self.memory.as_ref().map_or(0, ArenaMemory::leased_bytes));
        MemoryReport { leased_bytes: leased_bytes.min(report.live_bytes), ..report }
    }
}

/// The layout that the policy sees, with its size rounded up to 256 bytes. `Resource` has already raised the
/// alignment.
fn rounded(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size().next_multiple_of(ALIGNMENT), layout.align()).unwrap_or(layout)
}

// SAFETY: the policy vouches for where blocks lie, `PlacementAllocator` orders each reuse after the last
// free, and the range is kept until the work pending at every free has finished.
unsafe impl MemoryResource for PolicyArena {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        match self.placed.allocate(rounded(layout), stream)? {
            Some((address, token)) => Ok(Allocation::new(address, layout, token, self.region)),
            None => Err(self.current_report().refuse(layout.size(), &self.device, &self.name, None)),
        }
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.placed.free(
            allocation.address(),
            rounded(allocation.layout()),
            allocation.token(),
            stream.timeline(),
        );
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.current_report())
    }
}

impl Drop for PolicyArena {
    fn drop(&mut self) {
        let free_stream = self.memory.as_ref().and_then(ArenaMemory::free_stream).cloned();
        release_memory_after(self.placed.pending(), free_stream.as_ref(), self.memory.take());
    }
}

impl fmt::Debug for PolicyArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}
