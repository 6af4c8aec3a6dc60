//! Lists of ranges: the rows that are wanted, and the items or bytes that those rows use.

use std::ops::Range;

use arrow_buffer::{Buffer, MutableBuffer};
use smallvec::SmallVec;

/// Ranges that will be laid end to end, in rising order. No range is empty, and two may overlap.
#[derive(Clone, Debug, Default)]
pub(super) struct Ranges(SmallVec<[Range<usize>; 1]>);

impl Ranges {
    /// Adds a range. If it starts where the last range ends, it extends that range.
    pub(super) fn push(&mut self, range: Range<usize>) {
        match self.0.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.0.push(range),
        }
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Range<usize>> {
        self.0.iter()
    }

    /// The only range, or an empty range if there is none. Gives `None` if there are several.
    pub(super) fn single(&self) -> Option<Range<usize>> {
        (self.0.len() <= 1).then(|| self.span())
    }

    /// The range from the start of the first range to the end of the last.
    pub(super) fn span(&self) -> Range<usize> {
        self.0.first().map_or(0, |first| first.start)..self.0.last().map_or(0, |last| last.end)
    }

    pub(super) fn total(&self) -> usize {
        self.iter().map(Range::len).sum()
    }

    pub(super) fn shifted(&self, by: usize) -> Self {
        self.iter().map(|range| range.start + by..range.end + by).collect()
    }

    pub(super) fn scaled(&self, by: usize) -> Self {
        self.iter().map(|range| range.start * by..range.end * by).collect()
    }

    /// Treats the ranges as rows, and returns the byte ranges of their offsets. Each range has one more offset than
    /// rows.
    pub(super) fn offset_bytes(&self, width: usize) -> Self {
        self.iter().map(|rows| rows.start * width..(rows.end + 1) * width).collect()
    }

    /// These byte ranges of a buffer on the host, laid end to end. A single range is not copied.
    pub(super) fn bytes_of(&self, buffer: &Buffer) -> Buffer {
        match self.single().filter(|range| !range.is_empty()) {
            Some(range) => buffer.slice_with_length(range.start, range.len()),
            None => join(self.iter().map(|range| &buffer[range.clone()]), self.total()),
        }
    }
}

/// Copies parts that add up to `total` bytes into one buffer, which is aligned for any element.
pub(super) fn join<'a>(parts: impl Iterator<Item = &'a [u8]>, total: usize) -> Buffer {
    let mut joined = MutableBuffer::new(total);
    parts.for_each(|part| joined.extend_from_slice(part));
    joined.into()
}

impl From<Range<usize>> for Ranges {
    fn from(range: Range<usize>) -> Self {
        [range].into_iter().collect()
    }
}

impl FromIterator<Range<usize>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(all: I) -> Self {
        let mut ranges = Self::default();
        all.into_iter().for_each(|range| ranges.push(range));
        ranges
    }
}

/// Whether rows use at least seven eighths of `size` items or bytes. Moving the gaps too is then cheaper than skipping them.
#[inline]
pub(super) fn is_mostly_used(used: usize, size: usize) -> bool {
    used >= size - size / 8
}

/// Collects the ranges of a child that some rows point to, in any order. String and binary views have a version of
/// their own, in `views`, which handles many buffers on many threads.
#[derive(Clone, Default)]
pub(super) struct UsedRanges(Ranges);

impl UsedRanges {
    pub(super) fn add(&mut self, range: Range<usize>) {
        self.0.push(range);
    }

    /// The ranges to keep, with each item once. Unless `drops_gaps` is set, the gaps are kept too if they add up to an
    /// eighth or less.
    pub(super) fn finish(self, drops_gaps: bool) -> KeptRanges {
        let mut all = self.0.0;
        let first = all.iter().map(|range| range.start).min().unwrap_or(0);
        let span = first..all.iter().map(|range| range.end).max().unwrap_or(0);
        let total = all.iter().map(Range::len).fold(0, usize::saturating_add);
        if !drops_gaps && is_mostly_used(total, span.len()) {
            return KeptRanges { ranges: span.into(), new_starts: vec![0] };
        }
        all.sort_unstable_by_key(|range| range.start);
        let mut ranges = Ranges::default();
        for range in all {
            ranges.push(range.start.max(ranges.span().end)..range.end);
        }
        let new_starts =
            ranges.iter().scan(0, |end, range| Some(std::mem::replace(end, *end + range.len()))).collect();
        KeptRanges { ranges, new_starts }
    }
}

/// Ranges that do not overlap, and the position at which each starts once they are laid end to end.
pub(super) struct KeptRanges {
    pub(super) ranges: Ranges,
    new_starts: Vec<usize>,
}

impl KeptRanges {
    /// The new position of an item that is kept.
    pub(super) fn new_position(&self, item: usize) -> usize {
        let index = self.ranges.0.partition_point(|range| range.end <= item);
        self.new_starts[index] + item - self.ranges.0[index].start
    }
}
