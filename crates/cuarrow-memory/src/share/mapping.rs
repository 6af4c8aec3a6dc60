//! Types that own reserved address ranges, and the memory that is mapped in them.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::backend::Physical;
use crate::device::Device;
use crate::error::{Result, log_on_error};

/// A reserved address range, divided into slots of equal size and aligned to that size. It is freed on drop.
pub(super) struct Slots {
    pub(super) device: Device,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) slot_len: usize,
    /// The start of the range before alignment. The range is one slot longer than `len`, which leaves room to align it.
    unaligned_start: usize,
}

impl Slots {
    /// `slot_len` must be a power of two, and `len` a multiple of it. Both must be far below `usize::MAX`.
    pub(super) fn reserve(device: &Device, len: usize, slot_len: usize) -> Result<Arc<Self>> {
        device.check()?;
        let unaligned_start = device.backend().reserve(len + slot_len)?;
        let start = unaligned_start.next_multiple_of(slot_len);
        Ok(Arc::new(Self { device: device.clone(), start, len, slot_len, unaligned_start }))
    }

    /// The slots that contain the `len` bytes at `offset`.
    #[inline]
    pub(super) fn under(&self, offset: usize, len: usize) -> Range<usize> {
        let shift = self.slot_len.trailing_zeros();
        offset >> shift..(offset + len + self.slot_len - 1) >> shift
    }

    fn address(&self, slot: usize) -> usize {
        self.start + slot * self.slot_len
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            // SAFETY: this is the whole reserved range. Every `Mapping` in it holds an `Arc` of `self`, so all have
            // been unmapped.
            log_on_error(unsafe {
                self.device.backend().unreserve(self.unaligned_start, self.len + self.slot_len)
            });
        }
    }
}

/// A slot that has memory mapped in it. Dropping this unmaps the memory, without waiting for the device.
pub(super) struct Mapping {
    slots: Arc<Slots>,
    slot: usize,
}

impl Mapping {
    /// Backs a slot with new, writable memory.
    ///
    /// # Safety
    ///
    /// The slot must exist and be unmapped. The mapping must be dropped only when no work that uses it is pending.
    pub(super) unsafe fn create(slots: &Arc<Slots>, slot: usize) -> Result<(Self, Physical)> {
        // SAFETY: the caller guarantees that the slot is reserved and unmapped.
        let physical = unsafe { slots.device.backend().map_new(slots.address(slot), slots.slot_len) }?;
        Ok((Self { slots: slots.clone(), slot }, physical))
    }

    /// Backs a slot with another process's memory, read-only.
    ///
    /// # Safety
    ///
    /// The same rules apply as for [`Self::create`].
    pub(super) unsafe fn import(slots: &Arc<Slots>, slot: usize, descriptor: BorrowedFd<'_>) -> Result<Self> {
        // SAFETY: the caller guarantees that the slot is reserved and unmapped.
        unsafe { slots.device.backend().map_imported(slots.address(slot), slots.slot_len, descriptor) }?;
        Ok(Self { slots: slots.clone(), slot })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Slots { device, slot_len, .. } = &*self.slots;
        if !device.is_inherited() {
            // SAFETY: this is one whole mapping, and its creator guaranteed that no work is pending on it.
            log_on_error(unsafe { device.backend().unmap(self.slots.address(self.slot), *slot_len) });
        }
    }
}
