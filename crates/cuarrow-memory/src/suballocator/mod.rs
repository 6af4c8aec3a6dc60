//! Stream-ordered allocation from a [`Heap`]: when one stream may reuse what another has freed.
//!
//! A free costs no driver call. The block goes to its stream's lane, stamped with the stream's tick.
//! A request that its own lane and the clean one cannot serve tries, in order: blocks that other streams
//! have finished with; more memory; blocks that others are still using, behind a wait on the device; and,
//! after waiting on the CPU, giving up empty memory to get it back in a better place.

mod hazards;
mod lanes;
#[cfg(test)]
mod model;
mod resource;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub(crate) use hazards::Hazards;
pub(crate) use lanes::Lanes;
pub(crate) use resource::{Pooled, Store};

use crate::error::{Error, ErrorKind, Result, unless_capturing};
use crate::heap::{Block, BlockId, Heap, Lane, Owner, Request};
use crate::stream::{Stream, Timeline};
use crate::sync::BriefLock;

/// What the allocator needs of a stream, so that tests can stand a model in its place.
pub(crate) trait Ordered {
    type Clock: Clock;

    fn clock(&self) -> &Arc<Self::Clock>;

    /// Makes this stream's later work wait until `other` has finished `tick`.
    fn wait_for(&self, other: &Arc<Self::Clock>, tick: u64) -> Result<()>;
}

/// A stream's progress. See [`Timeline`].
pub(crate) trait Clock {
    fn now(&self) -> u64;

    /// Asks how far the stream has got, and returns the last tick that has finished.
    fn progress(&self) -> Result<u64>;

    fn block_until(&self, tick: u64) -> Result<()>;

    /// Whether [`Self::progress`] has to be asked twice, a moment apart, to learn that the stream is idle.
    fn needs_second_poll(&self) -> bool {
        false
    }
}

impl Ordered for Stream {
    type Clock = Timeline;

    #[inline]
    fn clock(&self) -> &Arc<Timeline> {
        self.timeline()
    }

    fn wait_for(&self, other: &Arc<Timeline>, tick: u64) -> Result<()> {
        Stream::wait_for(self, other, tick)
    }
}

impl Clock for Timeline {
    #[inline]
    fn now(&self) -> u64 {
        Timeline::now(self)
    }

    fn progress(&self) -> Result<u64> {
        self.poll(self.now())?;
        Ok(self.finished())
    }

    fn block_until(&self, tick: u64) -> Result<()> {
        Timeline::block_until(self, tick)
    }

    fn needs_second_poll(&self) -> bool {
        Timeline::needs_second_poll(self)
    }
}

pub(crate) type Locked<S> = BriefLock<Lanes<<S as Ordered>::Clock>>;

/// Where a heap's memory comes from. It takes the lock only to edit the heap, never across a slow call.
pub(crate) trait Backing<S: Ordered> {
    /// Adds memory so that `request` fits, or fails with [`ErrorKind::OutOfMemory`].
    fn grow(&self, lanes: &Locked<S>, stream: &S, request: Request) -> Result<()>;

    /// Gives up the memory that is clean and wholly free, and returns its size.
    fn shrink(&self, lanes: &Locked<S>) -> usize;

    /// Whether [`Self::shrink`] would find any in `lane`, once that is clean.
    fn can_shrink(&self, heap: &Heap, lane: Lane) -> bool;

    /// Waits a bounded time for memory that was given up to stop counting against the limit.
    fn settle(&self) {}
}

pub(crate) struct Suballocator<S: Ordered, B> {
    pub(crate) lanes: Locked<S>,
    pub(crate) backing: B,
    /// The most live bytes.
    pub(crate) limit: usize,
}

/// Why a request was refused.
pub(crate) enum Refusal {
    /// The live bytes would pass the limit.
    OverLimit,
    /// The backing could not grow, or a driver call failed.
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How often to give up empty memory and start again. Other threads may take what that makes room for.
const ROUNDS: usize = 3;
/// Ample time for an event on an idle stream to complete.
const EVENT_LATENCY: Duration = Duration::from_micros(50);

impl<S: Ordered, B: Backing<S>> Suballocator<S, B> {
    pub(crate) fn new(heap: Heap, limit: usize, backing: B) -> Self {
        Self { lanes: BriefLock::new(Lanes::new(heap)), backing, limit }
    }

    /// Allocates from what the stream can use at once. If that fails, call [`Self::allocate_slowly`].
    #[inline(always)]
    pub(crate) fn allocate_quickly(&self, request: Request, stream: &S) -> Option<Block> {
        let mut lanes = self.lanes.lock();
        if request.len > self.limit - lanes.live_bytes {
            return None;
        }
        let owner = lanes.owner(stream.clock());
        let block = lanes.heap.allocate(owner, request)?;
        lanes.count(request);
        Some(block)
    }

    #[inline]
    pub(crate) fn free(&self, id: BlockId, stream: &S) {
        self.lanes.lock().free(id, stream.clock());
    }

    /// Waits for pending frees, then gives up all the memory that is wholly free and returns its size.
    pub(crate) fn trim(&self) -> Result<usize> {
        let pending = self.lanes.lock().pending();
        for (clock, tick) in pending {
            unless_capturing(clock.block_until(tick))?;
        }
        self.lanes.lock().clean_all()?;
        Ok(self.backing.shrink(&self.lanes))
    }

    #[cold]
    pub(crate) fn allocate_slowly(&self, request: Request, stream: &S) -> Result<Block, Refusal> {
        let mut round = 0;
        loop {
            if let Some(block) = self.reclaim(request, stream)? {
                return Ok(block);
            }
            let refusal = match self.backing.grow(&self.lanes, stream, request) {
                Ok(()) => continue,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
                Err(error) => return Err(error.into()),
            };
            if let Some(block) =
                self.attempt(request, stream, |lanes, owner| lanes.borrow(stream, owner, request))?
            {
                return Ok(block);
            }
            round += 1;
            if round == ROUNDS {
                return Err(refusal.into());
            }
            // Everything free is now in this stream's lane. Block on it only if that can help.
            let mut lanes = self.lanes.lock();
            let lane = lanes.owner(stream.clock()).lane;
            let worth_waiting = self.backing.can_shrink(&lanes.heap, lane);
            drop(lanes);
            if worth_waiting {
                self.trim()?;
            }
            self.backing.settle();
        }
    }

    /// Allocates from what other streams have finished with.
    fn reclaim(&self, request: Request, stream: &S) -> Result<Option<Block>, Refusal> {
        let attempt = || self.attempt(request, stream, |lanes, owner| lanes.reclaim(owner, request));
        let block = attempt()?;
        if block.is_some() || !self.lanes.lock().may_soon_reclaim(stream.clock(), request) {
            return Ok(block);
        }
        // A short pause costs less than new memory, which the resource would then keep.
        thread::sleep(EVENT_LATENCY);
        attempt()
    }

    /// Runs one way of finding a block under the lock, within the limit, and counts what it finds.
    fn attempt(
        &self,
        request: Request,
        stream: &S,
        find: impl FnOnce(&mut Lanes<S::Clock>, Owner) -> Result<Option<Block>>,
    ) -> Result<Option<Block>, Refusal> {
        let mut lanes = self.lanes.lock();
        if request.len > self.limit - lanes.live_bytes {
            return Err(Refusal::OverLimit);
        }
        let owner = lanes.owner(stream.clock());
        Ok(find(&mut lanes, owner)?.inspect(|_| lanes.count(request)))
    }
}
