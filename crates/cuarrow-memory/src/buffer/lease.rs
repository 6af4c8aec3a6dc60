//! Keeping a buffer for another process.

use std::ops::Range;
use std::sync::atomic::Ordering;

use super::Buffer;
use crate::allocation::ALIGNMENT;
use crate::error::Result;
use crate::share::Region;

/// A hold on a buffer, which its pool counts as leased: once, however many holds there are.
#[derive(Debug)]
pub struct Lease(Buffer);

impl Lease {
    /// The shareable region that `buffer` lies in, and its offset there.
    #[inline]
    pub fn locate(buffer: &Buffer) -> Option<(&Region, usize)> {
        buffer.frozen.block.region().map(|region| (region, buffer.address() - region.range().start))
    }

    /// Starts a hold.
    #[inline]
    pub fn new(buffer: &Buffer) -> Self {
        let lease = Self(buffer.clone());
        if buffer.frozen.block.base().leases.fetch_add(1, Ordering::AcqRel) == 0 {
            lease.count(1);
        }
        lease
    }

    /// The buffer's address and size.
    pub fn extent(&self) -> (usize, usize) {
        (self.0.address(), self.0.len())
    }

    /// The buffer's region, and the slots under it.
    #[inline]
    pub fn slots(&self) -> Option<(&Region, Range<usize>)> {
        Self::locate(&self.0).map(|(region, offset)| (region, region.slots_under(offset, self.0.len())))
    }

    /// Keeps [`Self::is_written`] from also waiting for work that is queued from now on.
    #[inline]
    pub fn pin_write(&self) -> Result<()> {
        self.0.frozen.written.as_ref().map_or(Ok(()), |written| written.record_now())
    }

    /// Whether the buffer's contents are final. Does not wait.
    #[inline]
    pub fn is_written(&self) -> Result<bool> {
        self.0.frozen.written.as_ref().map_or(Ok(true), |written| written.is_complete())
    }

    #[inline]
    fn count(&self, sign: isize) {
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
            self.count(-1);
        }
    }
}
