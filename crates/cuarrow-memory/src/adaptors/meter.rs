//! One set of statistics for many resources, counted for one period at a time. A test runner makes each test
//! a period.

use std::alloc::Layout;
use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuarrow_base::Mutex;

use super::statistics::StatisticsAdaptor;
use super::{Adaptor, LiveAllocation, Usage};
use crate::allocation::Allocation;
use crate::call_site::{CallSite, ListLines};
use crate::error::Result;
use crate::resource::{Resource, TypedResource};
use crate::stream::Stream;
use crate::thread_flag::with_flag_set;

/// Counts the allocations that several resources make between [`start`](Self::start) and
/// [`stop`](Self::stop), and tracks each until it is freed. Put it in a `static`, and add resources with
/// [`over`](Self::over).
///
/// If one metered resource allocates from another, only the outer allocation counts. The meter keeps no
/// resource alive.
#[derive(Default)]
pub struct Meter(Mutex<State>);

thread_local!(static IS_UNCOUNTED: Cell<bool> = const { Cell::new(false) });

#[derive(Default)]
struct State {
    is_running: bool,
    latest: Arc<Period>,
}

#[derive(Default)]
struct Period {
    /// The adaptor behind [`Statistics`](super::Statistics).
    counters: StatisticsAdaptor,
    allocation_count: AtomicUsize,
    /// The live allocations, by number.
    live: Mutex<BTreeMap<usize, LiveAllocation>>,
}

impl Meter {
    /// Wraps `upstream` in a resource whose allocations this meter counts. The wrapper shows its upstream's
    /// name. `list_lines` is called for each counted allocation, to record which lines made it.
    pub fn over(&'static self, upstream: &Resource, list_lines: ListLines) -> Resource {
        TypedResource::over(upstream, MeterAdaptor { meter: self, list_lines, counted: Mutex::default() })
            .resource
    }

    /// Starts a new period, from zero.
    pub fn start(&self) {
        *self.0.lock() = State { is_running: true, latest: Arc::default() };
    }

    /// Stops counting new allocations. Frees of the allocations that were counted still update the period.
    pub fn stop(&self) {
        self.0.lock().is_running = false;
    }

    /// The usage in the latest period.
    pub fn usage(&self) -> Usage {
        self.0.lock().latest.counters.usage()
    }

    /// The latest period's allocations that are still live, oldest first.
    pub fn live(&self) -> Vec<LiveAllocation> {
        self.0.lock().latest.live.lock().values().cloned().collect()
    }

    /// Runs `work`, and counts none of the allocations that this thread makes meanwhile.
    pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
        with_flag_set(&IS_UNCOUNTED, work)
    }

    fn running_period(&self) -> Option<Arc<Period>> {
        let state = self.0.lock();
        (state.is_running && !IS_UNCOUNTED.get()).then(|| state.latest.clone())
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meter").field(&self.usage()).finish()
    }
}

struct MeterAdaptor {
    meter: &'static Meter,
    list_lines: ListLines,
    /// For each counted allocation, by address: the period that counted it, and its number in that period.
    counted: Mutex<HashMap<usize, (Arc<Period>, usize)>>,
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for MeterAdaptor {
    const NAME: &str = "Meter";
    const IS_NAMED: bool = false;

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let Some(period) = self.meter.running_period() else { return upstream.allocate(layout, stream) };
        let allocation = Meter::uncounted(|| period.counters.allocate(upstream, layout, stream))?;
        let (address, number) =
            (allocation.address(), period.allocation_count.fetch_add(1, Ordering::Relaxed) + 1);
        let live = LiveAllocation::new(number, &allocation, Some(CallSite::capture(Some(self.list_lines))));
        period.live.lock().insert(number, live);
        self.counted.lock().insert(address, (period, number));
        Ok(allocation)
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let Some((period, number)) = self.counted.lock().remove(&allocation.address()) else {
            // SAFETY: the caller's promise.
            return unsafe { upstream.deallocate(allocation, stream) };
        };
        period.live.lock().remove(&number);
        // SAFETY: the caller's promise.
        unsafe { period.counters.deallocate(upstream, allocation, stream) }
    }
}
