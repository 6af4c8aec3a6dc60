//! Exports and opens buffers through CUDA IPC handles.

use cuarrow_base::Count;

use super::Buffer;
use crate::backend::Context;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::resource::MemoryKind;

/// The bytes of a `CUipcMemHandle`.
pub type RawHandle = [u8; 64];

fn context_of(device: &Device) -> Result<&'static Context> {
    device.check()?;
    let unsupported =
        || Error::new(ErrorKind::Unsupported, "the host device has no CUDA IPC handles: use a channel");
    device.backend().context().ok_or_else(unsupported)
}

/// Fails if the device does not support CUDA IPC handles. The host device does not.
pub fn check_handles(device: &Device) -> Result<()> {
    context_of(device).map(drop)
}

/// Returns a CUDA IPC handle for `buffer`. The handle does not keep the buffer alive.
///
/// Fails unless the buffer is the whole of one `cuMemAlloc` allocation, because a handle always exposes a whole
/// allocation.
pub fn export_handle(buffer: &Buffer) -> Result<RawHandle> {
    let context = context_of(buffer.device())?;
    let address = buffer.address();
    let not_exportable = || {
        Error::invalid(
            "`out` must be `Direct`, or an adaptor over it that keeps its addresses: memory from a pool, an arena or \
             the host cannot have a CUDA IPC handle",
        )
    };
    let is_whole =
        || context.allocation_at(address).is_ok_and(|whole| whole == (address..address + buffer.len()));
    if buffer.kind() != MemoryKind::Device || buffer.frozen.block.region().is_some() || !is_whole() {
        return context.check().and(Err(not_exportable()));
    }
    context.export_handle(address).map_err(|cause| match cause.kind() {
        ErrorKind::Driver | ErrorKind::Unsupported => not_exportable().with_source(cause),
        _ => cause,
    })
}

/// An open handle, which is closed on drop.
struct OpenHandle {
    context: &'static Context,
    address: usize,
}

impl Drop for OpenHandle {
    fn drop(&mut self) {
        // SAFETY: a buffer drops its owner only when its streams have finished.
        log_on_error(unsafe { self.context.close_handle(self.address) });
    }
}

/// Maps the first `len` bytes of another process's allocation. They are unmapped when the buffer has been dropped and
/// its streams have finished.
///
/// Fails if the driver cannot open the handle on `device`, or if the allocation is shorter than `len`.
///
/// # Safety
///
/// The handle must have come from the driver. Its memory must have been written, and must not be changed or freed until
/// the result has been dropped and all work on it has finished.
pub unsafe fn open_handle(device: &Device, handle: &RawHandle, len: usize) -> Result<Buffer> {
    let context = context_of(device)?;
    // SAFETY: the caller guarantees that the handle is valid.
    let address = unsafe { context.open_handle(handle) }.map_err(|error| {
        error.context("cannot open the handle, whose exporter may have freed it or be on another GPU")
    })?;
    let opened = OpenHandle { context, address };
    // The driver reports the range of opened memory too, but does not document that, so a failure is ignored.
    let available = context.allocation_at(address).map_or(len, |whole| whole.end - address);
    if len > available {
        let message =
            format!("the handle claims {} bytes, and its memory has {}", Count(len), Count(available));
        return Err(Error::new(ErrorKind::InvalidData, message));
    }
    // SAFETY: the bytes stay mapped for as long as `opened` lives, and the caller guarantees that they do not change.
    Ok(unsafe { Buffer::received(device, address, len, opened) })
}
