//! Events as other libraries know them.

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, ptr};

use super::{Event, Stream};
use crate::backend::Fence;
use crate::error::Result;

/// A `CUevent` to lend to another library. It is not recorded again while this is held. The default is no event.
#[derive(Default)]
pub struct RawEvent(Option<Arc<Fence>>);

impl RawEvent {
    /// What stands for the work on `stream` so far. The host device has no such events, so there this waits for it.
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

    /// Makes `stream` wait for another library's event, and returns an event that follows it.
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
