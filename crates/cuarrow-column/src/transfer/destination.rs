//! The kinds of host memory that downloads can go to, and reading ranges of buffers into them.

use arrow_buffer::Buffer as HostBuffer;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result, transfer};

use super::ranges::{Ranges, join};

/// The host memory that a download goes to.
#[derive(Clone, Copy)]
pub(crate) enum Destination<'a> {
    /// Ordinary host memory.
    Pageable(&'a ExecContext),
    /// Memory from a pinned resource, which the device writes directly.
    Pinned(&'a ExecContext, &'a Resource),
    /// No download is needed: the bytes are on the host already, and the function wraps them.
    InPlace(&'a (dyn Fn(&Buffer) -> Result<HostBuffer> + Sync)),
}

impl Destination<'_> {
    /// Downloads whole buffers, and wraps them as arrow-rs's buffers.
    pub(super) fn fetch(self, buffers: &[&Buffer]) -> Result<Vec<HostBuffer>> {
        let fetched = match self {
            Self::Pageable(ctx) => transfer::download(buffers, ctx, None)?,
            Self::Pinned(ctx, pinned) => transfer::download(buffers, ctx, Some(pinned))?,
            Self::InPlace(wrap) => return buffers.iter().copied().map(wrap).collect(),
        };
        Ok(fetched.into_iter().map(|bytes| bytes::Bytes::from_owner(bytes).into()).collect())
    }

    /// Downloads ranges of a buffer. The result has them end to end, and is aligned for any element.
    pub(super) fn read(self, buffer: &Buffer, ranges: &Ranges) -> Result<HostBuffer> {
        /// Starting a separate copy takes as long as copying this many bytes.
        const COPY_OVERHEAD_BYTES: usize = 32 << 10;
        let (span, total) = (ranges.span(), ranges.total());
        if span.len().saturating_sub(total) >= ranges.iter().len() * COPY_OVERHEAD_BYTES {
            let parts = ranges.iter().map(|range| buffer.slice(range.start, range.len()));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            return Ok(join(
                self.fetch(&parts.iter().collect::<Vec<_>>())?.iter().map(|part| &part[..]),
                total,
            ));
        }
        let bytes = self.fetch(&[&buffer.slice(span.start, span.len())?])?.swap_remove(0);
        // Bytes that are read in place may be aligned to only 8 bytes, but views need an alignment of 16.
        if ranges.single().is_some() && bytes.as_ptr().cast::<u128>().is_aligned() {
            return Ok(bytes);
        }
        Ok(join(ranges.iter().map(|range| &bytes[range.start - span.start..range.end - span.start]), total))
    }
}
