//! CUDA streams and events.

use std::ffi::c_void;
use std::ptr;

use super::Context;
use super::sys::{self, CUevent, CUstream};
use crate::error::{Error, ErrorKind, Result, log_on_error};

/// `CU_STREAM_LEGACY`, which a null handle also means.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

pub(crate) struct Queue {
    pub(crate) context: &'static Context,
    raw: CUstream,
    /// Keeps another library's stream alive. Without one, the stream is ours to destroy.
    owner: Option<Box<dyn Send + Sync>>,
}

pub(crate) struct Fence {
    context: &'static Context,
    raw: CUevent,
}

// SAFETY: the driver's stream calls may be made from any thread, and by several at once.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}
// SAFETY: so may its event calls.
unsafe impl Send for Fence {}
// SAFETY: as above.
unsafe impl Sync for Fence {}

impl Queue {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = sys::CU_STREAM_NON_BLOCKING;
        // SAFETY: the pointer is to a local.
        context.call("cuStreamCreate", || unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Self { context, raw, owner: None })
    }

    pub(crate) unsafe fn borrowed(
        context: &'static Context,
        raw: *mut c_void,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let raw = match raw.addr() {
            0 => ptr::without_provenance_mut(LEGACY),
            PER_THREAD => {
                return Err(Error::invalid(
                    "the per-thread default stream is a different stream on each thread",
                ));
            }
            _ => raw,
        };
        let mut theirs = ptr::null_mut();
        // SAFETY: the caller vouches for the stream, and the pointer is to a local.
        context.call("cuStreamGetCtx", || unsafe { sys::cuStreamGetCtx(raw, &mut theirs) })?;
        if theirs != context.raw {
            let message = "the stream does not belong to this device's primary context";
            return Err(Error::new(ErrorKind::DeviceMismatch, message));
        }
        Ok(Self { context, raw, owner: Some(owner) })
    }

    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.raw
    }

    pub(crate) fn record(&self, spare: Option<Fence>) -> Result<Fence> {
        let fence = spare.map_or_else(|| Fence::new(self.context), Ok)?;
        // SAFETY: both handles are alive, and of this context.
        self.context.call("cuEventRecord", || unsafe { sys::cuEventRecord(fence.raw, self.raw) })?;
        Ok(fence)
    }

    pub(crate) fn wait(&self, fence: &Fence) -> Result<()> {
        // SAFETY: the fence keeps its event alive.
        unsafe { self.wait_raw(fence.raw) }
    }

    /// # Safety
    ///
    /// `event` is a `CUevent`.
    pub(crate) unsafe fn wait_raw(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: both handles are alive. The wait is for the event's present record, whatever happens to it later.
        self.context.call("cuStreamWaitEvent", || unsafe { sys::cuStreamWaitEvent(self.raw, event, 0) })
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.context.query("cuStreamQuery", || unsafe { sys::cuStreamQuery(self.raw) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.call("cuStreamSynchronize", || unsafe { sys::cuStreamSynchronize(self.raw) })
    }

    pub(crate) unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges. Unified addressing tells the driver what each is.
        self.context
            .call("cuMemcpyAsync", || unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, self.raw) })
    }

    pub(crate) unsafe fn fill(&self, to: usize, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.context
            .call("cuMemsetD8Async", || unsafe { sys::cuMemsetD8Async(to as u64, byte, len, self.raw) })
    }

    pub(crate) fn call(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        type Callback = Box<dyn FnOnce() + Send>;
        unsafe extern "C" fn run(callback: *mut c_void) {
            // SAFETY: the driver calls this at most once, with the pointer from `Box::into_raw` below.
            let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
            callback();
        }
        let callback: *mut Callback = Box::into_raw(Box::new(callback));
        // SAFETY: the stream is alive, and `run` takes over the box.
        let launch = || unsafe { sys::cuLaunchHostFunc(self.raw, run, callback.cast()) };
        // SAFETY: nothing was queued, so the box is still ours.
        self.context
            .call("cuLaunchHostFunc", launch)
            .inspect_err(|_| drop(unsafe { Box::from_raw(callback) }))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: the stream is ours. The driver lets its pending work finish, without making us wait.
            log_on_error(
                self.context.call("cuStreamDestroy", || unsafe { sys::cuStreamDestroy_v2(self.raw) }),
            );
        }
    }
}

impl Fence {
    fn new(context: &'static Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = sys::CU_EVENT_DISABLE_TIMING;
        // SAFETY: the pointer is to a local.
        context.call("cuEventCreate", || unsafe { sys::cuEventCreate(&mut raw, flags) })?;
        Ok(Self { context, raw })
    }

    /// Where the `CUevent` is kept.
    pub(crate) fn as_ptr(&self) -> *const c_void {
        (&raw const self.raw).cast()
    }

    pub(crate) fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.context.query("cuEventQuery", || unsafe { sys::cuEventQuery(self.raw) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.call("cuEventSynchronize", || unsafe { sys::cuEventSynchronize(self.raw) })
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed while it is pending.
        log_on_error(self.context.call("cuEventDestroy", || unsafe { sys::cuEventDestroy_v2(self.raw) }));
    }
}
