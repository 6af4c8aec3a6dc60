//! Finding room for a request that its stream's own free blocks and the clean ones cannot serve.
//!
//! The search tries these in order: blocks that other streams have finished with; more memory; blocks that other streams
//! are still using, behind a wait on the device; and, after waiting on the CPU, giving up empty memory to get it back in a
//! better place. Each driver call is made between two visits to the central heap.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use super::stream_heaps::Drain;
use super::{Backing, Clock, Found, Ordered, Refusal, Shrink, Suballocator};
use crate::error::{Result, unless_capturing};
use crate::heap::{Block, CLEAN, Lane, Owner, Request, SLAB};

/// How many blocks of a borderline size to try before taking more memory.
const EFFORT_BEFORE_GROWING: usize = 16;
/// How often to start again without having found any empty memory to give up. Other threads may have freed some.
const FRUITLESS_ROUNDS: usize = 3;
/// How often to start again in all. Other threads may take the room that each round makes.
const MOST_ROUNDS: usize = 32;
/// Ample time for an event on an idle stream to complete.
const EVENT_LATENCY: Duration = Duration::from_micros(50);

/// How long a search that may not block gives other streams to finish with empty memory.
const BRIEF_WAIT: Duration = Duration::from_millis(10);

/// How long a search may make the CPU wait.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// For as long as the streams take, since the request fails otherwise.
    Unlimited,
    /// Only briefly, since the caller has a deadline and will try again.
    Brief,
}

/// Counts a request as short of room, until this is dropped.
struct Short<'a>(&'a AtomicUsize);

impl Drop for Short<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl<S: Ordered, B: Backing<S>> Suballocator<S, B> {
    #[cold]
    pub(crate) fn allocate_slowly(&self, request: Request, stream: &S) -> Result<Found, Refusal> {
        self.claim(request.len)?;
        let from_own_heap = || self.refill_own_heap_and_allocate(request, stream);
        let outcome =
            self.find(request, stream, Patience::Unlimited, from_own_heap, |block| Found::new(block, None));
        let mut central = self.central.lock();
        match outcome {
            Ok(found) if found.is_central() => central.add_live(request.len),
            // A stream's heap has claimed its whole span.
            _ => central.claimed_bytes -= request.len,
        }
        outcome
    }

    /// Allocates from what other streams have finished with, or from new memory. No stream has to wait for another.
    pub(super) fn allocate_without_waiting(&self, request: Request, stream: &S) -> Option<Found> {
        let attempt = || self.allocate_quickly(request, stream);
        if let Some(found) = attempt() {
            return Some(found);
        }
        if self.clean_others(stream).is_ok()
            && let Some(found) = attempt()
        {
            return Some(found);
        }
        if self.central.lock().claimed_bytes + SLAB > self.limit {
            return None;
        }
        self.backing.grow(&self.central, stream, request).ok()?;
        attempt()
    }

    /// Waits for pending frees, then gives up all the memory that is wholly free and returns its size.
    pub(crate) fn trim(&self) -> Result<usize> {
        for (clock, tick) in self.pending() {
            unless_capturing(clock.block_until(tick))?;
        }
        self.shrink(Shrink::All)
    }

    /// Each stream that has freed memory, with the tick after which it is done with all of it.
    pub(crate) fn pending(&self) -> Vec<(Arc<S::Clock>, u64)> {
        self.drain(Drain::All);
        self.central.lock().pending()
    }

    /// What is claimed, plus `bytes`. If that is above `bound`, the streams' heaps first give back their surplus.
    pub(crate) fn bytes_needed_with(&self, bytes: usize, bound: usize) -> usize {
        let needed = || self.central.lock().claimed_bytes + bytes;
        if needed() > bound {
            self.drain(Drain::Surplus);
        }
        needed()
    }

    /// Counts `bytes` against the limit. If they do not fit, the streams' heaps give back what they are not using.
    pub(super) fn claim(&self, bytes: usize) -> Result<(), Refusal> {
        let claim = || self.central.lock().claim(bytes, self.limit);
        if claim() {
            return Ok(());
        }
        let _short = self.become_short();
        self.drain(Drain::All);
        if claim() { Ok(()) } else { Err(Refusal::Full) }
    }

    /// Allocates from the central heap. The block is neither claimed nor counted as live.
    pub(super) fn find_centrally(
        &self,
        request: Request,
        stream: &S,
        patience: Patience,
    ) -> Result<Block, Refusal> {
        match self.with_central(|central| central.allocate(request, stream.clock())) {
            Some(block) => Ok(block),
            None => self.find(request, stream, patience, || None, |block| block),
        }
    }

    /// Gives up memory whose frees have finished, and returns its size.
    pub(super) fn shrink(&self, which: Shrink) -> Result<usize> {
        self.clean_finished(CLEAN)?;
        self.central.lock().heap.gather(CLEAN, Owner::NOBODY);
        Ok(self.backing.shrink(&self.central, which))
    }

    /// Asks each stream that has free blocks how far it has got, and cleans those that it has finished with.
    pub(super) fn clean_finished(&self, except: Lane) -> Result<()> {
        let central = self.central.lock();
        let others = central.streams_with_blocks().filter(|(lane, _)| *lane != except);
        let clocks: Vec<_> = others.map(|(_, clock)| clock.clone()).collect();
        drop(central);
        let answers =
            clocks.iter().map(|clock| Ok((clock.now(), clock.progress()?))).collect::<Result<Vec<_>>>()?;
        let mut central = self.central.lock();
        clocks
            .iter()
            .zip(answers)
            .for_each(|(clock, (asked, finished))| central.clean(clock, asked, finished));
        let forgotten = central.forget_streams_without_blocks();
        drop((central, forgotten));
        Ok(())
    }

    /// The whole search. Whenever there may be new room, it tries `elsewhere` before the central heap.
    fn find<T>(
        &self,
        request: Request,
        stream: &S,
        patience: Patience,
        elsewhere: impl Fn() -> Option<T>,
        from_block: impl Fn(Block) -> T,
    ) -> Result<T, Refusal> {
        let reuse_finished = || -> Result<Option<T>> {
            self.clean_others(stream)?;
            Ok(elsewhere().or_else(|| self.take_usable(request, stream).map(&from_block)))
        };
        let (mut short, mut rounds, mut fruitless_rounds) = (None, 0, 0);
        loop {
            if let Some(found) = reuse_finished()? {
                return Ok(found);
            }
            self.drain(Drain::Surplus);
            if let Some(found) = reuse_finished()? {
                return Ok(found);
            }
            if self.may_soon_be_clean(request, stream) {
                // A short pause costs less than new memory.
                thread::sleep(EVENT_LATENCY);
                if let Some(found) = reuse_finished()? {
                    return Ok(found);
                }
            }
            let refusal = match self.backing.grow(&self.central, stream, request) {
                Ok(()) => continue,
                Err(refusal) if refusal.is_for_room() => refusal,
                Err(refusal) => return Err(refusal),
            };
            // A reservation tries without the heaps' last slabs first, so that small blocks stay together while they can.
            let which = if patience == Patience::Brief && rounds == 0 { Drain::Surplus } else { Drain::All };
            short.get_or_insert_with(|| self.become_short());
            if let Some(block) = self.take_after_wait(request, stream, which)? {
                return Ok(from_block(block));
            }
            rounds += 1;
            fruitless_rounds += usize::from(self.trim_if_that_helps(stream, patience)? == 0);
            if fruitless_rounds == FRUITLESS_ROUNDS || rounds == MOST_ROUNDS {
                return Err(refusal);
            }
            if patience == Patience::Unlimited {
                self.backing.wait_for_unmaps();
            }
        }
    }

    fn become_short(&self) -> Short<'_> {
        self.short_requests.fetch_add(1, SeqCst);
        Short(&self.short_requests)
    }

    /// Cleans what the other streams have finished with, and frees empty slabs for blocks of any size.
    fn clean_others(&self, stream: &S) -> Result<()> {
        let own = self.central.lock().owner(stream.clock()).lane;
        self.clean_finished(own)?;
        let mut central = self.central.lock();
        for lane in [CLEAN, central.owner(stream.clock()).lane] {
            central.heap.dissolve_slabs(lane);
        }
        Ok(())
    }

    /// Allocates from what the stream can use without waiting.
    fn take_usable(&self, request: Request, stream: &S) -> Option<Block> {
        let (mut central, clock) = (self.central.lock(), stream.clock());
        central.allocate(request, clock).or_else(|| central.search(request, clock, EFFORT_BEFORE_GROWING))
    }

    /// Whether growing can be avoided, because `request` fits in a block of a stream that a second poll may show to be idle.
    fn may_soon_be_clean(&self, request: Request, stream: &S) -> bool {
        let central = self.central.lock();
        let fitting = central.streams_with_blocks().filter(|(lane, clock)| {
            !Arc::ptr_eq(clock, stream.clock())
                && central.heap.search(*lane, request, EFFORT_BEFORE_GROWING).is_some()
        });
        let clocks: Vec<_> = fitting.map(|(_, clock)| clock.clone()).collect();
        drop(central);
        self.backing.unit().is_some() && clocks.iter().any(|clock| clock.needs_second_poll())
    }

    /// Allocates from any free block, and makes `stream` wait for the streams that are still using it. Nothing can wait for a
    /// stream that is being captured, so its blocks are left alone.
    fn take_after_wait(&self, request: Request, stream: &S, which: Drain) -> Result<Option<Block>> {
        let _alone = self.taking_over.lock();
        self.drain(which);
        self.clean_others(stream)?;
        let found = self.central.lock().search(request, stream.clock(), usize::MAX);
        match found {
            Some(block) => Ok(Some(block)),
            None => match self.take_one_block(request, stream)? {
                Some(block) => Ok(Some(block)),
                None => self.take_all_blocks(request, stream),
            },
        }
    }

    fn take_one_block(&self, request: Request, stream: &S) -> Result<Option<Block>> {
        let mut captured: Vec<Arc<S::Clock>> = Vec::new();
        loop {
            let mut central = self.central.lock();
            let usable =
                |(_, clock): &(Lane, &Arc<_>)| !captured.iter().any(|other| Arc::ptr_eq(other, clock));
            let fitting = central.streams_with_blocks().filter(usable).find_map(|(lane, clock)| {
                Some((central.heap.search(lane, request, usize::MAX)?.0, clock.clone()))
            });
            let Some((id, clock)) = fitting else {
                drop(central);
                return Ok(None);
            };
            let block = central.take(id, request);
            drop(central);
            let Err(error) = stream.wait_for(&clock, block.tick) else { return Ok(Some(block)) };
            let mut central = self.central.lock();
            let owner = central.owner_at(&clock, block.tick);
            central.heap.free(block.id, owner);
            drop(central);
            unless_capturing::<()>(Err(error))?;
            captured.push(clock);
        }
    }

    /// For when no one block fits, but neighbours in different lanes or zones may. Moves them all to the stream's lane.
    fn take_all_blocks(&self, request: Request, stream: &S) -> Result<Option<Block>> {
        let mut central = self.central.lock();
        let mut taken = Vec::new();
        for (clock, tick) in central.pending() {
            let lane = central.owner(&clock).lane;
            if !Arc::ptr_eq(&clock, stream.clock()) {
                taken.push((clock, tick, central.heap.take_all(lane)));
            }
        }
        drop(central);
        let waits: Vec<_> = taken.iter().map(|(clock, tick, _)| stream.wait_for(clock, *tick)).collect();
        let mut central = self.central.lock();
        // The tick is read after the waits, so that whoever takes these blocks from this stream inherits them.
        let own = central.owner(stream.clock());
        for ((clock, tick, blocks), wait) in taken.iter_mut().zip(&waits) {
            let owner = if wait.is_ok() { own } else { central.owner_at(clock, *tick) };
            central.heap.free_all(std::mem::take(blocks), owner);
        }
        central.heap.gather(CLEAN, own);
        central.heap.gather(own.lane, own);
        let failure = waits.into_iter().try_for_each(|wait| unless_capturing(wait).map(drop));
        let found = failure.map(|()| central.search(request, stream.clock(), usize::MAX));
        drop(central);
        found
    }

    /// Everything free is now in the stream's lane. This blocks on that stream only if it has empty memory to give up.
    fn trim_if_that_helps(&self, stream: &S, patience: Patience) -> Result<usize> {
        let mut central = self.central.lock();
        let lane = central.owner(stream.clock()).lane;
        let helps = self.backing.unit().is_some_and(|unit| central.heap.count_empty(lane, unit) > 0);
        drop(central);
        if !helps {
            return Ok(0);
        } else if patience == Patience::Unlimited {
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
