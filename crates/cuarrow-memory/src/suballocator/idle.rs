//! Finding and releasing the memory that has been empty for a while.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::stream_heaps::Drain;
use super::{AbstractStream, AbstractTimeline, Backing, CentralHeap, Suballocator};
use crate::error::Result;
use crate::heap::ReleaseUnit;

/// Which of its empty memory a heap releases.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shrink {
    All,
    /// Up to `max_bytes` of the memory that has been empty for `time`.
    Idle {
        time: Duration,
        max_bytes: usize,
    },
}

/// The chunks or spans from which nothing has been allocated since they were first seen empty. It maps each
/// one's start address to its end address and to the time when it was first seen empty.
#[derive(Default)]
pub(super) struct EmptySince(BTreeMap<usize, (usize, Instant)>);

impl EmptySince {
    /// Notes that `range` is in use.
    #[inline]
    pub(super) fn forget(&mut self, range: Range<usize>) {
        while !self.0.is_empty()
            && let Some((&start, &(end, _))) = self.0.range(..range.end).next_back()
            && end > range.start
        {
            self.0.remove(&start);
        }
    }

    fn update(&mut self, empty: Vec<Range<usize>>) {
        let now = Instant::now();
        let since = |unit: &Range<usize>| self.0.get(&unit.start).map_or(now, |&(_, since)| since);
        self.0 = empty.iter().map(|unit| (unit.start, (unit.end, since(unit)))).collect();
    }

    /// The starts of the units that have been empty for `time`.
    fn idle_for(&self, time: Duration) -> Vec<usize> {
        let now = Instant::now();
        self.0.iter().filter(|(_, (_, since))| now - *since >= time).map(|(&start, _)| start).collect()
    }
}

impl<T: AbstractTimeline> CentralHeap<T> {
    /// Takes empty, ready units out of the heap, and returns their addresses.
    pub(crate) fn remove_empty_units(&mut self, unit: ReleaseUnit, which: Shrink) -> Vec<Range<usize>> {
        let removed = match which {
            Shrink::All => self.heap.remove_empty_units(unit, |_| true),
            Shrink::Idle { time, mut max_bytes } => {
                let idle = self.empty_since.idle_for(time);
                self.heap.remove_empty_units(unit, |range| {
                    let is_chosen = range.len() <= max_bytes && idle.binary_search(&range.start).is_ok();
                    max_bytes -= if is_chosen { range.len() } else { 0 };
                    is_chosen
                })
            }
        };
        removed.iter().for_each(|range| self.empty_since.forget(range.clone()));
        removed
    }
}

impl<S: AbstractStream, B: Backing<S>> Suballocator<S, B> {
    /// Notes which memory is empty now, and releases up to `max_bytes` of the memory that earlier calls show
    /// to have been empty for `time`. It waits for no stream, and calls the driver only if there is something
    /// to release.
    pub(crate) fn release_idle_memory(&self, time: Duration, max_bytes: usize) -> Result<usize> {
        let Some(unit) = self.backing.unit() else { return Ok(0) };
        self.drain(Drain::Idle);
        let mut central = self.central.lock();
        let empty = central.heap.empty_units(unit);
        central.empty_since.update(empty);
        let has_idle = !central.empty_since.idle_for(time).is_empty();
        drop(central);
        if has_idle { self.shrink(Shrink::Idle { time, max_bytes }) } else { Ok(0) }
    }
}
