//! Who shares a buffer's memory, and taking it back for writing.

use std::ops::Range;

use triomphe::Arc;

use super::{Buffer, BufferMut};

impl Buffer {
    /// The addresses of all the memory that this buffer keeps alive. A slice has the same as its buffer.
    pub fn allocation(&self) -> Range<usize> {
        self.frozen.block.address..self.frozen.block.address + self.frozen.block.len
    }

    /// How many clones, slices and leases hold the memory, this buffer included. Another thread may change that at any time.
    pub fn strong_count(&self) -> usize {
        Arc::count(&self.frozen)
    }

    /// Makes the memory writable again. The next writer waits for every stream that has read it.
    ///
    /// The buffer comes back as the error unless it is all of an allocation from a resource, and nothing else holds that.
    ///
    /// ```
    /// use cuarrow_memory::{Buffer, Device, ExecContext};
    ///
    /// let ctx = ExecContext::new(&Device::detect())?;
    /// let buffer = Buffer::from_host(&[1, 2], &ctx, ctx.temp())?;
    /// assert!(buffer.clone().into_mut().is_err());
    /// let mut writable = buffer.into_mut().expect("the only holder");
    /// writable.fill(7, &ctx)?;
    /// assert_eq!(writable.freeze().to_host(&ctx)?, [7, 7]);
    /// # Ok::<(), cuarrow_memory::Error>(())
    /// ```
    pub fn into_mut(mut self) -> Result<BufferMut, Self> {
        let Some(frozen) = Arc::get_mut(&mut self.frozen) else { return Err(self) };
        // A writable buffer neither clears itself nor keeps another library's streams.
        let needs_work_on_drop =
            *frozen.needs_clearing.get_mut() || !frozen.borrowed_streams.get_mut().is_empty();
        if needs_work_on_drop || frozen.block.len != self.len {
            return Err(self);
        }
        BufferMut::take_from(&mut frozen.block).ok_or(self)
    }
}
