//! Exchanging raw `CUevent`s with other libraries.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use super::{Event, Stream};
use crate::backend::Fence;
use crate::error::Result;

/// Keeps a `CUevent` alive for another library to wait on. cuarrow neither destroys nor reuses the event
/// while this is held. The default value has no event.
#[derive(Default)]
pub struct RawEvent(Option<Arc<Fence>>);

impl RawEvent {
    /// An event that completes when the work queued so far on `stream` has finished. There is no event if
    /// that work has already finished. The host device has no `CUevent`s, so there this call waits for the
    /// work.
    pub fn of(stream: &Stream) -> Result<Self> {
        let event = stream.record_lazily();
        if stream.raw_handle().is_none() {
            event.synchronize()?;
        }
        let fence = if event.is_complete()? { None } else { event.timeline.fence_for(event.tick)? };
        Ok(Self(fence.map(|(_, fence)| fence)))
    }

    /// A `CUevent*`, valid while this is held, or null if there is nothing to wait for.
    pub fn as_ptr(&self) -> *const c_void {
        self.0.as_ref().and_then(|fence| fence.as_ptr()).unwrap_or(ptr::null())
    }

    /// Makes `stream` wait for another library's event, and returns an event that completes after that one.
    /// The other library still owns its event. Fails on the host device.
    ///
    /// # Safety
    ///
    /// `event` points to a `CUevent`.
    pub unsafe fn follow(event: *const c_void, stream: &Stream) -> Result<Event> {
        // SAFETY: the caller's promise.
        unsafe { stream.queue()?.wait_raw(event.cast::<*mut c_void>().read()) }?;
        stream.record()
    }
}

impl fmt::Debug for RawEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RawEvent({:p})", self.as_ptr())
    }
}
