//! Device memory that frees itself, and orders the streams that use it.

mod audit;
mod block;
mod download;
mod handle;
mod host_access;
mod lease;
mod loan;
mod mutable;
mod ownership;
mod readers;
mod runs;
mod staging;
mod upload;

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::LocalKey;
use std::{fmt, mem};

use cuarrow_base::{Mutex, Recycled, RecycledArc, Spares};

pub use audit::Audit;
pub use download::{HostBytes, download};
pub use handle::{RawHandle, check_handles, export_handle, open_handle};
pub use lease::Lease;
pub use loan::{Loan, hold_for_stream};
pub use mutable::BufferMut;
pub use runs::copy_in_runs;
pub use upload::{Generated, Part, upload, upload_into, upload_joined, upload_parts};

use self::block::{Block, Origin};
use crate::context::ExecContext;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::resource::{MemoryKind, Resource};
use crate::share::Mirrored;
use crate::stream::{Event, Stream};

/// Immutable bytes on a device. Cloning and slicing copy nothing.
///
/// A buffer holds its resource, so the resource cannot go first. When the last clone is dropped the memory
/// goes back to it, to be reused only after every stream that asked for [`ptr`](Self::ptr) has finished.
///
/// ```
/// use cuarrow_memory::{Buffer, Device, ExecContext};
///
/// let device = Device::detect();
/// let (writer, reader) = (ExecContext::new(&device)?, ExecContext::new(&device)?);
/// let buffer = Buffer::from_host(b"one two", &writer, writer.temp())?;
/// // The reader's stream waits for the upload by itself.
/// assert_eq!(buffer.slice(4, 3)?.to_host(&reader)?, b"two");
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer {
    frozen: RecycledArc<Frozen>,
    offset: usize,
    len: usize,
}

struct Frozen {
    /// Completes when the contents are final. `None` if they already were.
    written: Option<Event>,
    block: Block,
    /// The handles of other libraries' streams that read the buffer. A stream's later work is tracked only
    /// while a handle exists, so this field comes after `block`, and is dropped after it.
    borrowed_streams: Mutex<Vec<Stream>>,
    /// Whether to fill the memory with zeros before it goes back to its resource.
    needs_clearing: AtomicBool,
}

thread_local!(static SPARE_FROZEN: Spares<Frozen> = const { Spares::empty() });

impl Recycled for Frozen {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_FROZEN;
}

impl Drop for Frozen {
    #[inline]
    fn drop(&mut self) {
        if *self.needs_clearing.get_mut() {
            let empty = Block::empty(&self.block.device);
            mem::replace(&mut self.block, empty).free_cleared();
        }
    }
}

impl Buffer {
    #[inline]
    fn new(block: Block, written: Option<Event>) -> Self {
        Self::new_with(|| block, written)
    }

    /// Taking a closure lets the compiler build the block in its final place.
    #[inline(always)]
    fn new_with(block: impl FnOnce() -> Block, written: Option<Event>) -> Self {
        let frozen = RecycledArc::new_with(|| Frozen {
            written,
            block: block(),
            borrowed_streams: Mutex::default(),
            needs_clearing: false.into(),
        });
        Self { offset: 0, len: frozen.block.len, frozen }
    }

    /// A buffer of no bytes, on no resource.
    pub fn empty(device: &Device) -> Self {
        Self::new(Block::empty(device), None)
    }

    /// Uploads bytes, after waiting for the work already on the stream. The copy may still be running on
    /// return, but no longer reads `bytes`.
    pub fn from_host(bytes: &[u8], ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Ok(upload(&[bytes], ctx, out)?.swap_remove(0))
    }

    /// Uses another library's memory. `owner` is dropped, perhaps on a background thread, when the last
    /// clone has gone and the streams that used it have finished.
    ///
    /// # Safety
    ///
    /// `len` bytes at `address` are memory of this kind that `device` can read. They are initialised once
    /// `written` completes (or already, with `None`), and stay valid and unchanged until `owner` is dropped.
    pub unsafe fn from_foreign(
        device: &Device,
        kind: MemoryKind,
        address: usize,
        len: usize,
        written: Option<Event>,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let owner = Box::new(owner);
        if let Some(base) = loan::find(device, address, len) {
            let (start, whole) = (base.address(), base.len);
            let block = Block::new(device, start, whole, Origin::Lent { base, owner });
            return Self { offset: address - start, len, ..Self::new(block, written) };
        }
        let origin = Origin::Foreign { kind: kind.on(device), owner, is_received: false };
        Self::new(Block::new(device, address, len, origin), written)
    }

    /// Another process's memory, in a mirror.
    ///
    /// # Safety
    ///
    /// As [`from_foreign`](Self::from_foreign), for bytes that have been written.
    #[inline(always)]
    pub(crate) unsafe fn borrowed(
        device: &Device,
        address: usize,
        len: usize,
        hold: impl FnOnce() -> Mirrored,
    ) -> Self {
        Self::new_with(|| Block::new(device, address, len, Origin::Mirrored(hold())), None)
    }

    /// Another process's memory, behind a CUDA IPC handle.
    ///
    /// # Safety
    ///
    /// As [`from_foreign`](Self::from_foreign), for bytes that have been written.
    pub(crate) unsafe fn received(
        device: &Device,
        address: usize,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let origin = Origin::Foreign {
            kind: MemoryKind::Device.on(device),
            owner: Box::new(owner),
            is_received: true,
        };
        Self::new(Block::new(device, address, len, origin), None)
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device whose streams can read the buffer.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.frozen.block.device
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.frozen.block.kind()
    }

    /// The resource that the memory came from. Empty, foreign and received buffers have none.
    pub fn resource(&self) -> Option<&Resource> {
        self.frozen.block.resource()
    }

    /// The address, for comparing and checking alignment. To use the memory, ask for [`ptr`](Self::ptr).
    #[inline]
    pub fn address(&self) -> usize {
        self.frozen.block.address + self.offset
    }

    /// `len` bytes from `offset`, which keep the whole buffer's memory alive.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        check_range(offset, len, self.len)?;
        Ok(Self { frozen: self.frozen.clone(), offset: self.offset + offset, len })
    }

    /// The address, for work that is queued on `stream` while the result is held.
    ///
    /// The stream waits for the buffer's writer, and the memory is not reused until it has finished. On the
    /// stream that wrote the buffer this makes no driver call.
    #[inline]
    pub fn ptr<'a>(&'a self, stream: &'a Stream) -> Result<DevicePtr<'a>> {
        self.frozen.block.read_on(stream, || self.frozen.written.clone())?;
        Ok(DevicePtr::new(self.address()))
    }

    /// Copies the bytes to `out`, on the device. From pinned memory to pinned, the driver makes the CPU wait.
    pub fn copy(&self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        // SAFETY: the copy writes every byte.
        let mut copy = unsafe { BufferMut::uninit(self.len, ctx, out) }?;
        copy.copy_from(0, self, ctx)?;
        Ok(copy.freeze())
    }

    /// Downloads the bytes, and waits for them.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<Vec<u8>> {
        let mut bytes = download::try_with_capacity(self.len)?;
        download::through_staging(&mut [(self, &mut bytes.spare_capacity_mut()[..self.len])], ctx)?;
        // SAFETY: the download has written that many.
        unsafe { bytes.set_len(self.len) };
        Ok(bytes)
    }

    /// Whether the buffer lies in another process's memory, where a write may fault.
    pub fn is_received(&self) -> bool {
        matches!(self.frozen.block.origin, Origin::Foreign { is_received: true, .. } | Origin::Mirrored(_))
    }

    /// Blocks this thread until the work that writes the buffer has finished. Fails if that wait does, as on
    /// a lost device.
    pub fn wait_for_write(&self) -> Result<()> {
        self.frozen.written.as_ref().map_or(Ok(()), Event::synchronize)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x} on {})", self.len, self.address(), self.device())
    }
}

/// Marks a buffer so that its whole allocation is filled with zeros when it is freed. Returns the stream that
/// will do the fill. If the memory is from no resource, this does nothing and returns `None`.
pub fn clear_when_freed(buffer: &Buffer) -> Option<&Stream> {
    match &buffer.frozen.block.origin {
        Origin::Lent { base, .. } => clear_when_freed(base),
        Origin::Resource { home, .. } => {
            buffer.frozen.needs_clearing.store(true, Ordering::Relaxed);
            Some(home)
        }
        Origin::Foreign { .. } | Origin::Mirrored(_) | Origin::Nothing => None,
    }
}

fn check_range(offset: usize, len: usize, whole: usize) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= whole) {
        return Ok(());
    }
    Err(Error::invalid(format!("{len} bytes at offset {offset} do not fit in a buffer of {whole}")))
}

/// A buffer's address, ordered for one stream. Queue the work that uses it before dropping this.
///
/// ```compile_fail,E0505
/// # use cuarrow_memory::{Buffer, Result, Stream};
/// # fn launch(address: usize) {}
/// fn too_late(buffer: Buffer, stream: &Stream) -> Result<()> {
///     let pointer = buffer.ptr(stream)?;
///     let address = pointer.address();
///     drop(buffer); // still borrowed
///     launch(address);
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct DevicePtr<'a> {
    address: usize,
    _borrow: PhantomData<&'a ()>,
}

impl Drop for DevicePtr<'_> {
    /// Makes the borrow last to the end of the scope, not merely to the last call of `address`.
    #[inline]
    fn drop(&mut self) {}
}

impl DevicePtr<'_> {
    #[inline]
    fn new(address: usize) -> Self {
        Self { address, _borrow: PhantomData }
    }

    /// The address of the first byte. Write through it only if it came from [`BufferMut::ptr_mut`].
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }
}
