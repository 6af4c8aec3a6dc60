//! A heap for each stream, so that threads with streams of their own share no lock.
//!
//! Every free block in a stream's heap can be reused by that stream at once, so the heap needs only one lane. A block that
//! is freed on any other stream goes straight to the central heap.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use cuarrow_base::{KIB, MIB};

use super::{Backing, Clock, Found, Ordered, Suballocator};
use crate::allocation::ALIGNMENT;
use crate::heap::{BlockId, CLEAN, Heap, Lane, Owner, Piece, Request, SLAB, SMALL};
use crate::report::MemoryReport;
use crate::stream::STREAM_NUMBERS;
use crate::sync::BriefLock;

/// The only lane of a stream's heap. Its blocks keep their ticks, for when they go back to the central heap.
const LANE: Lane = CLEAN;
/// A heap's spans double in size from one slab up to this, or up to a share of the limit if that is less.
const LARGEST_SPAN: usize = 64 * MIB;
const SPANS_IN_THE_LIMIT: usize = 32;
/// A stream's heap serves the requests that fit this many times in the largest span.
const BLOCKS_IN_A_SPAN: usize = 8;
/// A free block of the central heap that is smaller than this is not worth borrowing.
const SMALLEST_SPAN: usize = 64 * KIB;

pub(super) struct StreamHeaps<C> {
    /// By the number of the stream. A new stream takes over the heap of the last one that had its number.
    by_number: Box<[OnceLock<Box<Slot<C>>>]>,
    largest_span: usize,
    largest_request: usize,
}

/// It is aligned so that no two heaps share a cache line, or a pair of lines that the processor fetches together.
#[repr(align(128))]
struct Slot<C>(BriefLock<StreamHeap<C>>);

struct StreamHeap<C> {
    clock: Arc<C>,
    heap: Heap,
    /// The size of its spans.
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
    /// Those of the heaps that hold much more than is live.
    Surplus,
    /// The surplus, every empty span, and all from heaps that were not used since the last time.
    Idle,
    /// Those at the ends of spans.
    Ends,
}

impl<C> StreamHeaps<C> {
    pub(super) fn none() -> Self {
        Self { by_number: Box::default(), largest_span: 0, largest_request: 0 }
    }

    pub(super) fn for_limit(limit: usize) -> Self {
        let largest_span = (limit / SPANS_IN_THE_LIMIT / SLAB * SLAB).clamp(SLAB, LARGEST_SPAN);
        let largest_request = (largest_span / BLOCKS_IN_A_SPAN).max(SMALL - ALIGNMENT);
        Self {
            by_number: (0..STREAM_NUMBERS).map(|_| OnceLock::new()).collect(),
            largest_span,
            largest_request,
        }
    }

    pub(super) fn add_figures(&self, report: &mut MemoryReport) {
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
    fn number_for(&self, request: Request, stream: &impl Ordered) -> Option<usize> {
        stream.number().filter(|_| request.padded() <= self.largest_request)
    }

    #[inline(always)]
    fn get(&self, number: usize) -> Option<&BriefLock<StreamHeap<C>>> {
        self.by_number.get(number)?.get().map(|slot| &slot.0)
    }

    fn iter(&self) -> impl Iterator<Item = &BriefLock<StreamHeap<C>>> {
        (0..self.by_number.len()).filter_map(|number| self.get(number))
    }
}

impl<C: Clock> StreamHeap<C> {
    fn new(clock: Arc<C>) -> Self {
        Self { clock, heap: Heap::new(true), held_bytes: 0, live_bytes: 0, live_count: 0, was_used: true }
    }

    #[inline(always)]
    fn allocate(&mut self, request: Request, number: usize) -> Option<Found> {
        let block = self.heap.allocate(Owner::new(LANE, self.clock.now()), request)?;
        (self.live_bytes, self.live_count) = (self.live_bytes + request.len, self.live_count + 1);
        self.was_used = true;
        Some(Found::new(block, Some(number)))
    }

    fn remove_free_blocks(&mut self, which: Drain) -> Vec<Piece> {
        // A heap keeps its last slab. Small blocks that live long would otherwise end up in a new chunk after every drain.
        let has_surplus = self.held_bytes - self.live_bytes > self.live_bytes / 2 + SLAB;
        match which {
            Drain::Ends => self.heap.remove_free_ends(LANE),
            Drain::Surplus if !has_surplus => Vec::new(),
            Drain::Idle if mem::take(&mut self.was_used) && !has_surplus => self.heap.remove_free_spans(LANE),
            _ => self.heap.remove_free_blocks(LANE),
        }
    }
}

impl<S: Ordered, B: Backing<S>> Suballocator<S, B> {
    /// Allocates from what the stream's own heap holds already. This is the usual case.
    #[inline(always)]
    pub(super) fn allocate_from_own_heap(&self, request: Request, stream: &S) -> Option<Found> {
        let number = self.heaps.number_for(request, stream)?;
        let mut heap = self.heaps.get(number)?.lock();
        if Arc::ptr_eq(&heap.clock, stream.clock()) { heap.allocate(request, number) } else { None }
    }

    #[inline(always)]
    pub(super) fn free_from_heap(&self, number: usize, id: BlockId, stream: &S) {
        let Some(lock) = self.heaps.get(number) else { return };
        let mut heap = lock.lock();
        if Arc::ptr_eq(&heap.clock, stream.clock()) {
            heap.live_bytes -= heap.heap.free(id, Owner::new(LANE, stream.clock().now()));
            heap.live_count -= 1;
        } else {
            self.free_on_other_stream(&mut heap, id, stream.clock());
            drop(heap);
            self.free_lanes_if_crowded();
        }
    }

    /// Has the streams' heaps give free blocks back to the central heap.
    pub(super) fn drain(&self, which: Drain) {
        self.heaps.iter().for_each(|heap| self.drain_one(&mut heap.lock(), which));
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.central.is_locked() || self.heaps.iter().any(BriefLock::is_locked)
    }

    /// Allocates from the stream's own heap, which borrows a span if it needs one and the stream can use one at once.
    pub(super) fn refill_own_heap_and_allocate(&self, request: Request, stream: &S) -> Option<Found> {
        let (number, clock) = (self.heaps.number_for(request, stream)?, stream.clock());
        let new_slot = || Box::new(Slot(BriefLock::new(StreamHeap::new(clock.clone()))));
        let lock = &self.heaps.by_number.get(number)?.get_or_init(new_slot).0;
        self.take_over(lock, clock);
        let mut heap = lock.lock();
        if !Arc::ptr_eq(&heap.clock, clock) {
            return None;
        }
        if let Some(found) = heap.allocate(request, number) {
            return Some(found);
        }
        // No block crosses from one span to the next, so short spans would waste their ends. Given back, those start the next span.
        if request.len < SMALL && heap.held_bytes <= LARGEST_SPAN {
            self.drain_one(&mut heap, Drain::Ends);
        }
        let should_drain = self.borrow_span(&mut heap, request);
        let found = heap.allocate(request, number);
        drop(heap);
        if should_drain {
            self.drain(Drain::Surplus);
        }
        self.free_lanes_if_crowded();
        found
    }

    /// Hands the heap to the stream of `clock`. The heap can keep its free blocks if its earlier stream has finished with them.
    fn take_over(&self, lock: &BriefLock<StreamHeap<S::Clock>>, clock: &Arc<S::Clock>) {
        let heap = lock.lock();
        if Arc::ptr_eq(&heap.clock, clock) {
            return;
        }
        let earlier = heap.clock.clone();
        drop(heap);
        let finished = earlier.progress().unwrap_or(0);
        let mut heap = lock.lock();
        if Arc::ptr_eq(&heap.clock, &earlier) {
            // The room around live blocks is best used by filling it. With none, the spans may as well join again.
            if heap.live_count > 0 && heap.heap.latest_tick(LANE).is_none_or(|tick| tick <= finished) {
                heap.heap.forget_ticks(LANE);
            } else {
                self.drain_one(&mut heap, Drain::All);
            }
            heap.clock = clock.clone();
        }
    }

    /// Tries to add a span in which `request` fits. Returns true if the caller should drain the heaps, in case it is only their
    /// unused spans that make the pool tight.
    fn borrow_span(&self, heap: &mut StreamHeap<S::Clock>, request: Request) -> bool {
        if self.short_requests.load(SeqCst) > 0 {
            return false;
        }
        let mut central = self.central.lock();
        // A span keeps its chunks for as long as any of its blocks is live. In a tight pool, only small blocks are worth that.
        if request.len >= SMALL && central.is_tight(self.limit) {
            return central.count_refused_span();
        }
        let least = request.padded().max(SMALLEST_SPAN);
        let most = heap.held_bytes.min(self.heaps.largest_span).max(least).next_multiple_of(SLAB);
        let Some((span, len)) = central.take_span(self.limit, least..=most, &heap.clock) else {
            return false;
        };
        central.heap.lend(span.id);
        drop(central);
        let (range, owner) = (span.address..span.address + len, Owner::new(LANE, span.tick));
        if len < SLAB && request.padded() < SMALL {
            heap.heap.add_small_span(range, span.region, owner);
        } else {
            heap.heap.add_span(range, span.region, owner);
        }
        heap.held_bytes += len;
        false
    }

    #[cold]
    fn free_on_other_stream(&self, heap: &mut StreamHeap<S::Clock>, id: BlockId, clock: &Arc<S::Clock>) {
        let range = heap.heap.remove(id);
        heap.held_bytes -= range.len();
        (heap.live_bytes, heap.live_count) = (heap.live_bytes - range.len(), heap.live_count - 1);
        let mut central = self.central.lock();
        let owner = central.owner(clock);
        central.claimed_bytes -= range.len();
        // The block merges only with frees of the same tick, so that later frees cannot delay its reuse by other streams.
        central.heap.take_back(range, Owner { merges_from: owner.tick, ..owner }, false);
    }

    /// Both locks are held while the blocks move, so that no search of the heaps can miss them.
    fn drain_one(&self, heap: &mut StreamHeap<S::Clock>, which: Drain) {
        let pieces = heap.remove_free_blocks(which);
        if pieces.is_empty() {
            return;
        }
        let mut central = self.central.lock();
        let bytes: usize = pieces.into_iter().map(|piece| central.take_back(piece, Some(&heap.clock))).sum();
        central.claimed_bytes -= bytes;
        heap.held_bytes -= bytes;
    }
}
