//! Gathering dense unions and run-end arrays: finding the rows of their children that the selected rows need.

use arrow_schema::{DataType, FieldRef, UnionFields};
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::check_fits;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::moves::{self, Move};
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::selection::{Indices, Mask, Selection};
use crate::errors::invalid;
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::kernel::column::{Bits, Column, buffer_from_offset};
use crate::ops::physical_null_count;
use crate::{In, Out, kernel_params};

kernel_params! {
    struct MarkChild<'a> {
        indices: &'a Indices,
        ids: In<'a, i8>,
        id: i8,
        null_id: i8,
        marks: Out<'a, u32>,
    }

    struct PlaceChild<'a> {
        indices: &'a Indices,
        marked: &'a Indices,
        from: In<'a, i32>,
        offsets: Out<'a, i32>,
        child_rows: Out<'a, i64>,
    }

    /// The runs of an array, and the indices of its selected rows.
    struct Runs<'a> {
        ends: &'a Column,
        count: usize,
        offset: usize,
        indices: &'a Indices,
    }

    struct MarkRuns<'a> {
        runs: &'a Runs<'a>,
        marks: Out<'a, u32>,
    }

    struct PlaceRuns<'a> {
        runs: &'a Runs<'a>,
        marked: &'a Indices,
        ends: Out<'a, u8>,
        child_rows: Out<'a, i64>,
    }
}

builtins! {
    in "encoded.cu";
    MARK_CHILD: MarkChild = "mark_child";
    PLACE_CHILD: PlaceChild = "place_child";
    MARK_RUNS: MarkRuns = "mark_runs";
    PLACE_RUNS: PlaceRuns = "place_runs";
}

/// The type id of the union's child that holds the null for a null index, if any child can.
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

/// Fails if an index is null. It is for a type that cannot hold a null.
pub(super) fn refuse_nulls(data_type: &DataType, rows: &Selection, ctx: &ExecContext) -> Result<()> {
    // SAFETY: a bitmap with no buffer has every row.
    let valid = unsafe { moves::run(&[Move::bits(Bits::default())], rows, &mut None, ctx, ctx.temp()) }?;
    let rows = DeviceArray::try_new(
        DataType::Struct(Default::default()),
        rows.len(),
        valid.first().cloned(),
        [],
        [],
    )?;
    match physical_null_count(&rows, ctx)? {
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
    let (ids, from) = (buffer_from_offset(array, 0, 1)?, buffer_from_offset(array, 1, 4)?);
    let (len, null_id) = (indices.len, null_id(fields).unwrap_or(-1));
    // SAFETY: each row belongs to exactly one child, and the loop below writes its offset when it reaches that child.
    let mut offsets = unsafe { uninit_values(len, 4, ctx, out) }?;
    let child_rows = fields.iter().map(|(id, _)| {
        // SAFETY: the kernel writes every word of the marks.
        let marked = unsafe {
            let mut marks = uninit_bitmap(len, ctx, ctx.temp())?;
            let params = MarkChild { indices, ids: (&ids).into(), id, null_id, marks: (&mut marks).into() };
            MARK_CHILD.launch(ctx, &params).run_over(len)?;
            marked_indices(marks, len, ctx)?
        };
        check_fits(marked.len, 4)?;
        // SAFETY: the kernel writes a child row and an offset for each marked row.
        unsafe {
            let mut child_rows = uninit_values(marked.len, 8, ctx, ctx.temp())?;
            let (from, offsets) = ((&from).into(), (&mut offsets).into());
            let params =
                PlaceChild { indices, marked: &marked, from, offsets, child_rows: (&mut child_rows).into() };
            PLACE_CHILD.launch(ctx, &params).run_over(marked.len)?;
            Ok(Selection::Indices(Indices::signed(
                child_rows.freeze(),
                marked.len,
                id == null_id && rows.may_give_nulls(),
            )))
        }
    });
    let child_rows = child_rows.collect::<Result<_>>()?;
    Ok((offsets.freeze(), child_rows))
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
    let runs = &Runs { ends: &from, count: old.len(), offset: array.offset(), indices };
    // SAFETY: the kernel writes every word of the marks.
    let marked = unsafe {
        let mut marks = uninit_bitmap(len, ctx, ctx.temp())?;
        MARK_RUNS.launch(ctx, &MarkRuns { runs, marks: (&mut marks).into() }).run_over(len)?;
        marked_indices(marks, len, ctx)?
    };
    let count = marked.len;
    // SAFETY: the kernel writes a run end and a child row for each marked row.
    let (ends, child_rows) = unsafe {
        let (mut ends, mut child_rows) =
            (uninit_values(count, from.width, ctx, out)?, uninit_values(count, 8, ctx, ctx.temp())?);
        let params = PlaceRuns {
            runs,
            marked: &marked,
            ends: (&mut ends).into(),
            child_rows: (&mut child_rows).into(),
        };
        PLACE_RUNS.launch(ctx, &params).run_over(count)?;
        (ends.freeze(), child_rows.freeze())
    };
    let ends = DeviceArray::try_new(old.data_type().clone(), count, None, [ends], [])?;
    Ok((ends, Selection::Indices(Indices::signed(child_rows, count, rows.may_give_nulls()))))
}

/// The indices of the bits that are set in a bitmap of `len` bits.
fn marked_indices(marks: BufferMut, len: usize, ctx: &ExecContext) -> Result<Indices> {
    Selection::Mask(Mask::marked(marks, len, ctx)?).to_indices(ctx)
}
