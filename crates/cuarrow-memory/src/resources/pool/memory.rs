//! Where a pool gets its memory, which depends on the GPU.

use super::chunks::Chunks;
use crate::adaptors::Limit;
use crate::allocation::ALIGNMENT;
use crate::device::Device;
use crate::error::Result;
use crate::heap::{Heap, Lane, Request};
use crate::resources::Direct;
use crate::resources::segments::Segments;
use crate::stream::Stream;
use crate::suballocator::{Backing, Locked, Store};

pub(super) enum Memory {
    /// Virtual memory, which other processes can map.
    Chunks(Chunks),
    /// Plain allocations, on a GPU with no virtual memory management.
    Segments(Segments),
}

macro_rules! either {
    ($memory:expr, $inner:ident => $call:expr) => {
        match $memory {
            Memory::Chunks($inner) => $call,
            Memory::Segments($inner) => $call,
        }
    };
}

impl Memory {
    /// Up to `budget` bytes of plain allocations, each of at least `usual_len`.
    pub(super) fn segments(device: &Device, usual_len: usize, budget: usize) -> Self {
        Self::Segments(Segments::new(Limit::new(&Direct::new(device), budget).into(), usual_len, None))
    }

    pub(super) fn prefill(&self, lanes: &Locked<Stream>, device: &Device, bytes: usize) -> Result<()> {
        let request = Request { len: bytes.next_multiple_of(ALIGNMENT), align: ALIGNMENT };
        match self {
            Self::Chunks(chunks) => chunks.extend(lanes, None, request),
            Self::Segments(segments) => segments.grow(lanes, &Stream::new(device)?, request),
        }
    }
}

impl Backing<Stream> for Memory {
    fn grow(&self, lanes: &Locked<Stream>, stream: &Stream, request: Request) -> Result<()> {
        either!(self, memory => memory.grow(lanes, stream, request))
    }

    fn shrink(&self, lanes: &Locked<Stream>) -> usize {
        either!(self, memory => memory.shrink(lanes))
    }

    fn can_shrink(&self, heap: &Heap, lane: Lane) -> bool {
        either!(self, memory => memory.can_shrink(heap, lane))
    }

    fn settle(&self) {
        either!(self, memory => memory.settle());
    }
}

impl Store for Memory {
    fn reserved_bytes(&self) -> usize {
        either!(self, memory => memory.reserved_bytes())
    }

    fn leased_bytes(&self) -> usize {
        either!(self, memory => memory.leased_bytes())
    }

    fn exit(&self) -> Option<&Stream> {
        either!(self, memory => memory.exit())
    }
}
