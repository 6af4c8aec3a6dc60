//! An adaptor that reveals reads of unwritten or freed memory, and writes outside an allocation.

use std::alloc::Layout;
use std::collections::{HashMap, VecDeque};
use std::{mem, ptr, slice};

use cuarrow_base::{Count, Mutex};

use super::{Adapted, Adaptor};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::defaults;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::{Event, Stream};

const GUARD_LEN: usize = ALIGNMENT;
const GUARD_BYTE: u8 = 0xfd;

/// For tests: fills new memory with [`Poison::NEW`] and freed memory with [`Poison::FREED`], and puts 256
/// guard bytes on each side of each allocation.
///
/// The guards are copied to the host in stream order when the allocation is freed. The CPU waits only in
/// [`check`](Self::check), unless the memory is pinned: the driver copies pinned memory while the CPU waits.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Poison};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let out = Poison::new(ctx.temp());
/// drop(BufferMut::zeroed(100, &ctx, &out)?);
/// out.check()?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Poison(TypedResource<Adapted<PoisonAdaptor>>);

resource_handle!(Poison);

impl Poison {
    /// The byte that fills new memory.
    pub const NEW: u8 = 0xcd;
    /// The byte that fills freed memory.
    pub const FREED: u8 = 0xdd;

    /// Guards the allocations made through it.
    pub fn new(upstream: &Resource) -> Self {
        Self(TypedResource::over(upstream, PoisonAdaptor::default()))
    }

    /// Waits for the frees so far. Fails if any freed allocation's guards were overwritten, and names the
    /// first.
    pub fn check(&self) -> Result<()> {
        self.device().check()?;
        let adaptor = self.0.adaptor();
        let copied: Vec<_> =
            adaptor.state.lock().guard_copies.iter().map(|guards| guards.copied.clone()).collect();
        copied.iter().try_for_each(Event::synchronize)?;
        let mut state = adaptor.state.lock();
        for guards in mem::take(&mut state.guard_copies) {
            state.check_guards(guards).into_iter().for_each(|pending| state.guard_copies.push_back(pending));
        }
        state.fault.clone().map_or(Ok(()), Err)
    }
}

#[derive(Default)]
struct PoisonAdaptor {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The upstream's allocations, by the address that was handed out.
    upstream_allocations: HashMap<usize, Allocation>,
    guard_copies: VecDeque<GuardCopy>,
    fault: Option<Error>,
}

/// A copy of the two guards of a freed allocation, which may still be on its way to the host.
struct GuardCopy {
    address: usize,
    size: usize,
    copy: StagingAllocation,
    copied: Event,
}

/// Staging memory, which is freed on the stream that writes it.
struct StagingAllocation {
    allocation: Option<Allocation>,
    staging: Resource,
    stream: Stream,
}

impl Drop for StagingAllocation {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            // SAFETY: it came from `staging`, and only this stream has used it.
            unsafe { self.staging.deallocate(allocation, &self.stream) };
        }
    }
}

impl State {
    /// Records a fault if a guard was overwritten. If the copy has not finished yet, it returns `guards` to
    /// be checked later.
    fn check_guards(&mut self, guards: GuardCopy) -> Option<GuardCopy> {
        let (Some(copy), Ok(true)) = (&guards.copy.allocation, guards.copied.is_complete()) else {
            return Some(guards);
        };
        // SAFETY: `guards` owns this host memory, and the copies that fill it have finished.
        let bytes =
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(copy.address()), copy.size()) };
        let offset = bytes.iter().position(|&byte| byte != GUARD_BYTE)?;
        let place = match offset.checked_sub(GUARD_LEN) {
            Some(past) => format!("{past} bytes past the end"),
            None => format!("{} bytes before the start", GUARD_LEN - offset),
        };
        let message =
            format!("a write landed {place} of the {} bytes at {:#x}", Count(guards.size), guards.address);
        tracing::error!("{message}");
        self.fault.get_or_insert(Error::new(ErrorKind::InvalidData, message));
        None
    }
}

/// Queues a copy of an allocation's guards to the host.
///
/// # Safety
///
/// The allocation has guards and is live, and `stream` is ordered after its uses.
unsafe fn copy_guards(allocation: &Allocation, stream: &Stream) -> Result<GuardCopy> {
    let (address, size, staging) =
        (allocation.address(), allocation.size(), defaults::staging_pool(stream.device())?);
    let scratch = staging.allocate(Layout::new::<[u8; 2 * GUARD_LEN]>(), stream)?;
    let to = scratch.address();
    let copy = StagingAllocation { allocation: Some(scratch), staging, stream: stream.clone() };
    // SAFETY: the caller vouches for the guards, and the staging memory was just allocated on this stream.
    unsafe {
        stream.queue()?.copy(to, address - GUARD_LEN, GUARD_LEN)?;
        stream.queue()?.copy(to + GUARD_LEN, address + size, GUARD_LEN)?;
    }
    Ok(GuardCopy { address, size, copy, copied: stream.record()? })
}

// SAFETY: each allocation is an aligned part of one of the upstream's, which is freed with it. The fills are
// queued on the stream that the memory is ordered on.
unsafe impl Adaptor for PoisonAdaptor {
    const NAME: &str = "Poison";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (front, size) = (layout.align(), layout.size());
        let padded = Layout::from_size_align(front.saturating_add(size).saturating_add(GUARD_LEN), front);
        let whole = upstream.allocate(padded.map_err(|_| upstream.too_large_error(size))?, stream)?;
        let address = whole.address() + front;
        // SAFETY: the guards and the part lie within `whole`, which is kept until the part is freed.
        let part = stream.queue().and_then(|queue| unsafe {
            queue.fill(address - GUARD_LEN, GUARD_BYTE, GUARD_LEN)?;
            queue.fill(address, Poison::NEW, size)?;
            queue.fill(address + size, GUARD_BYTE, GUARD_LEN)?;
            whole.carve(front, layout, 0)
        });
        match &part {
            Ok(_) => drop(self.state.lock().upstream_allocations.insert(address, whole)),
            // SAFETY: it was just allocated on this stream.
            Err(_) => unsafe { upstream.deallocate(whole, stream) },
        }
        part
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let Some(whole) = self.state.lock().upstream_allocations.remove(&allocation.address()) else {
            return;
        };
        // SAFETY: the allocation has guards and is live, and the caller vouches for the stream.
        let guards = unsafe {
            let guards = copy_guards(&allocation, stream);
            log_on_error(
                stream
                    .queue()
                    .and_then(|queue| queue.fill(allocation.address(), Poison::FREED, allocation.size())),
            );
            upstream.deallocate(whole, stream);
            guards
        };
        let mut state = self.state.lock();
        match guards {
            Ok(guards) => state.guard_copies.push_back(guards),
            Err(error) => _ = state.fault.get_or_insert(error.context("cannot read an allocation's guards")),
        }
        while let Some(oldest) = state.guard_copies.pop_front() {
            if let Some(pending) = state.check_guards(oldest) {
                return state.guard_copies.push_front(pending);
            }
        }
    }
}
