//! The streams that are reading a buffer.

use std::sync::Arc;

use cuarrow_base::Mutex;
use smallvec::SmallVec;

use crate::error::Result;
use crate::stream::{Event, Stream, Timeline};

/// From this many readers on, each doubling forgets those that are gone.
const READERS_BEFORE_PRUNING: usize = 8;

type List = SmallVec<[Arc<Timeline>; 2]>;

/// The streams, other than the home stream, that have asked for the address since the last write.
/// When each finishes with it is read off its timeline once all borrows have ended.
#[derive(Default)]
pub(super) struct Readers(Mutex<List>);

impl Readers {
    /// Adds `stream`. If it is new, it is first ordered after the write that `written` names.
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

    /// Orders `stream` after all that the readers have queued so far.
    pub(super) fn follow(&self, stream: &Stream) -> Result<()> {
        let list = self.0.lock().clone();
        list.iter().try_for_each(|reader| stream.wait_for(reader, reader.now()))
    }

    /// As [`Self::follow`], and forgets each reader that `stream` has been ordered after.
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

    /// Forgets the readers, and gives an event for all that each has queued.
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
