//! Stream ordering for a [`Placement`], which knows nothing of streams.
//!
//! For each stream, this keeps one range that covers all its unfinished frees. A stream that is given part
//! of another's range waits for that stream. It is coarse, but it costs a single stream nothing.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::Arc;

use super::{Clock, Ordered};
use crate::error::Result;
use crate::report::MemoryReport;
use crate::resources::Placement;
use crate::sync::BriefLock;

/// From this many streams on, each doubling forgets those that have finished.
const STREAMS_BEFORE_PRUNING: usize = 32;

pub(crate) struct Placed<C> {
    len: usize,
    state: BriefLock<State<C>>,
}

struct State<C> {
    placement: Box<dyn Placement>,
    hazards: Vec<Hazard<C>>,
    live_bytes: usize,
    live_count: usize,
}

/// Addresses that a stream may use until it has finished `tick`.
struct Hazard<C> {
    clock: Arc<C>,
    tick: u64,
    range: Range<usize>,
}

impl<C: Clock> Placed<C> {
    /// `writer` is a stream that may still be using the whole range. Call [`Self::start`] next.
    pub(crate) fn new(placement: impl Placement, range: &Range<usize>, writer: Option<&Arc<C>>) -> Self {
        let hazard =
            writer.map(|clock| Hazard { clock: clock.clone(), tick: clock.now(), range: range.clone() });
        let (placement, hazards) = (Box::new(placement), hazard.into_iter().collect());
        Self {
            len: range.len(),
            state: BriefLock::new(State { placement, hazards, live_bytes: 0, live_count: 0 }),
        }
    }

    pub(crate) fn start(&self, range: Range<usize>) {
        self.state.lock().placement.start(range);
    }

    /// Places a block, orders `stream` after every earlier use of it, and returns its address and token.
    pub(crate) fn allocate(
        &self,
        block: Layout,
        stream: &impl Ordered<Clock = C>,
    ) -> Result<Option<(usize, usize)>> {
        let mut state = self.state.lock();
        let placed = (block.size() <= self.len - state.live_bytes).then(|| state.placement.place(block));
        let Some((address, token)) = placed.flatten() else { return Ok(None) };
        (state.live_bytes, state.live_count) = (state.live_bytes + block.size(), state.live_count + 1);
        let users = state.streams(|hazard| {
            !Arc::ptr_eq(&hazard.clock, stream.clock())
                && hazard.range.start < address + block.size()
                && address < hazard.range.end
        });
        drop(state);
        for (clock, tick) in users {
            if !self.forget_if_finished(&clock, tick) {
                stream
                    .wait_for(&clock, tick)
                    .inspect_err(|_| self.state.lock().free(address, block, token))?;
            }
        }
        Ok(Some((address, token)))
    }

    pub(crate) fn free(&self, address: usize, block: Layout, token: usize, clock: &Arc<C>) {
        let (range, mut state) = (address..address + block.size(), self.state.lock());
        let (tick, mut to_poll) = (clock.now(), Vec::new());
        if let Some(own) = state.hazards.iter_mut().find(|hazard| Arc::ptr_eq(&hazard.clock, clock)) {
            (own.tick, own.range) = (tick, own.range.start.min(range.start)..own.range.end.max(range.end));
        } else {
            if state.hazards.len() >= STREAMS_BEFORE_PRUNING && state.hazards.len().is_power_of_two() {
                to_poll = state.streams(|_| true);
            }
            state.hazards.push(Hazard { clock: clock.clone(), tick, range });
        }
        state.free(address, block, token);
        drop(state);
        for (clock, tick) in to_poll {
            self.forget_if_finished(&clock, tick);
        }
    }

    /// Each stream that has freed memory, with the tick after which it is done with all of it.
    pub(crate) fn pending(&self) -> Vec<(Arc<C>, u64)> {
        self.state.lock().streams(|_| true)
    }

    pub(crate) fn figures(&self) -> MemoryReport {
        let (live_bytes, live_count, largest_free_bytes) =
            self.state.read(|state| (state.live_bytes, state.live_count, state.placement.largest_free()));
        let (limit_bytes, reserved_bytes) = (Some(self.len), self.len);
        MemoryReport {
            limit_bytes,
            reserved_bytes,
            live_bytes,
            live_count,
            largest_free_bytes,
            ..Default::default()
        }
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.state.is_locked()
    }

    /// Asks whether a stream has finished `tick`. If so, its hazard goes, unless the stream has freed more since.
    fn forget_if_finished(&self, clock: &Arc<C>, tick: u64) -> bool {
        let Some(finished) = clock.progress().ok().filter(|&finished| finished >= tick) else { return false };
        self.state
            .lock()
            .hazards
            .retain(|hazard| !Arc::ptr_eq(&hazard.clock, clock) || hazard.tick > finished);
        true
    }
}

impl<C> State<C> {
    fn streams(&self, filter: impl Fn(&Hazard<C>) -> bool) -> Vec<(Arc<C>, u64)> {
        self.hazards
            .iter()
            .filter(|hazard| filter(hazard))
            .map(|hazard| (hazard.clock.clone(), hazard.tick))
            .collect()
    }

    fn free(&mut self, address: usize, block: Layout, token: usize) {
        (self.live_bytes, self.live_count) = (self.live_bytes - block.size(), self.live_count - 1);
        self.placement.free(address, block, token);
    }
}
