//! Devices and contexts.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use cuarrow::prelude::*;

use crate::arguments::{given, text, write};
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, attempt, free};

/// A CUDA card, or the host, which runs the same calls on ordinary memory.
pub struct CuarrowDevice(pub Device);

/// A stream, and a resource for temporaries.
#[derive(Clone)]
pub struct CuarrowContext(pub ExecContext, StreamMaker);

impl CuarrowContext {
    /// A caller that gave no stream may pass an array on to a library that ignores `sync_event`.
    pub(crate) fn wait_unless_on_callers_stream(&self) -> cuarrow::Result<()> {
        if self.1 == StreamMaker::Caller { Ok(()) } else { self.0.synchronize() }
    }
}

/// Who made a context's stream.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StreamMaker {
    Library,
    Caller,
}

/// Opens the device with this name: "cuda:N", "host", or "auto" for cuda:0 if that works and otherwise the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_device_open(
    name: *const c_char,
    result: Option<&mut MaybeUninit<Box<CuarrowDevice>>>,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    attempt(|| write(result, || Ok(CuarrowDevice(unsafe { text(name, "name") }?.parse()?).into())))
}

/// The CUDA ordinal, or -1 for the host.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_device_cuda_ordinal(device: Option<&CuarrowDevice>) -> i64 {
    device.and_then(|device| device.0.cuda_ordinal()).map_or(-1, |ordinal| ordinal as i64)
}

/// Frees a device's handle.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_device_free(device: Option<Box<CuarrowDevice>>) {
    free(device);
}

/// Makes a context with a new stream. `temp` may be null, for the device's default pool.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_new(
    device: Option<&CuarrowDevice>,
    temp: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowContext>>>,
) -> CuarrowStatus {
    attempt(|| {
        write(result, || context(Stream::new(&given(device, "device")?.0)?, StreamMaker::Library, temp))
    })
}

/// Makes a context on your `CUstream`, which is the legacy default stream if it is null. The stream must last
/// until `release` is called with `owner`, on any thread, once nothing that was made with the context is left: that may be
/// when another process lets go. `release` may be null, and is called after a failure too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_context_on_stream(
    device: Option<&CuarrowDevice>,
    stream: *mut c_void,
    owner: *mut c_void,
    release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
    temp: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowContext>>>,
) -> CuarrowStatus {
    attempt(|| {
        let owner = Owner(owner.expose_provenance(), release);
        // SAFETY: the caller keeps the stream until its owner is released.
        let stream = unsafe { Stream::from_raw(&given(device, "device")?.0, stream, owner) }?;
        write(result, || context(stream, StreamMaker::Caller, temp))
    })
}

struct Owner(usize, Option<unsafe extern "C" fn(*mut c_void)>);

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(release) = self.1 {
            // SAFETY: it is called once, with the argument that came with it.
            unsafe { release(ptr::with_exposed_provenance_mut(self.0)) }
        }
    }
}

fn context(
    stream: Stream,
    maker: StreamMaker,
    temp: Option<&CuarrowResource>,
) -> cuarrow::Result<Box<CuarrowContext>> {
    let builder = ExecContext::builder(stream.device()).stream(&stream);
    Ok(CuarrowContext(
        temp.iter().fold(builder, |builder, temp| builder.temp(temp.resource())).build()?,
        maker,
    )
    .into())
}

/// The context's `CUstream`, or null on the host device.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_stream(ctx: Option<&CuarrowContext>) -> *mut c_void {
    ctx.and_then(|ctx| ctx.0.stream().as_raw()).unwrap_or(ptr::null_mut())
}

/// Waits for the work that is on the context's stream.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_synchronize(ctx: Option<&CuarrowContext>) -> CuarrowStatus {
    attempt(|| given(ctx, "ctx")?.0.synchronize())
}

/// Frees a context's handle. Its work goes on.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_context_free(ctx: Option<Box<CuarrowContext>>) {
    free(ctx);
}
