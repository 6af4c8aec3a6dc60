//! The chunks that a sender has sent. Each counts against its pool's limit until the receiver unmaps it.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use cuarrow_memory::Result;
use cuarrow_memory::share::{Chunk, Lease, Region};

use crate::protocol::id_queue::{IdQueue, Notify};
use crate::protocol::message::{ChunkInfo, RegionSlot};
use crate::protocol::{MAX_CHUNKS_IN_FLIGHT, violation};

pub(super) struct Chunks {
    /// The slots whose chunks the receiver has.
    slots: BTreeSet<RegionSlot>,
    /// Consecutive slots that are all in `slots`. Most buffers lie in this run, and so need no search.
    run: Run,
    /// The chunks that the receiver has, by id.
    current: HashMap<u64, SentChunk>,
    /// The chunks for which `Retire` has been sent, and which the receiver has not yet unmapped.
    retiring: HashMap<u64, Arc<Chunk>>,
    /// The chunks that their pool has retired, and for which `Retire` has not yet been sent.
    retired: Vec<u64>,
    /// A pool pushes a chunk's id here when it retires the chunk.
    retirements: Arc<IdQueue>,
    /// How many `Chunk` messages have been sent.
    passed: u64,
    /// How many of those messages the receiver has handled.
    mapped: u64,
}

/// Consecutive slots of one region. No region has the id 0, so the default matches nothing.
#[derive(Default)]
struct Run {
    region: u64,
    slots: Range<usize>,
}

struct SentChunk {
    slot: RegionSlot,
    chunk: Arc<Chunk>,
}

impl Chunks {
    pub(super) fn new(notifier: Weak<dyn Notify>) -> Self {
        Self {
            slots: BTreeSet::new(),
            run: Run::default(),
            current: HashMap::new(),
            retiring: HashMap::new(),
            retired: Vec::new(),
            retirements: IdQueue::new(notifier),
            passed: 0,
            mapped: 0,
        }
    }

    /// The first slot under a leased buffer whose chunk the receiver does not have.
    pub(super) fn first_missing<'a>(&mut self, lease: &'a Lease) -> Option<(&'a Region, usize)> {
        let (region, slots) = lease.slots()?;
        let id = region.id();
        let Run { region: run_id, slots: run } = &mut self.run;
        if *run_id != id || !(run.start..=run.end).contains(&slots.start) {
            *run_id = id;
            *run = slots.start..slots.start;
        }
        while run.end < slots.end && self.slots.contains(&RegionSlot { region: id, slot: run.end }) {
            run.end += 1;
        }
        (run.end < slots.end).then_some((region, run.end))
    }

    /// Exports a chunk, and counts it as sent. Returns `None` while too many chunks are in flight.
    pub(super) fn export(&mut self, region: &Region, slot: usize) -> Result<Option<(ChunkInfo, OwnedFd)>> {
        if self.passed - self.mapped >= MAX_CHUNKS_IN_FLIGHT as u64 {
            return Ok(None);
        }
        let chunk = region.watch(slot, Arc::<IdQueue>::downgrade(&self.retirements))?;
        let descriptor = chunk.export()?;
        let id = chunk.id();
        let region_len = region.range().len();
        let chunk_len = region.chunk_len();
        tracing::trace!(chunk = id, region = region.id(), slot, "passing a chunk");
        self.passed += 1;
        let region_slot = RegionSlot { region: region.id(), slot };
        self.slots.insert(region_slot);
        self.current.insert(id, SentChunk { slot: region_slot, chunk });
        Ok(Some((ChunkInfo { id, region: region.id(), region_len, chunk_len, slot }, descriptor)))
    }

    /// The id of the next chunk for which to send `Retire`.
    ///
    /// A pool reports each retirement before it reuses the slot. So if every `Retire` is sent before any batch, each
    /// arrives before the chunk that replaces it.
    pub(super) fn next_retirement(&mut self) -> Option<u64> {
        self.retirements.drain_into(&mut self.retired);
        loop {
            let id = self.retired.pop()?;
            if let Some(SentChunk { slot, chunk }) = self.current.remove(&id) {
                self.slots.remove(&slot);
                self.run = Run::default();
                self.retiring.insert(id, chunk);
                tracing::trace!(chunk = id, "retiring a chunk");
                return Some(id);
            }
        }
    }

    pub(super) fn are_any_retiring(&self) -> bool {
        !self.retiring.is_empty()
    }

    /// Applies the fields of a `Progress` that concern chunks.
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

    /// Drops every chunk that is not under one of these leases. A disconnected receiver unmaps those chunks, but cannot
    /// report that it has.
    pub(super) fn keep_only_under<'a>(&mut self, leases: impl Iterator<Item = &'a Lease>) {
        let slots = leases.filter_map(Lease::slots);
        let leased: BTreeSet<_> = slots
            .flat_map(|(region, slots)| slots.map(|slot| RegionSlot { region: region.id(), slot }))
            .collect();
        self.current.retain(|_, sent| leased.contains(&sent.slot));
        self.retiring.clear();
    }
}
