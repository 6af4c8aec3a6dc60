//! The streams that are reading a buffer.

use std::sync::Arc;

use cuarrow_base::Mutex;
use smallvec::SmallVec;

use crate::error::Result;
use crate::stream::{Event, Stream, Timeline};

/// Once the list has this many readers, it is pruned of finished streams each time that its length reaches a power of
/// two.
const READERS_BEFORE_PRUNING: usize = 8;

type List = SmallVec<[Arc<Timeline>; 2]>;

/// The streams, other than the home stream, that have asked for the buffer's address since the last write.
///
/// No event is recorded for each read. Once no Rust borrow of the buffer remains, each stream's current position on its
/// timeline marks the end of its use.
#[derive(Default)]
pub(super) struct Readers(Mutex<List>);

impl Readers {
    /// Adds `stream` as a reader. A new reader is first made to wait for the event that `written` returns.
    #[inline]
    pub(super) fn begin(&self, stream: &Stream, written: impl FnOnce() -> Option<Event>) -> Result<()> {
        let mut list = self.0.lock();
        if !list.iter().any(|reader| Arc::ptr_eq(reader, stream.timeline())) {
            stream.begin_reading(written())?;
            push(&mut list, stream.timeline());
        }
        Ok(())
    }

    /// Adds streams that are already ordered after the write.
    pub(super) fn add<'a>(&self, timelines: impl IntoIterator<Item = &'a Arc<Timeline>>) {
        let mut list = self.0.lock();
        for timeline in timelines {
            if !list.iter().any(|reader| Arc::ptr_eq(reader, timeline)) {
                push(&mut list, timeline);
            }
        }
    }

    /// Makes `stream` wait for all the work that the readers have queued so far.
    pub(super) fn follow(&self, stream: &Stream) -> Result<()> {
        let list = self.0.lock().clone();
        list.iter().try_for_each(|reader| stream.wait_for(reader, reader.now()))
    }

    /// Like [`Self::follow`], and also removes each reader once `stream` has been ordered after it.
    #[inline]
    pub(super) fn join(&mut self, stream: &Stream) -> Result<()> {
        let list = self.0.get_mut();
        while let Some(reader) = list.last() {
            stream.wait_for(reader, reader.now())?;
            list.pop();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn timelines(&mut self) -> &[Arc<Timeline>] {
        self.0.get_mut()
    }

    /// Removes the readers. For each, yields an event that follows all the work it has queued.
    #[inline]
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Event> {
        self.0.get_mut().drain(..).map(Event::now)
    }
}

fn push(list: &mut List, reader: &Arc<Timeline>) {
    if list.len() >= READERS_BEFORE_PRUNING && list.len().is_power_of_two() {
        list.retain(|reader| !reader.is_closed_and_finished());
    }
    list.push(reader.clone());
}
