//! Another process's region, mapped read-only. Every argument here comes from that process, and is checked.

use std::collections::BTreeMap;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use smallvec::SmallVec;

use super::mapping::{Mapping, Slots};
use crate::buffer::Buffer;
use crate::device::{Device, check_sharing};
use crate::error::{Error, Result};
use crate::units::{GIB, MIB, Size};

const CHUNK_LENS: std::ops::RangeInclusive<usize> = 2 * MIB..=GIB;
const LONGEST_REGION: usize = 16 << 40;

/// Addresses laid out like a peer's region, holding those of its chunks that it has passed.
pub struct Mirror {
    slots: Arc<Slots>,
    mapped: BTreeMap<usize, Arc<Mapping>>,
}

impl Mirror {
    /// Reserves `len` addresses, for chunks of `chunk_len` bytes.
    pub fn new(device: &Device, len: usize, chunk_len: usize) -> Result<Self> {
        if !chunk_len.is_power_of_two() || !CHUNK_LENS.contains(&chunk_len) {
            let size = Size(chunk_len);
            return Err(Error::invalid(format!(
                "a chunk of {size} is not a power of two from 2 MiB to 1 GiB"
            )));
        }
        if len > LONGEST_REGION || !len.is_multiple_of(chunk_len) {
            return Err(Error::invalid(format!("a region of {len} bytes is not whole chunks, up to 16 TiB")));
        }
        check_sharing(device)?;
        Ok(Self { slots: Slots::reserve(device, len, chunk_len)?, mapped: BTreeMap::new() })
    }

    /// The region's length and its chunks'.
    pub fn shape(&self) -> (usize, usize) {
        (self.slots.len, self.slots.slot_len)
    }

    /// Whether no chunk is mapped.
    pub fn is_empty(&self) -> bool {
        self.mapped.is_empty()
    }

    /// Maps a chunk into an empty slot.
    pub fn map(&mut self, slot: usize, descriptor: BorrowedFd<'_>) -> Result<()> {
        if slot >= self.slots.len / self.slots.slot_len || self.mapped.contains_key(&slot) {
            return Err(Error::invalid(format!(
                "slot {slot} is outside its region, or already holds a chunk"
            )));
        }
        // SAFETY: the slot exists, and is unmapped: `unmap` forgets a mapping only by dropping it. Every
        // buffer over it holds the mapping until its streams have finished.
        let mapping = unsafe { Mapping::import(&self.slots, slot, descriptor) }?;
        self.mapped.insert(slot, Arc::new(mapping));
        Ok(())
    }

    /// Unmaps a chunk that no buffer uses.
    pub fn unmap(&mut self, slot: usize) -> Result<()> {
        if self.mapped.get_mut(&slot).and_then(Arc::get_mut).is_none() {
            return Err(Error::invalid(format!("slot {slot} is empty, or its chunk is still in use")));
        }
        self.mapped.remove(&slot);
        Ok(())
    }

    /// A buffer over mapped chunks. `lease` is dropped when the buffer has gone, its streams have finished
    /// and it has let go of the chunks.
    ///
    /// # Safety
    ///
    /// The peer has finished writing these bytes, and leaves them alone until `lease` is dropped.
    pub unsafe fn buffer(
        &self,
        offset: usize,
        len: usize,
        lease: impl Send + Sync + 'static,
    ) -> Result<Buffer> {
        let outside =
            || Error::invalid(format!("{len} bytes at offset {offset} lie outside the chunks passed"));
        offset.checked_add(len).filter(|&end| end <= self.slots.len).ok_or_else(outside)?;
        let under = self.slots.under(offset, len);
        let mappings: SmallVec<[_; 2]> =
            self.mapped.range(under.clone()).map(|(_, chunk)| chunk.clone()).collect();
        if mappings.len() != under.len() {
            return Err(outside());
        }
        let (device, address) = (&self.slots.device, self.slots.start + offset);
        // SAFETY: the mappings keep the bytes readable, and the caller vouches that they do not change.
        // A tuple drops its fields in order, so the lease goes last.
        Ok(unsafe { Buffer::received(device, address, len, (mappings, lease)) })
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mirror({} chunks)", self.mapped.len())
    }
}
