//! Naming points in a stream's work without calling the driver.
//!
//! A *tick* stands for "all the work queued before this moment", and reading one is an atomic load. A *fence*
//! is an event that has been recorded in the driver. A fence is recorded only when somebody needs to wait for
//! a tick, and it then covers every earlier tick too. It may cover some later work as well, which is safe.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cuarrow_base::Mutex;

use super::{Event, drop_after};
use crate::backend::{Fence, Queue};
use crate::device::Device;
use crate::error::{Result, unless_capturing};

/// How many unused fences are kept for reuse. Once this many are pending, recording another first recycles
/// those that have been reached.
const MAX_SPARE_FENCES: usize = 8;

/// The progress of one stream. It outlives the stream, so holding one keeps no driver stream alive.
pub(crate) struct Timeline {
    pub(super) device: Device,
    /// The tick of work being queued now. It advances before each fence, query or wait.
    current_tick: AtomicU64,
    /// Every tick up to this one has finished.
    finished: AtomicU64,
    state: Mutex<State>,
}

struct State {
    /// `None` once the stream has been dropped.
    queue: Option<Arc<Queue>>,
    /// Whether the stream has been dropped. The next fence is then its last, and covers every tick.
    is_closed: bool,
    /// Fences not yet seen to be reached, oldest first, each with the last tick that it covers.
    pending: VecDeque<(u64, Arc<Fence>)>,
    spare: Vec<Fence>,
}

impl Timeline {
    pub(super) fn new(device: Device, queue: Arc<Queue>) -> Self {
        let state =
            State { queue: Some(queue), is_closed: false, pending: VecDeque::new(), spare: Vec::new() };
        Self {
            device,
            current_tick: AtomicU64::new(1),
            finished: AtomicU64::new(0),
            state: Mutex::new(state),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> u64 {
        self.current_tick.load(Ordering::SeqCst)
    }

    /// The last tick known to have finished, without asking the driver.
    #[inline]
    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Ordering::Acquire)
    }

    /// Whether `tick` has finished. If it has not, this records a fence, so that a later call returns true
    /// once the tick has finished, however much work is queued meanwhile.
    ///
    /// No fence can be recorded on a stream that is being captured, so this stays false until the capture has
    /// ended.
    pub(crate) fn poll(&self, tick: u64) -> Result<bool> {
        Ok(unless_capturing(self.poll_or_fail_on_capture(tick))?.unwrap_or(false))
    }

    /// As [`Self::poll`], but a capture of the stream is an error.
    fn poll_or_fail_on_capture(&self, tick: u64) -> Result<bool> {
        self.device.check()?;
        if self.finished() >= tick {
            return Ok(true);
        }
        let mut state = self.state.lock();
        self.recycle_reached_fences(&mut state)?;
        if self.finished() < tick
            && state.fence_covering(tick).is_none()
            && let Some(queue) = &state.queue
        {
            // Even on an idle stream, an event completes only after a round trip to the device. So query the
            // stream first.
            let covered = self.advance();
            if queue.is_idle()? {
                self.finish(covered);
            } else {
                state.record(covered)?;
            }
        }
        Ok(self.finished() >= tick)
    }

    /// Makes sure that waiting for `tick` will not also wait for work queued from now on.
    pub(super) fn record_now(&self, tick: u64) -> Result<()> {
        if self.finished() < tick && self.state.lock().fence_covering(tick).is_none() {
            self.poll_or_fail_on_capture(tick)?;
        }
        Ok(())
    }

    /// A fence that covers `tick`, or `None` if it is known to have finished.
    pub(super) fn fence_for(&self, tick: u64) -> Result<Option<(u64, Arc<Fence>)>> {
        self.device.check()?;
        if self.finished() >= tick {
            return Ok(None);
        }
        let mut state = self.state.lock();
        if state.pending.len() >= MAX_SPARE_FENCES {
            self.recycle_reached_fences(&mut state)?;
        }
        if self.finished() >= tick {
            return Ok(None);
        }
        if state.fence_covering(tick).is_none() {
            state.record(self.advance())?;
        }
        Ok(state.fence_covering(tick).cloned())
    }

    /// Makes the CPU wait for `tick`.
    pub(crate) fn block_until(&self, tick: u64) -> Result<()> {
        if !self.poll(tick)?
            && let Some((covered, fence)) = self.fence_for(tick)?
        {
            fence.synchronize()?;
            self.finish(covered);
        }
        Ok(())
    }

    /// Whether [`Self::poll`] has to record an event even if the stream is idle, and so returns false the
    /// first time.
    pub(crate) fn needs_second_poll(&self) -> bool {
        self.state
            .lock()
            .queue
            .as_ref()
            .and_then(|queue| queue.as_cuda())
            .is_some_and(|queue| queue.is_exposed())
    }

    /// Whether the stream has been dropped and all of its work has finished.
    pub(crate) fn is_closed_and_finished(&self) -> bool {
        let dropped = self.state.lock().queue.is_none();
        dropped && self.poll(u64::MAX).unwrap_or(true)
    }

    /// Starts a new tick, and returns the one that was current.
    pub(super) fn advance(&self) -> u64 {
        self.current_tick.fetch_add(1, Ordering::SeqCst)
    }

    /// Notes that every tick up to `tick` has finished.
    pub(super) fn finish(&self, tick: u64) {
        self.finished.fetch_max(tick, Ordering::AcqRel);
    }

    /// Releases the stream, and leaves a last fence that covers every tick.
    pub(super) fn close(self: &Arc<Self>, is_borrowed: bool) {
        let mut state = self.state.lock();
        state.is_closed = true;
        state.spare.truncate(1);
        if state.queue.as_ref().is_none_or(|queue| queue.is_idle().unwrap_or(false)) {
            self.finish(u64::MAX);
        } else if state.record(u64::MAX).is_err() {
            // A capture prevents the last fence. A borrowed stream may be destroyed as soon as the capture
            // ends, so poll it later only if some memory or event depends on it. The two other references are
            // the handle's and the registry's.
            if !is_borrowed || Arc::strong_count(self) > 2 {
                drop(state);
                return self.close_later();
            }
            self.finish(u64::MAX);
        }
        state.queue = None;
    }

    /// Keeps the stream until its work has finished. This is for a stream on which no fence can be recorded
    /// now, as during a capture.
    fn close_later(self: &Arc<Self>) {
        struct Closing(Arc<Timeline>);
        impl Drop for Closing {
            fn drop(&mut self) {
                self.0.finish(u64::MAX);
                let _dropped_without_the_lock = self.0.state.lock().queue.take();
            }
        }
        drop_after([Event::now(self.clone())], Closing(self.clone()));
    }

    /// Removes the pending fences that have been reached, marks their ticks finished, and keeps some fences
    /// for reuse.
    fn recycle_reached_fences(&self, state: &mut State) -> Result<()> {
        while let Some((tick, fence)) = state.pending.front() {
            if *tick > self.finished() && !fence.is_reached()? {
                break;
            }
            self.finish(*tick);
            // A fence that another thread still holds must not be recorded again, so it is not reused.
            let reusable = state.pending.pop_front().and_then(|(_, fence)| Arc::into_inner(fence));
            if state.spare.len() < MAX_SPARE_FENCES {
                state.spare.extend(reusable);
            }
        }
        Ok(())
    }
}

impl State {
    fn fence_covering(&self, tick: u64) -> Option<&(u64, Arc<Fence>)> {
        self.pending.get(self.pending.partition_point(|(covered, _)| *covered < tick))
    }

    fn record(&mut self, covered: u64) -> Result<()> {
        if let Some(queue) = &self.queue {
            let covered = if self.is_closed { u64::MAX } else { covered };
            self.pending.push_back((covered, Arc::new(queue.record(self.spare.pop())?)));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_stream_that_takes_no_fence_is_over_only_when_its_work_is() {
        let (device, timeout) = (Device::host(), Duration::from_secs(20));
        let (queue, (go, gate)) = (Arc::new(Queue::new(device.backend()).unwrap()), mpsc::channel::<()>());
        // SAFETY: the callback only waits.
        unsafe { queue.call_on_host(Box::new(move || _ = gate.recv_timeout(timeout))) }.unwrap();
        let timeline = Arc::new(Timeline::new(device, queue));
        let tick = timeline.now();
        timeline.close_later();
        assert!(!timeline.poll(tick).unwrap() && !timeline.is_closed_and_finished());
        drop(go);
        let start = Instant::now();
        while !timeline.is_closed_and_finished() {
            assert!(start.elapsed() < timeout);
            thread::yield_now();
        }
        assert!(timeline.poll(tick).unwrap());
    }
}
