//! A pool's backing: the source of its memory, which depends on the GPU, together with its reservations and
//! room makers.

use super::admission::Reservations;
use super::chunks::Chunks;
use crate::adaptors::Limit;
use crate::allocation::ALIGNMENT;
use crate::device::Device;
use crate::error::Result;
use crate::heap::{ReleaseUnit, Request};
use crate::report::MemoryReport;
use crate::resources::Direct;
use crate::resources::segments::Segments;
use crate::stream::Stream;
use crate::suballocator::{AllocFailure, Backing, CentralLock, ResourceBacking, RoomMakers, Shrink};

pub(super) struct PoolMemory {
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
    /// Plain allocations of at least `segment_len` bytes each, up to `budget` bytes in all.
    pub(super) fn segments(device: &Device, segment_len: usize, budget: usize) -> Self {
        Self::Segments(Segments::new(Limit::new(&Direct::new(device), budget).into(), segment_len, None))
    }
}

impl PoolMemory {
    pub(super) fn new(source: Source) -> Self {
        Self { source, room_makers: RoomMakers::default(), reservations: Reservations::default() }
    }

    pub(super) fn prefill(&self, central: &CentralLock<Stream>, device: &Device, bytes: usize) -> Result<()> {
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

    fn backing(&self) -> &dyn ResourceBacking {
        match &self.source {
            Source::Chunks(chunks) => chunks,
            Source::Segments(segments) => segments,
        }
    }
}

impl Backing<Stream> for PoolMemory {
    fn unit(&self) -> Option<ReleaseUnit> {
        self.backing().unit()
    }

    fn grow(
        &self,
        central: &CentralLock<Stream>,
        stream: &Stream,
        request: Request,
    ) -> Result<(), AllocFailure> {
        let grown = self.backing().grow(central, stream, request);
        super::idle::notice_growth();
        grown
    }

    fn shrink(&self, central: &CentralLock<Stream>, which: Shrink) -> usize {
        self.backing().shrink(central, which)
    }

    fn wait_for_unmaps(&self) {
        self.backing().wait_for_unmaps();
    }
}

impl ResourceBacking for PoolMemory {
    fn reserved_bytes(&self) -> usize {
        self.backing().reserved_bytes()
    }

    fn leased_bytes(&self) -> usize {
        self.backing().leased_bytes()
    }

    fn free_stream(&self) -> Option<&Stream> {
        self.backing().free_stream()
    }

    fn add_reservations(&self, report: &mut MemoryReport) {
        self.reservations.add_to_report(report);
    }

    fn room_makers(&self) -> Option<&RoomMakers> {
        Some(&self.room_makers)
    }
}
