//! Streams that last as long as the process.

use cuarrow_base::{Mutex, PerProcess};

use super::Stream;
use crate::device::Device;
use crate::error::Result;

/// One stream for each device, which is made when it is first asked for.
#[derive(Debug)]
pub struct StreamPerDevice {
    make: fn(&Device) -> Result<Stream>,
    streams: PerProcess<Mutex<Vec<Stream>>>,
}

impl StreamPerDevice {
    /// Starts with no streams. `make` gives a stream of the device that it is passed.
    pub const fn new(make: fn(&Device) -> Result<Stream>) -> Self {
        Self { make, streams: PerProcess::new() }
    }

    /// The stream of `device`.
    pub fn get(&'static self, device: &Device) -> Result<Stream> {
        let mut streams = self.streams.get().lock();
        match streams.iter().find(|stream| stream.device() == device) {
            Some(stream) => Ok(stream.clone()),
            None => (self.make)(device).inspect(|stream| streams.push(stream.clone())),
        }
    }
}
