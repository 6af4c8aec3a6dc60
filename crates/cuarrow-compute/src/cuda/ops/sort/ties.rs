//! A short cut for wide keys: sort by their leading bits, and then sort by all bits only the rows that tie.

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::pack::{self, BitField};
use super::sort_by_all_bits;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::row_numbers;
use crate::cuda::primitives::radix::{self, Sorted};
use crate::cuda::primitives::selection::{Mask, Selection};
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::{In, Out, kernel_params};

kernel_params! {
    struct SampleRows<'a> {
        rows: usize,
        count: usize,
        sampled: Out<'a, u32>,
    }

    struct MarkTies<'a> {
        keys: In<'a, u32>,
        rows: usize,
        marks: Out<'a, u32>,
    }

    /// Copies the words at the positions `places` to a compact buffer, or back from it.
    struct CopyTies<'a> {
        places: In<'a, u32>,
        count: usize,
        from: In<'a, u32>,
        to: Out<'a, u32>,
    }
}

builtins! {
    in "ties.cu";
    SAMPLE_ROWS: SampleRows = "sample_rows";
    MARK_TIES: MarkTies = "mark_ties";
    TAKE_TIES: CopyTies = "take_ties";
    PUT_TIES: CopyTies = "put_ties";
}

/// With fewer rows or fewer bits than these, the sample could cost more than the short cut saves.
const MIN_ROWS: usize = 1 << 24;
const MIN_BITS: u32 = 49;

/// The sorted order, or `None` if a sample shows that too many rows would tie.
///
/// # Safety
///
/// The fields' keys have `rows` rows, which fit a `u32`.
pub(super) unsafe fn sort_by_leading_bits(
    fields: &[BitField],
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<Buffer>> {
    if rows < MIN_ROWS || pack::bits_of(fields) < MIN_BITS {
        return Ok(None);
    }
    let leading = pack::leading(fields);
    // SAFETY: the caller's promise. `places` are positions in `order`, which is a permutation, and `tied` has a word
    // for each of them.
    unsafe {
        if ties_often(&leading, rows, ctx)? {
            return Ok(None);
        }
        let (mut order, ties) = sort_and_find_ties(&leading, None, rows, ctx, out)?;
        let count = ties.count;
        let places = row_numbers(&Selection::Mask(ties), 4, ctx, ctx.temp())?;
        let mut tied = uninit_values(count, 4, ctx, ctx.temp())?;
        let params =
            CopyTies { places: (&places).into(), count, from: (&order).into(), to: (&mut tied).into() };
        TAKE_TIES.launch(ctx, &params).run_over(count)?;
        // `fields` start with the leading bits, so each group of tied rows goes back to the positions that it came
        // from.
        let tied = sort_by_all_bits(fields, Some(tied.freeze()), count, ctx, ctx.temp())?;
        let params =
            CopyTies { places: (&places).into(), count, from: (&tied).into(), to: (&mut order).into() };
        PUT_TIES.launch(ctx, &params).run_over(count)?;
        Ok(Some(order.freeze()))
    }
}

/// Estimates from a sample whether the average row ties with more than about 0.25 other rows in its leading bits.
///
/// # Safety
///
/// The fields' keys have `rows` rows, which fit a `u32`.
unsafe fn ties_often(leading: &[BitField], rows: usize, ctx: &ExecContext) -> Result<bool> {
    // In a sample of this size, about `SCALE²` entries tie because the same row was sampled twice. Each other row
    // that the average row ties with adds as many again.
    const SCALE: usize = 32;
    let count = SCALE * rows.isqrt();
    // SAFETY: the caller's promise, and the kernel writes a row number for every entry of the sample.
    unsafe {
        let mut sampled = uninit_values(count, 4, ctx, ctx.temp())?;
        SAMPLE_ROWS
            .launch(ctx, &SampleRows { rows, count, sampled: (&mut sampled).into() })
            .run_over(count)?;
        let (_, ties) = sort_and_find_ties(leading, Some(&sampled.freeze()), count, ctx, ctx.temp())?;
        Ok(ties.count > SCALE * SCALE * 5 / 4)
    }
}

/// Sorts the `rows` rows in `picked`, or the first `rows` rows if it is `None`. Returns their positions in sorted
/// order, and a mask of the entries in that order that tie with a neighbour.
///
/// # Safety
///
/// The fields have 1 to 32 bits, and their keys have those rows.
unsafe fn sort_and_find_ties(
    leading: &[BitField],
    picked: Option<&Buffer>,
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(BufferMut, Mask)> {
    // SAFETY: the caller's promise, and the kernel writes every word of the marks.
    unsafe {
        let keys = pack::pack(leading, picked, rows, ctx)?;
        let Sorted { order, keys } = radix::sort(keys, pack::bits_of(leading), None, true, ctx, out)?;
        let mut marks = uninit_bitmap(rows, ctx, ctx.temp())?;
        let params = MarkTies { keys: keys.as_ref().into(), rows, marks: (&mut marks).into() };
        MARK_TIES.launch(ctx, &params).run_over(rows)?;
        Ok((order, Mask::marked(marks, rows, ctx)?))
    }
}
