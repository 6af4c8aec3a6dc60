//! The form in which a batch is spilled. An image is the batch's buffers laid end to end. It is copied off the device,
//! and back, a page at a time.

use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::Buffer as HostBuffer;
use cuarrow_memory::transfer::copy_in_runs;
use cuarrow_memory::{ALIGNMENT, Buffer, BufferMut, ErrorKind, ExecContext, Resource, Result};

use super::flat::{FlatColumns, Shape};
use crate::transfer::PlannedBuffer;

/// The size of every page of an image but the last. Starting a copy takes a few hundredths of the time that copying a
/// page takes.
const PAGE_BYTES: usize = 8 << 20;
/// Small buffers come back in shared allocations of about this size, with one copy for each allocation. A larger buffer
/// gets its own.
const SHARED_ALLOCATION_BYTES: usize = 4 << 20;
/// The alignment that Arrow recommends.
const BUFFER_ALIGNMENT: usize = 64;

/// The layout of an image: the shapes of its columns, and the range of bytes of each buffer.
pub(super) struct Image {
    columns: Arc<[Shape]>,
    buffers: Vec<Range<usize>>,
    pub(super) len: usize,
}

impl Image {
    /// The range of the image's bytes that each page holds.
    pub(super) fn pages(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.len;
        (0..len).step_by(PAGE_BYTES).map(move |start| start..len.min(start + PAGE_BYTES))
    }

    /// Copies these columns to `out`. `read` gives a page in pinned memory. The other columns' buffers are left empty.
    pub(super) fn load_columns(
        &self,
        columns: &[usize],
        read: impl Fn(usize) -> Result<Buffer>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<FlatColumns> {
        let mut wanted = Vec::new();
        columns.iter().for_each(|&column| self.columns[column].list_buffers(&mut wanted));
        wanted.retain(|&buffer| !self.buffers[buffer].is_empty());
        wanted.sort_unstable_by_key(|&buffer| self.buffers[buffer].start);
        let allocations = allocations(wanted.iter().map(|&buffer| self.buffers[buffer].clone()));

        // SAFETY: the copies from the pages write every byte, and the buffers are dropped unread if a copy fails.
        #[allow(unsafe_code)]
        let targets =
            allocations.iter().map(|allocation| unsafe { BufferMut::uninit(allocation.len(), ctx, out) });
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        for (index, page) in self.pages().enumerate() {
            let first = allocations.partition_point(|allocation| allocation.end <= page.start);
            let end = allocations.partition_point(|allocation| allocation.start < page.end);
            if first == end {
                continue;
            }
            let bytes = read(index)?;
            for (allocation, target) in allocations[first..end].iter().zip(&mut targets[first..end]) {
                let Some((in_allocation, in_page)) = overlap(allocation, &page) else { continue };
                target.copy_from(in_allocation.start, &bytes.slice(in_page.start, in_page.len())?, ctx)?;
            }
        }

        let targets: Vec<_> = targets.into_iter().map(BufferMut::freeze).collect();
        let mut buffers = vec![Buffer::empty(ctx.device()); self.buffers.len()];
        for buffer in wanted {
            let bytes = &self.buffers[buffer];
            let allocation = allocations.partition_point(|allocation| allocation.end <= bytes.start);
            buffers[buffer] =
                targets[allocation].slice(bytes.start - allocations[allocation].start, bytes.len())?;
        }
        Ok(FlatColumns { columns: self.columns.clone(), buffers, is_trimmed: true })
    }
}

/// Groups the ranges of buffers, which are sorted by their starts, into larger ranges that each get one allocation.
fn allocations(buffers: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut allocations: Vec<Range<usize>> = Vec::new();
    for next in buffers {
        let is_joined = |allocation: &Range<usize>| {
            next.start < allocation.end
                || next.start < allocation.end + ALIGNMENT
                    && allocation.len().max(next.len()) < SHARED_ALLOCATION_BYTES
        };
        match allocations.last_mut() {
            Some(allocation) if is_joined(allocation) => allocation.end = allocation.end.max(next.end),
            _ => allocations.push(next),
        }
    }
    allocations
}

/// The part that two ranges have in common, counted from the start of `a` and from the start of `b`.
fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
    let (start, end) = (a.start.max(b.start), a.end.min(b.end));
    (start < end).then(|| (start - a.start..end - a.start, start - b.start..end - b.start))
}

/// Writes an image. It has the image's layout, and the sources of its bytes.
pub(super) struct ImageWriter {
    pub(super) image: Image,
    /// Each source buffer with its offset in the image, in rising order.
    on_device: Vec<(usize, Buffer)>,
    on_host: Vec<(usize, HostBuffer)>,
    /// The bytes between buffers. They are zeroed, so that nothing of an earlier batch is left in a reused page.
    gaps: Vec<Range<usize>>,
}

impl ImageWriter {
    /// Waits for the columns to be written, and lays out the bytes that their rows need.
    pub(super) fn of(flat: &FlatColumns, ctx: &ExecContext) -> Result<Self> {
        flat.buffers.iter().try_for_each(Buffer::wait_for_write)?;
        let (columns, pieces) = match (!flat.is_trimmed).then(|| flat.trim(ctx)) {
            Some(Ok(trimmed)) => trimmed,
            Some(Err(error)) if error.kind() != ErrorKind::InvalidData => return Err(error),
            // Malformed offsets cannot be followed, so the buffers are spilled whole. Whatever uses them later reports
            // the error.
            Some(Err(_)) | None => flat.untrimmed(),
        };
        let image = Image { columns, buffers: vec![0..0; pieces.len()], len: 0 };
        let mut writer = Self { image, on_device: Vec::new(), on_host: Vec::new(), gaps: Vec::new() };
        let mut originals = Vec::with_capacity(pieces.len());
        for (position, piece) in pieces.into_iter().enumerate() {
            match piece {
                PlannedBuffer::Original(buffer) => {
                    originals.extend((!buffer.is_empty()).then_some((position, buffer)))
                }
                PlannedBuffer::Rewritten(bytes) => {
                    let offset = writer.place(position, None, bytes.len());
                    writer.on_host.push((offset, bytes));
                }
            }
        }
        // Buffers that are neighbours on the device keep their distance in the image, so that one copy moves them all.
        originals.sort_unstable_by_key(|(_, buffer)| buffer.address());
        for (position, buffer) in originals {
            let same_distance =
                writer.on_device.last().map(|(offset, last)| offset + (buffer.address() - last.address()));
            let same_distance = same_distance.filter(|&offset| {
                offset < writer.image.len + ALIGNMENT && offset.is_multiple_of(BUFFER_ALIGNMENT)
            });
            let offset = writer.place(position, same_distance, buffer.len());
            writer.on_device.push((offset, buffer));
        }
        Ok(writer)
    }

    /// Puts a buffer at `offset`, or else at the end of the image, and returns its offset.
    fn place(&mut self, position: usize, offset: Option<usize>, len: usize) -> usize {
        let end = self.image.len;
        let offset = offset.unwrap_or(end.next_multiple_of(BUFFER_ALIGNMENT));
        self.gaps.extend((end < offset).then_some(end..offset));
        (self.image.buffers[position], self.image.len) = (offset..offset + len, end.max(offset + len));
        offset
    }

    /// Writes all the bytes of each page to the start of the pinned memory that is paired with it, and waits for the
    /// copies.
    pub(super) fn fill(&self, pages: &mut [(Range<usize>, BufferMut)], ctx: &ExecContext) -> Result<()> {
        let sources = |page: &Range<usize>| {
            let part = |(offset, buffer): &(usize, Buffer)| {
                let (in_buffer, in_page) = overlap(&(*offset..offset + buffer.len()), page)?;
                Some(buffer.slice(in_buffer.start, in_buffer.len()).map(|part| (in_page.start, part)))
            };
            self.on_device.iter().filter_map(part).collect::<Result<Vec<_>>>()
        };
        let targets = pages.iter_mut().map(|(page, memory)| Ok((memory, sources(page)?)));
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        // SAFETY: every byte between two sources belongs to a buffer on the host or to a gap, and the loop below writes both.
        // After an error, the caller drops the pages without reading them.
        #[allow(unsafe_code)]
        unsafe { copy_in_runs(&mut targets, ctx) }?;
        for (page, memory) in pages {
            let memory = memory.as_host_slice_mut()?;
            for (offset, bytes) in &self.on_host {
                if let Some((in_bytes, in_page)) = overlap(&(*offset..offset + bytes.len()), page) {
                    memory[in_page].copy_from_slice(&bytes[in_bytes]);
                }
            }
            self.gaps
                .iter()
                .filter_map(|gap| overlap(gap, page))
                .for_each(|(_, in_page)| memory[in_page].fill(0));
        }
        Ok(())
    }
}
