//! The kit for writing kernels, which users and the built-in operations share. This file has [`Kernel`], which
//! compiles and loads one.

pub(crate) mod buffers;
pub(crate) mod column;
mod compile;
mod elementwise;
mod host;
mod launch;
mod params;
mod pointers;
mod typed;
mod views;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, thread};

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_memory::cuda::{Function, GpuProperties};
use cuarrow_memory::{Device, Error, ExecContext, Result};

use self::compile::{CacheKey, Source, c_string, digest};
pub use self::compile::{compilations, set_nvrtc_folders};
pub use self::elementwise::{Elementwise, Operand};
use self::host::HostFunction;
pub(crate) use self::launch::THREADS;
pub use self::launch::{Argument, Arguments, Launch};
pub(crate) use self::params::{BoundedVec, kernel_enum};
pub use self::params::{Constant, Declarations, Param, Params};
pub use self::pointers::{In, Out};
pub use self::typed::TypedKernel;
pub(crate) use self::views::element_of;
pub use self::views::{Element, Lists, Offset, Strings, Values};
use crate::errors::{invalid, unsupported};

/// An `extern "C" __global__` function, which is compiled and loaded when it is first launched on a device.
///
/// For the host device, the system's C++ compiler builds the same source. A kernel that needs blocks or warps
/// is [`Unsupported`](cuarrow_memory::ErrorKind::Unsupported) there.
///
/// Compiled code is cached on disk. Loaded code stays for the life of the process, and is shared by all
/// kernels with the same name and code, so pass what varies as arguments.
///
/// ```
/// use cuarrow_compute::Kernel;
/// use cuarrow_memory::{BufferMut, Device, ExecContext};
///
/// let iota = Kernel::from_source(
///     "iota",
///     r#"#include "cuarrow.cuh"
///     using namespace cuarrow;
///     extern "C" __global__ void iota(i64* values, i64 rows) {
///       for (i64 row = first_row(); row < rows; row += row_step()) values[row] = row;
///     }"#,
/// );
/// let ctx = ExecContext::new(&Device::detect())?;
/// let mut values = BufferMut::zeroed(8 * 1000, &ctx, ctx.temp())?;
/// // SAFETY: the arguments match, and the kernel writes 1,000 rows.
/// unsafe { iota.launch(&ctx).arg(&mut values).arg(1000_i64).run_over(1000) }?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    name: Arc<str>,
    code: Arc<Code>,
    key: CacheKey,
    /// Whether it has been loaded on any device.
    is_loaded: Arc<AtomicBool>,
}

enum Code {
    Source(Source),
    Ptx(String),
    Binary(Vec<u8>),
}

#[derive(Clone)]
enum Loaded {
    Host(HostFunction),
    Cuda(Function, GpuProperties),
}

/// NVRTC recurses deeply, so it gets the stack that a main thread has.
const COMPILER_STACK: usize = 8 << 20;

/// The loaded code of one kernel on one device. Each slot has its own lock, so a compilation blocks only the threads
/// that want the same kernel.
type Slot = Arc<Mutex<Option<Loaded>>>;

impl Kernel {
    /// A kernel in CUDA C++17. It may include `"cuarrow.cuh"` and `<cstdint>`, and no other header.
    pub fn from_source(name: &str, source: impl Into<String>) -> Self {
        Self::with_check(name, source.into(), String::new())
    }

    fn with_check(name: &str, text: String, check: String) -> Self {
        Self::new(name, Code::Source(Source { text, check }))
    }

    /// A kernel in PTX, which needs no NVRTC.
    pub fn from_ptx(name: &str, ptx: impl Into<String>) -> Self {
        Self::new(name, Code::Ptx(ptx.into()))
    }

    /// A kernel in a cubin or a fatbin, which needs no NVRTC.
    ///
    /// # Safety
    ///
    /// The image is whole, as a compiler made it: the driver trusts the sizes in it.
    pub unsafe fn from_cubin(name: &str, image: impl Into<Vec<u8>>) -> Self {
        Self::new(name, Code::Binary(image.into()))
    }

    fn new(name: &str, code: Code) -> Self {
        let (kind, bytes, check) = match &code {
            Code::Source(source) => ("source", source.text.as_bytes(), source.check.as_str()),
            Code::Ptx(ptx) => ("ptx", ptx.as_bytes(), ""),
            Code::Binary(image) => ("binary", image.as_slice(), ""),
        };
        Self {
            key: digest([name.as_bytes(), kind.as_bytes(), bytes, check.as_bytes()]),
            name: name.into(),
            code: Arc::new(code),
            is_loaded: Arc::default(),
        }
    }

    /// Compiles source to a cubin for a compute capability, such as 90. This needs NVRTC but no GPU, so a test
    /// can call it in CI. An error has the compiler's messages, on lines of their own.
    pub fn compile(&self, architecture: u32) -> Result<Vec<u8>> {
        let compiled = match &*self.code {
            Code::Source(source) => compile::cubin(&self.name, source, architecture, None),
            _ => Err(invalid("it is compiled already")),
        };
        compiled.map_err(|error| self.with_kernel_name(error))
    }

    /// Starts a launch on the context's stream.
    pub fn launch<'a>(&'a self, ctx: &'a ExecContext) -> Launch<'a> {
        Launch::new(self, ctx)
    }

    /// The kernel's code on a device. The first call for a device compiles and loads it.
    ///
    /// # Safety
    ///
    /// On the host, loading runs the source's initialisers, which must be harmless.
    unsafe fn load(&self, device: &Device) -> Result<Loaded> {
        type Slots = HashMap<(Option<usize>, CacheKey), Slot>;
        static SLOTS: PerProcess<Mutex<Slots>> = PerProcess::new();
        let slot = SLOTS.get().lock().entry((device.cuda_ordinal(), self.key)).or_default().clone();
        let mut slot = slot.lock();
        if let Some(loaded) = &*slot {
            return Ok(loaded.clone());
        }
        let loaded = match (device.cuda_ordinal(), &*self.code) {
            (Some(_), _) => self.load_on_gpu(device)?,
            (None, Code::Source(source)) => {
                let library = compile::shared_library(&self.name, source)?;
                // SAFETY: the caller's promise.
                Loaded::Host(unsafe { HostFunction::load(&library) }?)
            }
            (None, _) => {
                return Err(unsupported("it is compiled for a GPU, and the host device needs source"));
            }
        };
        self.is_loaded.store(true, Ordering::Relaxed);
        Ok(slot.insert(loaded).clone())
    }

    fn load_on_gpu(&self, device: &Device) -> Result<Loaded> {
        let gpu = GpuProperties::of(device)?;
        let image = match &*self.code {
            Code::Source(source) => {
                compile::cubin(&self.name, source, gpu.architecture, Some(gpu.driver_major))?
            }
            // The driver recognises a binary by its first bytes, and would then trust the sizes that follow. The
            // leading space makes sure that it reads this as text.
            Code::Ptx(ptx) => c_string(format!(" {ptx}"))?.into_bytes_with_nul(),
            Code::Binary(image) => image.clone(),
        };
        // SAFETY: the image is one of three things: the compiler's output, checked against its hash if it was cached;
        // text that ends in a NUL; or an image that the caller of `from_cubin` vouched for.
        let function = unsafe { Function::load(device, &image, &c_string(&*self.name)?) }?;
        Ok(Loaded::Cuda(function, gpu))
    }

    fn with_kernel_name(&self, error: Error) -> Error {
        error.context(format!("kernel {:?}", self.name))
    }
}

/// Compiles and loads, each on its own thread, the built-in kernels that an operation is about to need. This shortens
/// the operation's first call.
pub(crate) fn load_in_parallel<'a>(kernels: impl IntoIterator<Item = &'a Kernel>, ctx: &ExecContext) {
    let mut missing: Vec<_> =
        kernels.into_iter().filter(|kernel| !kernel.is_loaded.load(Ordering::Relaxed)).collect();
    missing.sort_by_key(|kernel| kernel.key);
    missing.dedup_by_key(|kernel| kernel.key);
    if missing.len() < 2 {
        return;
    }
    let device = ctx.device();
    thread::scope(|scope| {
        for kernel in missing {
            // SAFETY: built-in kernels have no initialisers. If anything fails here, the kernel's launch reports it.
            _ = thread::Builder::new()
                .stack_size(COMPILER_STACK)
                .spawn_scoped(scope, || unsafe { kernel.load(device) }.is_ok());
        }
    });
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?})", self.name)
    }
}
