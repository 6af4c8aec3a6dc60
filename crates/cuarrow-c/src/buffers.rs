//! Plain memory on a resource, which the caller writes by address.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use cuarrow::Result;
use cuarrow::prelude::*;

use crate::arguments::{required, write_result};
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// Bytes on a device that you read and write by address, such as a kernel's scratch memory.
pub struct CuarrowBuffer {
    memory: BufferMut,
    address: usize,
}

impl CuarrowBuffer {
    /// `size` copies of `byte`.
    pub(crate) fn filled(size: usize, byte: u8, ctx: &CuarrowContext, resource: &Resource) -> Result<Self> {
        // SAFETY: the next line writes every byte.
        let mut memory = unsafe { BufferMut::uninit(size, &ctx.inner, resource) }?;
        memory.fill(byte, &ctx.inner)?;
        // The memory is later frozen or freed on this stream, and so after whatever the caller queues there.
        let address = memory.ptr_mut(ctx.inner.stream())?.address();
        ctx.wait_if_on_host().map(|()| Self { memory, address })
    }

    pub(crate) fn address(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn freeze(self) -> Buffer {
        self.memory.freeze()
    }
}

/// Allocates `size` bytes of zeros from `resource`, aligned to 256 bytes. For an operation's scratch memory, pass
/// `cuarrow_context_temp(ctx)`. You own the result: free it with `cuarrow_buffer_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_buffer_new(
    size: usize,
    ctx: Option<&CuarrowContext>,
    resource: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowBuffer>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (ctx, resource) = (required(ctx, "ctx")?, required(resource, "resource")?);
        write_result(result, || CuarrowBuffer::filled(size, 0, ctx, resource).map(Box::new))
    })
}

/// Returns the address of the bytes, which is valid until the buffer is freed. On a GPU, use it on the stream of the context
/// that made the buffer. On the host device, use it from the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_buffer_address(buffer: Option<&CuarrowBuffer>) -> *mut c_void {
    buffer.map_or(ptr::null_mut(), CuarrowBuffer::address)
}

/// Gives the memory back to its resource. You need not wait first: the memory is reused only after the work that is already
/// on the context's stream.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_buffer_free(buffer: Option<Box<CuarrowBuffer>>) {
    free(buffer);
}
