//! Queues and fences: CUDA's streams and events, or their equivalents on the host device.

use std::cell::Cell;
use std::ffi::c_void;

use super::{Backend, cuda, host};
use crate::error::{Error, ErrorKind, Result};

thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });

/// How many stream and event calls this thread has made so far. On CUDA, each is a driver call. Tests compare
/// two readings to show that a path makes no such call.
pub fn queue_calls() -> u64 {
    CALLS.get()
}

fn count_call() {
    CALLS.set(CALLS.get() + 1);
}

pub(crate) enum Queue {
    Host(host::Queue),
    Cuda(cuda::Queue),
}

/// A point in a queue's work.
pub(crate) enum Fence {
    Host(host::Fence),
    Cuda(cuda::Fence),
}

macro_rules! dispatch {
    ($value:ident, $inner:ident => $call:expr) => {{
        count_call();
        match $value {
            Self::Host($inner) => $call,
            Self::Cuda($inner) => $call,
        }
    }};
}

impl Queue {
    pub(crate) fn new(backend: &Backend) -> Result<Self> {
        match backend {
            Backend::Host => Ok(Self::Host(host::Queue::default())),
            Backend::Cuda(context) => cuda::Queue::new(context).map(Self::Cuda),
        }
    }

    /// # Safety
    ///
    /// `raw` is a `CUstream` that lasts as long as `owner`.
    pub(crate) unsafe fn borrowed(
        backend: &Backend,
        raw: *mut c_void,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        match backend {
            Backend::Host => Err(Error::new(ErrorKind::Unsupported, "the host device has no raw streams")),
            // SAFETY: the caller's promise.
            Backend::Cuda(context) => unsafe { cuda::Queue::borrowed(context, raw, owner) }.map(Self::Cuda),
        }
    }

    /// The CUDA stream, or `None` on the host device.
    #[inline]
    pub(crate) fn as_cuda(&self) -> Option<&cuda::Queue> {
        match self {
            Self::Host(_) => None,
            Self::Cuda(queue) => Some(queue),
        }
    }

    /// Records a fence after the work queued so far. It reuses the event of `spare`, if that is given.
    pub(crate) fn record(&self, spare: Option<Fence>) -> Result<Fence> {
        count_call();
        match (self, spare) {
            (Self::Host(queue), _) => Ok(Fence::Host(queue.record())),
            (Self::Cuda(queue), Some(Fence::Cuda(spare))) => queue.record(Some(spare)).map(Fence::Cuda),
            (Self::Cuda(queue), _) => queue.record(None).map(Fence::Cuda),
        }
    }

    /// Makes later work wait for `fence`. The CPU does not wait.
    pub(crate) fn wait(&self, fence: &Fence) -> Result<()> {
        count_call();
        match (self, fence) {
            (Self::Host(queue), Fence::Host(fence)) => queue.wait(fence),
            (Self::Cuda(queue), Fence::Cuda(fence)) => queue.wait(fence),
            _ => {
                Err(Error::new(ErrorKind::DeviceMismatch, "host and CUDA streams cannot wait for each other"))
            }
        }
    }

    /// # Safety
    ///
    /// `event` is a `CUevent`.
    pub(crate) unsafe fn wait_raw(&self, event: *mut c_void) -> Result<()> {
        count_call();
        match self {
            Self::Host(_) => Err(Error::new(ErrorKind::Unsupported, "the host device has no raw events")),
            // SAFETY: the caller's promise.
            Self::Cuda(queue) => unsafe { queue.wait_raw(event) },
        }
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        dispatch!(self, queue => queue.is_idle())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        dispatch!(self, queue => queue.synchronize())
    }

    /// # Safety
    ///
    /// The ranges are distinct, and stay valid and free of conflicting use until the copy has run.
    pub(crate) unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        dispatch!(self, queue => unsafe { queue.copy(to, from, len) })
    }

    /// # Safety
    ///
    /// The range stays valid and free of conflicting use until it has been filled.
    pub(crate) unsafe fn fill(&self, to: usize, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        dispatch!(self, queue => unsafe { queue.fill(to, byte, len) })
    }

    /// # Safety
    ///
    /// The range is managed memory, and stays allocated until the queue has run the prefetch.
    pub(crate) unsafe fn prefetch(&self, address: usize, len: usize, to: &Backend) -> Result<()> {
        let Self::Cuda(queue) = self else { return Ok(()) };
        count_call();
        queue.check_not_capturing()?;
        // SAFETY: the caller's promise, and the stream is alive.
        unsafe { queue.context.prefetch(address, len, to.context(), queue.as_raw()) }
    }

    /// Runs `callback` on another thread once the earlier work has finished. Later work waits for it to
    /// return.
    ///
    /// # Safety
    ///
    /// `callback` neither panics nor calls the driver.
    pub(crate) unsafe fn call_on_host(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        dispatch!(self, queue => queue.call_on_host(callback))
    }
}

impl Fence {
    /// A pointer to the `CUevent`, or `None` on the host device.
    pub(crate) fn as_ptr(&self) -> Option<*const c_void> {
        match self {
            Self::Host(_) => None,
            Self::Cuda(fence) => Some(fence.as_ptr()),
        }
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        dispatch!(self, fence => fence.is_reached())
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        dispatch!(self, fence => fence.synchronize())
    }
}
