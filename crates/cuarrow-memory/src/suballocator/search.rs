//! The slow path: finding memory when neither the stream's own free blocks nor the ready ones can serve a
//! request.
//!
//! The search tries these steps in order:
//!
//! 1. Reuse blocks that other streams have finished with.
//! 2. Get more memory from the backing.
//! 3. Reuse blocks that other streams are still using, and make the requesting stream wait for them.
//! 4. Wait on the CPU, and release empty chunks, so that the backing can map them again side by side.
//!
//! The central heap is unlocked during every driver call.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::stream_heaps::Drain;
use super::{AbstractStream, AbstractTimeline, AllocFailure, AllocatedBlock, Backing, Shrink, Suballocator};
use crate::error::{Result, unless_capturing};
use crate::heap::{Block, FreeListId, Owner, READY, Request, SLAB_SIZE};

/// How many blocks to try in each size class before getting more memory.
const TRIES_BEFORE_GROWING: usize = 16;
/// How many rounds of the search may find no empty memory to release. Another round can help, since other
/// threads may have freed memory.
const MAX_ROUNDS_WITHOUT_TRIM: usize = 3;
/// How many rounds there may be in all. Other threads may take the memory that each round makes available.
const MAX_ROUNDS: usize = 32;
/// Ample time for an event on an idle stream to complete.
const EVENT_LATENCY: Duration = Duration::from_micros(50);

/// How long a search with [`MaxWait::Brief`] waits for streams to finish with empty memory.
const BRIEF_WAIT: Duration = Duration::from_millis(10);

/// How long a search may make the CPU wait.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MaxWait {
    /// For as long as the streams take, since the request fails otherwise.
    Unlimited,
    /// Only briefly, since the caller has a deadline and will try again.
    Brief,
}

/// Counts a request in `starved_requests`, until this is dropped.
struct StarvedRequest<'a>(&'a AtomicUsize);

impl Drop for StarvedRequest<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl<S: AbstractStream, B: Backing<S>> Suballocator<S, B> {
    /// Runs the whole search, and waits for streams if that is the only way to serve the request.
    #[cold]
    pub(crate) fn allocate_slowly(
        &self,
        request: Request,
        stream: &S,
    ) -> Result<AllocatedBlock, AllocFailure> {
        self.claim(request.len)?;
        let from_own_heap = || self.refill_own_heap_and_allocate(request, stream);
        let outcome = self.find(request, stream, MaxWait::Unlimited, from_own_heap, |block| {
            AllocatedBlock::new(block, None)
        });
        let mut central = self.central.lock();
        match outcome {
            Ok(found) if found.is_central() => central.add_live(request.len),
            // Either the search failed, or the block is in a span that a stream's heap has already claimed.
            _ => central.claimed_bytes -= request.len,
        }
        outcome
    }

    /// Allocates from what other streams have finished with, or from new memory. No stream has to wait for
    /// another.
    pub(super) fn allocate_without_waiting(&self, request: Request, stream: &S) -> Option<AllocatedBlock> {
        let attempt = || self.allocate_quickly(request, stream);
        if let Some(found) = attempt() {
            return Some(found);
        }
        if self.poll_other_streams(stream).is_ok()
            && let Some(found) = attempt()
        {
            return Some(found);
        }
        if self.central.lock().claimed_bytes + SLAB_SIZE > self.limit {
            return None;
        }
        self.backing.grow(&self.central, stream, request).ok()?;
        attempt()
    }

    /// Waits for pending frees, then releases every unit that is wholly free. Returns the released bytes.
    pub(crate) fn trim(&self) -> Result<usize> {
        for (timeline, tick) in self.pending() {
            unless_capturing(timeline.block_until(tick))?;
        }
        self.shrink(Shrink::All)
    }

    /// Each stream that has freed memory, with the tick after which it is done with all of it.
    pub(crate) fn pending(&self) -> Vec<(Arc<S::Timeline>, u64)> {
        self.drain(Drain::All);
        self.central.lock().pending()
    }

    /// The claimed bytes plus `bytes`. If that sum is above `bound`, the streams' heaps first give back their
    /// surplus.
    pub(crate) fn bytes_needed_with(&self, bytes: usize, bound: usize) -> usize {
        let needed = || self.central.lock().claimed_bytes + bytes;
        if needed() > bound {
            self.drain(Drain::Surplus);
        }
        needed()
    }

    /// Counts `bytes` against the limit. If they do not fit, the streams' heaps give back what they are not
    /// using.
    pub(super) fn claim(&self, bytes: usize) -> Result<(), AllocFailure> {
        let claim = || self.central.lock().claim(bytes, self.limit);
        if claim() {
            return Ok(());
        }
        let _starved = self.mark_starved();
        self.drain(Drain::All);
        if claim() { Ok(()) } else { Err(AllocFailure::Full) }
    }

    /// Allocates from the central heap. The block is neither claimed nor counted as live.
    pub(super) fn find_centrally(
        &self,
        request: Request,
        stream: &S,
        max_wait: MaxWait,
    ) -> Result<Block, AllocFailure> {
        match self.with_central(|central| central.allocate(request, stream.timeline())) {
            Some(block) => Ok(block),
            None => self.find(request, stream, max_wait, || None, |block| block),
        }
    }

    /// Releases empty memory whose frees have finished, and returns its size.
    pub(super) fn shrink(&self, which: Shrink) -> Result<usize> {
        self.poll_streams(READY)?;
        self.central.lock().heap.merge_free_blocks(READY, Owner::NOBODY);
        Ok(self.backing.shrink(&self.central, which))
    }

    /// Polls each stream that has free blocks, apart from the owner of the list `except`. Moves the blocks
    /// that those streams have finished with to the ready list.
    pub(super) fn poll_streams(&self, except: FreeListId) -> Result<()> {
        let central = self.central.lock();
        let others = central.streams_with_blocks().filter(|(list, _)| *list != except);
        let timelines: Vec<_> = others.map(|(_, timeline)| timeline.clone()).collect();
        drop(central);
        let answers = timelines
            .iter()
            .map(|timeline| Ok((timeline.now(), timeline.poll_finished_tick()?)))
            .collect::<Result<Vec<_>>>()?;
        let mut central = self.central.lock();
        timelines
            .iter()
            .zip(answers)
            .for_each(|(timeline, (asked, finished))| central.mark_ready(timeline, asked, finished));
        let forgotten = central.forget_streams_without_blocks();
        drop((central, forgotten));
        Ok(())
    }

    /// Runs the steps that the module's documentation lists. Whenever more memory may have become usable, it
    /// tries `from_own_heap` before the central heap. `from_block` converts a block of the central heap into
    /// the result.
    fn find<T>(
        &self,
        request: Request,
        stream: &S,
        max_wait: MaxWait,
        from_own_heap: impl Fn() -> Option<T>,
        from_block: impl Fn(Block) -> T,
    ) -> Result<T, AllocFailure> {
        let reuse_finished = || -> Result<Option<T>> {
            self.poll_other_streams(stream)?;
            Ok(from_own_heap().or_else(|| self.allocate_usable(request, stream).map(&from_block)))
        };
        let (mut starved, mut rounds, mut rounds_without_trim) = (None, 0, 0);
        loop {
            if let Some(found) = reuse_finished()? {
                return Ok(found);
            }
            self.drain(Drain::Surplus);
            if let Some(found) = reuse_finished()? {
                return Ok(found);
            }
            if self.may_soon_be_ready(request, stream) {
                // A short pause costs less than new memory.
                thread::sleep(EVENT_LATENCY);
                if let Some(found) = reuse_finished()? {
                    return Ok(found);
                }
            }
            let failure = match self.backing.grow(&self.central, stream, request) {
                Ok(()) => continue,
                Err(failure) if failure.is_out_of_memory() => failure,
                Err(failure) => return Err(failure),
            };
            // A reservation's first round leaves each stream's heap its last slab, so that small blocks stay
            // together for as long as possible.
            let which = if max_wait == MaxWait::Brief && rounds == 0 { Drain::Surplus } else { Drain::All };
            starved.get_or_insert_with(|| self.mark_starved());
            if let Some(block) = self.allocate_with_stream_waits(request, stream, which)? {
                return Ok(from_block(block));
            }
            rounds += 1;
            rounds_without_trim += usize::from(self.trim_if_that_helps(stream, max_wait)? == 0);
            if rounds_without_trim == MAX_ROUNDS_WITHOUT_TRIM || rounds == MAX_ROUNDS {
                return Err(failure);
            }
            if max_wait == MaxWait::Unlimited {
                self.backing.wait_for_unmaps();
            }
        }
    }

    fn mark_starved(&self) -> StarvedRequest<'_> {
        self.starved_requests.fetch_add(1, SeqCst);
        StarvedRequest(&self.starved_requests)
    }

    /// Makes the blocks that other streams have finished with ready, and returns empty slabs to the large
    /// zone.
    fn poll_other_streams(&self, stream: &S) -> Result<()> {
        let own = self.central.lock().owner(stream.timeline()).list;
        self.poll_streams(own)?;
        let mut central = self.central.lock();
        for list in [READY, central.owner(stream.timeline()).list] {
            central.heap.move_empty_slabs_to_large_zone(list);
        }
        Ok(())
    }

    /// Allocates from what the stream can use without waiting.
    fn allocate_usable(&self, request: Request, stream: &S) -> Option<Block> {
        let (mut central, timeline) = (self.central.lock(), stream.timeline());
        central
            .allocate(request, timeline)
            .or_else(|| central.search(request, timeline, TRIES_BEFORE_GROWING))
    }

    /// Whether `request` fits in a block of another stream that a second poll may show to be idle. The pool
    /// would then not have to grow.
    fn may_soon_be_ready(&self, request: Request, stream: &S) -> bool {
        let central = self.central.lock();
        let fitting = central.streams_with_blocks().filter(|(list, timeline)| {
            !Arc::ptr_eq(timeline, stream.timeline())
                && central.heap.search(*list, request, TRIES_BEFORE_GROWING).is_some()
        });
        let timelines: Vec<_> = fitting.map(|(_, timeline)| timeline.clone()).collect();
        drop(central);
        self.backing.unit().is_some() && timelines.iter().any(|timeline| timeline.needs_second_poll())
    }

    /// Allocates from any free block, and makes `stream` wait for the streams that are still using it.
    /// Nothing can wait for a stream that is being captured, so its blocks are left alone.
    fn allocate_with_stream_waits(
        &self,
        request: Request,
        stream: &S,
        which: Drain,
    ) -> Result<Option<Block>> {
        let _moving = self.moving_blocks.lock();
        self.drain(which);
        self.poll_other_streams(stream)?;
        let found = self.central.lock().search(request, stream.timeline(), usize::MAX);
        match found {
            Some(block) => Ok(Some(block)),
            None => match self.allocate_from_busy_stream(request, stream)? {
                Some(block) => Ok(Some(block)),
                None => self.merge_all_lists_and_allocate(request, stream),
            },
        }
    }

    /// Allocates from one block in another stream's list, and makes `stream` wait for that stream.
    fn allocate_from_busy_stream(&self, request: Request, stream: &S) -> Result<Option<Block>> {
        let mut captured: Vec<Arc<S::Timeline>> = Vec::new();
        loop {
            let mut central = self.central.lock();
            let usable = |(_, timeline): &(FreeListId, &Arc<_>)| {
                !captured.iter().any(|other| Arc::ptr_eq(other, timeline))
            };
            let fitting = central.streams_with_blocks().filter(usable).find_map(|(list, timeline)| {
                Some((central.heap.search(list, request, usize::MAX)?.0, timeline.clone()))
            });
            let Some((id, timeline)) = fitting else {
                drop(central);
                return Ok(None);
            };
            let block = central.allocate_from(id, request);
            drop(central);
            let Err(error) = stream.wait_for(&timeline, block.tick) else { return Ok(Some(block)) };
            let mut central = self.central.lock();
            let owner = central.owner_at(&timeline, block.tick);
            central.heap.free(block.id, owner);
            drop(central);
            unless_capturing::<()>(Err(error))?;
            captured.push(timeline);
        }
    }

    /// Moves every free block to the stream's own list, makes the stream wait for their earlier owners, and
    /// then allocates. This helps when no single block fits, but neighbours in different lists or zones do
    /// once they have merged.
    fn merge_all_lists_and_allocate(&self, request: Request, stream: &S) -> Result<Option<Block>> {
        let mut central = self.central.lock();
        let mut taken = Vec::new();
        for (timeline, tick) in central.pending() {
            let list = central.owner(&timeline).list;
            if !Arc::ptr_eq(&timeline, stream.timeline()) {
                taken.push((timeline, tick, central.heap.allocate_all(list)));
            }
        }
        drop(central);
        let waits: Vec<_> =
            taken.iter().map(|(timeline, tick, _)| stream.wait_for(timeline, *tick)).collect();
        let mut central = self.central.lock();
        // The tick is read after the waits are queued. Any stream that later waits for this tick thus also
        // waits for the blocks' earlier owners.
        let own = central.owner(stream.timeline());
        for ((timeline, tick, blocks), wait) in taken.iter_mut().zip(&waits) {
            let owner = if wait.is_ok() { own } else { central.owner_at(timeline, *tick) };
            central.heap.free_all(std::mem::take(blocks), owner);
        }
        central.heap.merge_free_blocks(READY, own);
        central.heap.merge_free_blocks(own.list, own);
        let waited = waits.into_iter().try_for_each(|wait| unless_capturing(wait).map(drop));
        let found = waited.map(|()| central.search(request, stream.timeline(), usize::MAX));
        drop(central);
        found
    }

    /// Releases empty units, and returns their size. All free blocks are in the stream's list by now, so the
    /// CPU waits for the stream only if that list has an empty unit.
    fn trim_if_that_helps(&self, stream: &S, max_wait: MaxWait) -> Result<usize> {
        let mut central = self.central.lock();
        let list = central.owner(stream.timeline()).list;
        let helps = self.backing.unit().is_some_and(|unit| central.heap.count_empty(list, unit) > 0);
        drop(central);
        if !helps {
            return Ok(0);
        } else if max_wait == MaxWait::Unlimited {
            return self.trim();
        }
        let start = Instant::now();
        loop {
            match self.shrink(Shrink::All)? {
                0 if start.elapsed() < BRIEF_WAIT => thread::sleep(EVENT_LATENCY),
                bytes => return Ok(bytes),
            }
        }
    }
}
