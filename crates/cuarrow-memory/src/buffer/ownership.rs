//! Finding out what else holds a buffer's memory, and making the memory writable again.

use std::ops::Range;

use cuarrow_base::RecycledArc;

use super::{Buffer, BufferMut};

impl Buffer {
    /// The addresses of all the memory that this buffer keeps alive. A slice returns the same range as the
    /// buffer that it was cut from.
    ///
    /// Two buffers with the same range share one allocation, so a cache can use the range to count that
    /// allocation once. The length is the size that was asked for, without a pool's rounding. To use the
    /// memory, ask for [`ptr`](Self::ptr).
    pub fn allocation(&self) -> Range<usize> {
        self.frozen.block.address..self.frozen.block.address + self.frozen.block.len
    }

    /// How many clones, slices and leases share this buffer's [`allocation`](Self::allocation), this buffer
    /// included.
    ///
    /// A cache can compare the count with the number of clones that it holds, to learn whether dropping them
    /// would free the memory. Another thread may change the count at any time, unless the caller holds every
    /// clone. The count includes neither pending work on streams, nor buffers that separate calls of
    /// [`from_foreign`](Self::from_foreign) made over the same memory.
    pub fn strong_count(&self) -> usize {
        RecycledArc::count(&self.frozen)
    }

    /// Makes the memory writable again. The next writer waits for every stream that has read it.
    ///
    /// This succeeds only if the buffer is a whole allocation from a resource, and nothing else holds it.
    /// Otherwise the buffer is returned as the error.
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
        let Some(frozen) = RecycledArc::get_mut(&mut self.frozen) else { return Err(self) };
        // A `BufferMut` can neither clear its memory on drop nor keep other libraries' streams.
        let needs_work_on_drop =
            *frozen.needs_clearing.get_mut() || !frozen.borrowed_streams.get_mut().is_empty();
        if needs_work_on_drop || frozen.block.len != self.len {
            return Err(self);
        }
        BufferMut::take_from(&mut frozen.block).ok_or(self)
    }
}
