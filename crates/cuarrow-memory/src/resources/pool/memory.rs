//! Where a pool gets its memory, which depends on the GPU, and who else has a say in it.

use super::admission::Reservations;
use super::chunks::Chunks;
use crate::adaptors::Limit;
use crate::allocation::ALIGNMENT;
use crate::device::Device;
use crate::error::Result;
use crate::heap::{Request, Unit};
use crate::report::MemoryReport;
use crate::resources::Direct;
use crate::resources::segments::Segments;
use crate::stream::Stream;
use crate::suballocator::{Backing, Locked, Refusal, RoomMakers, Shrink, Store};

pub(super) struct Memory {
    source: Source,
    pub(super) room_makers: RoomMakers,
    pub(super) reservations: Reservations,
}

pub(super) enum Source {
    /// Virtual memory, which other processes can map.
    Chunks(Chunks),
    /// Plain allocations, on a GPU with no virtual memory management.
    Segments(Segments),
}

impl Source {
    /// Up to `budget` bytes of plain allocations, each of at least `usual_len`.
    pub(super) fn segments(device: &Device, usual_len: usize, budget: usize) -> Self {
        Self::Segments(Segments::new(Limit::new(&Direct::new(device), budget).into(), usual_len, None))
    }
}

impl Memory {
    pub(super) fn new(source: Source) -> Self {
        Self { source, room_makers: RoomMakers::default(), reservations: Reservations::default() }
    }

    pub(super) fn prefill(&self, central: &Locked<Stream>, device: &Device, bytes: usize) -> Result<()> {
        let request = Request { len: bytes.next_multiple_of(ALIGNMENT), align: ALIGNMENT };
        match &self.source {
            Source::Chunks(chunks) => chunks.extend(central, None, request),
            Source::Segments(segments) => segments.extend(central, &Stream::new(device)?, request),
        }
    }

    /// The size of the memory that the pool can use now.
    pub(super) fn usable_bytes(&self) -> usize {
        match &self.source {
            Source::Chunks(chunks) => chunks.mapped_bytes(),
            Source::Segments(segments) => segments.reserved_bytes(),
        }
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        match &self.source {
            Source::Chunks(chunks) => chunks.contains(address),
            Source::Segments(segments) => segments.contains(address),
        }
    }

    fn store(&self) -> &dyn Store {
        match &self.source {
            Source::Chunks(chunks) => chunks,
            Source::Segments(segments) => segments,
        }
    }
}

impl Backing<Stream> for Memory {
    fn unit(&self) -> Option<Unit> {
        self.store().unit()
    }

    fn grow(&self, central: &Locked<Stream>, stream: &Stream, request: Request) -> Result<(), Refusal> {
        let grown = self.store().grow(central, stream, request);
        super::idle::notice_growth();
        grown
    }

    fn shrink(&self, central: &Locked<Stream>, which: Shrink) -> usize {
        self.store().shrink(central, which)
    }

    fn wait_for_unmaps(&self) {
        self.store().wait_for_unmaps();
    }
}

impl Store for Memory {
    fn reserved_bytes(&self) -> usize {
        self.store().reserved_bytes()
    }

    fn leased_bytes(&self) -> usize {
        self.store().leased_bytes()
    }

    fn exit(&self) -> Option<&Stream> {
        self.store().exit()
    }

    fn add_reservations(&self, report: &mut MemoryReport) {
        self.reservations.add_figures(report);
    }

    fn room_makers(&self) -> Option<&RoomMakers> {
        Some(&self.room_makers)
    }
}
