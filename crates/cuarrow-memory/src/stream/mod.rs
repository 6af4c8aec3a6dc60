//! Streams and events.

mod numbers;
mod owners;
mod per_device;
mod raw_event;
mod reaper;
mod registry;
mod timeline;

use std::ffi::c_void;
use std::sync::Arc;
use std::{fmt, mem};

pub(crate) use numbers::MAX_NUMBERED_STREAMS;
use numbers::StreamNumber;
pub(crate) use owners::drop_owner;
pub use owners::{drop_owner_after, with_deferred_drops};
pub use per_device::{StreamPerDevice, legacy_stream};
pub use raw_event::RawEvent;
pub(crate) use reaper::{drop_after, drop_blocking_after, free_after, release_memory_after};
pub use registry::find_own_stream;
pub(crate) use registry::synchronize_all;
pub(crate) use timeline::Timeline;

use crate::backend::Queue;
use crate::device::Device;
use crate::error::{ErrorKind, Result};

/// A sequence of work on a device. The work runs in order, and asynchronously to the CPU.
///
/// Clones are the same stream, and equal. Dropping the last one does not wait for its work.
///
/// ```
/// use cuarrow_memory::{Device, Stream};
///
/// let device = Device::detect();
/// let (first, second) = (Stream::new(&device)?, Stream::new(&device)?);
/// second.wait(&first.record()?)?;
/// second.synchronize()?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(Arc<Handle>);

struct Handle {
    device: Device,
    queue: Arc<Queue>,
    timeline: Arc<Timeline>,
    is_borrowed: bool,
    number: Option<StreamNumber>,
}

impl Stream {
    /// A new stream, which does not synchronise with CUDA's legacy default stream.
    pub fn new(device: &Device) -> Result<Self> {
        device.check()?;
        Ok(Self::from_queue(device, Queue::new(device.backend())?, false))
    }

    /// Wraps another library's `CUstream`. `owner` is kept for as long as cuarrow uses the stream. A null
    /// `raw` means the legacy default stream.
    ///
    /// Fails on the host device, for the per-thread default stream, and for a stream that belongs neither to
    /// the device's primary context nor to a green context of it.
    ///
    /// While the stream is being captured into a graph, calls that need it fail with
    /// [`Capturing`](crate::ErrorKind::Capturing), and frees that need it wait for the capture to end.
    ///
    /// # Safety
    ///
    /// `raw` is a valid stream until `owner` is dropped.
    pub unsafe fn from_raw(
        device: &Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        device.check()?;
        // SAFETY: the caller's promise.
        Ok(Self::from_queue(
            device,
            unsafe { Queue::borrowed(device.backend(), raw, Box::new(owner)) }?,
            true,
        ))
    }

    fn from_queue(device: &Device, queue: Queue, is_borrowed: bool) -> Self {
        let queue = Arc::new(queue);
        let timeline = Arc::new(Timeline::new(device.clone(), queue.clone()));
        let (device, number) = (device.clone(), StreamNumber::take());
        let stream = Self(Arc::new(Handle { device, queue, timeline, is_borrowed, number }));
        registry::register(&stream);
        stream
    }

    /// Whether the stream belongs to another library, which may queue work on it after this handle has been
    /// dropped.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.0.is_borrowed
    }

    /// A number below [`MAX_NUMBERED_STREAMS`] that no other live stream has, or `None` if all were in use.
    #[inline]
    pub(crate) fn number(&self) -> Option<usize> {
        self.0.number.as_ref().map(|number| number.0)
    }

    /// The `CUstream`, valid while this stream is. `None` on the host device.
    pub fn as_raw(&self) -> Option<*mut c_void> {
        self.0.queue.as_cuda().inspect(|queue| queue.expose()).map(|queue| queue.as_raw())
    }

    /// As [`Self::as_raw`], for cuarrow's own driver calls. It does not mark the stream as exposed: if no
    /// other code has the handle, the stream cannot be captured, and needs no checks for that.
    pub(crate) fn raw_handle(&self) -> Option<*mut c_void> {
        self.0.queue.as_cuda().map(|queue| queue.as_raw())
    }

    /// Fails with [`Capturing`](crate::ErrorKind::Capturing) if the stream is being captured into a graph.
    #[inline]
    pub fn check_not_capturing(&self) -> Result<()> {
        self.0.queue.as_cuda().map_or(Ok(()), |queue| queue.check_not_capturing())
    }

    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.check_not_capturing().is_err_and(|error| error.kind() == ErrorKind::Capturing)
    }

    /// Makes later work on this stream wait for the write that `written` marks. Fails if the stream is being
    /// captured.
    pub(crate) fn begin_reading(&self, written: Option<Event>) -> Result<()> {
        let is_legacy = self.0.queue.as_cuda().is_some_and(|queue| queue.is_legacy());
        match self.check_not_capturing() {
            Ok(()) => written.map_or(Ok(()), |written| self.wait(&written)),
            // The legacy stream cannot be used while any blocking stream is being captured. That is not the
            // caller's mistake, so the CPU waits for the write instead.
            Err(error) if is_legacy && error.kind() == ErrorKind::Capturing => {
                written.map_or(Ok(()), |written| written.synchronize())
            }
            Err(error) => Err(error),
        }
    }

    /// The device that runs the stream.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Makes the CPU wait for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        let queue = self.queue()?;
        let covered = self.0.timeline.advance();
        queue.synchronize()?;
        self.0.timeline.finish(covered);
        Ok(())
    }

    /// An event that completes when the work queued so far has finished.
    pub fn record(&self) -> Result<Event> {
        let event = self.record_lazily();
        event.timeline.fence_for(event.tick)?;
        Ok(event)
    }

    /// Makes work queued from now on wait for `event`. The CPU does not wait.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.wait_for(&event.timeline, event.tick)
    }

    /// Makes work queued from now on wait until `timeline` has finished `tick`.
    pub(crate) fn wait_for(&self, timeline: &Arc<Timeline>, tick: u64) -> Result<()> {
        let queue = self.queue()?;
        if !Arc::ptr_eq(timeline, &self.0.timeline)
            && let Some((_, fence)) = timeline.fence_for(tick)?
        {
            queue.wait(&fence)?;
        }
        Ok(())
    }

    /// As [`record`](Self::record), but the driver is not called until the event is first used. The event may
    /// therefore also cover work that is queued before then.
    #[inline]
    pub fn record_lazily(&self) -> Event {
        Event::now(self.0.timeline.clone())
    }

    /// Runs `callback` on another thread when the stream reaches this point. Later work on the stream waits
    /// for it to return.
    ///
    /// # Safety
    ///
    /// `callback` neither panics nor calls the CUDA driver, as dropping a buffer or a stream would.
    pub unsafe fn call_on_host(&self, callback: impl FnOnce() + Send + 'static) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue()?.call_on_host(Box::new(callback)) }
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    /// The stream's id in logs: its `CUstream`, or on the host device the address of its shared state.
    pub(crate) fn id(&self) -> usize {
        self.raw_handle().map_or(Arc::as_ptr(&self.0).addr(), <*mut c_void>::addr)
    }

    /// Queues a move of managed memory to `device`.
    ///
    /// # Safety
    ///
    /// The range is managed memory, and stays allocated until the stream has run the prefetch.
    pub(crate) unsafe fn prefetch(&self, address: usize, len: usize, device: &Device) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue()?.prefetch(address, len, device.backend()) }
    }

    pub(crate) fn queue(&self) -> Result<&Queue> {
        self.0.device.check()?;
        Ok(&self.0.queue)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.device.is_inherited() {
            mem::forget((self.queue.clone(), self.timeline.clone()));
        } else {
            self.timeline.close(self.is_borrowed);
        }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {})", self.id(), self.0.device)
    }
}

/// A point in a stream's work, from [`Stream::record`]. It may outlive the stream.
#[derive(Clone)]
pub struct Event {
    timeline: Arc<Timeline>,
    tick: u64,
}

impl Event {
    #[inline]
    pub(crate) fn now(timeline: Arc<Timeline>) -> Self {
        Self { tick: timeline.now(), timeline }
    }

    /// Records the event in the driver now, if it came from [`Stream::record_lazily`] and has not been
    /// recorded yet. It then covers no work that is queued later.
    pub(crate) fn record_now(&self) -> Result<()> {
        self.timeline.device.check()?;
        self.timeline.record_now(self.tick)
    }

    /// Whether the work before the event has finished. Does not wait.
    ///
    /// It may stay false for as long as the event's stream is being captured into a graph.
    pub fn is_complete(&self) -> Result<bool> {
        self.timeline.poll(self.tick)
    }

    /// Makes the CPU wait for the work before the event.
    pub fn synchronize(&self) -> Result<()> {
        self.timeline.block_until(self.tick)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.timeline.device).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::{Loan, hold_for_stream};
    use crate::{Buffer, BufferMut, ExecContext};

    fn own_and_borrowed(device: &Device) -> [Stream; 2] {
        [false, true]
            .map(|is_borrowed| Stream::from_queue(device, Queue::new(device.backend()).unwrap(), is_borrowed))
    }

    #[test]
    fn only_a_stream_of_our_own_is_found_by_its_id() {
        let [own, borrowed] = own_and_borrowed(&Device::host());
        assert_eq!((find_own_stream(borrowed.id()), find_own_stream(own.id())), (None, Some(own)));
    }

    #[test]
    fn a_borrowed_stream_counts_for_as_long_as_the_memory_that_is_held_for_it() {
        let ctx = ExecContext::new(&Device::host()).unwrap();
        let (buffer, streams) =
            (Buffer::from_host(&[1, 2], &ctx, ctx.temp()).unwrap(), own_and_borrowed(ctx.device()));
        let handles = streams.map(|stream| {
            (0..2).for_each(|_| hold_for_stream(&buffer.slice(1, 1).unwrap(), &stream).unwrap());
            Arc::downgrade(&stream.0)
        });
        let holders = || handles.each_ref().map(|handle| handle.strong_count());
        assert_eq!(holders(), [0, 1]);
        drop(buffer);
        assert_eq!(holders(), [0, 0]);
    }

    #[test]
    fn a_loan_holds_a_borrowed_stream_and_what_is_frozen_from_it_does_not() {
        let ctx = ExecContext::new(&Device::host()).unwrap();
        let loan = Loan::new(BufferMut::zeroed(2, &ctx, ctx.temp()).unwrap(), ctx.stream()).unwrap();
        let [_, borrowed] = own_and_borrowed(ctx.device());
        loan.use_on(&borrowed).unwrap();
        // SAFETY: it is zeroed, and nothing writes it.
        let _frozen = unsafe { loan.freeze() }.unwrap();
        assert_eq!(Arc::strong_count(&borrowed.0), 2);
        drop(loan);
        assert_eq!(Arc::strong_count(&borrowed.0), 1);
    }
}
