//! Owning types for reserved addresses and for what is mapped at them.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::backend::Physical;
use crate::device::Device;
use crate::error::{Result, log_on_error};

/// Reserved addresses, divided into slots of one size and aligned to it. Freed on drop.
pub(super) struct Slots {
    pub(super) device: Device,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) slot_len: usize,
    /// One slot longer than `len`, which leaves room to align.
    reservation: usize,
}

impl Slots {
    /// `len` is a multiple of `slot_len`, which is a power of two, and both are far below `usize::MAX`.
    pub(super) fn reserve(device: &Device, len: usize, slot_len: usize) -> Result<Arc<Self>> {
        device.check()?;
        let reservation = device.backend().reserve(len + slot_len)?;
        let start = reservation.next_multiple_of(slot_len);
        Ok(Arc::new(Self { device: device.clone(), start, len, slot_len, reservation }))
    }

    /// The slots under `len` bytes at `offset`.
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
            // SAFETY: this is the whole reservation, and every `Mapping` in it held us until it was unmapped.
            log_on_error(unsafe {
                self.device.backend().unreserve(self.reservation, self.len + self.slot_len)
            });
        }
    }
}

/// One slot with memory behind it. Unmapped on drop, which does not wait for the device.
pub(super) struct Mapping {
    slots: Arc<Slots>,
    slot: usize,
}

impl Mapping {
    /// Backs a slot with new, writable memory.
    ///
    /// # Safety
    ///
    /// The slot exists and is unmapped. The mapping is dropped only when no work that uses it is pending.
    pub(super) unsafe fn create(slots: &Arc<Slots>, slot: usize) -> Result<(Self, Physical)> {
        // SAFETY: the caller's promise.
        let physical = unsafe { slots.device.backend().map_new(slots.address(slot), slots.slot_len) }?;
        Ok((Self { slots: slots.clone(), slot }, physical))
    }

    /// Backs a slot with another process's memory, read-only.
    ///
    /// # Safety
    ///
    /// As [`Self::create`].
    pub(super) unsafe fn import(slots: &Arc<Slots>, slot: usize, descriptor: BorrowedFd<'_>) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { slots.device.backend().map_imported(slots.address(slot), slots.slot_len, descriptor) }?;
        Ok(Self { slots: slots.clone(), slot })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Slots { device, slot_len, .. } = &*self.slots;
        if !device.is_inherited() {
            // SAFETY: this is one whole mapping, and its maker promised that no work is pending on it.
            log_on_error(unsafe { device.backend().unmap(self.slots.address(self.slot), *slot_len) });
        }
    }
}
