//! Keeps a buffer allocated while another process may read it.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Buffer;
use crate::allocation::ALIGNMENT;
use crate::error::Result;
use crate::share::Region;

/// Keeps a buffer allocated, and makes its pool count the memory as leased. An allocation is counted once, however many
/// leases it has.
#[derive(Debug)]
pub struct Lease(Buffer);

impl Lease {
    /// Returns the region that contains `buffer`, and the buffer's offset in it. `None` if the buffer is not in
    /// shareable memory.
    #[inline]
    pub fn locate(buffer: &Buffer) -> Option<(&Region, usize)> {
        buffer.frozen.block.region().map(|region| (region, buffer.address() - region.range().start))
    }

    /// Starts a lease, which ends when the result is dropped.
    #[inline]
    pub fn new(buffer: &Buffer) -> Self {
        let lease = Self(buffer.clone());
        if buffer.frozen.block.base().leases.fetch_add(1, Ordering::AcqRel) == 0 {
            lease.count_in_pool(1);
        }
        lease
    }

    /// The buffer's address and size.
    pub fn extent(&self) -> (usize, usize) {
        (self.0.address(), self.0.len())
    }

    /// Returns the buffer's region, and the slots that contain the buffer. `None` if the buffer is not in shareable
    /// memory.
    #[inline]
    pub fn slots(&self) -> Option<(&Region, Range<usize>)> {
        Self::locate(&self.0).map(|(region, offset)| (region, region.slots_under(offset, self.0.len())))
    }

    /// Records an event after the buffer's write now, so that [`Self::is_written`] does not also wait for work that is
    /// queued later.
    #[inline]
    pub fn record_write_event(&self) -> Result<()> {
        self.0.frozen.written.as_ref().map_or(Ok(()), |written| written.record_now())
    }

    /// Whether the device has finished writing the buffer. Does not wait.
    #[inline]
    pub fn is_written(&self) -> Result<bool> {
        self.0.frozen.written.as_ref().map_or(Ok(true), |written| written.is_complete())
    }

    /// Adds the allocation's size to its pool's leased bytes if `sign` is 1, and subtracts it if `sign` is -1.
    #[inline]
    fn count_in_pool(&self, sign: isize) {
        let block = &self.0.frozen.block;
        if let Some(region) = block.region() {
            region.count_leased(sign * block.len.next_multiple_of(ALIGNMENT) as isize);
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if self.0.frozen.block.base().leases.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.count_in_pool(-1);
        }
    }
}
