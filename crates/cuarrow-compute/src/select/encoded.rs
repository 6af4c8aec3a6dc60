//! Working out which rows of their children some rows of a dense union, or of runs, need.

use arrow_schema::{DataType, FieldRef, UnionFields};
use cuarrow_column::__private::check_fits;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::moves::{self, Move};
use super::selection::{Indices, Mask, Selection};
use crate::columns::invalid;
use crate::cuda::column::{Bits, Column, from_first_row};
use crate::cuda::kernels::*;
use crate::cuda::scratch::{bitmap, values};
use crate::null_count::count_clear_bits;

/// The child of a union that stands for a null index.
pub(super) fn null_id(fields: &UnionFields) -> Option<i8> {
    fields.iter().find_map(|(id, field)| can_hold_null(field).then_some(id))
}

pub(super) fn can_hold_null(field: &FieldRef) -> bool {
    field.is_nullable()
        && match field.data_type() {
            DataType::RunEndEncoded(_, values) => can_hold_null(values),
            DataType::Union(fields, _) => null_id(fields).is_some(),
            _ => true,
        }
}

/// Fails if an index is null, for a type that has nowhere to put that.
pub(super) fn refuse_nulls(data_type: &DataType, rows: &Selection, ctx: &ExecContext) -> Result<()> {
    // SAFETY: a bitmap with no buffer has every row.
    let valid = unsafe { moves::run(&[Move::bits(Bits::default())], rows, ctx, ctx.temp()) }?;
    let rows = DeviceArray::try_new(
        DataType::Struct(Default::default()),
        rows.len(),
        valid.first().cloned(),
        [],
        [],
    )?;
    match count_clear_bits(&rows, ctx)? {
        0 => Ok(()),
        _ => Err(invalid(format!("{data_type} cannot hold a null"))),
    }
}

/// The new offsets of a dense union, and the rows to take from each child.
///
/// # Safety
///
/// The array is validated, and has every selected row. If an index is null, a child has `null_id`.
pub(super) unsafe fn dense_union(
    array: &DeviceArray,
    fields: &UnionFields,
    rows: &Selection,
    indices: &Indices,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(Buffer, Vec<Selection>)> {
    let (ids, from) = (from_first_row(array, 0, 1)?, from_first_row(array, 1, 4)?);
    let (len, null_id) = (indices.len, null_id(fields).unwrap_or(-1));
    // SAFETY: each row belongs to one child, whose turn writes its offset.
    let mut offsets = unsafe { values(len, 4, ctx, out) }?;
    let picks = fields.iter().map(|(id, _)| {
        // SAFETY: the arguments match, and the kernel writes every word of the marks.
        let marked = unsafe {
            let mut marks = bitmap(len, ctx, ctx.temp())?;
            let launch = MARK_CHILD.launch(ctx).arg(indices).arg(len).arg(&ids);
            launch.arg(i64::from(id)).arg(i64::from(null_id)).arg(&mut marks).run_over(len)?;
            list(marks, len, ctx)?
        };
        check_fits(marked.len, 4)?;
        // SAFETY: the arguments match, and the kernel writes a pick and an offset for each marked row.
        unsafe {
            let mut picks = values(marked.len, 8, ctx, ctx.temp())?;
            let launch = PLACE_CHILD.launch(ctx).arg(indices).arg(&marked).arg(marked.len).arg(&from);
            launch.arg(&mut offsets).arg(&mut picks).run_over(marked.len)?;
            Ok(Selection::Indices(Indices::signed(
                picks.freeze(),
                marked.len,
                id == null_id && rows.may_give_nulls(),
            )))
        }
    });
    let picks = picks.collect::<Result<_>>()?;
    Ok((offsets.freeze(), picks))
}

/// The new run ends, and the rows to take from the values.
///
/// # Safety
///
/// The array is validated, and has every selected row.
pub(super) unsafe fn runs(
    array: &DeviceArray,
    rows: &Selection,
    indices: &Indices,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(DeviceArray, Selection)> {
    let (old, len) = (&array.children()[0], indices.len);
    let from = Column::of(old, ctx)?;
    check_fits(len, from.width)?;
    // SAFETY: the arguments match, and the kernel writes every word of the marks.
    let marked = unsafe {
        let mut marks = bitmap(len, ctx, ctx.temp())?;
        let launch =
            MARK_RUNS.launch(ctx).arg(indices).arg(len).arg(&from).and(old.len()).and(array.offset());
        launch.arg(&mut marks).run_over(len)?;
        list(marks, len, ctx)?
    };
    let count = marked.len;
    // SAFETY: the arguments match, and the kernel writes an end and a pick for each marked row.
    let (ends, picks) = unsafe {
        let (mut ends, mut picks) =
            (values(count, from.width, ctx, out)?, values(count, 8, ctx, ctx.temp())?);
        let launch = PLACE_RUNS.launch(ctx).arg(indices).arg(&marked).arg(count);
        launch
            .arg(&from)
            .and(old.len())
            .and(array.offset())
            .arg(&mut ends)
            .arg(&mut picks)
            .run_over(count)?;
        (ends.freeze(), picks.freeze())
    };
    let ends = DeviceArray::try_new(old.data_type().clone(), count, None, [ends], [])?;
    Ok((ends, Selection::Indices(Indices::signed(picks, count, rows.may_give_nulls()))))
}

/// The rows that are marked.
fn list(marks: BufferMut, len: usize, ctx: &ExecContext) -> Result<Indices> {
    let marks = Bits { buffer: Some(marks.freeze()), offset: 0 };
    Selection::Mask(Mask::new(marks, Bits::default(), len, ctx)?).to_indices(ctx)
}
