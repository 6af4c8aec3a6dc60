//! The central heap, together with the stream that owns each of its free lists. Nothing here calls the
//! driver.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::AbstractTimeline;
use super::idle::EmptySince;
use crate::allocation::ALIGNMENT;
use crate::heap::{
    Block, BlockId, FreeListId, FreeRange, Heap, Owner, READY, ReleaseUnit, Request, SLAB_SIZE,
    SMALL_BLOCK_LIMIT,
};

/// Above this many streams, finished streams are removed each time that the number of streams doubles.
const STREAMS_BEFORE_PRUNING: usize = 32;

pub(crate) struct CentralHeap<T> {
    pub(crate) heap: Heap,
    /// The unit in which memory is released, or `None` if it never is.
    unit: Option<ReleaseUnit>,
    /// What counts against the limit: blocks, spans lent to streams, reservations, and requests that are
    /// being served.
    pub(super) claimed_bytes: usize,
    /// The bytes that are allocated directly from this heap, and not through a stream's heap or a
    /// reservation.
    pub(super) live_bytes: usize,
    pub(super) live_count: usize,
    pub(super) empty_since: EmptySince,
    /// Entry `i` is the stream that owns free list `i + 1`.
    streams: Vec<Option<StreamEntry<T>>>,
    /// Counts refused spans. It wraps, so that the streams' heaps are drained once for every 256 refusals.
    refused_spans: u8,
    stream_count: usize,
    prune_above: usize,
}

struct StreamEntry<T> {
    timeline: Arc<T>,
    /// Blocks that were freed up to this tick have been moved to the ready list.
    ready_up_to: u64,
    /// The first tick after the stream was last polled. Later frees do not merge with earlier ones. A merged
    /// block has the latest tick of its parts, so otherwise a stream that is never idle would keep all its
    /// free blocks for ever.
    merges_from: u64,
}

impl<T: AbstractTimeline> CentralHeap<T> {
    pub(super) fn new(heap: Heap, unit: Option<ReleaseUnit>) -> Self {
        Self {
            heap,
            unit,
            claimed_bytes: 0,
            live_bytes: 0,
            live_count: 0,
            empty_since: EmptySince::default(),
            streams: Vec::new(),
            refused_spans: 0,
            stream_count: 0,
            prune_above: STREAMS_BEFORE_PRUNING,
        }
    }

    /// The free list and current tick of a stream. They are valid until the lock is released.
    #[inline]
    pub(crate) fn owner(&mut self, timeline: &Arc<T>) -> Owner {
        let (list, tick) =
            (self.list_of(timeline).unwrap_or_else(|| self.add_stream(timeline)), timeline.now());
        let merges_from = self.streams[list as usize - 1].as_ref().map_or(0, |entry| entry.merges_from);
        Owner { list, tick, merges_from: merges_from.min(tick) }
    }

    /// Who owns a block that a stream freed at an earlier `tick`.
    pub(super) fn owner_at(&mut self, timeline: &Arc<T>, tick: u64) -> Owner {
        let list = self.owner(timeline).list;
        let is_ready =
            self.streams[list as usize - 1].as_ref().is_some_and(|entry| tick <= entry.ready_up_to);
        if is_ready { Owner::NOBODY } else { Owner::new(list, tick) }
    }

    /// Counts `bytes` against the limit and returns true, unless they would exceed it.
    pub(super) fn claim(&mut self, bytes: usize, limit: usize) -> bool {
        let fits = bytes <= limit - self.claimed_bytes;
        self.claimed_bytes += if fits { bytes } else { 0 };
        fits
    }

    /// Whether over half of the limit is claimed. From then on, a close fit matters more than speed.
    #[inline]
    pub(super) fn is_over_half_full(&self, limit: usize) -> bool {
        self.claimed_bytes > limit / 2
    }

    /// Notes that a span was refused because the heap is over half full. Returns whether it is time to look
    /// for unused spans.
    pub(super) fn count_refused_span(&mut self) -> bool {
        self.refused_spans = self.refused_spans.wrapping_add(1);
        self.refused_spans == 1
    }

    /// Whether another stream has a free block that fits a large request more closely than any block that the
    /// stream of `timeline` can use without waiting.
    pub(super) fn has_closer_fit_elsewhere(&mut self, request: Request, timeline: &Arc<T>) -> bool {
        let own = self.owner(timeline).list;
        let fit = |list| self.heap.closest_fit(list, request).map_or(usize::MAX, |(_, len)| len);
        let usable = fit(own);
        self.streams_with_blocks().any(|(list, _)| fit(list) < usable)
    }

    #[inline]
    pub(super) fn add_live(&mut self, len: usize) {
        (self.live_bytes, self.live_count) = (self.live_bytes + len, self.live_count + 1);
    }

    /// Allocates from the stream's list or the ready list in constant time, and claims the bytes.
    #[inline]
    pub(super) fn allocate_within(
        &mut self,
        limit: usize,
        request: Request,
        timeline: &Arc<T>,
    ) -> Option<Block> {
        if request.len > limit - self.claimed_bytes {
            return None;
        }
        self.allocate(request, timeline).inspect(|_| self.claimed_bytes += request.len)
    }

    /// As [`Self::allocate_within`], for bytes that have been claimed already.
    #[inline]
    pub(super) fn allocate(&mut self, request: Request, timeline: &Arc<T>) -> Option<Block> {
        let owner = self.owner(timeline);
        if request.len >= SMALL_BLOCK_LIMIT {
            return self.heap.closest_fit(owner.list, request).map(|(id, _)| self.allocate_from(id, request));
        }
        let block = self.heap.allocate(owner, request)?;
        self.empty_since.forget(block.address..block.address + request.len);
        Some(block)
    }

    /// As [`Self::allocate`], but it searches both zones, and tries up to `max_tries` blocks in each size
    /// class.
    pub(super) fn search(&mut self, request: Request, timeline: &Arc<T>, max_tries: usize) -> Option<Block> {
        let lists = [self.owner(timeline).list, READY];
        let (id, _) = lists.into_iter().find_map(|list| self.heap.search(list, request, max_tries))?;
        Some(self.allocate_from(id, request))
    }

    /// Allocates and claims a span for a stream's heap: as much of one free block as `lens` and the limit
    /// allow. Returns the span with its length.
    ///
    /// It takes the smallest block that the stream can use at once. Streams thus fill the holes that others
    /// have left, and the large free blocks stay whole.
    pub(super) fn allocate_span(
        &mut self,
        limit: usize,
        lens: RangeInclusive<usize>,
        timeline: &Arc<T>,
    ) -> Option<(Block, usize)> {
        let (lists, smallest) =
            ([self.owner(timeline).list, READY], Request { len: *lens.start(), align: ALIGNMENT });
        let (id, len) = lists
            .into_iter()
            .filter_map(|list| self.heap.search(list, smallest, 1))
            .min_by_key(|(_, len)| *len)?;
        let len = len.min(*lens.end()).min((limit - self.claimed_bytes) / ALIGNMENT * ALIGNMENT);
        // Round down to whole slabs, since small blocks could not use the remainder.
        let len = if smallest.len < SMALL_BLOCK_LIMIT && len > SLAB_SIZE {
            len / SLAB_SIZE * SLAB_SIZE
        } else {
            len
        };
        (len >= smallest.len && self.claim(len, limit))
            .then(|| (self.allocate_from(id, Request { len, ..smallest }), len))
    }

    /// Allocates from the free block `id`, in which the request must fit.
    pub(super) fn allocate_from(&mut self, id: BlockId, request: Request) -> Block {
        let block = match self.unit {
            Some(ReleaseUnit::Chunk(chunk)) => self.heap.allocate_keeping_chunks_empty(id, request, chunk),
            _ => self.heap.allocate_from(id, request),
        };
        self.empty_since.forget(block.address..block.address + request.len);
        block
    }

    /// Frees a block and returns its length, which stays claimed.
    #[inline]
    pub(super) fn free(&mut self, id: BlockId, timeline: &Arc<T>) -> usize {
        let owner = self.owner(timeline);
        self.heap.free(id, owner)
    }

    /// Frees lent addresses. `timeline` is the stream that freed them, or `None` if they are ready. Returns
    /// their length, which stays claimed.
    pub(super) fn take_back(
        &mut self,
        FreeRange { range, tick }: FreeRange,
        timeline: Option<&Arc<T>>,
    ) -> usize {
        let (len, owner) =
            (Range::len(&range), timeline.map_or(Owner::NOBODY, |timeline| self.owner_at(timeline, tick)));
        self.heap.take_back(range, owner, true);
        len
    }

    /// Each stream that has free blocks, with its free list.
    pub(super) fn streams_with_blocks(&self) -> impl Iterator<Item = (FreeListId, &Arc<T>)> {
        let streams =
            (1..).zip(&self.streams).filter_map(|(list, entry)| Some((list, &entry.as_ref()?.timeline)));
        streams.filter(|(list, _)| !self.heap.is_list_empty(*list))
    }

    /// Each stream that has free blocks, with the tick after which it is done with all of them.
    pub(super) fn pending(&self) -> Vec<(Arc<T>, u64)> {
        let streams = self.streams_with_blocks();
        streams
            .filter_map(|(list, timeline)| Some((timeline.clone(), self.heap.latest_tick(list)?)))
            .collect()
    }

    /// Moves the blocks that a stream freed up to the tick `finished` to the ready list. `asked` was the
    /// stream's current tick when it was polled.
    pub(super) fn mark_ready(&mut self, timeline: &Arc<T>, asked: u64, finished: u64) {
        let Some(list) = self.list_of(timeline) else { return };
        let Some(entry) = &mut self.streams[list as usize - 1] else { return };
        entry.merges_from = asked + 1;
        if finished > entry.ready_up_to {
            entry.ready_up_to = finished;
            self.heap.mark_ready(list, finished);
        }
    }

    #[inline]
    pub(super) fn has_many_streams(&self) -> bool {
        self.stream_count > self.prune_above
    }

    /// If there are many streams, forgets those that have no free blocks. Returns their timelines, which the
    /// caller must drop after unlocking.
    pub(super) fn forget_streams_without_blocks(&mut self) -> Vec<Arc<T>> {
        if self.stream_count <= STREAMS_BEFORE_PRUNING {
            return Vec::new();
        }
        let empty = (1..).zip(&mut self.streams).filter(|(list, _)| self.heap.is_list_empty(*list));
        let timelines: Vec<_> = empty.filter_map(|(_, entry)| Some(entry.take()?.timeline)).collect();
        self.stream_count -= timelines.len();
        self.prune_above = STREAMS_BEFORE_PRUNING.max(2 * self.stream_count);
        timelines
    }

    #[inline]
    fn list_of(&self, timeline: &Arc<T>) -> Option<FreeListId> {
        let is_it = |entry: &Option<StreamEntry<T>>| {
            entry.as_ref().is_some_and(|it| Arc::ptr_eq(&it.timeline, timeline))
        };
        self.streams.iter().position(is_it).map(|index| index as FreeListId + 1)
    }

    #[cold]
    fn add_stream(&mut self, timeline: &Arc<T>) -> FreeListId {
        let index = self.streams.iter().position(Option::is_none).unwrap_or_else(|| {
            self.streams.push(None);
            self.heap.add_free_list() as usize - 1
        });
        self.streams[index] =
            Some(StreamEntry { timeline: timeline.clone(), ready_up_to: 0, merges_from: 0 });
        self.stream_count += 1;
        index as FreeListId + 1
    }
}
