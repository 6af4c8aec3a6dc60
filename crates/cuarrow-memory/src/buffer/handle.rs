//! Buffers behind CUDA IPC handles.

use cuarrow_base::Count;

use super::Buffer;
use crate::backend::Context;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::resource::MemoryKind;

/// A `CUipcMemHandle`.
pub type RawHandle = [u8; 64];

fn context_of(device: &Device) -> Result<&'static Context> {
    device.check()?;
    let unsupported =
        || Error::new(ErrorKind::Unsupported, "the host device has no CUDA IPC handles: use a channel");
    device.backend().context().ok_or_else(unsupported)
}

/// Fails on a device that has no handles.
pub fn check_handles(device: &Device) -> Result<()> {
    context_of(device).map(drop)
}

/// The handle of a buffer that is a whole `cuMemAlloc` allocation. It exposes all of one, and can name no part.
pub fn export_handle(buffer: &Buffer) -> Result<RawHandle> {
    let (context, address) = (context_of(buffer.device())?, buffer.address());
    let unfit = || {
        Error::invalid(
            "`out` must be `Direct`, or an adaptor over it that keeps its addresses: memory from a pool, an arena or \
             the host cannot have a CUDA IPC handle",
        )
    };
    let is_whole =
        || context.allocation_at(address).is_ok_and(|whole| whole == (address..address + buffer.len()));
    if buffer.kind() != MemoryKind::Device || buffer.frozen.block.region().is_some() || !is_whole() {
        return context.check().and(Err(unfit()));
    }
    context.export_handle(address).map_err(|cause| match cause.kind() {
        ErrorKind::Driver | ErrorKind::Unsupported => unfit().with_source(cause),
        _ => cause,
    })
}

struct Opened {
    context: &'static Context,
    address: usize,
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: a buffer drops its owner only when its streams have finished.
        log_on_error(unsafe { self.context.close_handle(self.address) });
    }
}

/// The first `len` bytes of another process's allocation.
///
/// # Safety
///
/// A driver made the handle. Its memory has been written, and is neither changed nor freed until the result, and all
/// work on it, has gone.
pub unsafe fn open_handle(device: &Device, handle: &RawHandle, len: usize) -> Result<Buffer> {
    let context = context_of(device)?;
    // SAFETY: the caller's promise.
    let address = unsafe { context.open_handle(handle) }.map_err(|error| {
        error.context("cannot open the handle, whose exporter may have freed it or be on another card")
    })?;
    let opened = Opened { context, address };
    // The driver answers this for opened memory too, but does not promise to.
    let held = context.allocation_at(address).map_or(len, |whole| whole.end - address);
    if len > held {
        let message = format!("the handle claims {} bytes, and its memory has {}", Count(len), Count(held));
        return Err(Error::new(ErrorKind::InvalidData, message));
    }
    // SAFETY: the bytes are mapped for as long as their owner lasts, and the caller vouches for their contents.
    Ok(unsafe { Buffer::received(device, address, len, opened) })
}
