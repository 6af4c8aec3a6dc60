//! Stream ordering for a [`Placement`], which knows nothing of streams.
//!
//! For each stream, this keeps one address range that covers all of the stream's unfinished frees. A stream
//! that is given part of another stream's range waits for that stream. This is coarse, but it costs nothing
//! if there is only one stream.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::Arc;

use cuarrow_base::SpinLock;

use super::{AbstractStream, AbstractTimeline};
use crate::error::Result;
use crate::placement::Placement;
use crate::report::MemoryReport;

/// From this many streams on, finished streams are forgotten each time that the number of streams doubles.
const STREAMS_BEFORE_PRUNING: usize = 32;

pub(crate) struct PlacementAllocator<T> {
    len: usize,
    state: SpinLock<State<T>>,
}

struct State<T> {
    placement: Box<dyn Placement>,
    pending_frees: Vec<PendingFrees<T>>,
    live_bytes: usize,
    live_count: usize,
}

/// A range that covers one stream's frees. The stream may use it until it has finished `tick`.
struct PendingFrees<T> {
    timeline: Arc<T>,
    tick: u64,
    range: Range<usize>,
}

impl<T: AbstractTimeline> PlacementAllocator<T> {
    /// `writer` is a stream that may still be using the whole range. Call [`Self::start`] next.
    pub(crate) fn new(placement: impl Placement, range: &Range<usize>, writer: Option<&Arc<T>>) -> Self {
        let frees = writer.map(|timeline| PendingFrees {
            timeline: timeline.clone(),
            tick: timeline.now(),
            range: range.clone(),
        });
        let (placement, pending_frees) = (Box::new(placement), frees.into_iter().collect());
        Self {
            len: range.len(),
            state: SpinLock::new(State { placement, pending_frees, live_bytes: 0, live_count: 0 }),
        }
    }

    pub(crate) fn start(&self, range: Range<usize>) {
        self.state.lock().placement.start(range);
    }

    /// Places a block, orders `stream` after every earlier use of it, and returns its address and token.
    pub(crate) fn allocate(
        &self,
        block: Layout,
        stream: &impl AbstractStream<Timeline = T>,
    ) -> Result<Option<(usize, usize)>> {
        let mut state = self.state.lock();
        let placed = (block.size() <= self.len - state.live_bytes).then(|| state.placement.place(block));
        let Some((address, token)) = placed.flatten() else { return Ok(None) };
        (state.live_bytes, state.live_count) = (state.live_bytes + block.size(), state.live_count + 1);
        let users = state.streams(|frees| {
            !Arc::ptr_eq(&frees.timeline, stream.timeline())
                && frees.range.start < address + block.size()
                && address < frees.range.end
        });
        drop(state);
        for (timeline, tick) in users {
            if !self.forget_if_finished(&timeline, tick) {
                stream
                    .wait_for(&timeline, tick)
                    .inspect_err(|_| self.state.lock().free(address, block, token))?;
            }
        }
        Ok(Some((address, token)))
    }

    pub(crate) fn free(&self, address: usize, block: Layout, token: usize, timeline: &Arc<T>) {
        let (range, mut state) = (address..address + block.size(), self.state.lock());
        let (tick, mut to_poll) = (timeline.now(), Vec::new());
        if let Some(own) = state.pending_frees.iter_mut().find(|frees| Arc::ptr_eq(&frees.timeline, timeline))
        {
            (own.tick, own.range) = (tick, own.range.start.min(range.start)..own.range.end.max(range.end));
        } else {
            if state.pending_frees.len() >= STREAMS_BEFORE_PRUNING
                && state.pending_frees.len().is_power_of_two()
            {
                to_poll = state.streams(|_| true);
            }
            state.pending_frees.push(PendingFrees { timeline: timeline.clone(), tick, range });
        }
        state.free(address, block, token);
        drop(state);
        for (timeline, tick) in to_poll {
            self.forget_if_finished(&timeline, tick);
        }
    }

    /// Each stream that has freed memory, with the tick after which it is done with all of it.
    pub(crate) fn pending(&self) -> Vec<(Arc<T>, u64)> {
        self.state.lock().streams(|_| true)
    }

    pub(crate) fn current_report(&self) -> MemoryReport {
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

    /// Polls a stream, and returns whether it has finished `tick`. If it has, its pending frees are
    /// forgotten, unless it has freed more since.
    fn forget_if_finished(&self, timeline: &Arc<T>, tick: u64) -> bool {
        let Some(finished) = timeline.poll_finished_tick().ok().filter(|&finished| finished >= tick) else {
            return false;
        };
        self.state
            .lock()
            .pending_frees
            .retain(|frees| !Arc::ptr_eq(&frees.timeline, timeline) || frees.tick > finished);
        true
    }
}

impl<T> State<T> {
    fn streams(&self, filter: impl Fn(&PendingFrees<T>) -> bool) -> Vec<(Arc<T>, u64)> {
        self.pending_frees
            .iter()
            .filter(|frees| filter(frees))
            .map(|frees| (frees.timeline.clone(), frees.tick))
            .collect()
    }

    fn free(&mut self, address: usize, block: Layout, token: usize) {
        (self.live_bytes, self.live_count) = (self.live_bytes - block.size(), self.live_count - 1);
        self.placement.free(address, block, token);
    }
}
