//! The memory behind a buffer, and the streams that use it.

use std::alloc::Layout;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use smallvec::SmallVec;

use super::{Buffer, audit};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::device::Device;
use crate::error::{ErrorKind, Result, log_on_error};
use crate::resource::{MemoryKind, Resource};
use crate::share::{Borrowed, Region};
use crate::stream::{Event, Stream, Timeline, drop_after, drop_owner, free_after};
use crate::sync::Mutex;

/// From this many readers on, each doubling forgets those that are gone.
const READERS_BEFORE_PRUNING: usize = 8;

/// It moves with each `BufferMut`, so what only frozen buffers need is kept out of it.
pub(super) struct Block {
    pub(super) device: Device,
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) origin: Origin,
    /// The streams, other than the home stream, that have asked for the address since the last write.
    /// When each finishes with it is read off its timeline once all borrows have ended.
    readers: Mutex<SmallVec<[Arc<Timeline>; 2]>>,
    /// How many leases there are on the block.
    pub(super) leases: AtomicUsize,
    /// When it was made, for audits.
    pub(super) era: u64,
}

pub(super) enum Origin {
    /// `home` allocated or last wrote the memory, and is where it will be deallocated.
    Resource { allocation: Allocation, resource: Resource, home: Stream },
    Foreign {
        kind: MemoryKind,
        owner: Box<dyn Send + Sync>,
        /// Whether it is another process's, and mapped read-only.
        is_received: bool,
    },
    /// Another process's chunks, mapped read-only.
    Borrowed(Borrowed),
    /// The whole of a [`Loan`](super::Loan), as its borrower has written it.
    Lent { base: Buffer, owner: Box<dyn Send + Sync> },
    /// No memory: an empty buffer, or one being dropped.
    Nothing,
}

impl Block {
    #[inline]
    pub(super) fn new(device: &Device, address: usize, len: usize, origin: Origin) -> Self {
        let (readers, leases) = (Mutex::default(), AtomicUsize::new(0));
        Self { device: device.clone(), address, len, origin, readers, leases, era: audit::era() }
    }

    pub(super) fn empty(device: &Device) -> Self {
        Self::new(device, ALIGNMENT, 0, Origin::Nothing)
    }

    #[inline]
    pub(super) fn allocate(len: usize, stream: &Stream, resource: &Resource) -> Result<Self> {
        let layout = Layout::from_size_align(len, ALIGNMENT).map_err(|_| resource.too_large(len))?;
        let allocation = resource.allocate(layout, stream)?;
        if len == 0 {
            return Ok(Self::empty(resource.device()));
        }
        audit::notify(&allocation, resource);
        let address = allocation.address();
        let origin =
            Origin::Resource { allocation, resource: resource.clone_for(stream), home: stream.clone() };
        Ok(Self::new(resource.device(), address, len, origin))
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
            Origin::Borrowed(_) | Origin::Nothing => MemoryKind::Device.on(&self.device),
        }
    }

    #[inline]
    pub(super) fn region(&self) -> Option<&Region> {
        let Origin::Resource { allocation, .. } = &self.base().origin else { return None };
        // SAFETY: the allocation is live and we hold its resource, so the pool that owns the region is alive.
        allocation.region().map(|region| unsafe { region.0.as_ref() })
    }

    /// Orders `stream` after the write that `written` names, and keeps the memory for it.
    #[inline]
    pub(super) fn read_on(&self, stream: &Stream, written: impl FnOnce() -> Option<Event>) -> Result<()> {
        self.device.check_same("buffer", stream.device(), "stream")?;
        if self.len == 0 || self.home() == Some(stream) {
            return Ok(());
        }
        let mut readers = self.readers.lock();
        if !readers.iter().any(|reader| Arc::ptr_eq(reader, stream.timeline())) {
            stream.begin_reading(written())?;
            add_reader(&mut readers, stream.timeline());
        }
        Ok(())
    }

    /// Keeps the memory for these streams, which are already ordered after the write.
    pub(super) fn add_readers<'a>(&self, timelines: impl IntoIterator<Item = &'a Arc<Timeline>>) {
        let mut readers = self.readers.lock();
        for timeline in timelines {
            if !readers.iter().any(|reader| Arc::ptr_eq(reader, timeline)) {
                add_reader(&mut readers, timeline);
            }
        }
    }

    /// Orders `stream` after all that the readers have queued so far.
    pub(super) fn follow_readers(&self, stream: &Stream) -> Result<()> {
        join(&mut self.readers.lock().clone(), stream)
    }

    /// Orders `stream` after every earlier use, and makes it the home stream.
    #[inline]
    pub(super) fn write_on(&mut self, stream: &Stream) -> Result<()> {
        self.device.check_same("buffer", stream.device(), "stream")?;
        let Origin::Resource { home, .. } = &mut self.origin else { return Ok(()) };
        if home != stream {
            stream.wait(&home.mark())?;
            *home = stream.clone();
        }
        join(self.readers.get_mut(), stream)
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
        self.write_on(&home)?;
        // SAFETY: the stream is ordered after every use, and the block is deallocated on it afterwards.
        unsafe { home.queue()?.fill(self.address, 0, self.len) }
    }

    /// For when the home stream cannot be ordered after every use, as during a capture. Once every stream has finished
    /// with the block, this gives it a new home stream, calls `prepare`, and frees it.
    #[cold]
    fn free_later(mut self, prepare: fn(&mut Self)) {
        let mut uses: Vec<_> = self.readers.get_mut().drain(..).map(Event::now).collect();
        uses.extend(self.home().map(Stream::mark));
        free_after(&self.device.clone(), uses, move |idle| {
            if let Origin::Resource { home, .. } = &mut self.origin {
                *home = idle.clone();
            }
            prepare(&mut self);
        });
    }
}

fn add_reader(readers: &mut SmallVec<[Arc<Timeline>; 2]>, reader: &Arc<Timeline>) {
    if readers.len() >= READERS_BEFORE_PRUNING && readers.len().is_power_of_two() {
        readers.retain(|reader| !reader.is_over());
    }
    readers.push(reader.clone());
}

/// Makes `stream` wait for all that `readers` have queued, and forgets them.
#[inline]
fn join(readers: &mut SmallVec<[Arc<Timeline>; 2]>, stream: &Stream) -> Result<()> {
    while let Some(reader) = readers.last() {
        stream.wait_for(reader, reader.now())?;
        readers.pop();
    }
    Ok(())
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        // A received column that no stream has used needs only its fields dropped.
        if matches!(self.origin, Origin::Borrowed(_))
            && self.readers.get_mut().is_empty()
            && !self.device.is_inherited()
        {
            return;
        }
        let (origin, readers) = (mem::replace(&mut self.origin, Origin::Nothing), self.readers.get_mut());
        if self.device.is_inherited() {
            return mem::forget((origin, mem::take(readers)));
        }
        match origin {
            Origin::Resource { allocation, resource, home } => match join(readers, &home) {
                Err(error) if error.kind() != ErrorKind::DeviceLost => {
                    let origin = Origin::Resource { allocation, resource, home };
                    let block = Self::new(&self.device, self.address, self.len, origin);
                    block.add_readers(readers.iter());
                    block.free_later(|_| ());
                }
                // SAFETY: the allocation is this resource's, and `home` is now ordered after every use.
                _ => unsafe { resource.deallocate(allocation, &home) },
            },
            Origin::Foreign { owner, .. } => drop_owner(readers.drain(..).map(Event::now), owner),
            Origin::Borrowed(hold) => drop_after(readers.drain(..).map(Event::now), hold),
            Origin::Lent { base, owner } => {
                base.frozen.block.add_readers(readers.iter());
                drop_owner(readers.drain(..).map(Event::now), owner);
            }
            Origin::Nothing => {}
        }
    }
}
