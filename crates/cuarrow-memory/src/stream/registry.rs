//! Every stream that may still have work, so that all can be waited for without synchronising the device.

use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess};

use super::{Event, Handle, Stream, Timeline};
use crate::device::Device;
use crate::error::Result;

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

#[derive(Default)]
struct Registry {
    timelines: Vec<Arc<Timeline>>,
    /// The streams that were made here, by id.
    own: Vec<(usize, Weak<Handle>)>,
    /// How many timelines were left when those of finished streams were last removed.
    kept: usize,
}

pub(super) fn register(stream: &Stream) {
    let mut registry = REGISTRY.get().lock();
    if registry.timelines.len() >= 2 * registry.kept + 32 {
        registry.timelines.retain(|timeline| !timeline.is_over());
        registry.own.retain(|(_, handle)| handle.strong_count() > 0);
        registry.kept = registry.timelines.len();
    }
    registry.timelines.push(stream.timeline().clone());
    registry.own.extend((!stream.is_borrowed()).then(|| (stream.id(), Arc::downgrade(&stream.0))));
}

/// The stream that has this `CUstream`, if cuarrow made it. Another library may hand one back without holding it.
pub fn own_stream(raw: usize) -> Option<Stream> {
    let registry = REGISTRY.get().lock();
    registry.own.iter().filter(|(id, _)| *id == raw).find_map(|(_, handle)| handle.upgrade()).map(Stream)
}

pub(crate) fn synchronize_all(device: &Device) -> Result<()> {
    let registry = REGISTRY.get().lock();
    let on_device = registry.timelines.iter().filter(|timeline| timeline.device == *device);
    let events: Vec<_> = on_device.cloned().map(Event::now).collect();
    drop(registry);
    events.iter().try_for_each(Event::pin)?;
    events.iter().try_for_each(Event::synchronize)
}
