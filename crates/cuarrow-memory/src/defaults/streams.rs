//! A bounded set of streams, which are handed out round-robin.

use cuarrow_base::Mutex;

use super::MAX_STREAMS;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;

pub(crate) struct StreamSet {
    max_streams: usize,
    /// The streams made so far, and how many have been handed out.
    state: Mutex<(Vec<Stream>, usize)>,
}

impl StreamSet {
    pub(super) fn new(max_streams: usize) -> Result<Self> {
        if !(1..=MAX_STREAMS).contains(&max_streams) {
            return Err(Error::invalid(format!(
                "a number of streams must be from 1 to {MAX_STREAMS}, not {max_streams}"
            )));
        }
        Ok(Self { max_streams, state: Mutex::default() })
    }

    /// The next `count` streams. They are distinct unless `count` is above the set's size.
    pub(crate) fn take(&self, count: usize, device: &Device) -> Result<Vec<Stream>> {
        let (streams, handed_out) = &mut *self.state.lock();
        let next = |_| {
            let index = *handed_out % self.max_streams;
            if index == streams.len() {
                streams.push(Stream::new(device)?);
            }
            *handed_out += 1;
            Ok(streams[index].clone())
        };
        (0..count).map(next).collect()
    }
}
