//! Dropping things once the device has finished with them, without making the caller wait.

use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use cuarrow_base::{Condvar, Mutex, PerProcess};

use super::{Event, Stream, StreamPerDevice, Timeline};
use crate::device::Device;
use crate::error::{ErrorKind, log_on_error};

/// The thread polls, since waiting for one event would hold up all the others.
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

struct PendingDrop {
    events: Vec<Event>,
    _value: Box<dyn Send>,
}

/// Drops `value` when every event is complete: now if they are, or else on a background thread.
pub(crate) fn drop_after(events: impl IntoIterator<Item = Event>, value: impl Send + 'static) {
    static REAPER: PerProcess<Reaper> = PerProcess::new();
    drop_on_reaper(&REAPER, events, value);
}

/// As [`drop_after`], for a drop that may wait for the whole device and so must not delay the end of a lease.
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

/// Drops memory on which these streams have work up to these ticks. If it is given back on a stream, `free_stream`,
/// then that stream does the waiting and the memory goes at once.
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

/// For memory that cannot be freed in stream order now, because a stream that used it is being captured. Once the events
/// are complete, this calls `free` with a stream that no other library has.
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

/// A lost device runs nothing more. After any other failure the work may still be running.
fn is_pending(event: &Event) -> bool {
    event.is_complete().map_or_else(|error| error.kind() != ErrorKind::DeviceLost, |complete| !complete)
}

impl Reaper {
    fn run(&self) {
        crate::backend::start_background_thread();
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
                // The value may be a user's, whose panic must not stop every later drop.
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(done)));
            }
        }
    }
}
