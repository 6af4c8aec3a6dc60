//! Lending a resource's memory to code that writes it by address, such as another library's allocator.

use std::collections::BTreeMap;
use std::mem;

use cuarrow_base::{Mutex, PerProcess};

use super::{Buffer, BufferMut};
use crate::device::Device;
use crate::error::Result;
use crate::resource::Resource;
use crate::stream::Stream;

/// The memory of every live loan, by address. Addresses are unique across all devices.
static LOANS: PerProcess<Mutex<BTreeMap<usize, Buffer>>> = PerProcess::new();

/// A resource's memory, lent to code that writes it by address, such as another library's allocator.
///
/// The loan owns the memory. After the loan is dropped, the memory is reused only once the streams that the
/// loan was told of have finished, and any buffers over it have been dropped.
///
/// While the loan is held, [`Buffer::from_foreign`] recognises its addresses. It then returns buffers that
/// belong to the loan's resource, and so can be sent without a copy.
#[derive(Debug)]
pub struct Loan {
    /// Keeps the memory alive. Its contents may still change, so it is never read or handed out.
    base: Buffer,
    home: Stream,
}

impl Loan {
    /// Lends a buffer for use on `stream`, which first waits for the buffer's earlier users. Fails if the
    /// stream is on another device.
    pub fn new(mut buffer: BufferMut, stream: &Stream) -> Result<Self> {
        buffer.ptr_mut(stream)?;
        let base = buffer.freeze();
        if !base.is_empty() {
            LOANS.get().lock().insert(base.address(), base.clone());
        }
        Ok(Self { base, home: stream.clone() })
    }

    /// Lends `len` new, uninitialised bytes from `resource`, for use on `stream`. Fails if the resource
    /// cannot supply them.
    pub fn allocate(len: usize, stream: &Stream, resource: &Resource) -> Result<Self> {
        // Only `freeze` and `Buffer::from_foreign` can read it, and their callers promise that it is
        // initialised.
        Self::new(BufferMut::allocate(len, stream, resource)?, stream)
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.base.address()
    }

    /// The stream that the memory was lent for.
    pub fn stream(&self) -> &Stream {
        &self.home
    }

    /// Lets another stream use the memory too. That stream waits for the work queued so far on the loan's own
    /// stream. Fails if it is on another device or is being captured.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        hold_for_stream(&self.base, stream)
            .and_then(|()| stream.begin_reading(Some(self.home.record_lazily())))
    }

    /// Keeps the memory from being reused until `stream` has finished with it too. No stream waits, so this
    /// works during a graph capture. Fails if the stream is on another device.
    pub fn keep_for(&self, stream: &Stream) -> Result<()> {
        self.base.device().check_same("buffer", stream.device(), "stream")?;
        self.base.frozen.block.readers.add([stream.timeline()]);
        hold_for_stream(&self.base, stream)
    }

    /// A buffer over the loan's memory, with no copy. Its readers wait for the work queued so far on every
    /// stream that the loan was told of. The buffer keeps the memory alive after the loan is dropped.
    ///
    /// # Safety
    ///
    /// That work initialises them, and nothing changes them afterwards.
    pub unsafe fn freeze(&self) -> Result<Buffer> {
        let Self { base, home } = self;
        base.frozen.block.readers.follow(home)?;
        // SAFETY: the caller's promise. `from_foreign` finds this loan by its address, so the result keeps
        // the memory alive.
        Ok(unsafe {
            Buffer::from_foreign(
                base.device(),
                base.kind(),
                base.address(),
                base.len(),
                Some(home.record()?),
                (),
            )
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // `self.base` is dropped after this function, so removing its clone frees nothing under the lock.
        if !self.base.device().is_inherited() {
            LOANS.get().lock().remove(&self.base.address());
            // A frozen buffer may keep the memory, but the borrower is now free to destroy its streams.
            // Dropping their handles records the work queued on them so far, and the free waits for that
            // work.
            let _dropped_without_the_lock = mem::take(&mut *self.base.frozen.borrowed_streams.lock());
        }
    }
}

/// As [`Buffer::ptr`], for code that goes on using the address and the stream without holding a
/// [`DevicePtr`](super::DevicePtr).
///
/// `stream` waits for the buffer's writer, and the memory is not reused until the stream has finished with
/// it. If the stream is another library's, the buffer keeps its handle, so that work queued on it later
/// counts too. Fails as `ptr` does.
pub fn hold_for_stream(buffer: &Buffer, stream: &Stream) -> Result<()> {
    buffer.ptr(stream)?;
    let mut borrowed_streams = buffer.frozen.borrowed_streams.lock();
    if stream.is_borrowed() && borrowed_streams.iter().all(|other| other.id() != stream.id()) {
        borrowed_streams.push(stream.clone());
    }
    Ok(())
}

/// The memory of the loan in which these bytes lie.
pub(super) fn find(device: &Device, address: usize, len: usize) -> Option<Buffer> {
    let loans = LOANS.get().lock();
    let (start, base) = loans.range(..=address).next_back()?;
    let fits = (address - start).checked_add(len).is_some_and(|end| end <= base.len());
    (fits && len > 0 && base.device() == device).then(|| base.clone())
}
