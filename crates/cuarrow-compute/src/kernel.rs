//! A kernel's code, and getting it onto a card.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cuarrow_memory::__private::{Card, Function, Mutex, PerProcess};
use cuarrow_memory::{Device, Error, ExecContext, Result};

use crate::compile::{self, Key, c_string, digest};
use crate::launch::Launch;

/// The text of `cuarrow.cuh`, which kernels may include.
pub(crate) const HEADER: &str = include_str!("kernels/cuarrow.cuh");

/// An `extern "C" __global__` function, which is compiled and loaded when it is first launched on a card.
///
/// Compiled code is cached on disk. Loaded code stays for the life of the process, and is shared by all
/// kernels with the same name and code, so pass what varies as arguments.
///
/// ```no_run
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
/// let ctx = ExecContext::new(&Device::cuda(0)?)?;
/// let mut values = BufferMut::zeroed(8 * 1000, &ctx, ctx.temp())?;
/// // SAFETY: the arguments match, and the kernel writes 1,000 rows.
/// unsafe { iota.launch(&ctx).arg(&mut values).arg(1000_i64).run_over(1000) }?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    name: Arc<str>,
    code: Arc<Code>,
    key: Key,
}

enum Code {
    Source(String),
    Ptx(String),
    Binary(Vec<u8>),
}

/// A kernel on one card. Each has its own lock, so compiling one holds up only those who want the same.
type Slot = Arc<Mutex<Option<(Function, Card)>>>;

impl Kernel {
    /// A kernel in CUDA C++17. It may include `"cuarrow.cuh"`, and no other header.
    pub fn from_source(name: &str, source: impl Into<String>) -> Self {
        Self::new(name, Code::Source(source.into()))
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
        let (kind, bytes) = match &code {
            Code::Source(source) => ("source", source.as_bytes()),
            Code::Ptx(ptx) => ("ptx", ptx.as_bytes()),
            Code::Binary(image) => ("binary", image.as_slice()),
        };
        Self {
            key: digest([name.as_bytes(), kind.as_bytes(), bytes]),
            name: name.into(),
            code: Arc::new(code),
        }
    }

    /// Compiles source to a cubin for a compute capability, such as 90. This needs NVRTC but no GPU, so a test
    /// can call it in CI. An error has the compiler's messages, on lines of their own.
    pub fn compile(&self, architecture: u32) -> Result<Vec<u8>> {
        let compiled = match &*self.code {
            Code::Source(source) => compile::cubin(&self.name, source, architecture, None),
            _ => Err(Error::new(cuarrow_memory::ErrorKind::InvalidArgument, "it is compiled already")),
        };
        compiled.map_err(|error| self.blame(error))
    }

    /// Starts a launch on the context's stream.
    pub fn launch<'a>(&'a self, ctx: &'a ExecContext) -> Launch<'a> {
        Launch::new(self, ctx)
    }

    pub(crate) fn on(&self, device: &Device) -> Result<(Function, Card)> {
        type Loaded = HashMap<(Option<usize>, Key), Slot>;
        static LOADED: PerProcess<Mutex<Loaded>> = PerProcess::new();
        let slot = LOADED.get().lock().entry((device.cuda_ordinal(), self.key)).or_default().clone();
        let mut slot = slot.lock();
        if let Some(loaded) = &*slot {
            return Ok(loaded.clone());
        }
        let card = Card::of(device)?;
        let image = match &*self.code {
            Code::Source(source) => {
                compile::cubin(&self.name, source, card.architecture, Some(card.driver_major))?
            }
            // The driver tells a binary by its first bytes, and would then trust the sizes that follow.
            Code::Ptx(ptx) => c_string(format!(" {ptx}"))?.into_bytes_with_nul(),
            Code::Binary(image) => image.clone(),
        };
        // SAFETY: the image is the compiler's, checked against its hash if it was cached; or text that ends in a
        // NUL; or one that the caller of `from_cubin` vouched for.
        let function = unsafe { Function::load(device, &image, &c_string(&*self.name)?) }?;
        Ok(slot.insert((function, card)).clone())
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format!("kernel {:?}", self.name))
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?})", self.name)
    }
}
