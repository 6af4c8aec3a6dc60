//! Finding the memory that has been empty for a while.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::stream_heaps::Drain;
use super::{Backing, Central, Clock, Ordered, Suballocator};
use crate::error::Result;
use crate::heap::Unit;

/// Which of its empty memory a heap gives up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shrink {
    All,
    /// Up to `most` bytes of what has been empty for `time`.
    Idle {
        time: Duration,
        most: usize,
    },
}

/// The chunks or spans from which nothing has been allocated since they were first seen empty: by start, the end and that time.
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

impl<C: Clock> Central<C> {
    /// Takes clean, empty units out of the heap, and returns their addresses.
    pub(crate) fn vacate(&mut self, unit: Unit, which: Shrink) -> Vec<Range<usize>> {
        let vacated = match which {
            Shrink::All => self.heap.vacate(unit, |_| true),
            Shrink::Idle { time, mut most } => {
                let idle = self.empty_since.idle_for(time);
                self.heap.vacate(unit, |range| {
                    let goes = range.len() <= most && idle.binary_search(&range.start).is_ok();
                    most -= if goes { range.len() } else { 0 };
                    goes
                })
            }
        };
        vacated.iter().for_each(|range| self.empty_since.forget(range.clone()));
        vacated
    }
}

impl<S: Ordered, B: Backing<S>> Suballocator<S, B> {
    /// Notes which memory is empty now, and gives up at most `most` bytes that earlier calls show to have been empty for `time`.
    /// It waits for no stream, and calls the driver only if there is something to give up.
    pub(crate) fn give_up_idle_memory(&self, time: Duration, most: usize) -> Result<usize> {
        let Some(unit) = self.backing.unit() else { return Ok(0) };
        self.drain(Drain::Idle);
        let mut central = self.central.lock();
        let empty = central.heap.empty_units(unit);
        central.empty_since.update(empty);
        let has_idle = !central.empty_since.idle_for(time).is_empty();
        drop(central);
        if has_idle { self.shrink(Shrink::Idle { time, most }) } else { Ok(0) }
    }
}
