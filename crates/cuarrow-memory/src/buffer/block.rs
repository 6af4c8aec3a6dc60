//! The memory behind an immutable buffer, and the streams that use it.

use std::mem;
use std::sync::atomic::AtomicUsize;

use super::readers::Readers;
use super::{Buffer, audit};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::device::Device;
use crate::error::{ErrorKind, Result, log_on_error};
use crate::resource::{MemoryKind, Resource};
use crate::share::{Mirrored, Region};
use crate::stream::{Event, Stream, drop_after, drop_owner, free_after};

pub(super) struct Block {
    pub(super) device: Device,
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) origin: Origin,
    pub(super) readers: Readers,
    /// How many leases there are on the block.
    pub(super) leases: AtomicUsize,
    /// The audit era in which the block was made.
    pub(super) era: u64,
}

/// Where a block's memory came from, which decides how it is freed.
pub(super) enum Origin {
    /// Memory from a resource. `home` is the stream that allocated or last wrote the memory, and that will deallocate
    /// it.
    Resource { allocation: Allocation, resource: Resource, home: Stream },
    /// Memory that another library owns. It stays valid until `owner` is dropped.
    Foreign {
        kind: MemoryKind,
        owner: Box<dyn Send + Sync>,
        /// Whether the memory belongs to another process, and must not be written.
        is_received: bool,
    },
    /// Another process's chunks, mapped read-only.
    Mirrored(Mirrored),
    /// All the memory of a [`Loan`](super::Loan), after the borrower has written it.
    Lent { base: Buffer, owner: Box<dyn Send + Sync> },
    /// No memory. The buffer is empty, or is being dropped.
    Nothing,
}

impl Block {
    #[inline]
    pub(super) fn new(device: &Device, address: usize, len: usize, origin: Origin) -> Self {
        let readers = Readers::default();
        let leases = AtomicUsize::new(0);
        Self { device: device.clone(), address, len, origin, readers, leases, era: audit::era() }
    }

    pub(super) fn empty(device: &Device) -> Self {
        Self::new(device, ALIGNMENT, 0, Origin::Nothing)
    }

    pub(super) fn home(&self) -> Option<&Stream> {
        match &self.origin {
            Origin::Resource { home, .. } => Some(home),
            _ => None,
        }
    }

    /// The block that owns the memory.
    #[inline]
    pub(super) fn base(&self) -> &Self {
        match &self.origin {
            Origin::Lent { base, .. } => &base.frozen.block,
            _ => self,
        }
    }

    pub(super) fn resource(&self) -> Option<&Resource> {
        match &self.base().origin {
            Origin::Resource { resource, .. } => Some(resource),
            _ => None,
        }
    }

    pub(super) fn kind(&self) -> MemoryKind {
        match &self.origin {
            Origin::Resource { resource, .. } => resource.kind(),
            Origin::Foreign { kind, .. } => *kind,
            Origin::Lent { base, .. } => base.kind(),
            Origin::Mirrored(_) | Origin::Nothing => MemoryKind::Device.on(&self.device),
        }
    }

    #[inline]
    pub(super) fn region(&self) -> Option<&Region> {
        let Origin::Resource { allocation, .. } = &self.base().origin else { return None };
        // SAFETY: the allocation is live and this block holds its resource, so the pool that owns the region is alive.
        allocation.region().map(|region| unsafe { region.0.as_ref() })
    }

    /// Makes `stream` wait for the event that `written` returns, and keeps the memory allocated until `stream` has
    /// finished with it.
    #[inline]
    pub(super) fn read_on(&self, stream: &Stream, written: impl FnOnce() -> Option<Event>) -> Result<()> {
        self.device.check_same("buffer", stream.device(), "stream")?;
        if self.len == 0 || self.home() == Some(stream) {
            return Ok(());
        }
        self.readers.begin(stream, written)
    }

    /// Frees a resource's memory, after filling it with zeros.
    pub(super) fn free_cleared(mut self) {
        if self.clear().is_err_and(|error| error.kind() == ErrorKind::Capturing) {
            self.free_later(|block| log_on_error(block.clear()));
        }
    }

    /// Fills a resource's memory with zeros, on the home stream and after every use.
    fn clear(&mut self) -> Result<()> {
        let Some(home) = self.home().filter(|_| !self.device.is_inherited()).cloned() else { return Ok(()) };
        self.readers.join(&home)?;
        // SAFETY: the stream is ordered after every use, and the block is deallocated on it afterwards.
        unsafe { home.queue()?.fill(self.address, 0, self.len) }
    }

    /// Frees the block when the home stream cannot be made to wait for every use, as during graph capture. Once every
    /// stream has finished with the block, this gives it a new home stream, calls `prepare`, and frees it.
    #[cold]
    fn free_later(mut self, prepare: fn(&mut Self)) {
        let mut uses: Vec<_> = self.readers.drain().collect();
        uses.extend(self.home().map(Stream::record_lazily));
        free_after(&self.device.clone(), uses, move |idle| {
            if let Origin::Resource { home, .. } = &mut self.origin {
                *home = idle.clone();
            }
            prepare(&mut self);
        });
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // For a received buffer that no stream has used, dropping the fields is enough.
        if matches!(self.origin, Origin::Mirrored(_))
            && self.readers.timelines().is_empty()
            && !self.device.is_inherited()
        {
            return;
        }
        let origin = mem::replace(&mut self.origin, Origin::Nothing);
        let readers = &mut self.readers;
        if self.device.is_inherited() {
            return mem::forget((origin, mem::take(readers)));
        }
        match origin {
            Origin::Resource { allocation, resource, home } => match readers.join(&home) {
                Err(error) if error.kind() != ErrorKind::DeviceLost => {
                    let origin = Origin::Resource { allocation, resource, home };
                    let block = Self::new(&self.device, self.address, self.len, origin);
                    block.readers.add(readers.timelines());
                    block.free_later(|_| ());
                }
                // SAFETY: the allocation came from this resource, and `home` is now ordered after every use.
                _ => unsafe { resource.deallocate(allocation, &home) },
            },
            Origin::Foreign { owner, .. } => drop_owner(readers.drain(), owner),
            Origin::Mirrored(hold) => drop_after(readers.drain(), hold),
            Origin::Lent { base, owner } => {
                base.frozen.block.readers.add(readers.timelines());
                drop_owner(readers.drain(), owner);
            }
            Origin::Nothing => {}
        }
    }
}
