//! Bringing the bytes of buffers to the host.

use arrow_buffer::Buffer as HostBuffer;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result, transfer};

use super::ranges::{Ranges, join};

/// Where downloads go.
#[derive(Clone, Copy)]
pub(crate) enum Landing<'a> {
    Ordinary(&'a ExecContext),
    /// Straight into the memory of a pinned resource.
    Pinned(&'a ExecContext, &'a Resource),
    /// Nowhere: the function presents bytes that are on the host already.
    InPlace(&'a (dyn Fn(&Buffer) -> Result<HostBuffer> + Sync)),
}

impl Landing<'_> {
    /// Downloads buffers into memory that arrow-rs owns.
    pub(super) fn fetch(self, buffers: &[&Buffer]) -> Result<Vec<HostBuffer>> {
        let fetched = match self {
            Self::Ordinary(ctx) => transfer::download(buffers, ctx, None)?,
            Self::Pinned(ctx, pinned) => transfer::download(buffers, ctx, Some(pinned))?,
            Self::InPlace(present) => return buffers.iter().copied().map(present).collect(),
        };
        Ok(fetched.into_iter().map(|bytes| bytes::Bytes::from_owner(bytes).into()).collect())
    }

    /// Ranges of a buffer, laid end to end, and aligned for any element.
    pub(super) fn read(self, buffer: &Buffer, ranges: &Ranges) -> Result<HostBuffer> {
        /// A copy of its own takes as long as moving this many more bytes.
        const COST_OF_A_COPY: usize = 32 << 10;
        let (span, total) = (ranges.span(), ranges.total());
        if span.len().saturating_sub(total) >= ranges.iter().len() * COST_OF_A_COPY {
            let parts = ranges.iter().map(|range| buffer.slice(range.start, range.len()));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            return Ok(join(
                self.fetch(&parts.iter().collect::<Vec<_>>())?.iter().map(|part| &part[..]),
                total,
            ));
        }
        let bytes = self.fetch(&[&buffer.slice(span.start, span.len())?])?.swap_remove(0);
        // What is read in place may be aligned to only 8 bytes, and views are read 16 at a time.
        if ranges.single().is_some() && bytes.as_ptr().cast::<u128>().is_aligned() {
            return Ok(bytes);
        }
        Ok(join(ranges.iter().map(|range| &bytes[range.start - span.start..range.end - span.start]), total))
    }
}
