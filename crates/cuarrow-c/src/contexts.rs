//! Devices and contexts.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use cuarrow::Result;
use cuarrow::prelude::*;

use crate::arguments::{required, text, write_result};
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A CUDA GPU, or the host device, which runs the same calls on ordinary memory.
pub struct CuarrowDevice(pub Device);

/// A stream to queue work on, and a resource for temporaries.
#[derive(Clone)]
pub struct CuarrowContext {
    pub(crate) inner: ExecContext,
    /// The handle that `cuarrow_context_temp` lends.
    temp: CuarrowResource,
    is_on_callers_stream: bool,
}

impl CuarrowContext {
    /// Wraps a context whose stream this library made.
    pub(crate) fn on_own_stream(inner: &ExecContext) -> Self {
        let temp = CuarrowResource::Other(inner.temp().clone());
        Self { inner: inner.clone(), temp, is_on_callers_stream: false }
    }

    fn new(stream: &Stream, temp: Option<&CuarrowResource>) -> Result<Self> {
        let builder = ExecContext::builder(stream.device()).stream(stream);
        Ok(match temp {
            Some(temp) => Self { temp: temp.clone(), ..Self::on_own_stream(&builder.temp(temp).build()?) },
            None => Self::on_own_stream(&builder.build()?),
        })
    }

    /// A caller that gave no stream may pass an array on to a library that ignores `sync_event`.
    pub(crate) fn wait_unless_on_callers_stream(&self) -> Result<()> {
        if self.is_on_callers_stream { Ok(()) } else { self.inner.synchronize() }
    }

    /// C cannot queue work on a stream of the host device, so new memory there must be ready for the CPU at once.
    pub(crate) fn wait_if_on_host(&self) -> Result<()> {
        if self.inner.device().cuda_ordinal().is_some() { Ok(()) } else { self.inner.synchronize() }
    }
}

/// Opens the device with this name: "cuda:N", "host", or "auto" for cuda:0 if that works and otherwise the host device. You own
/// the result: free it with `cuarrow_device_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_device_open(
    name: *const c_char,
    result: Option<&mut MaybeUninit<Box<CuarrowDevice>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes a string.
        let name = unsafe { text(name, "name") }?;
        write_result(result, || Ok(Box::new(CuarrowDevice(name.parse()?))))
    })
}

/// Returns the device's CUDA ordinal, or -1 for the host device.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_device_cuda_ordinal(device: Option<&CuarrowDevice>) -> i64 {
    device.and_then(|device| device.0.cuda_ordinal()).map_or(-1, |ordinal| ordinal as i64)
}

/// Frees a device's handle. Its contexts, resources and arrays stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_device_free(device: Option<Box<CuarrowDevice>>) {
    free(device);
}

/// Makes a context with a new stream. Temporaries come from `temp`, or from the device's default pool if `temp` is null. You own
/// the result: free it with `cuarrow_context_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_new(
    device: Option<&CuarrowDevice>,
    temp: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowContext>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let device = &required(device, "device")?.0;
        write_result(result, || CuarrowContext::new(&Stream::new(device)?, temp).map(Box::new))
    })
}

/// Makes a context on your `CUstream`, which is the legacy default stream if it is null. `temp` and the result are as for
/// `cuarrow_context_new`.
///
/// You still own the stream, and must keep it until `release` is called with `owner`. That happens on any thread, once nothing
/// that was made with the context is left, which may be when another process releases a batch. `release` may be null. It is
/// called after a failure too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_context_on_stream(
    device: Option<&CuarrowDevice>,
    stream: *mut c_void,
    owner: *mut c_void,
    release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
    temp: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowContext>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let owner = StreamOwner { address: owner.expose_provenance(), release };
        // SAFETY: the caller keeps the stream until its owner is released.
        let stream = unsafe { Stream::from_raw(&required(device, "device")?.0, stream, owner) }?;
        write_result(result, || {
            Ok(Box::new(CuarrowContext { is_on_callers_stream: true, ..CuarrowContext::new(&stream, temp)? }))
        })
    })
}

/// Tells the caller when the library has finished with its stream.
struct StreamOwner {
    address: usize,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl Drop for StreamOwner {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: it is called once, with the argument that came with it.
            unsafe { release(ptr::with_exposed_provenance_mut(self.address)) }
        }
    }
}

/// Returns the context's `CUstream`, on which to launch your own kernels, or null on the host device. Do not destroy it.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_stream(ctx: Option<&CuarrowContext>) -> *mut c_void {
    ctx.and_then(|ctx| ctx.inner.stream().as_raw()).unwrap_or(ptr::null_mut())
}

/// Returns the resource for temporaries. An operation passes it as the `out` of every step but those that make its result.
/// The context owns this handle: do not free it, or use it after the context is freed.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_temp(ctx: Option<&CuarrowContext>) -> Option<&CuarrowResource> {
    ctx.map(|ctx| &ctx.temp)
}

/// Waits for the work that is on the context's stream.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_synchronize(ctx: Option<&CuarrowContext>) -> CuarrowStatus {
    catch_errors(|| required(ctx, "ctx")?.inner.synchronize())
}

/// Frees a context's handle. The work on its stream goes on, and the arrays that it made stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_free(ctx: Option<Box<CuarrowContext>>) {
    free(ctx);
}
