//! The central heap, together with the stream behind each of its lanes. Nothing here calls the driver.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::AbstractTimeline;
use super::idle::EmptySince;
use crate::allocation::ALIGNMENT;
use crate::heap::{
    Block, BlockId, FreeListId, FreeRange, Heap, Owner, READY, ReleaseUnit, Request, SLAB_SIZE,
    SMALL_BLOCK_LIMIT,
};

/// From this many streams on, each doubling frees the lanes of those that have finished.
const STREAMS_BEFORE_PRUNING: usize = 32;

pub(crate) struct CentralHeap<T> {
    pub(crate) heap: Heap,
    /// The pieces in which memory is given up, if it ever is.
    unit: Option<ReleaseUnit>,
    /// What counts against the limit: blocks, spans lent to streams, reservations, and requests that are being served.
    pub(super) claimed_bytes: usize,
    /// The blocks that users have from this heap directly.
    pub(super) live_bytes: usize,
    pub(super) live_count: usize,
    pub(super) empty_since: EmptySince,
    /// The stream of lane `i + 1`.
    streams: Vec<Option<StreamEntry<T>>>,
    /// Counts refused spans. It wraps, so that the heaps are drained once for every 256.
    refused_spans: u8,
    stream_count: usize,
    prune_above: usize,
}

struct StreamEntry<T> {
    timeline: Arc<T>,
    /// Blocks freed up to this tick have been cleaned already.
    ready_up_to: u64,
    /// The first tick after the stream was last asked for its progress. A merged block has the latest tick of its parts, so if later
    /// frees merged with earlier ones, a stream that is never idle would keep them all for ever.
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

    /// The lane and present tick of a stream, which hold until the lock is released.
    #[inline]
    pub(crate) fn owner(&mut self, timeline: &Arc<T>) -> Owner {
        let (list, tick) =
            (self.lane_of(timeline).unwrap_or_else(|| self.add_stream(timeline)), timeline.now());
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

    /// Counts `bytes` against the limit, unless they would pass it.
    pub(super) fn claim(&mut self, bytes: usize, limit: usize) -> bool {
        let fits = bytes <= limit - self.claimed_bytes;
        self.claimed_bytes += if fits { bytes } else { 0 };
        fits
    }

    /// Whether so much of the limit is in use that a close fit matters more than speed.
    #[inline]
    pub(super) fn is_over_half_full(&self, limit: usize) -> bool {
        self.claimed_bytes > limit / 2
    }

    /// Notes that a span was refused because the heap is tight, and says whether it is time to look for unused spans.
    pub(super) fn count_refused_span(&mut self) -> bool {
        self.refused_spans = self.refused_spans.wrapping_add(1);
        self.refused_spans == 1
    }

    /// Whether another stream has a free block that fits a large request more closely than any that `timeline`'s can use at once.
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

    /// Allocates from the stream's lane or the clean one in constant time, and claims the bytes.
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

    /// As [`Self::allocate`], but in either zone. It tries up to `max_tries` blocks of each size that may or may not fit.
    pub(super) fn search(&mut self, request: Request, timeline: &Arc<T>, max_tries: usize) -> Option<Block> {
        let lists = [self.owner(timeline).list, READY];
        let (id, _) = lists.into_iter().find_map(|list| self.heap.search(list, request, max_tries))?;
        Some(self.allocate_from(id, request))
    }

    /// Allocates and claims as much of one free block as `lens` and the limit allow, and returns it with its length.
    ///
    /// It takes the smallest block that the stream can use at once. Streams thus fill the holes that others have left, and the
    /// large free blocks stay whole.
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
        // Small blocks could not use the end of a span that is not whole slabs.
        let len = if smallest.len < SMALL_BLOCK_LIMIT && len > SLAB_SIZE {
            len / SLAB_SIZE * SLAB_SIZE
        } else {
            len
        };
        (len >= smallest.len && self.claim(len, limit))
            .then(|| (self.allocate_from(id, Request { len, ..smallest }), len))
    }

    /// Allocates from a free block that fits.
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

    /// Frees lent addresses that the stream of `timeline` freed, or that are clean. Returns their length, which stays claimed.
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

    /// Each stream that has free blocks, with its lane.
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

    /// Cleans the blocks that a stream freed up to the tick `finished`, which it reported when it was at the tick `asked`.
    pub(super) fn mark_ready(&mut self, timeline: &Arc<T>, asked: u64, finished: u64) {
        let Some(list) = self.lane_of(timeline) else { return };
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

    /// If there are many streams, forgets those with no free blocks. Returns their clocks, to drop without the lock.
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
    fn lane_of(&self, timeline: &Arc<T>) -> Option<FreeListId> {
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
