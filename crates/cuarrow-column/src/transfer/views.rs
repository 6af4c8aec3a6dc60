//! Finding the bytes that string and binary views use, and pointing the views at where those bytes will go.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use cuarrow_memory::Result;

use super::ranges::Ranges;
use crate::cores::map_blocks;
use crate::structure::invalid;

/// Views that may hold anything, with their validity.
#[derive(Debug)]
pub(super) struct Views {
    pub(super) bytes: Buffer,
    pub(super) validity: Option<BooleanBuffer>,
}

/// A range of one data buffer.
#[derive(Debug)]
struct Run {
    buffer: usize,
    bytes: Range<usize>,
    /// The sum of the lengths of the views that point into it.
    used: usize,
}

impl Run {
    /// Takes in `other`, if it is of the same buffer. When `is_exact`, there must be no gap between them.
    #[inline]
    fn absorb(&mut self, other: &Self, is_exact: bool) -> bool {
        let touches = other.bytes.start <= self.bytes.end && self.bytes.start <= other.bytes.end;
        if self.buffer != other.buffer || is_exact && !touches {
            return false;
        }
        self.bytes = self.bytes.start.min(other.bytes.start)..self.bytes.end.max(other.bytes.end);
        self.used += other.used;
        true
    }
}

/// Sorts runs, and joins those that [`Run::absorb`] can.
fn merged(mut runs: Vec<Run>, is_exact: bool) -> Vec<Run> {
    // A stable sort is quick on blocks that are sorted already.
    runs.sort_by_key(|run| (run.buffer, run.bytes.start));
    runs.dedup_by(|next, run| run.absorb(next, is_exact));
    runs
}

impl Views {
    fn len(&self) -> usize {
        self.bytes.len() / 16
    }

    /// The views of some rows. That of a null is zero.
    #[inline]
    pub(super) fn of(&self, rows: Range<usize>) -> impl Iterator<Item = u128> {
        let views = self.bytes.as_chunks().0[rows.clone()].iter().zip(rows);
        views.map(|(view, row)| match self.validity.as_ref().is_none_or(|bits| bits.value(row)) {
            true => u128::from_le_bytes(*view),
            false => 0,
        })
    }

    pub(super) fn are_nulls_zero(&self) -> bool {
        let raw = self.bytes.as_chunks().0;
        let is_zero =
            |rows: Range<usize>| self.of(rows.clone()).eq(raw[rows].iter().copied().map(u128::from_le_bytes));
        self.validity.is_none() || !map_blocks(self.len(), self.bytes.len(), is_zero).contains(&false)
    }

    /// What the views use of data buffers with these sizes, with each byte once. Unless `is_exact`, gaps that add up to an
    /// eighth of a buffer's range are kept too.
    pub(super) fn used_bytes(&self, sizes: &[usize], is_exact: bool) -> Result<UsedBytes> {
        let survey = |rows: Range<usize>| {
            let mut runs = Vec::<Run>::new();
            for (row, view) in rows.clone().zip(self.of(rows)) {
                let Some(ByteView { buffer_index, offset, length, .. }) = long_view(view) else { continue };
                let (buffer, start, used) = (buffer_index as usize, offset as usize, length as usize);
                let run = Run { buffer, bytes: start..start + used, used };
                if sizes.get(buffer).is_none_or(|&size| run.bytes.end > size) {
                    let bytes = run.bytes;
                    return Err(invalid(format!(
                        "view {row} names bytes {bytes:?} of data buffer {buffer}, which do not exist"
                    )));
                }
                if !runs.last_mut().is_some_and(|last| last.absorb(&run, is_exact)) {
                    runs.push(run);
                }
            }
            Ok(merged(runs, is_exact))
        };
        let blocks =
            map_blocks(self.len(), self.bytes.len(), survey).into_iter().collect::<Result<Vec<_>>>()?;
        let runs = merged(blocks.into_iter().flatten().collect(), is_exact);
        if !is_exact && runs.iter().any(|run| run.used < run.bytes.len() - run.bytes.len() / 8) {
            return self.used_bytes(sizes, true);
        }
        Ok(UsedBytes(runs))
    }

    /// The views, pointing at where their bytes have moved to.
    pub(super) fn repointed(&self, moves: &Moves) -> Buffer {
        if moves.is_still && self.are_nulls_zero() {
            return self.bytes.clone();
        }
        let block = |rows| self.of(rows).map(|view| moves.repoint(view)).collect::<Vec<_>>();
        Buffer::from_vec(map_blocks(self.len(), self.bytes.len(), block).concat())
    }
}

#[inline]
pub(super) fn long_view(view: u128) -> Option<ByteView> {
    (view as u32 > MAX_INLINE_VIEW_LEN).then(|| ByteView::from(view))
}

/// Ranges of data buffers, in order, that do not overlap.
#[derive(Debug, Default)]
pub(super) struct UsedBytes(Vec<Run>);

impl UsedBytes {
    fn by_buffer(&self) -> impl Iterator<Item = &[Run]> {
        self.0.chunk_by(|a, b| a.buffer == b.buffer)
    }

    /// The position of each data buffer that is used, and its ranges.
    pub(super) fn ranges(&self) -> impl Iterator<Item = (usize, Ranges)> {
        self.by_buffer().map(|runs| (runs[0].buffer, runs.iter().map(|run| run.bytes.clone()).collect()))
    }

    /// For each item of [`Self::ranges`], `places` gives the new buffer and the offset from which its ranges lie end to end.
    pub(super) fn moved_to(&self, places: impl IntoIterator<Item = (usize, usize)>) -> Moves {
        let mut moves = Moves { first: Vec::new(), moves: Vec::with_capacity(self.0.len()), is_still: true };
        for (runs, (buffer, mut to)) in self.by_buffer().zip(places) {
            moves.first.resize(runs[0].buffer + 1, moves.moves.len());
            for run in runs {
                moves.is_still &= (run.buffer, run.bytes.start) == (buffer, to);
                moves.moves.push(Move { from: run.bytes.start as u32, buffer: buffer as u32, to: to as u32 });
                to += run.bytes.len();
            }
        }
        moves.first.push(moves.moves.len());
        moves
    }
}

/// Where the used bytes of each data buffer go.
#[derive(Debug)]
pub(super) struct Moves {
    /// For each old buffer, the position of its first move; and then the number of moves.
    first: Vec<usize>,
    moves: Vec<Move>,
    /// Whether every byte stays where it is.
    pub(super) is_still: bool,
}

#[derive(Debug)]
struct Move {
    from: u32,
    buffer: u32,
    to: u32,
}

impl Moves {
    /// Takes one of the views whose bytes have moved.
    #[inline]
    pub(super) fn repoint(&self, view: u128) -> u128 {
        let Some(old) = long_view(view) else { return view };
        let own =
            &self.moves[self.first[old.buffer_index as usize]..self.first[old.buffer_index as usize + 1]];
        let moved = &own[own[1..].partition_point(|next| next.from <= old.offset)];
        ByteView { buffer_index: moved.buffer, offset: old.offset - moved.from + moved.to, ..old }.as_u128()
    }
}
