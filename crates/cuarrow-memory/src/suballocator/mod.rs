//! Stream-ordered allocation from heaps: when one stream may reuse what another has freed.
//!
//! All the memory belongs to one *central heap*, which enforces the limit. Bytes that count against the limit
//! are *claimed*. Each stream has its own heap, behind its own lock, which borrows spans from the central
//! heap. Large blocks come from the central heap directly, and so does any block when the stream's heap
//! cannot borrow a span. A free makes no driver call: it only stores the stream's current tick in the block.
//!
//! This file and `stream_heaps` have the fast paths. `search` finds memory when those fail.
//!
//! A stream's heap is locked before the central heap, never after it. Both have spin locks, so neither lock
//! is held across a driver call. Dropping a timeline counts as a driver call, since it may destroy events.

mod central;
mod idle;
#[cfg(test)]
mod model;
mod placement;
mod reservation;
mod resource;
mod room;
mod search;
mod stream_heaps;
mod stream_traits;

use std::sync::atomic::AtomicUsize;

pub(crate) use central::CentralHeap;
use cuarrow_base::{Mutex, SpinLock};
pub(crate) use idle::Shrink;
pub(crate) use placement::PlacementAllocator;
pub(crate) use reservation::ReservationHeap;
pub(crate) use resource::{PooledResource, ResourceBacking};
pub use room::MakeRoom;
pub(crate) use room::RoomMakers;
use stream_heaps::StreamHeaps;
pub(crate) use stream_traits::{AbstractStream, AbstractTimeline};

use crate::allocation::RegionRef;
use crate::error::{Error, ErrorKind, log_on_error};
use crate::heap::{Block, BlockId, Heap, READY, ReleaseUnit, Request, SMALL_BLOCK_LIMIT};
use crate::report::MemoryReport;

pub(crate) type CentralLock<S> = SpinLock<CentralHeap<<S as AbstractStream>::Timeline>>;

/// Where a heap's memory comes from. An implementation locks the central heap only to edit it, never across a
/// slow call.
///
/// By default, the heap has all its memory from the start and keeps it.
pub(crate) trait Backing<S: AbstractStream> {
    /// The unit in which memory is released, or `None` if it never is.
    fn unit(&self) -> Option<ReleaseUnit> {
        None
    }

    /// Adds memory so that `request` fits.
    fn grow(&self, _central: &CentralLock<S>, _stream: &S, _request: Request) -> Result<(), AllocFailure> {
        Err(AllocFailure::Full)
    }

    /// Releases units that are ready and wholly free, and returns their total size.
    fn shrink(&self, _central: &CentralLock<S>, _which: Shrink) -> usize {
        0
    }

    /// Waits, for a bounded time, until released memory has stopped counting against the limit.
    fn wait_for_unmaps(&self) {}
}

pub(crate) struct Suballocator<S: AbstractStream, B> {
    pub(crate) central: CentralLock<S>,
    heaps: StreamHeaps<S::Timeline>,
    pub(crate) backing: B,
    /// The most bytes that can be claimed: allocated, lent to streams' heaps, or reserved.
    pub(crate) limit: usize,
    /// How many requests are failing to find memory. While any is, the streams' heaps borrow no spans.
    starved_requests: AtomicUsize,
    /// Held while free blocks are temporarily out of the central heap, so that no search fails without having
    /// seen them.
    moving_blocks: Mutex<()>,
}

/// Why a request failed.
#[derive(Debug)]
pub(crate) enum AllocFailure {
    /// There is not enough free memory. The resource's report is enough to explain that.
    Full,
    /// The backing could not grow, or a driver call failed.
    Failed(Error),
}

impl AllocFailure {
    /// Whether freeing memory might help.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Full => true,
            Self::Failed(error) => error.kind() == ErrorKind::OutOfMemory,
        }
    }
}

impl From<Error> for AllocFailure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// An allocated block, with the token that frees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AllocatedBlock {
    pub(crate) address: usize,
    /// The low 32 bits are the block's id. The high bits are the number of the stream's heap plus one, or
    /// zero for the central heap.
    pub(crate) token: usize,
    pub(crate) region: Option<RegionRef>,
}

impl AllocatedBlock {
    #[inline]
    fn new(block: Block, heap: Option<usize>) -> Self {
        let token = heap.map_or(0, |number| number + 1) << BlockId::BITS | block.id as usize;
        Self { address: block.address, token, region: block.region }
    }

    fn is_central(&self) -> bool {
        self.token >> BlockId::BITS == 0
    }
}

impl<S: AbstractStream, B: Backing<S>> Suballocator<S, B> {
    /// An allocator with only the central heap.
    pub(crate) fn new(heap: Heap, limit: usize, backing: B) -> Self {
        Self {
            central: SpinLock::new(CentralHeap::new(heap, backing.unit())),
            heaps: StreamHeaps::none(),
            backing,
            limit,
            starved_requests: AtomicUsize::new(0),
            moving_blocks: Mutex::default(),
        }
    }

    /// An allocator with a heap for each stream.
    pub(crate) fn with_stream_heaps(limit: usize, backing: B) -> Self {
        Self { heaps: StreamHeaps::for_limit(limit), ..Self::new(Heap::new(true), limit, backing) }
    }

    /// Allocates from memory that the stream can use without waiting. If this fails, call
    /// [`Self::allocate_slowly`].
    #[inline]
    pub(crate) fn allocate_quickly(&self, request: Request, stream: &S) -> Option<AllocatedBlock> {
        self.refill_own_heap_and_allocate(request, stream)
            .or_else(|| self.allocate_centrally(request, stream))
    }

    #[inline(always)]
    pub(crate) fn free(&self, token: usize, stream: &S) {
        match (token >> BlockId::BITS).checked_sub(1) {
            Some(number) => self.free_from_heap(number, token as BlockId, stream),
            None => self.free_centrally(token as BlockId, stream),
        }
    }

    /// The live bytes, live count and largest free block of the heaps. Reservations are not included.
    pub(crate) fn current_report(&self) -> MemoryReport {
        let mut report = self.central.read(|central| MemoryReport {
            live_bytes: central.live_bytes,
            live_count: central.live_count,
            largest_free_bytes: central.heap.largest_free(),
            ..Default::default()
        });
        self.heaps.add_to_report(&mut report);
        report
    }

    fn allocate_centrally(&self, request: Request, stream: &S) -> Option<AllocatedBlock> {
        self.with_central(|central| {
            // If another stream has a closer fit, leave the request to the search, which asks whether that
            // stream has finished.
            if request.len >= SMALL_BLOCK_LIMIT
                && central.is_over_half_full(self.limit)
                && central.has_closer_fit_elsewhere(request, stream.timeline())
            {
                return None;
            }
            let block = central.allocate_within(self.limit, request, stream.timeline())?;
            central.add_live(request.len);
            Some(AllocatedBlock::new(block, None))
        })
    }

    #[inline(never)]
    fn free_centrally(&self, id: BlockId, stream: &S) {
        self.with_central(|central| {
            let len = central.free(id, stream.timeline());
            central.claimed_bytes -= len;
            (central.live_bytes, central.live_count) = (central.live_bytes - len, central.live_count - 1);
        });
    }

    fn prune_streams_if_many(&self) {
        self.with_central(|_| ());
    }

    /// Runs `edit` under the central lock. Afterwards, if many streams have free lists, it removes the lists
    /// of those that have finished.
    #[inline]
    fn with_central<R>(&self, edit: impl FnOnce(&mut CentralHeap<S::Timeline>) -> R) -> R {
        let mut central = self.central.lock();
        let (outcome, has_many_streams) = (edit(&mut central), central.has_many_streams());
        drop(central);
        if has_many_streams {
            // The caller may be a free, which cannot fail. After an error, the lists only stay for longer.
            log_on_error(self.poll_streams(READY));
        }
        outcome
    }
}
