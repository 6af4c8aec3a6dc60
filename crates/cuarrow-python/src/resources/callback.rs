//! A resource made of Python functions.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use cuarrow::memory::cuda::{check_address, with_primary_context};
use cuarrow::memory::foreign::drop_owner_after;
use cuarrow::memory::{ALIGNMENT, Allocation, MemoryKind, MemoryReport, MemoryResource};
use cuarrow::{Error, ErrorKind, Result, memory as core};
use cuarrow_base::printable;
use cuarrow_base::{ForkGeneration, Mutex};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::function::{Function, References};
use super::{Resource, base_class};
use crate::device::{Device, Stream, device_or_default};
use crate::error::invalid;
use crate::interpreter::call;
use crate::owner::is_exiting;
use crate::plugin::metered;
use crate::waiting::{detached, raise_in_caller};

const ADDRESS_SPACE: usize = 1 << 47;
/// How long a refused request waits for frees whose streams have not finished.
const WAIT_FOR_FREES: Duration = Duration::from_secs(10);

/// A resource made of two functions of yours. Any thread may call them. Its memory is copied to be sent.
///
/// `allocate(size, stream)` returns the address of `size` bytes on the device, aligned to 256, which work on `stream` may use at
/// once. If there is no memory, it returns None or raises `MemoryError`. Any other exception is raised by the call that was
/// allocating.
///
/// `deallocate(address, size, stream)` is called once all work on the memory has finished, which may be on a background thread.
/// Its exceptions go to `sys.unraisablehook`. It is not called after Python has begun to exit.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Callback(References);

#[pymethods]
impl Callback {
    #[new]
    #[pyo3(signature = (allocate, deallocate, device=None))]
    fn new(
        py: Python<'_>,
        allocate: &Bound<'_, PyAny>,
        deallocate: &Bound<'_, PyAny>,
        device: Option<&Device>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (allocate, first) = Function::new("allocate", allocate)?;
        let (deallocate, second) = Function::new("deallocate", deallocate)?;
        let device = detached(py, || device_or_default(device))?;
        let functions = Functions {
            device,
            allocate,
            deallocate,
            live: Mutex::default(),
            generation: ForkGeneration::current(),
            frees: Arc::default(),
        };
        let resource = metered(&core::Resource::new(functions));
        Ok(base_class(&resource).add_subclass(Self(References::new(&resource, [first, second]))))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.traverse(&visit)
    }
}

struct Functions {
    device: core::Device,
    allocate: Function,
    deallocate: Function,
    live: Mutex<Live>,
    generation: ForkGeneration,
    frees: Arc<Frees>,
}

/// The blocks that `allocate` has returned and that cuarrow has not freed.
#[derive(Default)]
struct Live {
    /// Each block's length, by its address.
    blocks: BTreeMap<usize, usize>,
    bytes: usize,
}

/// Running counts of the blocks that cuarrow has freed, and of those that have reached `deallocate`.
#[derive(Default)]
struct Frees {
    asked: AtomicUsize,
    done: AtomicUsize,
}

/// The size to ask for, so that a block with this layout lies within it.
fn padded(layout: Layout) -> usize {
    layout.size().saturating_add(layout.align().saturating_sub(ALIGNMENT))
}

impl Functions {
    /// Calls `allocate`. If that has no memory while frees are on their way to `deallocate`, waits for them and calls it again.
    fn obtain(&self, len: usize, stream: &core::Stream) -> Result<usize> {
        if len >= ADDRESS_SPACE {
            return Err(self.refuse(len, "no address space is that large"));
        }
        let attempt = |allocate: &Bound<'_, PyAny>| {
            let done_before = self.frees.done.load(Ordering::Acquire);
            match self.ask(allocate, len, stream) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && self.frees.asked.load(Ordering::Acquire) > done_before =>
                {
                    allocate.py().detach(|| self.frees.wait());
                    self.ask(allocate, len, stream)
                }
                outcome => outcome,
            }
        };
        with_primary_context(&self.device, || self.allocate.attach(attempt))??
    }

    fn ask(&self, allocate: &Bound<'_, PyAny>, len: usize, stream: &core::Stream) -> Result<usize> {
        let answer = call(allocate, (len, Stream(stream.clone()))).map_err(|raised| {
            let cause = format!("allocate raised {}", printable(&raised.to_string()));
            if raised.is_instance_of::<PyMemoryError>(allocate.py()) {
                return self.refuse(len, &cause);
            }
            // On a thread of cuarrow's own there is no caller, and only the text is passed on.
            _ = raise_in_caller(raised);
            Error::new(ErrorKind::Aborted, format!("a Callback's {cause}"))
        })?;
        match answer.extract::<Option<usize>>() {
            Ok(None | Some(0)) => Err(self.refuse(len, "allocate returned no memory")),
            Ok(Some(address)) if address.checked_add(len).is_some() => Ok(address),
            _ => {
                let found =
                    answer.get_type().name().map(|name| printable(&name.to_string())).unwrap_or_default();
                Err(invalid(format!(
                    "a Callback's allocate returned a value of type {found} that is not an address: return a positive int, or None"
                )))
            }
        }
    }

    /// Records a new block, unless it overlaps a live one.
    fn admit(&self, address: usize, len: usize) -> Result<()> {
        let mut live = self.live.lock();
        let before = live.blocks.range(..address + len).next_back();
        if let Some((other, other_len)) = before.filter(|&(other, other_len)| other + other_len > address) {
            return Err(invalid(format!(
                "a Callback's allocate returned {len} bytes at {address:#x}, which overlap the {other_len} bytes in use at \
                 {other:#x}: keep each block until deallocate is called for it"
            )));
        }
        live.blocks.insert(address, len);
        live.bytes += len;
        Ok(())
    }

    fn check(&self, address: usize) -> Result<()> {
        if !address.is_multiple_of(ALIGNMENT) {
            return Err(invalid(format!(
                "a Callback's allocate returned {address:#x}, which is not aligned: return a multiple of {ALIGNMENT}"
            )));
        } else if self.device.cuda_ordinal().is_none() {
            return Ok(());
        }
        check_address(&self.device, address)
            .map_err(|error| error.context("the result of a Callback's allocate"))
    }

    /// Calls `deallocate` once `stream` has finished its work so far.
    fn give_back(&self, address: usize, len: usize, stream: &core::Stream) {
        let mut live = self.live.lock();
        live.bytes -= live.blocks.remove(&address).unwrap_or(0);
        drop(live);
        self.frees.asked.fetch_add(1, Ordering::AcqRel);
        let (deallocate, frees) = (self.deallocate.clone(), self.frees.clone());
        drop_owner_after(stream, Free { deallocate, address, len, stream: stream.clone(), frees });
    }

    fn figures(&self) -> MemoryReport {
        let (live, mut report) = (self.live.lock(), MemoryReport::default());
        (report.reserved_bytes, report.live_bytes, report.live_count) =
            (live.bytes, live.bytes, live.blocks.len());
        report
    }

    fn refuse(&self, len: usize, cause: &str) -> Error {
        self.figures().refuse(len, &self.device, "Callback", Some(cause))
    }
}

impl Frees {
    /// Waits for as many frees as are pending now.
    fn wait(&self) {
        let (asked, start) = (self.asked.load(Ordering::Acquire), Instant::now());
        while self.done.load(Ordering::Acquire) < asked && start.elapsed() < WAIT_FOR_FREES {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

// SAFETY: Python's libraries pass memory as integers, for which the user vouches. Alignment and overlap are checked, and a
// block goes back only when the work on it has finished.
unsafe impl MemoryResource for Functions {
    fn device(&self) -> &core::Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        if self.device.cuda_ordinal().is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }

    fn allocate(&self, layout: Layout, stream: &core::Stream) -> Result<Allocation> {
        let len = padded(layout);
        let base = self.obtain(len, stream)?;
        // A block that overlaps is not given back, since that would free memory that is in use.
        self.admit(base, len)?;
        self.check(base).inspect_err(|_| self.give_back(base, len, stream))?;
        // SAFETY: `allocate` has handed the block over, and its padding leaves room for the alignment.
        Ok(unsafe { Allocation::from_raw(base.next_multiple_of(layout.align()), layout, base) })
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &core::Stream) {
        self.give_back(allocation.token(), padded(allocation.layout()), stream);
    }

    fn report(&self) -> Option<MemoryReport> {
        // In a forked child, the lock may belong to a thread that no longer exists.
        self.generation.is_current().then(|| self.figures())
    }
}

impl fmt::Debug for Functions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Callback on {}", self.device)
    }
}

/// Calls `deallocate` when it is dropped.
struct Free {
    deallocate: Function,
    address: usize,
    len: usize,
    stream: core::Stream,
    frees: Arc<Frees>,
}

impl Drop for Free {
    fn drop(&mut self) {
        let free = |deallocate: &Bound<'_, PyAny>| {
            if let Err(raised) = call(deallocate, (self.address, self.len, Stream(self.stream.clone()))) {
                raised.write_unraisable(deallocate.py(), Some(deallocate));
            }
        };
        // When Python is exiting or the device is lost, the memory is left to the end of the process.
        if !is_exiting() {
            _ = with_primary_context(self.stream.device(), || self.deallocate.attach(free));
        }
        self.frees.done.fetch_add(1, Ordering::AcqRel);
    }
}
