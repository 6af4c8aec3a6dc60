//! The central heap, together with the stream behind each of its lanes. Nothing here calls the driver.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::Clock;
use super::idle::EmptySince;
use crate::allocation::ALIGNMENT;
use crate::heap::{Block, BlockId, CLEAN, Heap, Lane, Owner, Piece, Request, SLAB, SMALL, Unit};

/// From this many streams on, each doubling frees the lanes of those that have finished.
const STREAMS_BEFORE_CLEANING: usize = 32;

pub(crate) struct Central<C> {
    pub(crate) heap: Heap,
    /// The pieces in which memory is given up, if it ever is.
    unit: Option<Unit>,
    /// What counts against the limit: blocks, spans lent to streams, reservations, and requests that are being served.
    pub(super) claimed_bytes: usize,
    /// The blocks that users have from this heap directly.
    pub(super) live_bytes: usize,
    pub(super) live_count: usize,
    pub(super) empty_since: EmptySince,
    /// The stream of lane `i + 1`.
    streams: Vec<Option<Tenant<C>>>,
    /// Counts refused spans. It wraps, so that the heaps are drained once for every 256.
    refused_spans: u8,
    stream_count: usize,
    crowded_above: usize,
}

struct Tenant<C> {
    clock: Arc<C>,
    /// Blocks freed up to this tick have been cleaned already.
    cleaned: u64,
    /// The first tick after the stream was last asked for its progress. A merged block has the latest tick of its parts, so if later
    /// frees merged with earlier ones, a stream that is never idle would keep them all for ever.
    merges_from: u64,
}

impl<C: Clock> Central<C> {
    pub(super) fn new(heap: Heap, unit: Option<Unit>) -> Self {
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
            crowded_above: STREAMS_BEFORE_CLEANING,
        }
    }

    /// The lane and present tick of a stream, which hold until the lock is released.
    #[inline]
    pub(crate) fn owner(&mut self, clock: &Arc<C>) -> Owner {
        let (lane, tick) = (self.lane_of(clock).unwrap_or_else(|| self.add_stream(clock)), clock.now());
        let merges_from = self.streams[lane as usize - 1].as_ref().map_or(0, |tenant| tenant.merges_from);
        Owner { lane, tick, merges_from: merges_from.min(tick) }
    }

    /// Who owns a block that a stream freed at an earlier `tick`.
    pub(super) fn owner_at(&mut self, clock: &Arc<C>, tick: u64) -> Owner {
        let lane = self.owner(clock).lane;
        let is_clean = self.streams[lane as usize - 1].as_ref().is_some_and(|tenant| tick <= tenant.cleaned);
        if is_clean { Owner::NOBODY } else { Owner::new(lane, tick) }
    }

    /// Counts `bytes` against the limit, unless they would pass it.
    pub(super) fn claim(&mut self, bytes: usize, limit: usize) -> bool {
        let fits = bytes <= limit - self.claimed_bytes;
        self.claimed_bytes += if fits { bytes } else { 0 };
        fits
    }

    /// Whether so much of the limit is in use that a close fit matters more than speed.
    #[inline]
    pub(super) fn is_tight(&self, limit: usize) -> bool {
        self.claimed_bytes > limit / 2
    }

    /// Notes that a span was refused because the heap is tight, and says whether it is time to look for unused spans.
    pub(super) fn count_refused_span(&mut self) -> bool {
        self.refused_spans = self.refused_spans.wrapping_add(1);
        self.refused_spans == 1
    }

    /// Whether another stream has a free block that fits a large request more closely than any that `clock`'s can use at once.
    pub(super) fn has_closer_fit_elsewhere(&mut self, request: Request, clock: &Arc<C>) -> bool {
        let own = self.owner(clock).lane;
        let fit = |lane| self.heap.closest_fit(lane, request).map_or(usize::MAX, |(_, len)| len);
        let usable = fit(own);
        self.streams_with_blocks().any(|(lane, _)| fit(lane) < usable)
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
        clock: &Arc<C>,
    ) -> Option<Block> {
        if request.len > limit - self.claimed_bytes {
            return None;
        }
        self.allocate(request, clock).inspect(|_| self.claimed_bytes += request.len)
    }

    /// As [`Self::allocate_within`], for bytes that have been claimed already.
    #[inline]
    pub(super) fn allocate(&mut self, request: Request, clock: &Arc<C>) -> Option<Block> {
        let owner = self.owner(clock);
        if request.len >= SMALL {
            return self.heap.closest_fit(owner.lane, request).map(|(id, _)| self.take(id, request));
        }
        let block = self.heap.allocate(owner, request)?;
        self.empty_since.forget(block.address..block.address + request.len);
        Some(block)
    }

    /// As [`Self::allocate`], but in either zone. It tries up to `effort` blocks of each size that may or may not fit.
    pub(super) fn search(&mut self, request: Request, clock: &Arc<C>, effort: usize) -> Option<Block> {
        let lanes = [self.owner(clock).lane, CLEAN];
        let (id, _) = lanes.into_iter().find_map(|lane| self.heap.search(lane, request, effort))?;
        Some(self.take(id, request))
    }

    /// Allocates and claims as much of one free block as `lens` and the limit allow, and returns it with its length.
    ///
    /// It takes the smallest block that the stream can use at once. Streams thus fill the holes that others have left, and the
    /// large free blocks stay whole.
    pub(super) fn take_span(
        &mut self,
        limit: usize,
        lens: RangeInclusive<usize>,
        clock: &Arc<C>,
    ) -> Option<(Block, usize)> {
        let (lanes, least) =
            ([self.owner(clock).lane, CLEAN], Request { len: *lens.start(), align: ALIGNMENT });
        let (id, len) = lanes
            .into_iter()
            .filter_map(|lane| self.heap.search(lane, least, 1))
            .min_by_key(|(_, len)| *len)?;
        let len = len.min(*lens.end()).min((limit - self.claimed_bytes) / ALIGNMENT * ALIGNMENT);
        // Small blocks could not use the end of a span that is not whole slabs.
        let len = if least.len < SMALL && len > SLAB { len / SLAB * SLAB } else { len };
        (len >= least.len && self.claim(len, limit)).then(|| (self.take(id, Request { len, ..least }), len))
    }

    /// Allocates from a free block that fits.
    pub(super) fn take(&mut self, id: BlockId, request: Request) -> Block {
        let block = match self.unit {
            Some(Unit::Chunk(chunk)) => self.heap.take_sparing_chunks(id, request, chunk),
            _ => self.heap.take(id, request),
        };
        self.empty_since.forget(block.address..block.address + request.len);
        block
    }

    /// Frees a block and returns its length, which stays claimed.
    #[inline]
    pub(super) fn free(&mut self, id: BlockId, clock: &Arc<C>) -> usize {
        let owner = self.owner(clock);
        self.heap.free(id, owner)
    }

    /// Frees lent addresses that the stream of `clock` freed, or that are clean. Returns their length, which stays claimed.
    pub(super) fn take_back(&mut self, Piece { range, tick }: Piece, clock: Option<&Arc<C>>) -> usize {
        let (len, owner) =
            (Range::len(&range), clock.map_or(Owner::NOBODY, |clock| self.owner_at(clock, tick)));
        self.heap.take_back(range, owner, true);
        len
    }

    /// Each stream that has free blocks, with its lane.
    pub(super) fn streams_with_blocks(&self) -> impl Iterator<Item = (Lane, &Arc<C>)> {
        let streams =
            (1..).zip(&self.streams).filter_map(|(lane, tenant)| Some((lane, &tenant.as_ref()?.clock)));
        streams.filter(|(lane, _)| !self.heap.is_lane_empty(*lane))
    }

    /// Each stream that has free blocks, with the tick after which it is done with all of them.
    pub(super) fn pending(&self) -> Vec<(Arc<C>, u64)> {
        let streams = self.streams_with_blocks();
        streams.filter_map(|(lane, clock)| Some((clock.clone(), self.heap.latest_tick(lane)?))).collect()
    }

    /// Cleans the blocks that a stream freed up to the tick `finished`, which it reported when it was at the tick `asked`.
    pub(super) fn clean(&mut self, clock: &Arc<C>, asked: u64, finished: u64) {
        let Some(lane) = self.lane_of(clock) else { return };
        let Some(tenant) = &mut self.streams[lane as usize - 1] else { return };
        tenant.merges_from = asked + 1;
        if finished > tenant.cleaned {
            tenant.cleaned = finished;
            self.heap.clean(lane, finished);
        }
    }

    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.stream_count > self.crowded_above
    }

    /// If there are many streams, forgets those with no free blocks. Returns their clocks, to drop without the lock.
    pub(super) fn forget_streams_without_blocks(&mut self) -> Vec<Arc<C>> {
        if self.stream_count <= STREAMS_BEFORE_CLEANING {
            return Vec::new();
        }
        let empty = (1..).zip(&mut self.streams).filter(|(lane, _)| self.heap.is_lane_empty(*lane));
        let clocks: Vec<_> = empty.filter_map(|(_, tenant)| Some(tenant.take()?.clock)).collect();
        self.stream_count -= clocks.len();
        self.crowded_above = STREAMS_BEFORE_CLEANING.max(2 * self.stream_count);
        clocks
    }

    #[inline]
    fn lane_of(&self, clock: &Arc<C>) -> Option<Lane> {
        let is_it =
            |tenant: &Option<Tenant<C>>| tenant.as_ref().is_some_and(|it| Arc::ptr_eq(&it.clock, clock));
        self.streams.iter().position(is_it).map(|index| index as Lane + 1)
    }

    #[cold]
    fn add_stream(&mut self, clock: &Arc<C>) -> Lane {
        let index = self.streams.iter().position(Option::is_none).unwrap_or_else(|| {
            self.streams.push(None);
            self.heap.add_lane() as usize - 1
        });
        self.streams[index] = Some(Tenant { clock: clock.clone(), cleaned: 0, merges_from: 0 });
        self.stream_count += 1;
        index as Lane + 1
    }
}
