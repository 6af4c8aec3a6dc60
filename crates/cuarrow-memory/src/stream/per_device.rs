//! Streams that last as long as the process.

use cuarrow_base::{Mutex, PerProcess};

use super::Stream;
use crate::device::Device;
use crate::error::Result;

/// One stream for each device, created on first use and kept for the life of the process. Put it in a
/// `static`. A forked child starts with no streams.
#[derive(Debug)]
pub struct StreamPerDevice {
    make: fn(&Device) -> Result<Stream>,
    streams: PerProcess<Mutex<Vec<Stream>>>,
}

impl StreamPerDevice {
    /// Starts with no streams. `make` must return a stream of the device that it is passed. It runs under
    /// this set's lock, so it must not call [`get`](Self::get).
    pub const fn new(make: fn(&Device) -> Result<Stream>) -> Self {
        Self { make, streams: PerProcess::new() }
    }

    /// The stream of `device`. Fails if the stream does not exist yet and `make` fails.
    pub fn get(&'static self, device: &Device) -> Result<Stream> {
        let mut streams = self.streams.get().lock();
        match streams.iter().find(|stream| stream.device() == device) {
            Some(stream) => Ok(stream.clone()),
            None => (self.make)(device).inspect(|stream| streams.push(stream.clone())),
        }
    }
}

/// The GPU's legacy default stream, on which other libraries work unless they name a stream.
pub fn legacy_stream(device: &Device) -> Result<Stream> {
    // SAFETY: null is the legacy default stream, which is always valid.
    static LEGACY: StreamPerDevice =
        StreamPerDevice::new(|device| unsafe { Stream::from_raw(device, std::ptr::null_mut(), ()) });
    LEGACY.get(device)
}
