//! A buffer while it is being written.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::{fmt, mem, ptr};

use super::block::{Block, Origin};
use super::readers::Readers;
use super::{Buffer, DevicePtr, audit, check_range};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::context::ExecContext;
use crate::device::Device;
use crate::error::Result;
use crate::resource::Resource;
use crate::stream::Stream;

/// Writable bytes on a device, with one owner. [`freeze`](Self::freeze) it to share it.
///
/// ```
/// use cuarrow_memory::{Buffer, BufferMut, Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let mut buffer = BufferMut::zeroed(4, &ctx, ctx.temp())?;
/// buffer.copy_from(1, &Buffer::from_host(&[7, 8], &ctx, ctx.temp())?, &ctx)?;
/// assert_eq!(buffer.freeze().to_host(&ctx)?, [0, 7, 8, 0]);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
// It is kept small, since moving it costs as much as allocating its memory.
pub struct BufferMut {
    allocation: ManuallyDrop<Allocation>,
    pub(super) resource: Resource,
    /// The stream that allocated or last wrote the memory. The memory is deallocated on it.
    pub(super) home: Stream,
    /// The other streams that have read the memory since the last write. Most writable buffers have none.
    readers: OnceLock<Box<Readers>>,
    /// How many audits had begun when the memory was allocated.
    era: u64,
}

impl BufferMut {
    /// `len` zero bytes on `out`.
    pub fn zeroed(len: usize, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        // SAFETY: every byte is written on the next line.
        let mut buffer = unsafe { Self::uninit(len, ctx, out) }?;
        buffer.fill(0, ctx)?;
        Ok(buffer)
    }

    /// `len` bytes on `out`, holding whatever was there before.
    ///
    /// # Safety
    ///
    /// Every byte is written before it is read, downloaded or sent. That may be through
    /// [`as_host_slice_mut`](Self::as_host_slice_mut), if the slice is only written.
    #[inline(always)]
    pub unsafe fn uninit(len: usize, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Self::allocate(len, ctx.stream(), out)
    }

    /// As [`Self::uninit`]. The caller must make sure that every byte is written before it is read.
    #[inline(always)]
    pub(super) fn allocate(len: usize, stream: &Stream, resource: &Resource) -> Result<Self> {
        let layout = Layout::from_size_align(len, ALIGNMENT).map_err(|_| resource.too_large_error(len))?;
        let allocation = resource.allocate(layout, stream)?;
        if len > 0 {
            audit::notify(&allocation, resource);
        }
        let (resource, home, allocation) =
            (resource.clone_for(stream), stream.clone(), ManuallyDrop::new(allocation));
        Ok(Self { allocation, resource, home, readers: OnceLock::new(), era: audit::era() })
    }

    /// Moves the memory out of `block`. Returns `None`, and leaves the block unchanged, if the memory is not
    /// from a resource.
    pub(super) fn take_from(block: &mut Block) -> Option<Self> {
        match mem::replace(&mut block.origin, Origin::Nothing) {
            Origin::Resource { allocation, resource, home } => {
                let readers = Box::new(mem::take(&mut block.readers)).into();
                Some(Self {
                    allocation: ManuallyDrop::new(allocation),
                    resource,
                    home,
                    readers,
                    era: block.era,
                })
            }
            other => {
                block.origin = other;
                None
            }
        }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.allocation.size()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device whose streams can use the buffer.
    pub fn device(&self) -> &Device {
        self.resource.device()
    }

    /// The address, for reading. As [`Buffer::ptr`].
    pub fn ptr<'a>(&'a self, stream: &'a Stream) -> Result<DevicePtr<'a>> {
        self.device().check_same("buffer", stream.device(), "stream")?;
        if *stream != self.home && !self.is_empty() {
            self.readers.get_or_init(Box::default).begin(stream, || Some(self.home.record_lazily()))?;
        }
        Ok(DevicePtr::new(self.allocation.address()))
    }

    /// The address, for writes that are queued on `stream` while the result is held.
    ///
    /// The stream waits for the earlier writer and for all earlier readers.
    #[inline]
    pub fn ptr_mut<'a>(&'a mut self, stream: &'a Stream) -> Result<DevicePtr<'a>> {
        self.device().check_same("buffer", stream.device(), "stream")?;
        if *stream != self.home && !self.is_empty() {
            stream.wait(&self.home.record_lazily())?;
            self.home = stream.clone();
        }
        self.readers.get_mut().map_or(Ok(()), |readers| readers.join(stream))?;
        Ok(DevicePtr::new(self.allocation.address()))
    }

    /// Sets every byte.
    pub fn fill(&mut self, byte: u8, ctx: &ExecContext) -> Result<()> {
        let (len, stream) = (self.len(), ctx.stream());
        let to = self.ptr_mut(stream)?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the pointer orders the stream, and keeps the bytes for it.
        unsafe { stream.queue()?.fill(to.address(), byte, len) }
    }

    /// Copies all of `source` to `offset`, on the device.
    pub fn copy_from(&mut self, offset: usize, source: &Buffer, ctx: &ExecContext) -> Result<()> {
        check_range(offset, source.len(), self.len())?;
        let stream = ctx.stream();
        let (from, to) = (source.ptr(stream)?, self.ptr_mut(stream)?);
        if source.is_empty() {
            return Ok(());
        }
        // SAFETY: both ranges are in bounds and kept for the stream, and a writable buffer aliases no other.
        unsafe { stream.queue()?.copy(to.address() + offset, from.address(), source.len()) }
    }

    /// Makes the buffer immutable, so that it can be shared. Its readers will wait for the writes that have
    /// been queued.
    pub fn freeze(self) -> Buffer {
        if self.is_empty() {
            return Buffer::empty(self.device());
        }
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is never dropped or used again, so the block becomes the only owner of these three.
        let (allocation, resource, home) = unsafe {
            (ManuallyDrop::take(&mut this.allocation), ptr::read(&this.resource), ptr::read(&this.home))
        };
        let written = home.record_lazily();
        Buffer::new(this.block_of(allocation, resource, home), Some(written))
    }

    /// Builds a block from this buffer's allocation, and moves the buffer's readers into it.
    #[inline]
    fn block_of(&mut self, allocation: Allocation, resource: Resource, home: Stream) -> Block {
        let (device, address, len) = (resource.device().clone(), allocation.address(), allocation.size());
        let mut block = Block::new(&device, address, len, Origin::Resource { allocation, resource, home });
        block.era = self.era;
        self.readers.take().into_iter().for_each(|readers| block.readers = *readers);
        block
    }

    /// Frees the memory through a block, whose drop waits for the readers, or defers the free if a capture
    /// prevents that.
    #[cold]
    fn free_after_readers(&mut self, allocation: Allocation) {
        drop(self.block_of(allocation, self.resource.clone(), self.home.clone()));
    }
}

impl Drop for BufferMut {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let allocation = unsafe { ManuallyDrop::take(&mut self.allocation) };
        if self.readers.get_mut().is_some() {
            return self.free_after_readers(allocation);
        }
        // SAFETY: the allocation is this resource's, and with no readers the home stream is ordered after
        // every use.
        unsafe { self.resource.deallocate(allocation, &self.home) }
    }
}

impl fmt::Debug for BufferMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferMut({} bytes at {:#x} on {})", self.len(), self.allocation.address(), self.device())
    }
}
