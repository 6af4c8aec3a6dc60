//! Reading and writing pinned, managed and host memory from the CPU. Stream order does not apply to the CPU,
//! so these calls wait for pending work.

use std::{ptr, slice};

use super::{Buffer, BufferMut};
use crate::context::ExecContext;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::resource::{MemoryKind, Resource};
use crate::stream::Stream;

/// Fails unless the CPU may hold a reference to this resource's memory.
fn check_host_access(resource: Option<&Resource>) -> Result<()> {
    let why = match resource.map(|resource| (resource.kind(), resource.device())) {
        // A Rust reference requires that the bytes do not change, and their owner, perhaps another process,
        // could change them.
        None => "it belongs to another library or process",
        Some((MemoryKind::Device, _)) => "it is on the GPU",
        Some((MemoryKind::Managed, device)) if !device.backend().pages_on_demand()? => {
            "this GPU cannot share it while it runs"
        }
        Some((MemoryKind::Managed | MemoryKind::Pinned | MemoryKind::Host, _)) => return Ok(()),
    };
    Err(Error::new(
        ErrorKind::Unsupported,
        format!("the CPU cannot borrow this buffer, as {why}: use to_host"),
    ))
}

impl Buffer {
    /// Waits for the buffer's write to finish, and borrows the bytes without a copy.
    ///
    /// Fails unless they are pinned, managed or host memory from a resource.
    pub fn as_host_slice(&self) -> Result<&[u8]> {
        // An empty foreign buffer may have any address, null included.
        if self.is_empty() {
            return Ok(&[]);
        }
        self.device().check()?;
        check_host_access(self.resource())?;
        self.frozen.written.as_ref().map_or(Ok(()), |written| written.synchronize())?;
        // SAFETY: the CPU can read this memory, its last write has finished, and a frozen buffer gets no
        // more.
        Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address()), self.len) })
    }

    /// Starts moving managed memory to `device`, which may be the host, in order on the context's stream.
    /// For other memory, and on GPUs that do not page on demand, this does nothing.
    pub fn prefetch(&self, device: &Device, ctx: &ExecContext) -> Result<()> {
        let pointer = self.ptr(ctx.stream())?;
        if self.kind() != MemoryKind::Managed || self.is_empty() {
            return Ok(());
        }
        // SAFETY: the memory is managed, and the pointer keeps it for the stream.
        unsafe { ctx.stream().prefetch(pointer.address(), self.len, device) }
    }
}

impl BufferMut {
    /// Waits for every stream that has used the memory, its earlier owner's included, and borrows the bytes.
    ///
    /// Fails unless they are pinned, managed or host memory.
    pub fn as_host_slice_mut(&mut self) -> Result<&mut [u8]> {
        self.device().check()?;
        if self.is_empty() {
            return Ok(&mut []);
        }
        check_host_access(Some(&self.resource))?;
        let home = Stream::clone(&self.home);
        let address = self.ptr_mut(&home)?.address();
        home.synchronize()?;
        // SAFETY: the CPU can write this memory, no work on it is pending, and the borrow keeps any from
        // being queued. If the buffer is uninitialised, the caller of `uninit` promised to write it before
        // reading it.
        Ok(unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), self.len()) })
    }
}
