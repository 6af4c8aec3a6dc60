//! Finding the bytes that string and binary views use, and pointing the views at where those bytes will go.

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use cuarrow_base::{map_on_cores, map_row_ranges};
use cuarrow_memory::Result;

use super::ranges::{Ranges, is_mostly_used};
use crate::error::invalid_data;

/// Views that cannot be trusted, with their validity bits.
#[derive(Debug)]
pub(super) struct Views {
    pub(super) bytes: Buffer,
    pub(super) validity: Option<BooleanBuffer>,
}

/// A range of one data buffer.
#[derive(Debug)]
struct DataRange {
    buffer: usize,
    bytes: Range<usize>,
    /// The sum of the lengths of the views that point into the range.
    used: usize,
}

impl DataRange {
    /// Extends this range to cover `other`, and returns true, if both are in one buffer. With `drops_gaps`, they must
    /// also touch.
    #[inline]
    fn absorb(&mut self, other: &Self, drops_gaps: bool) -> bool {
        let touches = other.bytes.start <= self.bytes.end && self.bytes.start <= other.bytes.end;
        if self.buffer != other.buffer || drops_gaps && !touches {
            return false;
        }
        self.bytes = self.bytes.start.min(other.bytes.start)..self.bytes.end.max(other.bytes.end);
        self.used += other.used;
        true
    }
}

/// Sorts ranges, and joins those that [`DataRange::absorb`] can join.
fn merged(mut runs: Vec<DataRange>, drops_gaps: bool) -> Vec<DataRange> {
    // A stable sort is quick on blocks that are sorted already.
    runs.sort_by_key(|run| (run.buffer, run.bytes.start));
    runs.dedup_by(|next, run| run.absorb(next, drops_gaps));
    runs
}

impl Views {
    fn len(&self) -> usize {
        self.bytes.len() / 16
    }

    fn all(&self) -> &[[u8; 16]] {
        self.bytes.as_chunks().0
    }

    /// The positions, counted from `rows.start`, of the nulls among some rows.
    fn nulls(&self, rows: Range<usize>) -> Vec<usize> {
        let nulls = self.validity.as_ref().map(|bits| !&bits.slice(rows.start, rows.len()));
        nulls.map(|nulls| nulls.set_indices().collect()).unwrap_or_default()
    }

    /// Among some rows, visits the views that are not null and that point into a data buffer.
    #[inline]
    fn visit_long(&self, rows: Range<usize>, mut visit: impl FnMut(usize, ByteView)) {
        visit_long(
            &self.all()[rows.clone()],
            |_| (),
            |index, view| {
                if self.validity.as_ref().is_none_or(|bits| bits.value(rows.start + index)) {
                    visit(index, view);
                }
            },
        );
    }

    /// Writes the views of some rows to `target`, pointing to where `moves` puts their bytes. The view of a null
    /// becomes zero.
    pub(super) fn write<T: Copy>(
        &self,
        rows: Range<usize>,
        moves: Option<&Moves>,
        target: &mut [T],
        convert: impl Fn(u128) -> T,
    ) {
        let views = &self.all()[rows.clone()];
        let slots = target.iter_mut().zip(views.iter().map(read_view));
        match moves.filter(|moves| !moves.is_identity) {
            None => slots.for_each(|(slot, view)| *slot = convert(view)),
            Some(Moves { shifts: Some(shifts), .. }) => slots.for_each(|(slot, view)| {
                // The CPU often cannot predict whether a view is long, so this code does not branch on that.
                let place = (view >> 64) as u64;
                let entry = (place as u32 as usize + 1) * usize::from(view as u32 > MAX_INLINE_VIEW_LEN);
                let place = place.wrapping_add(shifts[entry.min(shifts.len() - 1)]);
                *slot = convert(u128::from(place) << 64 | u128::from(view as u64));
            }),
            Some(moves) => {
                slots.for_each(|(slot, view)| *slot = convert(view));
                self.visit_long(rows.clone(), |index, view| target[index] = convert(moves.repoint(view)));
            }
        }
        self.nulls(rows).into_iter().for_each(|index| target[index] = convert(0));
    }

    /// As [`Self::used_bytes`] without `drops_gaps`, for views that are known to be valid. Most arrays use nearly all
    /// of their data buffers, and adding up the views' lengths shows that faster than collecting their ranges.
    pub(super) fn bytes_to_upload(&self, sizes: &[usize]) -> Result<UsedBytes> {
        /// Lengths are added this many at a time, since views that share a few values reach the total early. Fewer
        /// views than this are quick to scan in full.
        const STEP: usize = 4096;
        if self.len() <= STEP {
            return self.used_bytes(sizes, false);
        }
        let (size, found) = (sizes.iter().sum::<usize>(), AtomicUsize::new(0));
        let is_enough = || is_mostly_used(found.load(Relaxed), size);
        let long_len = |view: &[u8; 16]| {
            Some(read_view(view) as u32).filter(|&len| len > MAX_INLINE_VIEW_LEN).unwrap_or(0) as usize
        };
        let add = |rows: Range<usize>| {
            let views = &self.all()[rows.clone()];
            let under_nulls: usize = self.nulls(rows).into_iter().map(|index| long_len(&views[index])).sum();
            found.fetch_add(views.iter().map(long_len).sum::<usize>() - under_nulls, Relaxed);
        };
        if !is_enough() {
            map_row_ranges(self.len(), self.bytes.len(), |rows| {
                let starts = rows.clone().step_by(STEP).take_while(|_| !is_enough());
                starts.for_each(|start| add(start..rows.end.min(start + STEP)));
            });
        }
        let whole = |(buffer, &used)| (used > 0).then_some(DataRange { buffer, bytes: 0..used, used });
        if is_enough() {
            Ok(UsedBytes(sizes.iter().enumerate().filter_map(whole).collect()))
        } else {
            self.used_bytes(sizes, false)
        }
    }

    /// The bytes that the views use in data buffers of these sizes, with each byte once. Unless `drops_gaps` is set,
    /// the gaps are kept too if they add up to no more than an eighth of each buffer's range.
    pub(super) fn used_bytes(&self, sizes: &[usize], drops_gaps: bool) -> Result<UsedBytes> {
        let scan_block = |rows: Range<usize>| {
            let (mut runs, mut run, mut out_of_bounds) =
                (Vec::new(), DataRange { buffer: usize::MAX, bytes: 0..0, used: 0 }, None);
            self.visit_long(rows.clone(), |index, ByteView { buffer_index, offset, length, .. }| {
                let (buffer, start, used) = (buffer_index as usize, offset as usize, length as usize);
                let range = DataRange { buffer, bytes: start..start + used, used };
                if sizes.get(buffer).is_none_or(|&size| range.bytes.end > size) {
                    out_of_bounds.get_or_insert((rows.start + index, range));
                } else if !run.absorb(&range, drops_gaps) {
                    runs.push(mem::replace(&mut run, range));
                }
            });
            if let Some((row, DataRange { buffer, bytes, .. })) = out_of_bounds {
                return Err(invalid_data(format!(
                    "view {row} names bytes {bytes:?} of data buffer {buffer}, which do not exist"
                )));
            }
            runs.push(run);
            runs.retain(|run| run.used > 0);
            Ok(merged(runs, drops_gaps))
        };
        let blocks = map_row_ranges(self.len(), self.bytes.len(), scan_block)
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        let runs = merged(blocks.into_iter().flatten().collect(), drops_gaps);
        if !drops_gaps && runs.iter().any(|run| !is_mostly_used(run.used, run.bytes.len())) {
            return self.used_bytes(sizes, true);
        }
        Ok(UsedBytes(runs))
    }

    /// All the views, as [`Self::write`] gives them.
    pub(super) fn rewritten(&self, moves: Option<&Moves>) -> Buffer {
        let are_nulls_zero = |rows: Range<usize>| {
            self.nulls(rows.clone()).into_iter().all(|index| self.all()[rows.start + index] == [0; 16])
        };
        if moves.is_none_or(|moves| moves.is_identity)
            && (self.validity.is_none()
                || !map_row_ranges(self.len(), self.bytes.len(), are_nulls_zero).contains(&false))
        {
            return self.bytes.clone();
        }
        /// The number of views that a thread writes at a time.
        const STEP: usize = 1 << 16;
        let mut views = vec![0; self.len()];
        let blocks = views.chunks_mut(STEP).zip((0..).step_by(STEP));
        map_on_cores(blocks, self.bytes.len(), |(target, start)| {
            self.write(start..start + target.len(), moves, target, |view| view)
        });
        Buffer::from_vec(views)
    }
}

/// Makes the CPU prefetch the memory one page after `address`. The CPU's own prefetcher stops at the end of a page, so
/// a loop over views would spend much of its time waiting at each new page.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, which is only a hint and cannot fault.
    #[allow(unsafe_code)]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.wrapping_add(4096).cast());
    }
    _ = address;
}

/// Reads a view, and prefetches the views that a loop will read later.
#[inline(always)]
pub(super) fn read_view(view: &[u8; 16]) -> u128 {
    prefetch(view.as_ptr());
    u128::from_le_bytes(*view)
}

/// Calls `each` for every view. Calls `visit`, with the view's position, for each long view: one that points into a
/// data buffer.
///
/// The CPU often cannot predict whether a view is long, so the long views are picked out without a branch.
#[inline]
pub(super) fn visit_long(
    views: &[[u8; 16]],
    mut each: impl FnMut(u128),
    mut visit: impl FnMut(usize, ByteView),
) {
    const STEP: usize = 256;
    for (views, start) in views.chunks(STEP).zip((0..).step_by(STEP)) {
        let (mut long, mut count) = ([0_u8; STEP], 0);
        for (index, view) in views.iter().map(read_view).enumerate() {
            each(view);
            long[count % STEP] = index as u8;
            count += usize::from(view as u32 > MAX_INLINE_VIEW_LEN);
        }
        for index in long[..count].iter().map(|&index| usize::from(index)) {
            visit(start + index, u128::from_le_bytes(views[index]).into());
        }
    }
}

/// Ranges of data buffers, in order, that do not overlap.
#[derive(Debug)]
pub(super) struct UsedBytes(Vec<DataRange>);

impl UsedBytes {
    fn by_buffer(&self) -> impl Iterator<Item = &[DataRange]> {
        self.0.chunk_by(|a, b| a.buffer == b.buffer)
    }

    /// The position of each data buffer that is used, and its ranges.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (usize, Ranges)> {
        self.by_buffer().map(|runs| (runs[0].buffer, runs.iter().map(|run| run.bytes.clone()).collect()))
    }

    /// Says where the used bytes go. For each item of [`Self::ranges`], `places` gives the new buffer, and the offset
    /// in it from which the item's ranges lie end to end.
    pub(super) fn moved_to(&self, places: impl IntoIterator<Item = (usize, usize)>) -> Moves {
        let mut moves = Moves {
            first: Vec::new(),
            moves: Vec::with_capacity(self.0.len()),
            shifts: None,
            is_identity: true,
        };
        for (runs, (buffer, mut to)) in self.by_buffer().zip(places) {
            moves.first.resize(runs[0].buffer + 1, moves.moves.len());
            for run in runs {
                moves.is_identity &= (run.buffer, run.bytes.start) == (buffer, to);
                moves.moves.push(Move { from: run.bytes.start as u32, buffer: buffer as u32, to: to as u32 });
                to += run.bytes.len();
            }
        }
        moves.first.push(moves.moves.len());
        if self.by_buffer().all(|runs| runs.len() == 1) {
            let mut shifts = vec![0; moves.first.len()];
            for (run, moved) in self.0.iter().zip(&moves.moves) {
                let place = |buffer: u64, offset: u32| buffer | u64::from(offset) << 32;
                shifts[1 + run.buffer] =
                    place(moved.buffer.into(), moved.to).wrapping_sub(place(run.buffer as u64, moved.from));
            }
            moves.shifts = Some(shifts);
        }
        moves
    }
}

/// Where the used bytes of each data buffer go.
#[derive(Debug)]
pub(super) struct Moves {
    /// For each old buffer, the position of its first move in `moves`. The last item is the number of moves.
    first: Vec<usize>,
    moves: Vec<Move>,
    /// A shortcut, if each buffer moves as one range. A view's buffer index and offset are read as one number, and item
    /// `1 + n` is what to add to that number for a view into buffer `n`. Item 0 is zero, for inline views.
    shifts: Option<Vec<u64>>,
    /// Whether every byte stays where it is.
    pub(super) is_identity: bool,
}

/// A range that starts at `from` in its old buffer moves to the offset `to` in `buffer`.
#[derive(Debug)]
struct Move {
    from: u32,
    buffer: u32,
    to: u32,
}

impl Moves {
    /// The view that points to the new place of `old`'s bytes. `old` must be one of the views that the moves were made
    /// for.
    #[inline(always)]
    fn repoint(&self, old: ByteView) -> u128 {
        let moves =
            &self.moves[self.first[old.buffer_index as usize]..self.first[old.buffer_index as usize + 1]];
        let moved = &moves[moves[1..].partition_point(|next| next.from <= old.offset)];
        ByteView { buffer_index: moved.buffer, offset: old.offset - moved.from + moved.to, ..old }.as_u128()
    }
}
