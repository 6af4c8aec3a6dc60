//! A heap for each stream, so that threads with streams of their own share no lock.
//!
//! Every free block in a stream's heap can be reused by that stream at once, so the heap needs only one free
//! list. A block that is freed on any other stream goes straight to the central heap.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use cuarrow_base::{KIB, MIB, SpinLock};

use super::{AbstractStream, AbstractTimeline, AllocatedBlock, Backing, Suballocator};
use crate::allocation::ALIGNMENT;
use crate::heap::{
    BlockId, FreeListId, FreeRange, Heap, Owner, READY, Request, SLAB_SIZE, SMALL_BLOCK_LIMIT,
};
use crate::report::MemoryReport;
use crate::stream::MAX_NUMBERED_STREAMS;

/// The only free list of a stream's heap. Its blocks keep their ticks, which they need when they go back to
/// the central heap.
const ONLY_LIST: FreeListId = READY;
/// A heap's spans double in size from one slab up to this. They stop sooner if the limit is less than
/// [`SPANS_PER_LIMIT`] times this.
const MAX_SPAN_LEN: usize = 64 * MIB;
const SPANS_PER_LIMIT: usize = 32;
/// A stream's heap serves the requests that fit this many times in the largest span.
const BLOCKS_PER_SPAN: usize = 8;
/// A free block of the central heap that is smaller than this is not worth borrowing.
const MIN_SPAN_LEN: usize = 64 * KIB;

pub(super) struct StreamHeaps<T> {
    /// Indexed by the stream's number. A new stream inherits the heap of the last stream that had its number.
    by_number: Box<[OnceLock<Box<AlignedHeap<T>>>]>,
    max_span_len: usize,
    max_request_len: usize,
}

/// It is aligned so that no two heaps share a cache line, or a pair of lines that the processor fetches
/// together.
#[repr(align(128))]
struct AlignedHeap<T>(SpinLock<StreamHeap<T>>);

struct StreamHeap<T> {
    timeline: Arc<T>,
    heap: Heap,
    /// The total size of its spans.
    held_bytes: usize,
    live_bytes: usize,
    live_count: usize,
    /// Whether it has served a request since the last search for idle memory.
    was_used: bool,
}

/// Which free blocks the streams' heaps give back.
#[derive(Clone, Copy)]
pub(super) enum Drain {
    All,
    /// All the free blocks of the heaps that hold much more than is live.
    Surplus,
    /// As `Surplus`, and also every empty span, and all the free blocks of heaps that are unused since the
    /// last such drain.
    Idle,
    /// The free blocks at the ends of spans.
    Ends,
}

impl<T> StreamHeaps<T> {
    pub(super) fn none() -> Self {
        Self { by_number: Box::default(), max_span_len: 0, max_request_len: 0 }
    }

    pub(super) fn for_limit(limit: usize) -> Self {
        let max_span_len = (limit / SPANS_PER_LIMIT / SLAB_SIZE * SLAB_SIZE).clamp(SLAB_SIZE, MAX_SPAN_LEN);
        let max_request_len = (max_span_len / BLOCKS_PER_SPAN).max(SMALL_BLOCK_LIMIT - ALIGNMENT);
        Self {
            by_number: (0..MAX_NUMBERED_STREAMS).map(|_| OnceLock::new()).collect(),
            max_span_len,
            max_request_len,
        }
    }

    pub(super) fn add_to_report(&self, report: &mut MemoryReport) {
        for heap in self.iter() {
            let (bytes, count, largest) =
                heap.read(|it| (it.live_bytes, it.live_count, it.heap.largest_free()));
            report.live_bytes += bytes;
            report.live_count += count;
            report.largest_free_bytes = report.largest_free_bytes.max(largest);
        }
    }

    /// The number of the heap that serves `request`, if any does.
    #[inline(always)]
    fn number_for(&self, request: Request, stream: &impl AbstractStream) -> Option<usize> {
        stream.number().filter(|_| request.padded_len() <= self.max_request_len)
    }

    #[inline(always)]
    fn get(&self, number: usize) -> Option<&SpinLock<StreamHeap<T>>> {
        self.by_number.get(number)?.get().map(|slot| &slot.0)
    }

    fn iter(&self) -> impl Iterator<Item = &SpinLock<StreamHeap<T>>> {
        (0..self.by_number.len()).filter_map(|number| self.get(number))
    }
}

impl<T: AbstractTimeline> StreamHeap<T> {
    fn new(timeline: Arc<T>) -> Self {
        Self { timeline, heap: Heap::new(true), held_bytes: 0, live_bytes: 0, live_count: 0, was_used: true }
    }

    #[inline(always)]
    fn allocate(&mut self, request: Request, number: usize) -> Option<AllocatedBlock> {
        let block = self.heap.allocate(Owner::new(ONLY_LIST, self.timeline.now()), request)?;
        (self.live_bytes, self.live_count) = (self.live_bytes + request.len, self.live_count + 1);
        self.was_used = true;
        Some(AllocatedBlock::new(block, Some(number)))
    }

    fn remove_free_blocks(&mut self, which: Drain) -> Vec<FreeRange> {
        // A heap keeps its last slab. Small blocks that live long would otherwise end up in a new chunk after
        // every drain.
        let has_surplus = self.held_bytes - self.live_bytes > self.live_bytes / 2 + SLAB_SIZE;
        match which {
            Drain::Ends => self.heap.remove_free_ends(ONLY_LIST),
            Drain::Surplus if !has_surplus => Vec::new(),
            Drain::Idle if mem::take(&mut self.was_used) && !has_surplus => {
                self.heap.remove_free_spans(ONLY_LIST)
            }
            _ => self.heap.remove_free_blocks(ONLY_LIST),
        }
    }
}

impl<S: AbstractStream, B: Backing<S>> Suballocator<S, B> {
    /// Allocates from what the stream's own heap holds already. This is the usual case.
    #[inline(always)]
    pub(super) fn allocate_from_own_heap(&self, request: Request, stream: &S) -> Option<AllocatedBlock> {
        let number = self.heaps.number_for(request, stream)?;
        let mut heap = self.heaps.get(number)?.lock();
        if Arc::ptr_eq(&heap.timeline, stream.timeline()) { heap.allocate(request, number) } else { None }
    }

    #[inline(always)]
    pub(super) fn free_from_heap(&self, number: usize, id: BlockId, stream: &S) {
        let Some(lock) = self.heaps.get(number) else { return };
        let mut heap = lock.lock();
        if Arc::ptr_eq(&heap.timeline, stream.timeline()) {
            heap.live_bytes -= heap.heap.free(id, Owner::new(ONLY_LIST, stream.timeline().now()));
            heap.live_count -= 1;
        } else {
            self.free_on_other_stream(&mut heap, id, stream.timeline());
            drop(heap);
            self.prune_streams_if_many();
        }
    }

    /// Moves free blocks from the streams' heaps back to the central heap.
    pub(super) fn drain(&self, which: Drain) {
        self.heaps.iter().for_each(|heap| self.drain_one(&mut heap.lock(), which));
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.central.is_locked() || self.heaps.iter().any(SpinLock::is_locked)
    }

    /// Allocates from the stream's own heap. If the heap needs more memory, it borrows a span that the stream
    /// can use without waiting.
    pub(super) fn refill_own_heap_and_allocate(
        &self,
        request: Request,
        stream: &S,
    ) -> Option<AllocatedBlock> {
        let (number, timeline) = (self.heaps.number_for(request, stream)?, stream.timeline());
        let new_heap = || Box::new(AlignedHeap(SpinLock::new(StreamHeap::new(timeline.clone()))));
        let lock = &self.heaps.by_number.get(number)?.get_or_init(new_heap).0;
        self.reassign_heap(lock, timeline);
        let mut heap = lock.lock();
        if !Arc::ptr_eq(&heap.timeline, timeline) {
            return None;
        }
        if let Some(found) = heap.allocate(request, number) {
            return Some(found);
        }
        // No block can cross from one span to the next, so the free ends of short spans would be wasted. If
        // they are given back first, the next span can start with them.
        if request.len < SMALL_BLOCK_LIMIT && heap.held_bytes <= MAX_SPAN_LEN {
            self.drain_one(&mut heap, Drain::Ends);
        }
        let should_drain = self.borrow_span(&mut heap, request);
        let found = heap.allocate(request, number);
        drop(heap);
        if should_drain {
            self.drain(Drain::Surplus);
        }
        self.prune_streams_if_many();
        found
    }

    /// Gives the heap to the stream of `timeline`. The heap can keep its free blocks if its previous stream
    /// has finished with them.
    fn reassign_heap(&self, lock: &SpinLock<StreamHeap<S::Timeline>>, timeline: &Arc<S::Timeline>) {
        let heap = lock.lock();
        if Arc::ptr_eq(&heap.timeline, timeline) {
            return;
        }
        let earlier = heap.timeline.clone();
        drop(heap);
        let finished = earlier.poll_finished_tick().unwrap_or(0);
        let mut heap = lock.lock();
        if Arc::ptr_eq(&heap.timeline, &earlier) {
            // If some blocks are live, the free space between them is best used by the new stream. If none
            // is, the spans go back to the central heap, where they can merge.
            if heap.live_count > 0 && heap.heap.latest_tick(ONLY_LIST).is_none_or(|tick| tick <= finished) {
                heap.heap.reset_ticks(ONLY_LIST);
            } else {
                self.drain_one(&mut heap, Drain::All);
            }
            heap.timeline = timeline.clone();
        }
    }

    /// Tries to add a span in which `request` fits. Returns true if the caller should drain the streams'
    /// heaps, in case the pool is over half full only because of their unused spans.
    fn borrow_span(&self, heap: &mut StreamHeap<S::Timeline>, request: Request) -> bool {
        if self.starved_requests.load(SeqCst) > 0 {
            return false;
        }
        let mut central = self.central.lock();
        // A span keeps its chunks mapped for as long as any of its blocks is live. In a pool that is over
        // half full, only small blocks are worth that cost.
        if request.len >= SMALL_BLOCK_LIMIT && central.is_over_half_full(self.limit) {
            return central.count_refused_span();
        }
        let min_len = request.padded_len().max(MIN_SPAN_LEN);
        let max_len = heap.held_bytes.min(self.heaps.max_span_len).max(min_len).next_multiple_of(SLAB_SIZE);
        let Some((span, len)) = central.allocate_span(self.limit, min_len..=max_len, &heap.timeline) else {
            return false;
        };
        central.heap.lend(span.id);
        drop(central);
        let (range, owner) = (span.address..span.address + len, Owner::new(ONLY_LIST, span.tick));
        if len < SLAB_SIZE && request.padded_len() < SMALL_BLOCK_LIMIT {
            heap.heap.add_small_span(range, span.region, owner);
        } else {
            heap.heap.add_span(range, span.region, owner);
        }
        heap.held_bytes += len;
        false
    }

    #[cold]
    fn free_on_other_stream(
        &self,
        heap: &mut StreamHeap<S::Timeline>,
        id: BlockId,
        timeline: &Arc<S::Timeline>,
    ) {
        let range = heap.heap.remove(id);
        heap.held_bytes -= range.len();
        (heap.live_bytes, heap.live_count) = (heap.live_bytes - range.len(), heap.live_count - 1);
        let mut central = self.central.lock();
        let owner = central.owner(timeline);
        central.claimed_bytes -= range.len();
        // The block merges only with frees of the same tick, so that later frees cannot delay its reuse by
        // other streams.
        central.heap.take_back(range, Owner { merges_from: owner.tick, ..owner }, false);
    }

    /// Moves one heap's free blocks to the central heap. Both locks are held while the blocks move, so that
    /// no search can miss them.
    fn drain_one(&self, heap: &mut StreamHeap<S::Timeline>, which: Drain) {
        let pieces = heap.remove_free_blocks(which);
        if pieces.is_empty() {
            return;
        }
        let mut central = self.central.lock();
        let bytes: usize =
            pieces.into_iter().map(|piece| central.take_back(piece, Some(&heap.timeline))).sum();
        central.claimed_bytes -= bytes;
        heap.held_bytes -= bytes;
    }
}
