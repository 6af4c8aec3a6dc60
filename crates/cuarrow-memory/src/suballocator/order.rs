//! What the allocators need to know of streams.

use std::sync::Arc;

use crate::error::Result;
use crate::stream::{Stream, Timeline};

/// What the allocator needs of a stream, so that tests can stand a model in its place.
pub(crate) trait Ordered {
    type Clock: Clock;

    fn clock(&self) -> &Arc<Self::Clock>;

    /// A small number that no other live stream has, unless there are too many streams.
    fn number(&self) -> Option<usize>;

    /// Makes this stream's later work wait until `other` has finished `tick`.
    fn wait_for(&self, other: &Arc<Self::Clock>, tick: u64) -> Result<()>;
}

/// A stream's progress. See [`Timeline`].
pub(crate) trait Clock {
    fn now(&self) -> u64;

    /// Asks how far the stream has got, and returns the last tick that has finished.
    fn progress(&self) -> Result<u64>;

    fn block_until(&self, tick: u64) -> Result<()>;

    /// Whether [`Self::progress`] has to be asked twice, a moment apart, to learn that the stream is idle.
    fn needs_second_poll(&self) -> bool {
        false
    }
}

impl Ordered for Stream {
    type Clock = Timeline;

    #[inline]
    fn clock(&self) -> &Arc<Timeline> {
        self.timeline()
    }

    #[inline]
    fn number(&self) -> Option<usize> {
        Stream::number(self)
    }

    fn wait_for(&self, other: &Arc<Timeline>, tick: u64) -> Result<()> {
        Stream::wait_for(self, other, tick)
    }
}

impl Clock for Timeline {
    #[inline]
    fn now(&self) -> u64 {
        Timeline::now(self)
    }

    fn progress(&self) -> Result<u64> {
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
