//! Kernels that are loaded on a device, and launching them on its streams.

use std::ffi::{CStr, c_void};
use std::fmt;

use crate::backend::{Context, GpuProperties, Grid, RawFunction};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::stream::Stream;

/// A kernel that is loaded on a GPU. Its module stays loaded until the process exits, so no launch can
/// outlive it.
#[derive(Clone)]
pub struct Function {
    device: Device,
    raw: RawFunction,
}

fn context_of(device: &Device) -> Result<&'static Context> {
    device.check()?;
    device
        .backend()
        .context()
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the host device cannot run CUDA kernels"))
}

impl GpuProperties {
    /// Reads the properties from the driver. Fails on the host device.
    pub fn of(device: &Device) -> Result<Self> {
        context_of(device)?.gpu_properties()
    }
}

impl Function {
    /// Loads a module, and finds the kernel `name` in it. The driver copies `image`.
    ///
    /// Fails on the host device, if the driver rejects the image, or if the module has no such kernel.
    ///
    /// # Safety
    ///
    /// `image` is a whole cubin or fatbin, or PTX that ends in a NUL. The driver is not told its length.
    pub unsafe fn load(device: &Device, image: &[u8], name: &CStr) -> Result<Self> {
        let context = context_of(device)?;
        // SAFETY: the caller's promise.
        Ok(Self { device: device.clone(), raw: unsafe { context.load_function(image, name) }? })
    }

    /// Queues the kernel on `stream`. The driver has copied the arguments by the time that this returns.
    ///
    /// Fails if the stream is on another device or is being captured, or if the driver rejects the grid.
    ///
    /// # Safety
    ///
    /// `arguments` point to values that match the kernel's parameters. The kernel reads and writes only
    /// memory that is valid for that use in the order of `stream`.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, arguments: &mut [*mut c_void]) -> Result<()> {
        self.device.check_same("kernel", stream.device(), "stream")?;
        stream.check_not_capturing()?;
        let (context, queue) = (context_of(&self.device)?, stream.raw_handle().unwrap_or_default());
        // SAFETY: the function and the stream are alive and of this context. The caller vouches for the rest.
        unsafe { context.launch(self.raw, queue, grid, arguments) }
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:p} on {})", self.raw.0, self.device)
    }
}
