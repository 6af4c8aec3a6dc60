//! Putting a resource under PyTorch's caching allocator.
//!
//! That allocator gets its segments from `cudaMalloc`, and returns them with `cudaFree`. This module redirects those two
//! calls, in PyTorch's allocator library alone. So graphs, statistics, `record_stream` and errors all remain PyTorch's own.
//! `docs/architecture.md` says why neither of PyTorch's hooks for allocators will do.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::OnceLock;

use cuarrow::memory::foreign::Loan;
use cuarrow::{Error, Result, memory as core};
use cuarrow_base::{Mutex, PerProcess};
use libloading::Library;
use plthook::ObjectFile;
use pyo3::prelude::*;

use crate::error::{Raises, invalid, unsupported};
use crate::resources::{Resource, without_python};
use crate::waiting::detached;

const ALLOCATOR_LIBRARY: &str = "libc10_cuda.so";
/// `cudaSuccess`.
const SUCCESS: c_int = 0;
/// `cudaErrorMemoryAllocation`, after which PyTorch empties its cache, tries again, and raises `OutOfMemoryError`.
const OUT_OF_MEMORY: c_int = 2;

/// The functions of the CUDA runtime that PyTorch was linked with.
struct Runtime {
    malloc: unsafe extern "C" fn(*mut *mut c_void, usize) -> c_int,
    free: unsafe extern "C" fn(*mut c_void) -> c_int,
    get_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    _library: Library,
}

/// A GPU's resource, and a stream that does nothing but allocate from it.
#[derive(Clone)]
struct Source {
    resource: core::Resource,
    stream: core::Stream,
}

struct Segment {
    _memory: Loan,
    /// One byte from the real `cudaMalloc`. PyTorch frees segments that kernels may still be using, and relies on `cudaFree`
    /// to wait for those kernels. Freeing this byte waits in the same way. Synchronising the device would also wait, but
    /// would end any graph capture.
    token: usize,
}

#[derive(Default)]
struct State {
    /// By ordinal.
    sources: HashMap<usize, Source>,
    /// By address.
    segments: HashMap<usize, Segment>,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();
static STATE: PerProcess<Mutex<State>> = PerProcess::new();

thread_local! {
    /// Why the resource refused this thread's last request. A status code cannot carry the message.
    static REFUSAL: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Makes PyTorch, which has been imported, take its segments from `resource` on that resource's GPU.
#[pyfunction]
pub fn supply_torch(py: Python<'_>, resource: &Resource) -> Raises<()> {
    let (resource, device) = (resource.0.clone(), resource.0.device());
    let ordinal = device.cuda_ordinal().ok_or_else(|| invalid("the resource is not on a CUDA device"))?;
    let stream = detached(py, || core::Stream::new(device))?;
    redirect()
        .map_err(|cause| unsupported(format!("cannot reach this PyTorch's CUDA allocator: {cause}")))?;
    let _replaced = STATE.get().lock().sources.insert(ordinal, Source { resource, stream });
    Ok(())
}

/// Why the resource refused this thread's last request, if it did.
#[pyfunction]
pub fn take_torch_refusal() -> Option<String> {
    REFUSAL.take().map(|error| error.to_string())
}

/// Doing this again changes nothing.
fn redirect() -> Result<(), Box<dyn std::error::Error>> {
    let allocator = ObjectFile::open_file(ALLOCATOR_LIBRARY)?;
    // SAFETY: the library is already loaded, so no initialiser runs. These are the signatures of the runtime's functions,
    // which are found among the library's dependencies, and the library is kept beside them.
    let runtime = unsafe {
        let library = Library::new(ALLOCATOR_LIBRARY)?;
        Runtime {
            malloc: *library.get("cudaMalloc")?,
            free: *library.get("cudaFree")?,
            get_device: *library.get("cudaGetDevice")?,
            _library: library,
        }
    };
    RUNTIME.get_or_init(|| runtime);
    // `cudaFree` goes first, so that the real one is never given a segment of ours.
    for (name, ours) in [("cudaFree", free as *const c_void), ("cudaMalloc", malloc as *const c_void)] {
        // SAFETY: our function has the signature and the behaviour of the one that it replaces, and Python never unloads it.
        unsafe { allocator.replace(name, ours) }?.discard();
    }
    Ok(())
}

/// # Safety
///
/// As `cudaMalloc`: `result` can be written.
unsafe extern "C" fn malloc(result: *mut *mut c_void, size: usize) -> c_int {
    let (runtime, mut ordinal) = (RUNTIME.wait(), -1);
    // SAFETY: the pointer is to a local. After a failure no GPU is named, and the real `cudaMalloc` reports the cause.
    unsafe { (runtime.get_device)(&mut ordinal) };
    let source = usize::try_from(ordinal).ok().and_then(|gpu| STATE.get().lock().sources.get(&gpu).cloned());
    let Some(source) = source.filter(|_| size > 0) else {
        // SAFETY: the caller's promise.
        return unsafe { (runtime.malloc)(result, size) };
    };
    let mut token = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    match unsafe { (runtime.malloc)(&mut token, 1) } {
        SUCCESS => {}
        failure => return failure,
    }
    let memory = panic::catch_unwind(AssertUnwindSafe(|| source.take_segment(size)));
    match memory.unwrap_or_else(|_| Err(invalid("cuarrow panicked"))) {
        Ok(memory) => {
            let (address, token) = (memory.address(), token.expose_provenance());
            STATE.get().lock().segments.insert(address, Segment { _memory: memory, token });
            // SAFETY: the caller's promise.
            unsafe { result.write(ptr::with_exposed_provenance_mut(address)) };
            _ = REFUSAL.try_with(Cell::take);
            SUCCESS
        }
        Err(error) => {
            _ = REFUSAL.try_with(|refusal| refusal.set(Some(error)));
            // SAFETY: the token is from the real `cudaMalloc`, and is not used again.
            unsafe { (runtime.free)(token) };
            OUT_OF_MEMORY
        }
    }
}

/// # Safety
///
/// As `cudaFree`: `memory` is null or from `cudaMalloc`, and no work that uses it is queued afterwards.
unsafe extern "C" fn free(memory: *mut c_void) -> c_int {
    let segment = STATE.get().lock().segments.remove(&memory.addr());
    let real = segment.as_ref().map_or(memory, |segment| ptr::with_exposed_provenance_mut(segment.token));
    // SAFETY: it is a segment's token, or else the caller's pointer, which did not come from a resource.
    let status = unsafe { (RUNTIME.wait().free)(real) };
    if status == SUCCESS {
        _ = panic::catch_unwind(AssertUnwindSafe(|| drop(segment)));
    } else {
        // Nothing has waited for the kernels, so the memory must never be reused.
        std::mem::forget(segment);
    }
    status
}

impl Source {
    /// Memory that any stream may use at once, as that of `cudaMalloc` is.
    fn take_segment(&self, size: usize) -> Result<Loan> {
        let memory = without_python(|| Loan::allocate(size, &self.stream, &self.resource))?;
        self.stream.synchronize().map(|()| memory)
    }
}
