//! Lending a resource's memory to code that writes it by address, such as another library's allocator.

use std::collections::BTreeMap;
use std::mem;

use cuarrow_base::{Mutex, PerProcess};

use super::{Buffer, BufferMut};
use crate::device::Device;
use crate::error::Result;
use crate::resource::Resource;
use crate::stream::Stream;

/// By address, which is unique among all devices.
static LOANS: PerProcess<Mutex<BTreeMap<usize, Buffer>>> = PerProcess::new();

/// Memory that something else writes. While it is held, [`Buffer::from_foreign`] knows its addresses, and gives buffers
/// that lie on its resource and so can be sent without a copy.
#[derive(Debug)]
pub struct Loan {
    /// Its contents are not final, so it only ever serves to hold the memory.
    base: Buffer,
    home: Stream,
}

impl Loan {
    /// Lends a buffer, for use on `stream`.
    pub fn new(mut buffer: BufferMut, stream: &Stream) -> Result<Self> {
        buffer.ptr_mut(stream)?;
        let base = buffer.freeze();
        if !base.is_empty() {
            LOANS.get().lock().insert(base.address(), base.clone());
        }
        Ok(Self { base, home: stream.clone() })
    }

    /// Lends new memory, which holds whatever was there before.
    pub fn allocate(len: usize, stream: &Stream, resource: &Resource) -> Result<Self> {
        // Only `freeze` and `Buffer::from_foreign` can read it, and their callers promise that it is initialised.
        Self::new(BufferMut::allocate(len, stream, resource)?, stream)
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.base.address()
    }

    /// The stream that it was lent for.
    pub fn stream(&self) -> &Stream {
        &self.home
    }

    /// Lets another stream use the memory too, after the work that the first has so far.
    pub fn use_on(&self, stream: &Stream) -> Result<()> {
        hold_for(&self.base, stream).and_then(|()| stream.begin_reading(Some(self.home.record_lazily())))
    }

    /// Keeps the memory until another stream has finished with it too. Nothing waits, so a capture is no obstacle.
    pub fn keep_for(&self, stream: &Stream) -> Result<()> {
        self.base.device().check_same("buffer", stream.device(), "stream")?;
        self.base.frozen.block.readers.add([stream.timeline()]);
        hold_for(&self.base, stream)
    }

    /// The bytes, as the work queued so far on those streams leaves them.
    ///
    /// # Safety
    ///
    /// That work initialises them, and nothing changes them afterwards.
    pub unsafe fn freeze(&self) -> Result<Buffer> {
        let Self { base, home } = self;
        base.frozen.block.readers.follow(home)?;
        // SAFETY: the caller's promise. This loan will be found, and the result holds its memory.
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
        // `base` outlives this, so nothing is freed under the lock.
        if !self.base.device().is_inherited() {
            LOANS.get().lock().remove(&self.base.address());
            // A frozen buffer keeps the memory, but the borrower may now destroy its streams. Their work so far counts.
            let _dropped_without_the_lock = mem::take(&mut *self.base.frozen.borrowed_streams.lock());
        }
    }
}

/// As [`Buffer::ptr`], for code that goes on using the address and the stream without holding either.
pub fn hold_for(buffer: &Buffer, stream: &Stream) -> Result<()> {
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
