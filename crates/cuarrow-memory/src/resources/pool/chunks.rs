//! A pool's memory: reserved address ranges, called regions, into which physical memory is mapped chunk by
//! chunk.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cuarrow_base::{GIB, Mutex, Size, sleep_while};

use crate::allocation::RegionRef;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Owner, READY, ReleaseUnit, Request};
use crate::share::{Chunk, Ledger, Region};
use crate::stream::Stream;
use crate::suballocator::{AllocFailure, Backing, CentralLock, ResourceBacking, Shrink};

/// The first region is twice as long as the limit, but no longer than this, so that thousands of pools fit in
/// an address space. Each later region doubles the total.
const MAX_FIRST_REGION_LEN: usize = 16 * GIB;

/// How long to wait for receivers to unmap one idle chunk, before leaving the rest for later.
const UNMAP_TIMEOUT: Duration = Duration::from_millis(20);

pub(super) struct Chunks {
    device: Device,
    chunk_len: usize,
    /// The most bytes of chunks that the pool may hold. It is a whole number of chunks.
    budget: usize,
    clears_chunks: bool,
    ledger: Arc<Ledger>,
    /// Held across each change to the heap's gaps, so that they always match the regions' empty slots.
    /// Regions are never removed, and do not move: allocations point at them.
    regions: Mutex<Vec<Arc<Region>>>,
    /// The last chunk that was released for being idle. A stopped receiver would keep it mapped, so no other
    /// idle chunk is released until this one has gone. It does not count against the budget, because
    /// releasing idle memory must not reduce what the pool can allocate.
    last_idle: Mutex<Weak<Chunk>>,
}

impl Chunks {
    pub(super) fn new(device: &Device, chunk_len: usize, budget: usize, clears_chunks: bool) -> Self {
        Self {
            device: device.clone(),
            chunk_len,
            budget,
            clears_chunks,
            ledger: Arc::default(),
            regions: Mutex::default(),
            last_idle: Mutex::default(),
        }
    }

    /// Maps the chunks that `request` needs. They join the free list of `stream`, or the ready list if there
    /// is no stream.
    pub(super) fn extend(
        &self,
        central: &CentralLock<Stream>,
        stream: Option<&Stream>,
        request: Request,
    ) -> Result<()> {
        let mut regions = self.regions.lock();
        let best_gap = || {
            let mut central = central.lock();
            let list = stream.map_or(READY, |stream| central.owner(stream.timeline()).list);
            central.heap.best_gap(list, request, self.chunk_len)
        };
        let range = match best_gap() {
            Some(range) => range,
            None => {
                let len = request.padded_len().next_multiple_of(self.chunk_len);
                self.check_budget(len)?;
                let region = self.reserve(&regions, len)?;
                central.lock().heap.add_gap(region.range(), Some(RegionRef(NonNull::from(&*region))));
                regions.push(region.clone());
                region.range().start..region.range().start + len
            }
        };
        self.check_budget(range.len())?;
        for address in range.clone().step_by(self.chunk_len) {
            // SAFETY: the address starts a slot in a gap, and `regions` is locked. `PooledResource` keeps the
            // regions until the work pending at each free has finished.
            if let Err(error) = unsafe { region_at(&regions, address).back(address) } {
                // SAFETY: these chunks never reached the heap.
                unsafe { self.retire(&regions, range.start..address) };
                return Err(error);
            }
        }
        // SAFETY: these chunks are backed and have not reached the heap. After an error, no fill is pending.
        unsafe { self.clear(&range).inspect_err(|_| self.retire(&regions, range.clone())) }?;
        let mut central = central.lock();
        let owner = stream.map_or(Owner::NOBODY, |stream| central.owner(stream.timeline()));
        central.heap.fill_gap(range, owner);
        Ok(())
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.regions.lock().iter().any(|region| region.range().contains(&address))
    }

    /// The size of the chunks that are mapped here. Those that only a receiver still has mapped are left out.
    pub(super) fn mapped_bytes(&self) -> usize {
        self.ledger.held_bytes().saturating_sub(self.ledger.retiring_bytes())
    }

    /// Fills new chunks with zeros if this pool clears its chunks, and waits for that. On the host device,
    /// Linux has already cleared them.
    ///
    /// # Safety
    ///
    /// `range` is backed, and nothing else uses it.
    unsafe fn clear(&self, range: &Range<usize>) -> Result<()> {
        if !self.clears_chunks || self.device.cuda_ordinal().is_none() {
            return Ok(());
        }
        let stream = Stream::new(&self.device)?;
        // SAFETY: the caller's promise.
        unsafe { stream.queue()?.fill(range.start, 0, range.len()) }?;
        stream.synchronize()
    }

    /// Fails if `len` more bytes of chunks would exceed the budget.
    fn check_budget(&self, len: usize) -> Result<()> {
        let uncounted = if self.is_last_idle_mapped() { self.chunk_len } else { 0 };
        let held = self.ledger.held_bytes().saturating_sub(uncounted);
        if len <= self.budget.saturating_sub(held) {
            return Ok(());
        }
        let mut message = format!("it holds {} and would need {} more", Size(held), Size(len));
        if let retiring @ 1.. = self.ledger.retiring_bytes() {
            message += &format!(", and a receiver has yet to unmap {}", Size(retiring));
        }
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    fn is_last_idle_mapped(&self) -> bool {
        self.last_idle.lock().strong_count() > 0
    }

    /// Releases idle chunks one at a time, for as long as receivers unmap each one promptly. Returns the
    /// released bytes.
    fn release_idle_chunks(&self, central: &CentralLock<Stream>, time: Duration, max_bytes: usize) -> usize {
        let mut bytes = 0;
        while bytes + self.chunk_len <= max_bytes && !self.is_last_idle_mapped() {
            let regions = self.regions.lock();
            let removed = central
                .lock()
                .remove_empty_units(
                    ReleaseUnit::Chunk(self.chunk_len),
                    Shrink::Idle { time, max_bytes: self.chunk_len },
                )
                .pop();
            let Some(Range { start, .. }) = removed else { break };
            // SAFETY: the chunk was free with no work pending, and is now a gap that nothing can be allocated
            // from.
            *self.last_idle.lock() = unsafe { region_at(&regions, start).retire(start) };
            drop(regions);
            bytes += self.chunk_len;
            sleep_while(Instant::now() + UNMAP_TIMEOUT, || self.is_last_idle_mapped());
        }
        bytes
    }

    /// Reserves a new region of at least `min_len` bytes. If addresses are short, it halves the preferred
    /// size until the region fits.
    fn reserve(&self, regions: &[Arc<Region>], min_len: usize) -> Result<Arc<Region>> {
        let so_far: usize = regions.iter().map(|region| region.range().len()).sum();
        let mut len = MAX_FIRST_REGION_LEN.max(so_far).min(2 * self.budget).max(2 * min_len);
        loop {
            match Region::reserve(&self.device, len, self.chunk_len, self.ledger.clone()) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && len > min_len => {
                    len = (len / 2).next_multiple_of(self.chunk_len).max(min_len);
                }
                reserved => return reserved.map(Arc::new),
            }
        }
    }

    /// # Safety
    ///
    /// No allocation lies in `range`, and no work that uses it is pending.
    unsafe fn retire(&self, regions: &[Arc<Region>], range: Range<usize>) {
        for address in range.step_by(self.chunk_len) {
            // SAFETY: the caller's promise.
            _ = unsafe { region_at(regions, address).retire(address) };
        }
    }
}

fn region_at(regions: &[Arc<Region>], address: usize) -> &Region {
    regions.iter().find(|region| region.range().contains(&address)).expect("the heap's spans are the regions")
}

impl Backing<Stream> for Chunks {
    fn unit(&self) -> Option<ReleaseUnit> {
        Some(ReleaseUnit::Chunk(self.chunk_len))
    }

    fn grow(
        &self,
        central: &CentralLock<Stream>,
        stream: &Stream,
        request: Request,
    ) -> Result<(), AllocFailure> {
        Ok(self.extend(central, Some(stream), request)?)
    }

    fn shrink(&self, central: &CentralLock<Stream>, which: Shrink) -> usize {
        if let Shrink::Idle { time, max_bytes } = which {
            return self.release_idle_chunks(central, time, max_bytes);
        }
        let regions = self.regions.lock();
        let removed = central.lock().remove_empty_units(ReleaseUnit::Chunk(self.chunk_len), which);
        // SAFETY: the ranges were free with no work pending, and are now gaps that nothing can be allocated
        // from.
        removed.iter().for_each(|range| unsafe { self.retire(&regions, range.clone()) });
        removed.iter().map(Range::len).sum()
    }

    fn wait_for_unmaps(&self) {
        self.ledger.wait_for_unmaps();
    }
}

impl ResourceBacking for Chunks {
    fn reserved_bytes(&self) -> usize {
        self.ledger.held_bytes()
    }

    fn leased_bytes(&self) -> usize {
        self.ledger.leased_bytes()
    }
}
