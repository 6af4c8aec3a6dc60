//! Loading and launching kernels.

use std::ffi::{CStr, c_void};
use std::{fmt, ptr};

use super::Context;
use super::sys::{self, CUfunction};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::stream::Stream;

/// The properties of a GPU that decide how a kernel is compiled and launched.
#[derive(Clone, Copy, Debug)]
pub struct GpuProperties {
    /// The compute capability as one number: 90 for `sm_90`.
    pub architecture: u32,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// The major version of CUDA that the driver supports.
    pub driver_major: u32,
}

/// The dimensions of a one-dimensional kernel launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// The number of blocks.
    pub blocks: u32,
    /// The number of threads in each block.
    pub threads: u32,
    /// The bytes of dynamic shared memory for each block.
    pub shared_bytes: u32,
}

/// A kernel that is loaded on a GPU. Its module stays loaded until the process exits, so no launch can
/// outlive it.
#[derive(Clone)]
pub struct Function {
    device: Device,
    raw: CUfunction,
}

// SAFETY: a function may be launched from any thread, and by several at once.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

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
        let (context, mut version) = (context_of(device)?, 0);
        let read = |attribute| context.attribute(attribute).map(|value| value as u32);
        // SAFETY: the pointer is to a local.
        context.call("cuDriverGetVersion", || unsafe { sys::cuDriverGetVersion(&mut version) })?;
        Ok(Self {
            architecture: 10 * read(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + read(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: read(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            driver_major: version as u32 / 1000,
        })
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
        // The driver reads the image's headers in place, so the image must be aligned.
        let mut aligned = vec![0_u64; image.len().div_ceil(8)];
        // SAFETY: `aligned` has at least as many bytes as `image`.
        unsafe { ptr::copy_nonoverlapping(image.as_ptr(), aligned.as_mut_ptr().cast(), image.len()) };
        let (mut module, mut raw, mut log) = (ptr::null_mut(), ptr::null_mut(), [0_u8; 4096]);
        let mut options = [sys::CU_JIT_ERROR_LOG_BUFFER, sys::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast::<c_void>(), ptr::without_provenance_mut(log.len())];
        // SAFETY: the caller vouches for the image. The two options describe `log`, whose size is passed as a
        // pointer's value.
        let load = || unsafe {
            sys::cuModuleLoadDataEx(
                &mut module,
                aligned.as_ptr().cast(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        context.call("cuModuleLoadDataEx", load).map_err(|error| match CStr::from_bytes_until_nul(&log) {
            Ok(log) if !log.is_empty() => error.context(log.to_string_lossy().trim()),
            _ => error,
        })?;
        let mut status = sys::CUDA_SUCCESS;
        let found = context.call("cuModuleGetFunction", || {
            // SAFETY: the module was just loaded, the name is a C string, and the pointer is to a local.
            status = unsafe { sys::cuModuleGetFunction(&mut raw, module, name.as_ptr()) };
            status
        });
        if let Err(error) = found {
            // SAFETY: nothing of the module has been launched.
            log_on_error(context.call("cuModuleUnload", || unsafe { sys::cuModuleUnload(module) }));
            let missing = Error::invalid(format!("there is no `extern \"C\" __global__` function {name:?}"));
            return Err(if status == sys::CUDA_ERROR_NOT_FOUND { missing } else { error });
        }
        Ok(Self { device: device.clone(), raw })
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
        let (context, queue) = (context_of(&self.device)?, stream.raw_handle().unwrap_or_default().cast());
        let (Grid { blocks, threads, shared_bytes }, arguments) = (grid, arguments.as_mut_ptr());
        // SAFETY: the function and the stream are alive and of this context, and the caller vouches for the
        // rest.
        let launch = || unsafe {
            sys::cuLaunchKernel(
                self.raw,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                queue,
                arguments,
                ptr::null_mut(),
            )
        };
        context.call("cuLaunchKernel", launch)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Function({:p} on {})", self.raw, self.device)
    }
}
