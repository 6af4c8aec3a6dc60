//! Finding and starting the driver, and turning its status codes into errors.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use cuarrow_base::ForkGeneration;
use libloading::Library;

use super::sys::{self, CUdevice, CUresult};

use crate::error::{Error, ErrorKind, Result};

const MIN_DRIVER_VERSION: c_int = 12_000;

/// The process that started the driver, and the number of GPUs that it saw.
static STARTED: OnceLock<Result<(ForkGeneration, usize)>> = OnceLock::new();

pub(super) fn is_started() -> bool {
    matches!(STARTED.get(), Some(Ok((generation, _))) if generation.is_current())
}

/// Loads and initialises the driver, once, and returns the number of visible GPUs.
pub(super) fn start() -> Result<usize> {
    let (generation, gpu_count) =
        STARTED.get_or_init(|| Ok((ForkGeneration::current(), initialise()?))).clone()?;
    if !generation.is_current() {
        return Err(forked_error());
    }
    Ok(gpu_count)
}

fn forked_error() -> Error {
    let message = "CUDA was started before this process forked: start the child with exec, or in Python with the method \
                   \"spawn\" or \"forkserver\"";
    Error::new(ErrorKind::Forked, message)
}

fn initialise() -> Result<usize> {
    let unavailable = |message: String| Error::new(ErrorKind::DeviceUnavailable, message);
    // SAFETY: this is the driver's library, which any thread may load.
    let library = unsafe { Library::new("libcuda.so.1") }
        .map_err(|_| unavailable("no NVIDIA driver: libcuda.so.1 cannot be loaded".into()))?;
    // SAFETY: as above.
    unsafe { sys::load(library) }.map_err(|cause| {
        unavailable("the driver is too old, and CUDA 12.0 is needed".into()).with_source(cause)
    })?;
    let (mut version, mut gpu_count) = (0, 0);
    // SAFETY: every driver has this call, and it needs no initialisation.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })
        .map_err(|error| unavailable(error.to_string()))?;
    if version < MIN_DRIVER_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(unavailable(format!(
            "the driver is too old: it has CUDA {major}.{minor}, and 12.0 is needed"
        )));
    }
    // SAFETY: the flags must be zero, and are.
    match unsafe { sys::cuInit(0) } {
        // Another library started the driver in the parent.
        sys::CUDA_ERROR_NOT_INITIALIZED if has_forked_without_exec() => return Err(forked_error()),
        status => check("cuInit", status).map_err(|error| unavailable(error.to_string()))?,
    }
    // SAFETY: the driver is initialised, and the pointer is to a local.
    check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut gpu_count) })?;
    Ok(gpu_count as usize)
}

/// Whether this process is a fork that has not called `exec`. This asks Linux, since cuarrow may have been
/// loaded only after the fork.
fn has_forked_without_exec() -> bool {
    const PF_FORKNOEXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags =
        stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
}

pub(super) fn gpu(ordinal: usize) -> Result<CUdevice> {
    let gpu_count = start()?;
    if ordinal >= gpu_count {
        return Err(Error::new(
            ErrorKind::DeviceUnavailable,
            format!("no such GPU: the driver sees {gpu_count}"),
        ));
    }
    let mut gpu = 0;
    // SAFETY: the driver is initialised, and the pointer is to a local.
    check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut gpu, ordinal as c_int) })?;
    Ok(gpu)
}

pub(super) fn uuid(gpu: CUdevice) -> Result<[u8; 16]> {
    let mut uuid = [0; 16];
    // SAFETY: the pointer is to a local. This version of the call tells MIG instances apart.
    check("cuDeviceGetUuid", unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, gpu) })?;
    Ok(uuid)
}

pub(crate) fn visible_uuids() -> Result<Vec<[u8; 16]>> {
    (0..start()?).map(|ordinal| uuid(gpu(ordinal)?)).collect()
}

pub(super) fn check(call: &str, status: CUresult) -> Result<()> {
    if status == sys::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &str, status: CUresult) -> Error {
    let mut text = ptr::null();
    // SAFETY: the driver is loaded, since it gave the status. It sets `text` to null or to a static C string.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let advice = match status {
        sys::CUDA_ERROR_STUB_LIBRARY => ": take the toolkit's `stubs` folder off LD_LIBRARY_PATH",
        _ => "",
    };
    Error::new(
        kind_of(status),
        format!("{call} failed: {} (CUDA error {status}){advice}", text.to_string_lossy()),
    )
}

fn kind_of(code: u32) -> ErrorKind {
    match code {
        2 => ErrorKind::OutOfMemory,
        801 => ErrorKind::Unsupported,
        900..=908 => ErrorKind::Capturing,
        // The driver or the context has shut down, or the fault is one after which every call fails.
        4 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => ErrorKind::DeviceLost,
        _ => ErrorKind::Driver,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sticky_errors_lose_the_device() {
        use cudarc::driver::sys::CUresult::*;
        let kind = |status| kind_of(status as u32);
        for sticky in [
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_LAUNCH_FAILED,
            CUDA_ERROR_ASSERT,
            CUDA_ERROR_DEINITIALIZED,
        ] {
            assert_eq!(kind(sticky), ErrorKind::DeviceLost, "{sticky:?}");
        }
        assert_eq!(kind(CUDA_ERROR_OUT_OF_MEMORY), ErrorKind::OutOfMemory);
        assert_eq!(kind(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT), ErrorKind::Capturing);
        assert_eq!(kind(CUDA_ERROR_NOT_SUPPORTED), ErrorKind::Unsupported);
        assert_eq!(kind(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES), ErrorKind::Driver);
    }
}
