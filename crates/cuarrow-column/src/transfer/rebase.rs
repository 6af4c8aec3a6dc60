//! Finding the items that some rows' offsets point to, and rewriting the offsets to point into a copy of only those
//! items.
//!
//! Offsets from a device cannot be trusted. Each range that these functions return has been checked.

use std::iter;
use std::ops::Range;

use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer};
use arrow_schema::DataType;
use cuarrow_base::{Count, map_row_ranges};
use cuarrow_memory::Result;

use super::ranges::{KeptRanges, Ranges, UsedRanges};
use crate::error::invalid_data;

/// A signed integer type that offsets or run ends can have.
trait Offset: ArrowNativeType + Into<i64> {}
impl<T: ArrowNativeType + Into<i64>> Offset for T {}

macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            2 => $function::<i16>($($argument),*),
            4 => $function::<i32>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}

/// `len` items from `start`, if they lie within `limit`.
fn checked_range(start: i64, len: i64, limit: usize) -> Option<Range<usize>> {
    let start = usize::try_from(start).ok()?;
    Some(start..start.checked_add(usize::try_from(len).ok()?).filter(|&end| end <= limit)?)
}

fn is_valid(validity: Option<&BooleanBuffer>, row: usize) -> bool {
    validity.is_none_or(|bits| bits.value(row))
}

/// Checks that offsets never fall, and stay within `limit`. `target` ends the error "past the end of its 10-...", as
/// "row child" does.
pub(super) fn check_offsets(offsets: &Buffer, width: usize, limit: usize, target: &str) -> Result<()> {
    fn run<O: Offset>(buffer: &Buffer, limit: usize, target: &str) -> Result<()> {
        let offsets = buffer.typed_data::<O>();
        let check = |block: Range<usize>| {
            let mut previous = block.start.checked_sub(1).map_or(0, |before| offsets[before].into().max(0));
            for (index, offset) in block.clone().zip(offsets[block].iter().map(|&offset| offset.into())) {
                if offset < previous {
                    return Err(invalid_data(format!(
                        "offset {index} is {offset}, which is below {previous}"
                    )));
                }
                if offset as usize > limit {
                    let (offset, limit) = (Count(offset as usize), Count(limit));
                    return Err(invalid_data(format!(
                        "offset {index} is {offset}, past the end of its {limit}-{target}"
                    )));
                }
                previous = offset;
            }
            Ok(())
        };
        map_row_ranges(offsets.len(), buffer.len(), check).into_iter().collect()
    }
    by_width!(width, run(offsets, limit, target))
}

/// Rewrites offsets to start at zero, and returns them with the ranges of items that they point to. For each range of
/// `rows`, `offsets` has one more offset than the range has rows. The offsets must pass [`check_offsets`].
pub(super) fn offsets(offsets: Buffer, rows: &Ranges, width: usize) -> (Buffer, Ranges) {
    fn run<O: Offset>(buffer: Buffer, rows: &Ranges) -> (Buffer, Ranges) {
        let mut offsets = buffer.typed_data::<O>();
        if rows.iter().len() == 1 && offsets[0].into() == 0 {
            let used = 0..offsets[rows.total()].as_usize();
            return (buffer, used.into());
        }
        let (mut rebased, mut used, mut end) = (Vec::with_capacity(rows.total() + 1), Ranges::default(), 0);
        rebased.push(O::default());
        for rows in rows.iter() {
            let (first, last) = (offsets[0].as_usize(), offsets[rows.len()].as_usize());
            rebased.extend(
                offsets[1..=rows.len()].iter().map(|offset| O::usize_as(offset.as_usize() - first + end)),
            );
            used.push(first..last);
            (offsets, end) = (&offsets[rows.len() + 1..], end + last - first);
        }
        (Buffer::from_vec(rebased), used)
    }
    by_width!(width, run(offsets, rows))
}

/// The item at `index` of some offsets or run ends, which may have any alignment.
pub(super) fn integer_at(bytes: &[u8], width: usize, index: usize) -> i64 {
    let mut raw = [0; 8];
    raw[8 - width..].copy_from_slice(&bytes[index * width..][..width]);
    i64::from_le_bytes(raw) >> (8 * (8 - width))
}

/// Rewrites a list view's offsets and sizes, and returns them with the ranges of items that they point to. A null row
/// becomes empty.
pub(super) fn list_views(
    lists: &[Buffer; 2],
    validity: Option<BooleanBuffer>,
    width: usize,
    limit: usize,
    drops_gaps: bool,
) -> Result<([Buffer; 2], Ranges)> {
    fn run<O: Offset>(
        [offsets, sizes]: &[Buffer; 2],
        validity: Option<&BooleanBuffer>,
        limit: usize,
        drops_gaps: bool,
    ) -> Result<([Buffer; 2], Ranges)> {
        let (offsets, mut sizes, mut uses) =
            (offsets.typed_data::<O>(), sizes.typed_data::<O>().to_vec(), UsedRanges::default());
        for (row, (&offset, size)) in offsets.iter().zip(&mut sizes).enumerate() {
            let items = checked_range(offset.into(), (*size).into(), limit).ok_or_else(|| {
                invalid_data(format!(
                    "row {row} has {size:?} items at offset {offset:?}, outside its {}-row child",
                    Count(limit)
                ))
            })?;
            if is_valid(validity, row) { uses.add(items) } else { *size = O::default() }
        }
        let kept = uses.finish(drops_gaps);
        let place = |(offset, size): (&O, &O)| match size.as_usize() {
            0 => O::default(),
            _ => O::usize_as(kept.new_position(offset.as_usize())),
        };
        Ok(([offsets.iter().zip(&sizes).map(place).collect(), Buffer::from_vec(sizes)], kept.ranges))
    }
    by_width!(width, run(lists, validity.as_ref(), limit, drops_gaps))
}

/// Rewrites a dense union's offsets, and returns them with the used rows of each child. `lens` are the children's
/// lengths.
pub(super) fn dense_union(
    data_type: &DataType,
    ids: &Buffer,
    offsets: &Buffer,
    lens: &[usize],
    drops_gaps: bool,
) -> Result<(Buffer, Vec<Ranges>)> {
    let mut child_of = [None; 256];
    if let DataType::Union(fields, _) = data_type {
        fields.iter().enumerate().for_each(|(child, (id, _))| child_of[id as usize] = Some(child));
    }
    let rows = || ids.iter().map(|&id| child_of[usize::from(id)]).zip(offsets.typed_data::<i32>());
    let mut uses = vec![UsedRanges::default(); lens.len()];
    for (row, (child, &offset)) in rows().enumerate() {
        let child = child
            .ok_or_else(|| invalid_data(format!("row {row} has the unknown type id {}", ids[row] as i8)))?;
        uses[child].add(checked_range(offset.into(), 1, lens[child]).ok_or_else(|| {
            invalid_data(format!(
                "row {row} has offset {offset}, outside its {}-row child",
                Count(lens[child])
            ))
        })?);
    }
    let kept: Vec<KeptRanges> = uses.into_iter().map(|uses| uses.finish(drops_gaps)).collect();
    let rebased = rows()
        .map(|(child, &offset)| child.map_or(0, |child| kept[child].new_position(offset as usize) as i32));
    Ok((rebased.collect(), kept.into_iter().map(|kept| kept.ranges).collect()))
}

/// Finds the runs that cover `rows`. Returns the ends that those runs have once the rows are laid end to end, and the
/// runs' positions.
pub(super) fn run_ends(
    ends: &Buffer,
    width: usize,
    rows: &Ranges,
    are_known_valid: bool,
) -> Result<(Buffer, Ranges)> {
    fn run<O: Offset>(ends: &Buffer, rows: &Ranges, are_known_valid: bool) -> Result<(Buffer, Ranges)> {
        let ends = ends.typed_data::<O>();
        let is_out_of_order =
            |&run: &usize| ends[run].into() <= if run == 0 { 0 } else { ends[run - 1].into() };
        if !are_known_valid && let Some(run) = (0..ends.len()).find(is_out_of_order) {
            return Err(invalid_data(format!("run {} does not end after the one before", Count(run))));
        }
        let (mut rebased, mut runs, mut rows_before) = (Vec::new(), Ranges::default(), 0);
        for rows in rows.iter() {
            let first = ends.partition_point(|run| run.as_usize() <= rows.start);
            let last = ends.partition_point(|run| run.as_usize() < rows.end);
            let covering_ends = ends
                .get(first..=last)
                .ok_or_else(|| invalid_data(format!("the runs end before row {}", Count(rows.end))))?;
            // If this range starts in the run in which the previous range ended, that run is extended, so that no run
            // is listed twice.
            let extends_last_run = runs.span().end > first;
            rebased.truncate(rebased.len() - usize::from(extends_last_run));
            rebased.extend(
                covering_ends
                    .iter()
                    .map(|run| O::usize_as(run.as_usize().min(rows.end) - rows.start + rows_before)),
            );
            runs.push(first + usize::from(extends_last_run)..last + 1);
            rows_before += rows.len();
        }
        Ok((Buffer::from_vec(rebased), runs))
    }
    by_width!(width, run(ends, rows, are_known_valid))
}

/// The rows of each run. `ends` come from [`run_ends`].
pub(super) fn rows_of_runs(ends: &Buffer, width: usize) -> Vec<Range<usize>> {
    fn run<O: Offset>(ends: &Buffer) -> Vec<Range<usize>> {
        let ends = ends.typed_data::<O>().iter().map(|end| end.as_usize());
        iter::once(0).chain(ends.clone()).zip(ends).map(|(start, end)| start..end).collect()
    }
    by_width!(width, run(ends))
}
