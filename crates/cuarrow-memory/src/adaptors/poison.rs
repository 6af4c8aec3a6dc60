//! Making reads of unwritten or freed memory, and writes past the end, show.

use std::alloc::Layout;
use std::collections::{HashMap, VecDeque};
use std::{mem, ptr, slice};

use cuarrow_base::{Count, Mutex};

use super::{Adapted, Adaptor};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::defaults;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::resource::{Resource, Typed, resource_handle};
use crate::stream::{Event, Stream};

const GUARD_LEN: usize = ALIGNMENT;
const GUARD: u8 = 0xfd;

/// For tests: fills new memory with [`Poison::NEW`] and freed memory with [`Poison::FREED`], and puts 256 guard
/// bytes on each side of each allocation.
///
/// The guards are read in stream order when the allocation is freed, and nothing waits until
/// [`check`](Self::check), except over pinned memory, which the driver copies while the CPU waits.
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
pub struct Poison(Typed<Adapted<Guards>>);

resource_handle!(Poison);

impl Poison {
    /// What new memory holds.
    pub const NEW: u8 = 0xcd;
    /// What freed memory holds.
    pub const FREED: u8 = 0xdd;

    /// Guards the allocations made through it.
    pub fn new(upstream: &Resource) -> Self {
        Self(Typed::over(upstream, Guards::default()))
    }

    /// Waits for the frees so far, and fails with the first whose guards had been overwritten.
    pub fn check(&self) -> Result<()> {
        self.device().check()?;
        let guards = self.0.adaptor();
        let copied: Vec<_> =
            guards.state.lock().readings.iter().map(|reading| reading.copied.clone()).collect();
        copied.iter().try_for_each(Event::synchronize)?;
        let mut state = guards.state.lock();
        for reading in mem::take(&mut state.readings) {
            state.judge(reading).into_iter().for_each(|pending| state.readings.push_back(pending));
        }
        state.fault.clone().map_or(Ok(()), Err)
    }
}

#[derive(Default)]
struct Guards {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The upstream's allocations, by the address that was handed out.
    wholes: HashMap<usize, Allocation>,
    readings: VecDeque<Reading>,
    fault: Option<Error>,
}

/// The two guards of a freed allocation, on their way to the host.
struct Reading {
    address: usize,
    size: usize,
    copy: Scratch,
    copied: Event,
}

/// Host memory, which is given back on the stream that writes it.
struct Scratch {
    allocation: Option<Allocation>,
    staging: Resource,
    stream: Stream,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            // SAFETY: it came from `staging`, and only this stream has used it.
            unsafe { self.staging.deallocate(allocation, &self.stream) };
        }
    }
}

impl State {
    /// Notes a broken guard. Returns the reading if it has not arrived yet.
    fn judge(&mut self, reading: Reading) -> Option<Reading> {
        let (Some(copy), Ok(true)) = (&reading.copy.allocation, reading.copied.is_complete()) else {
            return Some(reading);
        };
        // SAFETY: this is host memory of ours, and the copies that fill it have finished.
        let guards =
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(copy.address()), copy.size()) };
        let offset = guards.iter().position(|&byte| byte != GUARD)?;
        let place = match offset.checked_sub(GUARD_LEN) {
            Some(past) => format!("{past} bytes past the end"),
            None => format!("{} bytes before the start", GUARD_LEN - offset),
        };
        let message =
            format!("a write landed {place} of the {} bytes at {:#x}", Count(reading.size), reading.address);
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
unsafe fn read_guards(allocation: &Allocation, stream: &Stream) -> Result<Reading> {
    let (address, size, staging) =
        (allocation.address(), allocation.size(), defaults::staging(stream.device())?);
    let scratch = staging.allocate(Layout::new::<[u8; 2 * GUARD_LEN]>(), stream)?;
    let to = scratch.address();
    let copy = Scratch { allocation: Some(scratch), staging, stream: stream.clone() };
    // SAFETY: the guards are the caller's, and the scratch memory is ours in order on this stream.
    unsafe {
        stream.queue()?.copy(to, address - GUARD_LEN, GUARD_LEN)?;
        stream.queue()?.copy(to + GUARD_LEN, address + size, GUARD_LEN)?;
    }
    Ok(Reading { address, size, copy, copied: stream.record()? })
}

// SAFETY: each allocation is an aligned part of one of the upstream's, which is freed with it. The fills are
// queued on the stream that the memory is ordered on.
unsafe impl Adaptor for Guards {
    const NAME: &str = "Poison";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (front, size) = (layout.align(), layout.size());
        let padded = Layout::from_size_align(front.saturating_add(size).saturating_add(GUARD_LEN), front);
        let whole = upstream.allocate(padded.map_err(|_| upstream.too_large(size))?, stream)?;
        let address = whole.address() + front;
        // SAFETY: the guards and the part lie within `whole`, which is kept until the part is freed.
        let part = stream.queue().and_then(|queue| unsafe {
            queue.fill(address - GUARD_LEN, GUARD, GUARD_LEN)?;
            queue.fill(address, Poison::NEW, size)?;
            queue.fill(address + size, GUARD, GUARD_LEN)?;
            whole.carve(front, layout, 0)
        });
        match &part {
            Ok(_) => drop(self.state.lock().wholes.insert(address, whole)),
            // SAFETY: it was just allocated on this stream.
            Err(_) => unsafe { upstream.deallocate(whole, stream) },
        }
        part
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        let Some(whole) = self.state.lock().wholes.remove(&allocation.address()) else { return };
        // SAFETY: the allocation is ours and still live, and the caller vouches for the stream.
        let reading = unsafe {
            let reading = read_guards(&allocation, stream);
            log_on_error(
                stream
                    .queue()
                    .and_then(|queue| queue.fill(allocation.address(), Poison::FREED, allocation.size())),
            );
            upstream.deallocate(whole, stream);
            reading
        };
        let mut state = self.state.lock();
        match reading {
            Ok(reading) => state.readings.push_back(reading),
            Err(error) => _ = state.fault.get_or_insert(error.context("cannot read an allocation's guards")),
        }
        while let Some(oldest) = state.readings.pop_front() {
            if let Some(pending) = state.judge(oldest) {
                return state.readings.push_front(pending);
            }
        }
    }
}
