//! Stalling a stream, so that a test can put work in a known order.

use std::sync::mpsc;
use std::time::Duration;

use cuarrow_memory::{Result, Stream};

/// No stall lasts longer, so a failing test cannot hang a stream.
const MAX_STALL: Duration = Duration::from_secs(10);

/// Holds back the work queued on a stream after it, until it is dropped or ten seconds have passed.
///
/// On CUDA, stalls share one driver thread, and calls that synchronise the device wait for them. Run the
/// tests that use a stall one at a time.
///
/// ```
/// use cuarrow_memory::{Device, Stream};
/// use cuarrow_testing::Stall;
///
/// let stream = Stream::new(&Device::detect())?;
/// let stall = Stall::new(&stream)?;
/// let event = stream.record()?;
/// assert!(!event.is_complete()?);
/// drop(stall);
/// event.synchronize()?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the stall ends when this is dropped"]
pub struct Stall {
    _held: mpsc::Sender<()>,
}

impl Stall {
    /// Stalls `stream` after the work already queued on it.
    pub fn new(stream: &Stream) -> Result<Self> {
        let (held, released) = mpsc::channel();
        // SAFETY: the callback only waits on a channel.
        unsafe { stream.call_on_host(move || _ = released.recv_timeout(MAX_STALL)) }?;
        Ok(Self { _held: held })
    }
}
