//! The chunks that a receiver has, which count against their pool until it unmaps them.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use cuarrow_memory::Result;
use cuarrow_memory::share::{Chunk, Lease, Region};

use crate::protocol::mailbox::{Doorbell, Mailbox};
use crate::protocol::message::ChunkPlace;
use crate::protocol::{MOST_CHUNKS_IN_FLIGHT, violation};

/// A region's id, and a slot in it.
type Place = (u64, usize);

pub(super) struct Chunks {
    places: BTreeSet<Place>,
    /// A run of slots in one region that are all in `places`, which spares most buffers the search.
    run: (u64, Range<usize>),
    current: HashMap<u64, (Place, Arc<Chunk>)>,
    retiring: HashMap<u64, Arc<Chunk>>,
    /// Retired by their pool, and yet to be announced.
    retired: Vec<u64>,
    mailbox: Arc<Mailbox>,
    passed: u64,
    mapped: u64,
}

impl Chunks {
    pub(super) fn new(bell: Weak<dyn Doorbell>) -> Self {
        Self {
            places: BTreeSet::new(),
            run: (0, 0..0),
            current: HashMap::new(),
            retiring: HashMap::new(),
            retired: Vec::new(),
            mailbox: Mailbox::new(bell),
            passed: 0,
            mapped: 0,
        }
    }

    /// The first slot under a buffer whose chunk the receiver lacks.
    pub(super) fn missing<'a>(&mut self, lease: &'a Lease) -> Option<(&'a Region, usize)> {
        let (region, slots) = lease.slots()?;
        let (id, (run_id, run)) = (region.id(), &mut self.run);
        if *run_id != id || !(run.start..=run.end).contains(&slots.start) {
            (*run_id, *run) = (id, slots.start..slots.start);
        }
        while run.end < slots.end && self.places.contains(&(id, run.end)) {
            run.end += 1;
        }
        (run.end < slots.end).then_some((region, run.end))
    }

    /// `None` while too many chunks are on their way.
    pub(super) fn pass(&mut self, region: &Region, slot: usize) -> Result<Option<(ChunkPlace, OwnedFd)>> {
        if self.passed - self.mapped >= MOST_CHUNKS_IN_FLIGHT as u64 {
            return Ok(None);
        }
        let chunk = region.watch(slot, Arc::<Mailbox>::downgrade(&self.mailbox))?;
        let descriptor = chunk.export()?;
        let (id, region_len, chunk_len) = (chunk.id(), region.range().len(), region.chunk_len());
        tracing::trace!(chunk = id, region = region.id(), slot, "passing a chunk");
        self.passed += 1;
        self.places.insert((region.id(), slot));
        self.current.insert(id, ((region.id(), slot), chunk));
        Ok(Some((ChunkPlace { id, region: region.id(), region_len, chunk_len, slot }, descriptor)))
    }

    /// The next retirement to announce. A pool posts each before it reuses the slot, so announcing them
    /// all before any batch puts each ahead of the chunk that replaces it.
    pub(super) fn next_retirement(&mut self) -> Option<u64> {
        self.mailbox.empty_into(&mut self.retired);
        loop {
            let id = self.retired.pop()?;
            if let Some((place, chunk)) = self.current.remove(&id) {
                self.places.remove(&place);
                self.run = (0, 0..0);
                self.retiring.insert(id, chunk);
                tracing::trace!(chunk = id, "retiring a chunk");
                return Some(id);
            }
        }
    }

    pub(super) fn are_any_retiring(&self) -> bool {
        !self.retiring.is_empty()
    }

    /// Takes in the receiver's report.
    pub(super) fn confirm(&mut self, mapped: u64, unmapped: &[u64]) -> Result<()> {
        if !(self.mapped..=self.passed).contains(&mapped) {
            return Err(violation("its count of chunks ran backwards, or ahead of what was sent"));
        }
        self.mapped = mapped;
        match unmapped.iter().find(|id| self.retiring.remove(id).is_none()) {
            Some(id) => Err(violation(format!("it unmapped chunk {id}, which was not retired"))),
            None => Ok(()),
        }
    }

    /// A receiver that is cut off unmaps every chunk in which it holds no lease, and cannot say so.
    pub(super) fn keep_only_under<'a>(&mut self, leases: impl Iterator<Item = &'a Lease>) {
        let slots = leases.filter_map(Lease::slots);
        let leased: BTreeSet<Place> =
            slots.flat_map(|(region, slots)| slots.map(|slot| (region.id(), slot))).collect();
        self.current.retain(|_, (place, _)| leased.contains(place));
        self.retiring.clear();
    }
}
