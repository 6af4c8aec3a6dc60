//! A heap together with the stream behind each of its lanes.

use std::sync::Arc;

use super::{Clock, Ordered};
use crate::error::{Result, unless_capturing};
use crate::heap::{Block, BlockId, CLEAN, Heap, Lane, Owner, Request};

/// How many blocks of a borderline size to try before taking more memory.
const EFFORT_BEFORE_GROWING: usize = 16;
/// With this many lanes, a new stream first tries to take over the lane of one that has finished.
const LANES_BEFORE_CLEANING: usize = 32;

pub(crate) struct Lanes<C> {
    pub(crate) heap: Heap,
    pub(crate) live_bytes: usize,
    pub(crate) live_count: usize,
    /// The stream of lane `i + 1`.
    streams: Vec<Tenant<C>>,
}

struct Tenant<C> {
    clock: Arc<C>,
    /// Blocks freed up to this tick have been cleaned already.
    cleaned: u64,
}

impl<C: Clock> Lanes<C> {
    pub(super) fn new(heap: Heap) -> Self {
        Self { heap, live_bytes: 0, live_count: 0, streams: Vec::new() }
    }

    /// The lane and present tick of a stream, which hold until the lock is released.
    #[inline]
    pub(crate) fn owner(&mut self, clock: &Arc<C>) -> Owner {
        let known = self.streams.iter().position(|tenant| Arc::ptr_eq(&tenant.clock, clock));
        let lane = known.map_or_else(|| self.admit(clock), |index| index as Lane + 1);
        Owner { lane, tick: clock.now() }
    }

    #[inline]
    pub(super) fn count(&mut self, allocated: Request) {
        self.live_bytes += allocated.len;
        self.live_count += 1;
    }

    #[inline]
    pub(super) fn free(&mut self, id: BlockId, clock: &Arc<C>) {
        let owner = self.owner(clock);
        self.live_bytes -= self.heap.free(id, owner);
        self.live_count -= 1;
    }

    /// Allocates from what other streams have finished with. Makes nobody wait.
    pub(super) fn reclaim(&mut self, owner: Owner, request: Request) -> Result<Option<Block>> {
        self.clean_others(owner.lane)?;
        self.heap.dissolve_slabs(CLEAN);
        self.heap.dissolve_slabs(owner.lane);
        Ok(self.heap.allocate(owner, request).or_else(|| self.search(owner, request, EFFORT_BEFORE_GROWING)))
    }

    /// Whether `request` fits in a block of another stream that a second poll may show to be idle.
    pub(super) fn may_soon_reclaim(&mut self, own: &Arc<C>, request: Request) -> bool {
        let own = self.owner(own).lane;
        self.others(own).any(|lane| {
            self.heap.search(lane, request, EFFORT_BEFORE_GROWING).is_some()
                && self.clock(lane).needs_second_poll()
        })
    }

    /// Allocates from what other streams are still using, and makes `stream` wait for them. Nothing can wait
    /// for a stream that is being captured, so its blocks are left alone.
    pub(super) fn borrow<S>(&mut self, stream: &S, owner: Owner, request: Request) -> Result<Option<Block>>
    where
        S: Ordered<Clock = C>,
    {
        if let Some(block) = self.search(owner, request, usize::MAX) {
            return Ok(Some(block));
        }
        for lane in self.others(owner.lane) {
            if let Some((id, tick)) = self.heap.search(lane, request, usize::MAX)
                && unless_capturing(stream.wait_for(self.clock(lane), tick))?.is_some()
            {
                return Ok(Some(self.heap.take(id, request)));
            }
        }
        // No one block fits, but neighbours in different lanes or zones may.
        for lane in self.others(owner.lane) {
            if let Some(tick) = self.heap.latest_tick(lane)
                && unless_capturing(stream.wait_for(self.clock(lane), tick))?.is_some()
            {
                // Read after the wait, so that whoever takes these blocks from us inherits it.
                self.heap.gather(lane, Owner { tick: stream.clock().now(), ..owner });
            }
        }
        let owner = Owner { tick: stream.clock().now(), ..owner };
        self.heap.gather(CLEAN, owner);
        self.heap.gather(owner.lane, owner);
        Ok(self.search(owner, request, usize::MAX))
    }

    /// Each stream that has free blocks, with the tick after which it is done with all of them.
    pub(crate) fn pending(&self) -> Vec<(Arc<C>, u64)> {
        self.others(CLEAN)
            .filter_map(|lane| Some((self.clock(lane).clone(), self.heap.latest_tick(lane)?)))
            .collect()
    }

    /// Cleans every block that can be, and merges them across zones.
    pub(super) fn clean_all(&mut self) -> Result<()> {
        self.clean_others(CLEAN)?;
        self.heap.gather(CLEAN, Owner::NOBODY);
        Ok(())
    }

    fn clean_others(&mut self, own: Lane) -> Result<()> {
        for lane in self.others(own) {
            if !self.heap.is_lane_empty(lane) {
                let tenant = &mut self.streams[lane as usize - 1];
                let finished = tenant.clock.progress()?;
                if finished > tenant.cleaned {
                    tenant.cleaned = finished;
                    self.heap.clean(lane, finished);
                }
            }
        }
        Ok(())
    }

    fn search(&mut self, owner: Owner, request: Request, effort: usize) -> Option<Block> {
        let (id, _) =
            [owner.lane, CLEAN].into_iter().find_map(|lane| self.heap.search(lane, request, effort))?;
        Some(self.heap.take(id, request))
    }

    /// Finds a new stream a lane, so that streams that come and go do not add up.
    #[cold]
    fn admit(&mut self, clock: &Arc<C>) -> Lane {
        let tenant = Tenant { clock: clock.clone(), cleaned: 0 };
        if self.streams.len() >= LANES_BEFORE_CLEANING {
            let vacant = |lanes: &Self| lanes.others(CLEAN).find(|&lane| lanes.heap.is_lane_empty(lane));
            // A free cannot fail. Without the cleaning, the stream merely gets a lane of its own.
            let lane = vacant(self).or_else(|| self.clean_others(CLEAN).ok().and_then(|()| vacant(self)));
            if let Some(lane) = lane {
                self.streams[lane as usize - 1] = tenant;
                return lane;
            }
        }
        self.streams.push(tenant);
        self.heap.add_lane()
    }

    /// The lanes of all streams but that of `own`.
    fn others(&self, own: Lane) -> impl Iterator<Item = Lane> + use<C> {
        (1..=self.streams.len() as Lane).filter(move |&lane| lane != own)
    }

    fn clock(&self, lane: Lane) -> &Arc<C> {
        &self.streams[lane as usize - 1].clock
    }
}
