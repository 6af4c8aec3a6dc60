//! CUDA streams and events.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cuarrow_base::Mutex;

use super::Context;
use super::sys::{self, CUevent, CUresult, CUstream};
use crate::error::{Error, ErrorKind, Result, log_on_error, unless_capturing};

/// `CU_STREAM_LEGACY`, which a null handle also means.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

pub(crate) struct Queue {
    pub(crate) context: &'static Context,
    raw: CUstream,
    /// Keeps another library's stream alive. If it is `None`, cuarrow created the stream and destroys it on
    /// drop.
    owner: Option<Box<dyn Send + Sync>>,
    /// Whether other code has the handle, and so may capture the stream into a graph.
    is_exposed: AtomicBool,
    /// Events that were recorded just as a capture began. The driver can crash if one is destroyed while its
    /// graph is being built, so they are kept for as long as the stream.
    captured_fences: Mutex<Vec<Fence>>,
}

pub(crate) struct Fence {
    context: &'static Context,
    raw: CUevent,
}

// SAFETY: the driver's stream calls may be made from any thread, and by several at once.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}
// SAFETY: the driver's event calls may be made from any thread, and by several at once.
unsafe impl Send for Fence {}
// SAFETY: as above.
unsafe impl Sync for Fence {}

impl Queue {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = sys::CU_STREAM_NON_BLOCKING;
        // SAFETY: the pointer is to a local.
        context.call("cuStreamCreate", || unsafe { sys::cuStreamCreate(&mut raw, flags) })?;
        Ok(Self { context, raw, owner: None, is_exposed: false.into(), captured_fences: Mutex::default() })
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
        let queue = Self {
            context,
            raw,
            owner: Some(owner),
            is_exposed: true.into(),
            captured_fences: Mutex::default(),
        };
        // The legacy stream always belongs to the current context. Asking the driver would end a blocking
        // stream's capture.
        if queue.is_legacy() || queue.shares_context()? {
            return Ok(queue);
        }
        let message =
            "the stream belongs neither to this device's primary context nor to a green context of it";
        Err(Error::new(ErrorKind::DeviceMismatch, message))
    }

    /// Whether the stream belongs to the primary context, or to a green context of it.
    fn shares_context(&self) -> Result<bool> {
        let mut context = ptr::null_mut();
        // SAFETY: the stream is alive, and the pointer is to a local.
        self.context.call("cuStreamGetCtx", || unsafe { sys::cuStreamGetCtx(self.raw, &mut context) })?;
        // The primary context's events can be recorded on a green context's streams, but on no other
        // context's. That test cannot run during a capture. The stream is then accepted, and a wrong one
        // fails when it is used.
        Ok(context == self.context.raw || unless_capturing(self.record(None)).is_ok())
    }

    pub(crate) fn as_raw(&self) -> *mut c_void {
        self.raw
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.raw.addr() == LEGACY
    }

    /// Notes that other code has been given the handle.
    pub(crate) fn expose(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.is_exposed.load(Ordering::Relaxed)
    }

    /// Fails if using the stream would add to a capture, or end it.
    #[inline]
    pub(crate) fn check_not_capturing(&self) -> Result<()> {
        if self.is_exposed() { self.query_capture_status() } else { Ok(()) }
    }

    fn query_capture_status(&self) -> Result<()> {
        let (mut status, mut is_blocked) = (sys::CU_STREAM_CAPTURE_STATUS_NONE, false);
        self.context.call("cuStreamIsCapturing", || {
            // SAFETY: the stream is alive, and the pointer is to a local.
            let result = unsafe { sys::cuStreamIsCapturing(self.raw, &mut status) };
            is_blocked = result == sys::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
            if is_blocked { sys::CUDA_SUCCESS } else { result }
        })?;
        if is_blocked || status != sys::CU_STREAM_CAPTURE_STATUS_NONE {
            Err(self.capture_error())
        } else {
            Ok(())
        }
    }

    #[cold]
    fn capture_error(&self) -> Error {
        let message = if self.is_legacy() {
            "cuarrow needs the default stream, which cannot be used while a blocking stream is being captured into a \
             CUDA graph: wait for the capture to end, or capture a non-blocking stream"
                .into()
        } else {
            format!(
                "cuarrow needs stream {:p}, which is being captured into a CUDA graph: make this call before or \
                 after the capture",
                self.raw
            )
        };
        Error::new(ErrorKind::Capturing, message)
    }

    /// Makes a driver call that uses the stream.
    fn submit(&self, name: &str, call: impl FnOnce(CUstream) -> CUresult) -> Result<()> {
        self.check_not_capturing()?;
        self.context.call(name, || call(self.raw))
    }

    pub(crate) fn record(&self, spare: Option<Fence>) -> Result<Fence> {
        self.check_not_capturing()?;
        let fence = spare.map_or_else(|| Fence::new(self.context), Ok)?;
        // SAFETY: both handles are alive.
        self.context.call("cuEventRecord", || unsafe { sys::cuEventRecord(fence.raw, self.raw) })?;
        if !self.is_exposed() {
            return Ok(fence);
        }
        // Another thread may have begun a capture since the check. The event is then part of the graph, which
        // is harmless until somebody uses it. If that capture has already ended, a query of the event fails.
        if self.query_capture_status().and_then(|()| fence.is_reached()).is_ok() {
            return Ok(fence);
        }
        self.captured_fences.lock().push(fence);
        self.context.check().and(Err(self.capture_error()))
    }

    pub(crate) fn wait(&self, fence: &Fence) -> Result<()> {
        // SAFETY: the fence keeps its event alive.
        unsafe { self.wait_raw(fence.raw) }
    }

    /// # Safety
    ///
    /// `event` is a `CUevent`.
    pub(crate) unsafe fn wait_raw(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: both handles are alive. The stream waits for the event as it is recorded now, even if the
        // event is later recorded again or destroyed.
        self.submit("cuStreamWaitEvent", |raw| unsafe { sys::cuStreamWaitEvent(raw, event, 0) })
    }

    /// Whether the stream is known to be idle. An exposed stream is never queried, because another thread may
    /// begin a capture at any moment, and a query would end that capture.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        if self.is_exposed() {
            return Ok(false);
        }
        // SAFETY: the stream is alive.
        self.context.query("cuStreamQuery", || unsafe { sys::cuStreamQuery(self.raw) })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.submit("cuStreamSynchronize", |raw| unsafe { sys::cuStreamSynchronize(raw) })
    }

    pub(crate) unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges. With unified addressing, the driver knows which device
        // each is on.
        self.submit("cuMemcpyAsync", |raw| unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, raw) })
    }

    pub(crate) unsafe fn fill(&self, to: usize, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.submit("cuMemsetD8Async", |raw| unsafe { sys::cuMemsetD8Async(to as u64, byte, len, raw) })
    }

    pub(crate) fn call_on_host(&self, callback: Box<dyn FnOnce() + Send>) -> Result<()> {
        type Callback = Box<dyn FnOnce() + Send>;
        unsafe extern "C" fn run(callback: *mut c_void) {
            // SAFETY: the driver calls this at most once, with the pointer from `Box::into_raw` below.
            let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
            callback();
        }
        let callback: *mut Callback = Box::into_raw(Box::new(callback));
        // SAFETY: the stream is alive, and `run` takes over the box.
        let launch = |raw| unsafe { sys::cuLaunchHostFunc(raw, run, callback.cast()) };
        // SAFETY: nothing was queued, so this function still owns the box.
        self.submit("cuLaunchHostFunc", launch).inspect_err(|_| drop(unsafe { Box::from_raw(callback) }))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this value owns the stream. The driver lets its pending work finish in the background.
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

    /// A pointer to the `CUevent`.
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
        // SAFETY: this value owns the event, which may be destroyed while it is pending.
        log_on_error(self.context.call("cuEventDestroy", || unsafe { sys::cuEventDestroy_v2(self.raw) }));
    }
}
