//! Another process's region, mapped read-only. The lengths, slots and offsets come from that process, so all are
//! checked.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cuarrow_base::{GIB, MIB, Size};
use rustix::process::{Resource as ProcessLimit, getrlimit};

use super::mapping::{Mapping, Slots};
use crate::buffer::Buffer;
use crate::device::{Device, check_sharing};
use crate::error::{Error, ErrorKind, Result};

const CHUNK_LENS: RangeInclusive<usize> = 2 * MIB..=GIB;
const MAX_REGION_LEN: usize = 16 << 40;
/// How much address space a section reserves when the region is not reserved whole, unless a buffer needs more.
const SECTION_LEN: usize = 128 * MIB;

/// The chunks that a peer has sent from one of its regions, mapped with the same layout as in the region.
///
/// Normally the whole region's address space is reserved at once. If this process is short of address space, only
/// sections of the region are reserved, as buffers need them. A chunk may then be mapped in several sections, so its
/// descriptor is kept.
///
/// Each buffer keeps its own chunks mapped, so buffers stay readable after the mirror is dropped.
pub struct Mirror {
    device: Device,
    len: usize,
    chunk_len: usize,
    sections: Vec<Section>,
    /// Each slot that has a chunk, with the chunk's descriptor. The descriptor is not kept if `is_whole`.
    chunks: BTreeMap<usize, Option<OwnedFd>>,
    /// Whether there is one section, which covers the whole region.
    is_whole: bool,
}

/// Reserved address space for some consecutive slots of a region.
struct Section {
    /// The slots of the region that this section covers.
    covers: Range<usize>,
    slots: Arc<Slots>,
    /// The key is the slot's index in the region.
    mapped: BTreeMap<usize, Arc<Mapping>>,
}

/// Is told when a buffer from [`Mirror::buffer`] is no longer in use.
pub trait ReleaseCallback: Send + Sync {
    /// Called when a buffer that was made with this `tag` has been dropped, and the streams that read it have finished.
    /// It may be called on any thread, and must not block or panic.
    fn on_release(&self, tag: usize);
}

/// What a buffer from a [`Mirror`] holds: its mappings, and the callback for its release.
pub(crate) struct Mirrored {
    /// The mapping of the buffer's first chunk. Most buffers lie in one chunk, and so need no allocation for `others`.
    first: Option<Arc<Mapping>>,
    others: Option<Box<[Arc<Mapping>]>>,
    callback: Arc<dyn ReleaseCallback>,
    tag: usize,
}

impl Drop for Mirrored {
    #[inline]
    fn drop(&mut self) {
        // Drop the mappings first, because the peer may retire the chunks as soon as it learns of the release.
        self.first = None;
        if self.others.is_some() {
            self.others = None;
        }
        self.callback.on_release(self.tag);
    }
}

impl Mirror {
    /// Creates an empty mirror of a region of `len` bytes, whose chunks have `chunk_len` bytes each. The region is
    /// reserved whole if it fits in `spare_addresses` bytes and the process has no limit on its address space.
    ///
    /// Fails if the lengths are outside the channel protocol's limits, or if the device cannot share memory.
    pub fn new(device: &Device, len: usize, chunk_len: usize, spare_addresses: usize) -> Result<Self> {
        if !chunk_len.is_power_of_two() || !CHUNK_LENS.contains(&chunk_len) {
            let size = Size(chunk_len);
            return Err(Error::invalid(format!(
                "a chunk of {size} is not a power of two from 2 MiB to 1 GiB"
            )));
        }
        if len > MAX_REGION_LEN || !len.is_multiple_of(chunk_len) {
            return Err(Error::invalid(format!("a region of {len} bytes is not whole chunks, up to 16 TiB")));
        }
        check_sharing(device)?;
        // Under a limit on address space, the whole region might fit but leave none for the rest of the program.
        let may_be_whole = len <= spare_addresses && getrlimit(ProcessLimit::As).current.is_none();
        let whole =
            may_be_whole.then(|| Section::reserve(device, 0..len / chunk_len, chunk_len).ok()).flatten();
        let device = device.clone();
        let is_whole = whole.is_some();
        let sections = Vec::from_iter(whole);
        Ok(Self { device, len, chunk_len, sections, chunks: BTreeMap::new(), is_whole })
    }

    /// The device that the region is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The region's length in bytes.
    pub fn region_len(&self) -> usize {
        self.len
    }

    /// The size of each chunk in bytes.
    pub fn chunk_len(&self) -> usize {
        self.chunk_len
    }

    /// How many bytes of address space the mirror has reserved.
    pub fn reserved_addresses(&self) -> usize {
        self.sections.iter().map(|section| section.slots.len).sum()
    }

    /// Whether the mirror has no chunks.
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Puts a chunk in a slot. `descriptor` comes from the peer's [`Chunk::export`](super::Chunk::export).
    ///
    /// Fails if the slot is outside the region or already has a chunk, or if the chunk cannot be mapped.
    pub fn map(&mut self, slot: usize, descriptor: OwnedFd) -> Result<()> {
        if slot >= self.len / self.chunk_len || self.chunks.contains_key(&slot) {
            return Err(Error::invalid(format!(
                "slot {slot} is outside its region, or already holds a chunk"
            )));
        }
        if self.is_whole {
            self.sections[0].map(slot, &descriptor)?;
        }
        self.chunks.insert(slot, (!self.is_whole).then_some(descriptor));
        Ok(())
    }

    /// Unmaps the chunk in a slot. Fails if the slot is empty, or if a buffer still uses the chunk.
    pub fn unmap(&mut self, slot: usize) -> Result<()> {
        let mut mappings = self.sections.iter_mut().filter_map(|section| section.mapped.get_mut(&slot));
        if mappings.any(|mapping| Arc::get_mut(mapping).is_none()) || self.chunks.remove(&slot).is_none() {
            return Err(Error::invalid(format!("slot {slot} is empty, or its chunk is still in use")));
        }
        self.sections.iter_mut().for_each(|section| drop(section.mapped.remove(&slot)));
        self.sections.retain(|section| self.is_whole || !section.mapped.is_empty());
        Ok(())
    }

    /// Makes a buffer over `len` bytes at `offset` in the region. When the buffer is no longer in use, `callback` is
    /// called with `tag`.
    ///
    /// Fails if `len` is zero, or if any of the bytes is not in a chunk of this mirror. `callback` is then never
    /// called.
    ///
    /// # Safety
    ///
    /// The peer must have finished writing these bytes, and must not change them until `callback` has been called.
    #[inline(always)]
    pub unsafe fn buffer(
        &mut self,
        offset: usize,
        len: usize,
        callback: &Arc<dyn ReleaseCallback>,
        tag: usize,
    ) -> Result<Buffer> {
        let outside =
            || Error::invalid(format!("{len} bytes at offset {offset} lie outside the chunks passed"));
        let end = offset.checked_add(len).filter(|&end| len > 0 && end <= self.len).ok_or_else(outside)?;
        let shift = self.chunk_len.trailing_zeros();
        let slots = offset >> shift..((end - 1) >> shift) + 1;
        let section =
            if self.is_whole { &self.sections[0] } else { self.section_for(&slots)?.ok_or_else(outside)? };
        let first = section.mapped.get(&slots.start).ok_or_else(outside)?;
        let others = if slots.len() > 1 {
            Some(section.mappings(slots.start + 1..slots.end).ok_or_else(outside)?)
        } else {
            None
        };
        let address = section.slots.start + offset - (section.covers.start << shift);
        let borrowed = || Mirrored { first: Some(first.clone()), others, callback: callback.clone(), tag };
        // SAFETY: the mappings keep the bytes readable, and the caller guarantees that the bytes do not change.
        Ok(unsafe { Buffer::borrowed(&section.slots.device, address, len, borrowed) })
    }

    /// Returns a section in which these slots are mapped, mapping them if necessary. `None` if one of the slots has no
    /// chunk.
    #[cold]
    fn section_for(&mut self, slots: &Range<usize>) -> Result<Option<&Section>> {
        if self.chunks.range(slots.clone()).count() != slots.len() {
            return Ok(None);
        }
        let covers =
            |section: &Section| section.covers.start <= slots.start && slots.end <= section.covers.end;
        let index = self.sections.iter().position(covers).map_or_else(|| self.add_section(slots), Ok)?;
        let section = &mut self.sections[index];
        for (&slot, descriptor) in self.chunks.range(slots.clone()) {
            descriptor.iter().try_for_each(|descriptor| section.map(slot, descriptor))?;
        }
        Ok(Some(section))
    }

    /// Reserves a section that covers these slots, and returns its index. Sections that no buffer uses are freed first,
    /// so that reading a table batch by batch takes little address space.
    fn add_section(&mut self, slots: &Range<usize>) -> Result<usize> {
        self.sections.retain(|section| section.mapped.values().any(|mapping| Arc::strong_count(mapping) > 1));
        let end = (slots.start + SECTION_LEN / self.chunk_len).clamp(slots.end, self.len / self.chunk_len);
        let reserve = |covers| Section::reserve(&self.device, covers, self.chunk_len);
        self.sections.push(match reserve(slots.start..end) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => reserve(slots.clone())?,
            reserved => reserved?,
        });
        Ok(self.sections.len() - 1)
    }
}

impl Section {
    fn reserve(device: &Device, covers: Range<usize>, chunk_len: usize) -> Result<Self> {
        let slots = Slots::reserve(device, covers.len() * chunk_len, chunk_len)?;
        Ok(Self { covers, slots, mapped: BTreeMap::new() })
    }

    /// `None` if one of these slots is not mapped.
    fn mappings(&self, slots: Range<usize>) -> Option<Box<[Arc<Mapping>]>> {
        slots.map(|slot| self.mapped.get(&slot).cloned()).collect()
    }

    /// Maps a slot that the section covers, unless the slot is already mapped.
    fn map(&mut self, slot: usize, descriptor: &OwnedFd) -> Result<()> {
        if !self.mapped.contains_key(&slot) {
            // SAFETY: the slot exists. It is unmapped, because `Mirror::unmap` removes a mapping only when that drops
            // it. Every buffer in the slot holds the mapping until its streams have finished.
            let mapping =
                unsafe { Mapping::import(&self.slots, slot - self.covers.start, descriptor.as_fd()) }?;
            self.mapped.insert(slot, Arc::new(mapping));
        }
        Ok(())
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mirror({} chunks)", self.chunks.len())
    }
}
