//! A sub-allocator's memory, taken from another resource in *segments*. Each segment is one upstream
//! allocation, and no block crosses from one segment to another.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use cuarrow_base::{Mutex, Size, sleep_while};

use crate::allocation::{Allocation, RegionRef};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{ReleaseUnit, Request};
use crate::resource::Resource;
use crate::stream::Stream;
use crate::suballocator::{AllocFailure, Backing, CentralLock, ResourceBacking, Shrink};

/// How long to wait for another thread to finish freeing segments. The driver may wait for the whole device
/// before it frees one.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(10);

/// One allocation from an upstream resource, which is freed on drop.
pub(super) struct Segment {
    allocation: Option<Allocation>,
    upstream: Resource,
    /// The stream on which the segment is freed. It belongs to the segment's holder, and runs no other work.
    /// The stream that allocated the segment is not kept for this, because it may be another library's.
    free_stream: Stream,
}

impl Segment {
    /// Takes memory that is usable in order on `stream`.
    ///
    /// # Safety
    ///
    /// Before the segment is dropped, two kinds of work have either finished or been waited for by
    /// `free_stream`: the work queued on `stream` so far, and all work that uses the memory.
    pub(super) unsafe fn take(
        upstream: &Resource,
        request: Request,
        stream: &Stream,
        free_stream: &Stream,
    ) -> Result<Self> {
        let layout = Layout::from_size_align(request.len, request.align)
            .map_err(|_| upstream.too_large_error(request.len))?;
        Ok(Self {
            allocation: Some(upstream.allocate(layout, stream)?),
            upstream: upstream.clone(),
            free_stream: free_stream.clone(),
        })
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.allocation.as_ref().map_or(0..0, |whole| whole.address()..whole.address() + whole.size())
    }

    pub(super) fn region(&self) -> Option<RegionRef> {
        self.allocation.as_ref().and_then(Allocation::region)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            // SAFETY: the allocation came from `upstream`, and the caller of `take` promised that
            // `free_stream` is ordered after every use.
            unsafe { self.upstream.deallocate(allocation, &self.free_stream) };
        }
    }
}

pub(super) struct Segments {
    upstream: Resource,
    /// The size of a segment, unless a request needs more.
    segment_len: usize,
    /// The size of every block, for a [`FixedSize`](crate::FixedSize).
    block_len: Option<usize>,
    /// The stream on which segments are freed. It is created with the first segment.
    free_stream: OnceLock<Stream>,
    /// The segments, by address.
    held: Mutex<BTreeMap<usize, Segment>>,
    held_bytes: AtomicUsize,
    /// How many threads are freeing segments. Those segments have left the heap, but the upstream may still
    /// count them.
    shrinking: AtomicUsize,
}

impl Segments {
    pub(super) fn new(upstream: Resource, segment_len: usize, block_len: Option<usize>) -> Self {
        Self {
            upstream,
            segment_len,
            block_len,
            free_stream: OnceLock::new(),
            held: Mutex::default(),
            held_bytes: AtomicUsize::new(0),
            shrinking: AtomicUsize::new(0),
        }
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.held
            .lock()
            .range(..=address)
            .next_back()
            .is_some_and(|(_, segment)| segment.range().contains(&address))
    }

    /// Allocates a segment in which `request` fits, and adds it to the free list of `stream`.
    pub(super) fn extend(
        &self,
        central: &CentralLock<Stream>,
        stream: &Stream,
        request: Request,
    ) -> Result<()> {
        let free_stream = match self.free_stream.get() {
            Some(free_stream) => free_stream,
            None => Stream::new(stream.device()).map(|fresh| self.free_stream.get_or_init(|| fresh))?,
        };
        // SAFETY: the segment enters the heap in this stream's free list, and leaves only once it is ready.
        // When `PooledResource` is dropped, it makes `free_stream` wait for the work pending in each list, or
        // keeps the segments until that work has finished.
        let take =
            |len| unsafe { Segment::take(&self.upstream, Request { len, ..request }, stream, free_stream) };
        let segment = match take(request.len.max(self.segment_len)) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && request.len < self.segment_len => {
                take(request.len)
            }
            taken => taken,
        }?;
        let (range, region) = (segment.range(), segment.region());
        self.held_bytes.fetch_add(range.len(), Ordering::Relaxed);
        self.held.lock().insert(range.start, segment);
        let mut central = central.lock();
        let owner = central.owner(stream.timeline());
        central.heap.add_span(range, region, owner);
        Ok(())
    }
}

impl Backing<Stream> for Segments {
    fn unit(&self) -> Option<ReleaseUnit> {
        Some(ReleaseUnit::Span)
    }

    fn grow(
        &self,
        central: &CentralLock<Stream>,
        stream: &Stream,
        request: Request,
    ) -> Result<(), AllocFailure> {
        Ok(self.extend(central, stream, request)?)
    }

    fn shrink(&self, central: &CentralLock<Stream>, which: Shrink) -> usize {
        self.shrinking.fetch_add(1, Ordering::SeqCst);
        let empty = central.lock().remove_empty_units(ReleaseUnit::Span, which);
        let segments = empty.into_iter().filter_map(|range| self.held.lock().remove(&range.start));
        let bytes = segments.map(|segment| segment.range().len()).sum();
        self.held_bytes.fetch_sub(bytes, Ordering::Relaxed);
        self.shrinking.fetch_sub(1, Ordering::SeqCst);
        bytes
    }

    fn wait_for_unmaps(&self) {
        sleep_while(Instant::now() + SHRINK_TIMEOUT, || self.shrinking.load(Ordering::SeqCst) > 0);
    }
}

impl ResourceBacking for Segments {
    fn reserved_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    fn free_stream(&self) -> Option<&Stream> {
        self.free_stream.get()
    }

    fn leased_bytes(&self) -> usize {
        self.upstream.leased_bytes()
    }

    #[inline]
    fn request(&self, layout: Layout) -> Result<Request> {
        let request = Request::of(layout);
        match self.block_len {
            None => Ok(request),
            Some(len) if request.len <= len => Ok(Request { len, ..request }),
            Some(len) => Err(oversized_error(layout.size(), len)),
        }
    }
}

/// The error for a request above the block size. It is not an out-of-memory error, since freeing memory would
/// not help.
#[cold]
fn oversized_error(size: usize, block_len: usize) -> Error {
    Error::invalid(format!("a request for {} is larger than a block of {}", Size(size), Size(block_len)))
}
