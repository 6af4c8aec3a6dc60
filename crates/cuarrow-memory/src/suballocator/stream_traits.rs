//! Traits for streams and their timelines, so that tests can run the allocators on a model of streams.

use std::sync::Arc;

use crate::error::Result;
use crate::stream::{Stream, Timeline};

/// What an allocator needs from a stream.
pub(crate) trait AbstractStream {
    type Timeline: AbstractTimeline;

    fn timeline(&self) -> &Arc<Self::Timeline>;

    /// A small number that no other live stream has, unless there are too many streams.
    fn number(&self) -> Option<usize>;

    /// Makes this stream's later work wait until `other` has finished `tick`.
    fn wait_for(&self, other: &Arc<Self::Timeline>, tick: u64) -> Result<()>;
}

/// What an allocator needs from a stream's [`Timeline`].
pub(crate) trait AbstractTimeline {
    fn now(&self) -> u64;

    /// Asks how far the stream has got, and returns the last tick that has finished.
    fn poll_finished_tick(&self) -> Result<u64>;

    fn block_until(&self, tick: u64) -> Result<()>;

    /// Whether [`Self::poll_finished_tick`] has to be called twice, a moment apart, to learn that the stream
    /// is idle.
    fn needs_second_poll(&self) -> bool {
        false
    }
}

impl AbstractStream for Stream {
    type Timeline = Timeline;

    #[inline]
    fn timeline(&self) -> &Arc<Timeline> {
        Stream::timeline(self)
    }

    #[inline]
    fn number(&self) -> Option<usize> {
        Stream::number(self)
    }

    fn wait_for(&self, other: &Arc<Timeline>, tick: u64) -> Result<()> {
        Stream::wait_for(self, other, tick)
    }
}

impl AbstractTimeline for Timeline {
    #[inline]
    fn now(&self) -> u64 {
        Timeline::now(self)
    }

    fn poll_finished_tick(&self) -> Result<u64> {
        self.poll(self.now())?;
        Ok(self.finished())
    }

    fn block_until(&self, tick: u64) -> Result<()> {
        Timeline::block_until(self, tick)
    }

    fn needs_second_poll(&self) -> bool {
        Timeline::needs_second_poll(self)
    }
}
