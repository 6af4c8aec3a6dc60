//! The driver calls that load and launch kernels.

use std::ffi::{CStr, c_void};
use std::ptr;

use super::Context;
use super::sys::{self, CUfunction};
use crate::error::{Error, Result, log_on_error};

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

/// A `CUfunction` whose module is never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct RawFunction(pub(crate) CUfunction);

// SAFETY: a function may be launched from any thread, and by several at once.
unsafe impl Send for RawFunction {}
// SAFETY: as above.
unsafe impl Sync for RawFunction {}

impl Context {
    pub(crate) fn gpu_properties(&self) -> Result<GpuProperties> {
        let mut version = 0;
        let read = |attribute| self.attribute(attribute).map(|value| value as u32);
        // SAFETY: the pointer is to a local.
        self.call("cuDriverGetVersion", || unsafe { sys::cuDriverGetVersion(&mut version) })?;
        Ok(GpuProperties {
            architecture: 10 * read(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + read(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: read(sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            driver_major: version as u32 / 1000,
        })
    }

    /// # Safety
    ///
    /// `image` is a whole cubin or fatbin, or PTX that ends in a NUL.
    pub(crate) unsafe fn load_function(&self, image: &[u8], name: &CStr) -> Result<RawFunction> {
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
        self.call("cuModuleLoadDataEx", load).map_err(|error| match CStr::from_bytes_until_nul(&log) {
            Ok(log) if !log.is_empty() => error.context(log.to_string_lossy().trim()),
            _ => error,
        })?;
        let mut status = sys::CUDA_SUCCESS;
        let found = self.call("cuModuleGetFunction", || {
            // SAFETY: the module was just loaded, the name is a C string, and the pointer is to a local.
            status = unsafe { sys::cuModuleGetFunction(&mut raw, module, name.as_ptr()) };
            status
        });
        if let Err(error) = found {
            // SAFETY: nothing of the module has been launched.
            log_on_error(self.call("cuModuleUnload", || unsafe { sys::cuModuleUnload(module) }));
            let missing = Error::invalid(format!("there is no `extern \"C\" __global__` function {name:?}"));
            return Err(if status == sys::CUDA_ERROR_NOT_FOUND { missing } else { error });
        }
        Ok(RawFunction(raw))
    }

    /// # Safety
    ///
    /// `function` and `stream` are alive and of this context. `arguments` match the kernel's parameters, and
    /// the memory that the kernel uses is valid in the order of `stream`.
    pub(crate) unsafe fn launch(
        &self,
        function: RawFunction,
        stream: *mut c_void,
        grid: Grid,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (Grid { blocks, threads, shared_bytes }, arguments) = (grid, arguments.as_mut_ptr());
        // SAFETY: the caller's promise.
        let launch = || unsafe {
            sys::cuLaunchKernel(
                function.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                shared_bytes,
                stream,
                arguments,
                ptr::null_mut(),
            )
        };
        self.call("cuLaunchKernel", launch)
    }
}
