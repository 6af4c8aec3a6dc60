//! A list of every stream that may still have work, so that cuarrow can wait for them all without
//! synchronising the device.

use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess};

use super::{Event, Handle, Stream, Timeline};
use crate::device::Device;
use crate::error::Result;

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

#[derive(Default)]
struct Registry {
    timelines: Vec<Arc<Timeline>>,
    /// The streams that cuarrow created, with their ids.
    own_streams: Vec<(usize, Weak<Handle>)>,
    /// How many timelines were left when those of finished streams were last removed.
    len_after_pruning: usize,
}

pub(super) fn register(stream: &Stream) {
    let mut registry = REGISTRY.get().lock();
    if registry.timelines.len() >= 2 * registry.len_after_pruning + 32 {
        registry.timelines.retain(|timeline| !timeline.is_closed_and_finished());
        registry.own_streams.retain(|(_, handle)| handle.strong_count() > 0);
        registry.len_after_pruning = registry.timelines.len();
    }
    registry.timelines.push(stream.timeline().clone());
    registry.own_streams.extend((!stream.is_borrowed()).then(|| (stream.id(), Arc::downgrade(&stream.0))));
}

/// Finds the live stream whose `CUstream` is `raw`, if cuarrow created it.
///
/// Another library may pass one of cuarrow's own streams back as a bare handle, which does not keep the
/// stream alive. The [`Stream`] that this returns does.
pub fn find_own_stream(raw: usize) -> Option<Stream> {
    let registry = REGISTRY.get().lock();
    registry
        .own_streams
        .iter()
        .filter(|(id, _)| *id == raw)
        .find_map(|(_, handle)| handle.upgrade())
        .map(Stream)
}

pub(crate) fn synchronize_all(device: &Device) -> Result<()> {
    let registry = REGISTRY.get().lock();
    let on_device = registry.timelines.iter().filter(|timeline| timeline.device == *device);
    let events: Vec<_> = on_device.cloned().map(Event::now).collect();
    drop(registry);
    // Record every event before waiting for any, so that none covers work that is queued during the waits.
    events.iter().try_for_each(Event::record_now)?;
    events.iter().try_for_each(Event::synchronize)
}
