//! Another process's region, mapped read-only. Every argument here comes from that process, and is checked.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cuarrow_base::{GIB, MIB, Size};
use rustix::process::{Resource as Limited, getrlimit};

use super::mapping::{Mapping, Slots};
use crate::buffer::Buffer;
use crate::device::{Device, check_sharing};
use crate::error::{Error, ErrorKind, Result};

const CHUNK_LENS: RangeInclusive<usize> = 2 * MIB..=GIB;
const LONGEST_REGION: usize = 16 << 40;
/// The addresses that are reserved at a time for a region that is not reserved whole, unless a buffer needs more.
const WINDOW: usize = 128 * MIB;

/// Those chunks of a peer's region that it has passed, at addresses that are laid out like the region's.
///
/// If this process is short of addresses, only windows of the region are reserved, as buffers need them. A chunk may then be
/// mapped in several windows, so its descriptor is kept.
pub struct Mirror {
    device: Device,
    len: usize,
    chunk_len: usize,
    windows: Vec<Window>,
    /// Each slot that has a chunk. Its descriptor is kept unless one window covers the region.
    chunks: BTreeMap<usize, Option<OwnedFd>>,
    is_whole: bool,
}

/// Reserved addresses for some of a region's slots.
struct Window {
    covers: Range<usize>,
    slots: Arc<Slots>,
    /// By the slot in the region.
    mapped: BTreeMap<usize, Arc<Mapping>>,
}

/// Is told when buffers over a [`Mirror`] have gone.
pub trait Lender: Send + Sync {
    /// A buffer that was made with this `tag` has gone, and its streams have finished. Must not block or panic.
    fn give_back(&self, tag: usize);
}

/// What a buffer over a [`Mirror`] holds.
pub(crate) struct Borrowed {
    /// The chunks under it. Most buffers lie in one, and then need no list.
    first: Option<Arc<Mapping>>,
    others: Option<Box<[Arc<Mapping>]>>,
    lender: Arc<dyn Lender>,
    tag: usize,
}

impl Drop for Borrowed {
    #[inline]
    fn drop(&mut self) {
        // The chunks go first, since the peer may retire them as soon as it hears.
        self.first = None;
        if self.others.is_some() {
            self.others = None;
        }
        self.lender.give_back(self.tag);
    }
}

impl Mirror {
    /// Prepares for a region of `len` bytes, in chunks of `chunk_len`. It is reserved whole if it fits in `spare_addresses`,
    /// and the process's addresses are not limited.
    pub fn new(device: &Device, len: usize, chunk_len: usize, spare_addresses: usize) -> Result<Self> {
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
        // Under a limit, the whole region might fit and leave the program nothing.
        let may_be_whole = len <= spare_addresses && getrlimit(Limited::As).current.is_none();
        let whole =
            may_be_whole.then(|| Window::reserve(device, 0..len / chunk_len, chunk_len).ok()).flatten();
        let (device, is_whole, windows) = (device.clone(), whole.is_some(), Vec::from_iter(whole));
        Ok(Self { device, len, chunk_len, windows, chunks: BTreeMap::new(), is_whole })
    }

    /// The device that the region is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The region's length and its chunks'.
    pub fn shape(&self) -> (usize, usize) {
        (self.len, self.chunk_len)
    }

    /// How many addresses are reserved.
    pub fn reserved_addresses(&self) -> usize {
        self.windows.iter().map(|window| window.slots.len).sum()
    }

    /// Whether it has no chunk.
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Puts a chunk in an empty slot.
    pub fn map(&mut self, slot: usize, descriptor: OwnedFd) -> Result<()> {
        if slot >= self.len / self.chunk_len || self.chunks.contains_key(&slot) {
            return Err(Error::invalid(format!(
                "slot {slot} is outside its region, or already holds a chunk"
            )));
        }
        if self.is_whole {
            self.windows[0].map(slot, &descriptor)?;
        }
        self.chunks.insert(slot, (!self.is_whole).then_some(descriptor));
        Ok(())
    }

    /// Unmaps a chunk that no buffer uses.
    pub fn unmap(&mut self, slot: usize) -> Result<()> {
        let mut mappings = self.windows.iter_mut().filter_map(|window| window.mapped.get_mut(&slot));
        if mappings.any(|mapping| Arc::get_mut(mapping).is_none()) || self.chunks.remove(&slot).is_none() {
            return Err(Error::invalid(format!("slot {slot} is empty, or its chunk is still in use")));
        }
        self.windows.iter_mut().for_each(|window| drop(window.mapped.remove(&slot)));
        self.windows.retain(|window| self.is_whole || !window.mapped.is_empty());
        Ok(())
    }

    /// A buffer over chunks that have been passed. If it is made, `lender` later gets `tag` back.
    ///
    /// # Safety
    ///
    /// The peer has finished writing these bytes, and leaves them alone until then.
    #[inline(always)]
    pub unsafe fn buffer(
        &mut self,
        offset: usize,
        len: usize,
        lender: &Arc<dyn Lender>,
        tag: usize,
    ) -> Result<Buffer> {
        let outside =
            || Error::invalid(format!("{len} bytes at offset {offset} lie outside the chunks passed"));
        let end = offset.checked_add(len).filter(|&end| len > 0 && end <= self.len).ok_or_else(outside)?;
        let shift = self.chunk_len.trailing_zeros();
        let under = offset >> shift..((end - 1) >> shift) + 1;
        let window =
            if self.is_whole { &self.windows[0] } else { self.window_for(&under)?.ok_or_else(outside)? };
        let first = window.mapped.get(&under.start).ok_or_else(outside)?;
        let others = if under.len() > 1 {
            Some(window.mappings(under.start + 1..under.end).ok_or_else(outside)?)
        } else {
            None
        };
        let address = window.slots.start + offset - (window.covers.start << shift);
        let borrowed = || Borrowed { first: Some(first.clone()), others, lender: lender.clone(), tag };
        // SAFETY: the mappings keep the bytes readable, and the caller vouches that they do not change.
        Ok(unsafe { Buffer::borrowed(&window.slots.device, address, len, borrowed) })
    }

    /// A window in which these slots are mapped. `None` if one of them has no chunk.
    #[cold]
    fn window_for(&mut self, slots: &Range<usize>) -> Result<Option<&Window>> {
        if self.chunks.range(slots.clone()).count() != slots.len() {
            return Ok(None);
        }
        let covers = |window: &Window| window.covers.start <= slots.start && slots.end <= window.covers.end;
        let index = self.windows.iter().position(covers).map_or_else(|| self.add_window(slots), Ok)?;
        let window = &mut self.windows[index];
        for (&slot, descriptor) in self.chunks.range(slots.clone()) {
            descriptor.iter().try_for_each(|descriptor| window.map(slot, descriptor))?;
        }
        Ok(Some(window))
    }

    /// Windows that no buffer uses go first, so that reading a table batch by batch takes few addresses.
    fn add_window(&mut self, slots: &Range<usize>) -> Result<usize> {
        self.windows.retain(|window| window.mapped.values().any(|mapping| Arc::strong_count(mapping) > 1));
        let end = (slots.start + WINDOW / self.chunk_len).clamp(slots.end, self.len / self.chunk_len);
        let reserve = |covers| Window::reserve(&self.device, covers, self.chunk_len);
        self.windows.push(match reserve(slots.start..end) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => reserve(slots.clone())?,
            reserved => reserved?,
        });
        Ok(self.windows.len() - 1)
    }
}

impl Window {
    fn reserve(device: &Device, covers: Range<usize>, chunk_len: usize) -> Result<Self> {
        let slots = Slots::reserve(device, covers.len() * chunk_len, chunk_len)?;
        Ok(Self { covers, slots, mapped: BTreeMap::new() })
    }

    /// `None` if one of these slots is not mapped.
    fn mappings(&self, slots: Range<usize>) -> Option<Box<[Arc<Mapping>]>> {
        slots.map(|slot| self.mapped.get(&slot).cloned()).collect()
    }

    /// Maps a slot that the window covers, unless it is mapped already.
    fn map(&mut self, slot: usize, descriptor: &OwnedFd) -> Result<()> {
        if !self.mapped.contains_key(&slot) {
            // SAFETY: the slot exists, and is unmapped: `Mirror::unmap` forgets a mapping only by dropping it. Every
            // buffer over it holds the mapping until its streams have finished.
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
