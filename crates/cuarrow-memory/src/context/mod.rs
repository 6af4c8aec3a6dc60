//! The execution context: the stream and the resources that an operation runs with.

mod threads;

pub use threads::Fork;

use crate::defaults;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::resource::{MemoryKind, Resource};
use crate::stream::Stream;

/// A stream, a resource for temporaries, and a resource for staging copies to and from the host.
///
/// Every function that makes device data ends in `ctx: &ExecContext, out: &Resource`. It runs on the
/// context's stream, takes its scratch space from the context, and puts its result on `out`.
///
/// ```
/// use cuarrow_memory::{Buffer, Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let buffer = Buffer::from_host(b"abc", &ctx, ctx.temp())?;
/// assert_eq!(buffer.to_host(&ctx)?, b"abc");
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ExecContext {
    stream: Stream,
    temp: Resource,
    staging: Resource,
}

impl ExecContext {
    /// A fresh stream, with the device's [default](crate::Defaults) resources.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts a context with a stream or resources of your own.
    pub fn builder(device: &Device) -> ExecContextBuilder {
        ExecContextBuilder { device: device.clone(), stream: None, temp: None, staging: None }
    }

    /// The device of the stream and of both resources.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The stream on which work is queued.
    #[inline]
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The resource for temporaries, which an operation frees before it returns.
    pub fn temp(&self) -> &Resource {
        &self.temp
    }

    /// The resource for the pinned host memory that uploads and downloads pass through.
    pub fn staging(&self) -> &Resource {
        &self.staging
    }

    /// Makes the CPU wait for the work queued on the stream so far.
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()
    }
}

/// The parts of an [`ExecContext`]. Those left out are as in [`ExecContext::new`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ExecContextBuilder {
    device: Device,
    stream: Option<Stream>,
    temp: Option<Resource>,
    staging: Option<Resource>,
}

impl ExecContextBuilder {
    /// The stream on which to queue work.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.clone());
        self
    }

    /// The resource for temporaries.
    pub fn temp(mut self, resource: &Resource) -> Self {
        self.temp = Some(resource.clone());
        self
    }

    /// The resource for staging. Its memory must be pinned, or on the host device.
    pub fn staging(mut self, resource: &Resource) -> Self {
        self.staging = Some(resource.clone());
        self
    }

    /// Makes the context. Fails if a part is on another device.
    pub fn build(self) -> Result<ExecContext> {
        let device = &self.device;
        device.check()?;
        let stream = self.stream.map_or_else(|| Stream::new(device), Ok)?;
        let temp = self
            .temp
            .map_or_else(|| defaults::installed(device).map(|defaults| defaults.temp.clone()), Ok)?;
        let staging = self.staging.map_or_else(|| defaults::staging_pool(device), Ok)?;
        device.check_same("context", stream.device(), "stream")?;
        device.check_same("context", temp.device(), "resource for temporaries")?;
        device.check_same("context", staging.device(), "resource for staging")?;
        match staging.kind() {
            kind if kind == MemoryKind::Pinned.on(device) => Ok(ExecContext { stream, temp, staging }),
            kind => Err(Error::invalid(format!(
                "staging needs pinned memory, and {staging:?} has {kind:?} memory"
            ))),
        }
    }
}
