//! An adaptor that keeps a list of the live allocations.

use std::alloc::Layout;
use std::backtrace::Backtrace;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use cuarrow_base::{Count, Size, SpinLock};

use super::leaks::{allocations, describe_leaks};
use super::{Adapted, Adaptor};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::call_site::{CallSite, ListLines};
use crate::error::Result;
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// How many frees are remembered, to tell a double free from a foreign one.
const FREES_REMEMBERED: usize = 65_536;
const MAX_BAD_FREES: usize = 1024;

/// Keeps a list of the live allocations, to find leaks, and catches bad frees.
///
/// A double, foreign or wrongly sized free is recorded, logged as an error, and not passed on, so it does no
/// harm. A double free goes unseen if the address has been allocated again with the same size.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Tracking};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let out = Tracking::with_backtraces(ctx.temp());
/// let kept = BufferMut::zeroed(2048, &ctx, &out)?;
/// assert!(out.leak_report().unwrap().starts_with("2 KiB is live in 1 allocation"));
/// drop(kept);
/// assert_eq!(out.leak_report(), None);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Tracking(TypedResource<Adapted<TrackingAdaptor>>);

resource_handle!(Tracking);

/// An allocation that a [`Tracking`] has seen made and not freed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveAllocation {
    /// Its position among the allocations made, from 1.
    pub number: usize,
    /// The address of its first byte.
    pub address: usize,
    /// Its size and alignment.
    pub layout: Layout,
    /// Where it was made, if backtraces are on.
    pub backtrace: Option<Arc<Backtrace>>,
    pub(super) call_site: Option<CallSite>,
}

impl LiveAllocation {
    pub(super) fn new(number: usize, allocation: &Allocation, call_site: Option<CallSite>) -> Self {
        let backtrace = call_site.as_ref().and_then(CallSite::backtrace);
        Self { number, address: allocation.address(), layout: allocation.layout(), backtrace, call_site }
    }

    /// The lines of your code that made it, as `file:line`, innermost first. This needs backtraces and debug
    /// information.
    pub fn lines(&self) -> Vec<String> {
        self.call_site.as_ref().map(CallSite::lines).unwrap_or_default()
    }
}

/// A free that a [`Tracking`] refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BadFree {
    /// What was wrong with it.
    pub kind: BadFreeKind,
    /// The address that it named.
    pub address: usize,
    /// The size that it named.
    pub size: usize,
    /// Where it was made, if backtraces are on.
    pub backtrace: Option<Arc<Backtrace>>,
}

/// What was wrong with a free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BadFreeKind {
    /// The address is among the last 65,536 freed.
    Double,
    /// The address did not come from this resource.
    Foreign,
    /// The allocation has another size or alignment. It stays live.
    WrongSize,
}

impl Tracking {
    /// Tracks addresses and sizes.
    pub fn new(upstream: &Resource) -> Self {
        Self(TypedResource::over(upstream, TrackingAdaptor::default()))
    }

    /// Also captures where each allocation is made, which takes tens of microseconds.
    pub fn with_backtraces(upstream: &Resource) -> Self {
        Self(TypedResource::over(
            upstream,
            TrackingAdaptor { backtraces: true, ..TrackingAdaptor::default() },
        ))
    }

    /// The live allocations, oldest first.
    pub fn live(&self) -> Vec<LiveAllocation> {
        let mut live: Vec<_> = self.0.adaptor().state.read(|state| state.live.values().cloned().collect());
        live.sort_by_key(|allocation| allocation.number);
        live
    }

    /// The live allocations in words, or `None` if there are none.
    ///
    /// With backtraces, there is one entry for each line of your code that allocated, largest first. Without
    /// them, there is one for each size.
    ///
    /// ```text
    /// 2.0 MiB is live in 501 allocations
    /// src/cache.rs:31: 2,048,000 bytes in 500 allocations
    ///   called from src/main.rs:12
    /// src/main.rs:9: 100 bytes in 1 allocation
    /// ```
    pub fn leak_report(&self) -> Option<String> {
        let live = Some(self.live()).filter(|live| !live.is_empty())?;
        let bytes = live.iter().map(|leak| leak.layout.size()).sum();
        Some(format!("{} is live in {}\n{}", Size(bytes), allocations(live.len()), describe_leaks(&live)))
    }

    /// The first 1,024 frees that were refused.
    pub fn bad_frees(&self) -> Vec<BadFree> {
        self.0.adaptor().state.read(|state| state.bad_frees.clone())
    }

    /// As [`with_backtraces`](Self::with_backtraces), for a program in another language. `list_lines` is
    /// called on the allocating thread, and gives the lines of that program that made the allocation.
    pub fn with_lines(upstream: &Resource, list_lines: ListLines) -> Self {
        let tracker =
            TrackingAdaptor { backtraces: true, list_lines: Some(list_lines), ..TrackingAdaptor::default() };
        Self(TypedResource::over(upstream, tracker))
    }
}

impl fmt::Display for LiveAllocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "allocation {}: {} bytes at {:#x}", self.number, Count(self.layout.size()), self.address)?;
        self.backtrace.iter().try_for_each(|backtrace| write!(f, "\n{backtrace}"))
    }
}

impl fmt::Display for BadFree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            BadFreeKind::Double => "double",
            BadFreeKind::Foreign => "foreign",
            BadFreeKind::WrongSize => "wrongly sized",
        };
        write!(f, "a {kind} free of {} bytes at {:#x}", Count(self.size), self.address)?;
        self.backtrace.iter().try_for_each(|backtrace| write!(f, "\n{backtrace}"))
    }
}

#[derive(Default)]
struct TrackingAdaptor {
    backtraces: bool,
    list_lines: Option<ListLines>,
    state: SpinLock<State>,
}

#[derive(Default)]
struct State {
    allocation_count: usize,
    live: HashMap<usize, LiveAllocation>,
    freed: VecDeque<usize>,
    bad_frees: Vec<BadFree>,
}

impl TrackingAdaptor {
    fn call_site(&self) -> Option<CallSite> {
        self.backtraces.then(|| CallSite::capture(self.list_lines))
    }
}

impl State {
    fn free(&mut self, address: usize, layout: Layout) -> Result<(), BadFreeKind> {
        match self.live.get(&address) {
            Some(live) if Ok(live.layout) == layout.align_to(ALIGNMENT) => {}
            Some(_) => return Err(BadFreeKind::WrongSize),
            None if self.freed.contains(&address) => return Err(BadFreeKind::Double),
            None => return Err(BadFreeKind::Foreign),
        }
        self.live.remove(&address);
        self.freed.truncate(FREES_REMEMBERED - 1);
        self.freed.push_front(address);
        Ok(())
    }
}

// SAFETY: allocations pass through unchanged. Refusing a bad free can only leak memory.
unsafe impl Adaptor for TrackingAdaptor {
    const NAME: &str = "Tracking";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        upstream.allocate(layout, stream).inspect(|allocation| {
            let (call_site, mut state) = (self.call_site(), self.state.lock());
            state.allocation_count += 1;
            let live = LiveAllocation::new(state.allocation_count, allocation, call_site);
            state.live.insert(live.address, live);
        })
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let checked = self.state.lock().free(allocation.address(), allocation.layout());
        let Err(kind) = checked else {
            // SAFETY: the caller's promise.
            return unsafe { upstream.deallocate(allocation, stream) };
        };
        let bad = BadFree {
            kind,
            address: allocation.address(),
            size: allocation.size(),
            backtrace: self.call_site().and_then(|call_site| call_site.backtrace()),
        };
        tracing::error!("{bad}");
        let mut state = self.state.lock();
        if state.bad_frees.len() < MAX_BAD_FREES {
            state.bad_frees.push(bad);
        }
    }
}
