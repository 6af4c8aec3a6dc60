//! Finding the first row of each key, and giving each key a number.

mod key_index;

use arrow_schema::DataType;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

pub(super) use self::key_index::KeyIndex;
use crate::cuda::codegen::groups::Purpose;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{SelectionKind, kernels_for};
use crate::cuda::primitives::selection::{KeptRows, Mask};
use crate::kernel::THREADS;
use crate::kernel::buffers::uninit_values;
use crate::{In, Kernel, Out, kernel_params};

kernel_params! {
    struct MarkFirstRows<'a> {
        slots: In<'a, u64>,
        len: usize,
        /// The words in a slot, of which the last holds the slot's row.
        slot_words: usize,
        /// A bit for each row. All start as zero.
        marks: Out<'a, u32>,
    }

    struct NumberFirstRows<'a> {
        kept: KeptRows<'a>,
        numbers: Out<'a, u32>,
    }

    struct Renumber<'a> {
        /// The first row with each row's key. The kernel replaces it by that key's number.
        found: Out<'a, u32>,
        validity: In<'a, u8>,
        numbers: In<'a, u32>,
        rows: usize,
    }
}

builtins! {
    in "distinct.cu";
    MARK_FIRST_ROWS: MarkFirstRows = "mark_first_rows";
    NUMBER_FIRST_ROWS: NumberFirstRows = "number_first_rows";
    RENUMBER: Renumber = "renumber";
}

/// A mask of the first row of each key, on `ctx.temp()`.
pub(crate) fn first_rows(keys: &DeviceRecordBatch, ctx: &ExecContext) -> Result<DeviceArray> {
    let next_kernels = kernels_for_filtering(keys).chain([MARK_FIRST_ROWS.kernel()]).collect();
    let marks = mark_first_rows(
        &KeyIndex::new(keys, Purpose::Index { nulls_match: true }, None, next_kernels, ctx, ctx.temp())?,
        ctx,
    )?;
    DeviceArray::try_new(DataType::Boolean, keys.num_rows(), None, [marks], [])
}

/// The mask of [`first_rows`], and the `UInt32` number of each row's key. Keys are numbered in the order of their
/// first rows. If `nulls_match` is false, a row with a null key is not a first row, and its number is null.
pub(crate) fn number_keys(
    keys: &DeviceRecordBatch,
    nulls_match: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(DeviceArray, DeviceArray)> {
    let (rows, next_kernels) = (keys.num_rows(), kernels_for_filtering(keys).chain(kernels()).collect());
    let lookup =
        KeyIndex::new(keys, Purpose::Index { nulls_match }, Some(keys), next_kernels, ctx, ctx.temp())?;
    let is_first = DeviceArray::try_new(DataType::Boolean, rows, None, [mark_first_rows(&lookup, ctx)?], [])?;
    let (mask, mut found) = (Mask::of(&is_first, ctx)?, lookup.find_build_rows(ctx, out)?);
    drop(lookup);
    // SAFETY: the first kernel writes a number for each first row, and the second reads no other.
    unsafe {
        let mut numbers = uninit_values(rows, 4, ctx, ctx.temp())?;
        let params = NumberFirstRows { kept: mask.kept(), numbers: (&mut numbers).into() };
        NUMBER_FIRST_ROWS.launch(ctx, &params).run_blocks(mask.tiles(), THREADS)?;
        let (validity, numbers) = ((&found.validity).into(), (&numbers).into());
        RENUMBER
            .launch(ctx, &Renumber { found: (&mut found.rows).into(), validity, numbers, rows })
            .run_over(rows)?;
    }
    Ok((is_first, found.into_array()?))
}

fn kernels_for_filtering(keys: &DeviceRecordBatch) -> impl Iterator<Item = &'static Kernel> {
    kernels_for(keys.columns(), SelectionKind::Mask).chain(Mask::kernels())
}

fn mark_first_rows(lookup: &KeyIndex, ctx: &ExecContext) -> Result<Buffer> {
    let (table, mut marks) =
        (&lookup.table, BufferMut::zeroed(4 * lookup.rows().div_ceil(32), ctx, ctx.temp())?);
    let (slots, len) = ((&table.slots).into(), table.addressing.slots());
    let params = MarkFirstRows { slots, len, slot_words: table.slot_words, marks: (&mut marks).into() };
    // SAFETY: the table has these slots, and they hold only its own rows.
    unsafe { MARK_FIRST_ROWS.launch(ctx, &params).run_over(len) }?;
    Ok(marks.freeze())
}
