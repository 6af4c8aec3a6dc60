//! The description of one block of memory from a resource.

use std::alloc::Layout;
use std::ptr::NonNull;

use crate::error::{Error, Result};
use crate::share::Region;

/// The alignment of every allocation, in bytes, unless more is asked for.
pub const ALIGNMENT: usize = 256;

/// A block of memory from a [`MemoryResource`](crate::MemoryResource), to be given back to it.
///
/// Dropping an allocation leaks the memory. Most programs use [`Buffer`](crate::Buffer), which frees its
/// memory on drop.
#[derive(Debug)]
#[must_use = "dropping an allocation leaks it"]
pub struct Allocation {
    address: usize,
    layout: Layout,
    token: usize,
    region: Option<RegionRef>,
}

/// A pointer to the shareable region that an allocation lies in. It has no reference count, which keeps
/// allocation cheap. It may be dereferenced only while the allocation is live and its resource is held.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RegionRef(pub(crate) NonNull<Region>);

// SAFETY: the pointer is only dereferenced as a `&Region`, and `Region` is `Sync`.
unsafe impl Send for RegionRef {}
// SAFETY: as above.
unsafe impl Sync for RegionRef {}

impl Allocation {
    /// Describes memory that a resource of your own obtained. `token` is for that resource's own use.
    ///
    /// # Safety
    ///
    /// `address` is aligned for `layout`, and is the start of `layout.size()` bytes that nothing else uses.
    pub unsafe fn from_raw(address: usize, layout: Layout, token: usize) -> Self {
        Self::new(address, layout, token, None)
    }

    /// Describes a part of this allocation, for a resource that divides up memory from another resource. The
    /// part can be shared between processes if this allocation can.
    ///
    /// Fails if the part is misaligned or does not lie inside this allocation.
    ///
    /// # Safety
    ///
    /// The parts in use do not overlap, and this allocation is not deallocated while any part is in use.
    pub unsafe fn carve(&self, offset: usize, layout: Layout, token: usize) -> Result<Self> {
        let (size, align) = (layout.size(), layout.align());
        if offset.checked_add(size).is_none_or(|end| end > self.size()) {
            let whole = self.size();
            return Err(Error::invalid(format!("{size} bytes at offset {offset} do not fit in {whole}")));
        }
        if !(self.address + offset).is_multiple_of(align) {
            return Err(Error::invalid(format!("offset {offset} is not aligned to {align} bytes")));
        }
        Ok(Self::new(self.address + offset, layout, token, self.region))
    }

    #[inline]
    pub(crate) fn new(address: usize, layout: Layout, token: usize, region: Option<RegionRef>) -> Self {
        Self { address, layout, token, region }
    }

    /// The address of the first byte, on the resource's device.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The size that was asked for, in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// The size and alignment that were asked for.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The value that the resource stored here for its own use.
    #[inline]
    pub fn token(&self) -> usize {
        self.token
    }

    pub(crate) fn region(&self) -> Option<RegionRef> {
        self.region
    }
}
