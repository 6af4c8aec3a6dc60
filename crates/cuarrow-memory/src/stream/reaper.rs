//! The *reapers*: background threads that drop values once the device has finished with them, so that the
//! caller need not wait.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use cuarrow_base::{Condvar, Mutex, PerProcess};

use super::{Event, Stream, StreamPerDevice, Timeline};
use crate::device::Device;
use crate::error::{ErrorKind, log_on_error};

/// A reaper polls its events, since waiting for one would delay all the others. Its pause between polls
/// starts at this length, and doubles up to [`MAX_PAUSE`].
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Reaper {
    inbox: Mutex<Inbox>,
    arrived: Condvar,
}

#[derive(Default)]
struct Inbox {
    drops: Vec<PendingDrop>,
    started: bool,
}

/// A value to drop once all the events have completed.
struct PendingDrop {
    events: Vec<Event>,
    _value: Box<dyn Send>,
}

/// Drops `value` once every event has completed: now if they all have, and otherwise on a background thread.
pub(crate) fn drop_after(events: impl IntoIterator<Item = Event>, value: impl Send + 'static) {
    static REAPER: PerProcess<Reaper> = PerProcess::new();
    drop_on_reaper(&REAPER, events, value);
}

/// As [`drop_after`], for a destructor that may wait for the whole device. It runs on a second thread, so
/// that it cannot delay the end of a lease.
pub(crate) fn drop_blocking_after(events: impl IntoIterator<Item = Event>, value: impl Send + 'static) {
    static REAPER: PerProcess<Reaper> = PerProcess::new();
    drop_on_reaper(&REAPER, events, value);
}

fn drop_on_reaper(
    reaper: &'static PerProcess<Reaper>,
    events: impl IntoIterator<Item = Event>,
    value: impl Send + 'static,
) {
    let events: Vec<_> = events.into_iter().filter(is_pending).collect();
    if events.is_empty() {
        return;
    }
    let reaper = reaper.get();
    let mut inbox = reaper.inbox.lock();
    if !inbox.started {
        inbox.started = thread::Builder::new().name("cuarrow-reaper".into()).spawn(|| reaper.run()).is_ok();
    }
    if inbox.started {
        inbox.drops.push(PendingDrop { events, _value: Box::new(value) });
        reaper.arrived.notify_all();
    } else {
        drop(inbox);
        events.iter().for_each(|event| log_on_error(event.synchronize()));
    }
}

/// Drops `memory` safely, although each timeline in `pending` may use it until the given tick. If the memory
/// is freed in the order of a `free_stream`, that stream does the waiting and `memory` is dropped at once.
pub(crate) fn release_memory_after(
    pending: Vec<(Arc<Timeline>, u64)>,
    free_stream: Option<&Stream>,
    memory: impl Send + 'static,
) {
    let events: Vec<_> = pending.into_iter().map(|(timeline, tick)| Event { timeline, tick }).collect();
    if !free_stream.is_some_and(|free_stream| events.iter().all(|event| free_stream.wait(event).is_ok())) {
        drop_after(events, memory);
    }
}

/// Calls `free` once the events have completed, passing it a stream that no other library can capture. This
/// is for memory that cannot be freed in stream order now, because a stream that used it is being captured.
#[cold]
pub(crate) fn free_after(device: &Device, events: Vec<Event>, free: impl FnOnce(&Stream) + Send + 'static) {
    struct Free<F: FnOnce(&Stream)>(Stream, Option<F>);
    impl<F: FnOnce(&Stream)> Drop for Free<F> {
        fn drop(&mut self) {
            self.1.take().into_iter().for_each(|free| free(&self.0));
        }
    }
    static PRIVATE: StreamPerDevice = StreamPerDevice::new(Stream::new);
    match PRIVATE.get(device) {
        Ok(stream) => drop_after(events, Free(stream, Some(free))),
        Err(error) => {
            tracing::error!(%error, "leaking an allocation");
            mem::forget(free);
        }
    }
}

/// Whether the work before `event` may still be running. A lost device runs nothing more, but after any other
/// error the work may continue.
fn is_pending(event: &Event) -> bool {
    event.is_complete().map_or_else(|error| error.kind() != ErrorKind::DeviceLost, |complete| !complete)
}

impl Reaper {
    fn run(&self) {
        crate::backend::mark_background_thread();
        let (mut waiting, mut pause) = (Vec::new(), MIN_PAUSE);
        loop {
            let mut inbox = self.inbox.lock();
            if inbox.drops.is_empty() {
                inbox = self.arrived.wait(inbox, (!waiting.is_empty()).then_some(pause));
            }
            pause = if inbox.drops.is_empty() { MAX_PAUSE.min(pause * 2) } else { MIN_PAUSE };
            waiting.extend(mem::take(&mut inbox.drops));
            drop(inbox);
            for done in waiting.extract_if(.., |drops: &mut PendingDrop| !drops.events.iter().any(is_pending))
            {
                // The value's destructor may be a user's code. If it panics, the later values must still be
                // dropped.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(done)));
            }
        }
    }
}
