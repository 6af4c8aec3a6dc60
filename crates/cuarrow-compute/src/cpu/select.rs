//! `filter`, `take` and `compact` on the host device.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, downcast_integer_array, new_null_array};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, UnionMode};
use arrow_select::filter::FilterBuilder;
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::{call_arrow, check_take, with_nullable_fields, with_type};
use cuarrow_column::parts::child_types;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::evaluate;
use super::value::{Reader, Value};
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::plan::Program;

pub(crate) fn select(
    input: &impl Columns,
    programs: &[Program],
    mask: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(Vec<DeviceArray>, usize)> {
    let mask = mask.to_host(ctx)?;
    let predicate = FilterBuilder::new(mask.as_boolean()).build();
    let kept =
        mask.as_boolean().iter().enumerate().filter_map(|(row, keeps)| (keeps == Some(true)).then_some(row));
    let computed = evaluate::run(programs, kept, predicate.count(), ctx, out)?;
    let mut arrays = apply_to_columns(input, |array| call_arrow(|| predicate.filter(&array)), ctx, out)?;
    arrays.extend(computed);
    Ok((arrays, predicate.count()))
}

pub(crate) fn take(
    input: &impl Columns,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<Vec<DeviceArray>, usize>> {
    let indices = indices.to_host(ctx)?;
    match first_out_of_bounds(&indices, input.rows()) {
        Some(row) => Ok(Err(row)),
        None => gather(input, &indices, ctx, out).map(Ok),
    }
}

pub(crate) fn take_unchecked(
    input: &impl Columns,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    gather(input, &indices.to_host(ctx)?, ctx, out)
}

/// Copies the rows. The host device always copies dictionaries, so it ignores the second argument.
pub(crate) fn compact(
    input: &impl Columns,
    _: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    map_columns(input, |array| DeviceArray::from_host(&array.to_host(ctx)?, ctx, out))
}

/// Applies an arrow-rs function to each column, and puts the results on `out`.
fn apply_to_columns(
    input: &impl Columns,
    function: impl Fn(ArrayRef) -> Result<ArrayRef>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    map_columns(input, |array| {
        let given = with_nullable_fields(array.to_host(ctx)?);
        // arrow-rs drops the dictionary values of an empty result, so use an empty slice of the input instead.
        let result = Some(function(given.clone())?)
            .filter(|result| !result.is_empty())
            .unwrap_or_else(|| given.slice(0, 0));
        DeviceArray::from_host(&with_type(result, array.data_type()), ctx, out)
    })
}

/// The rows of each column at `indices`, which are integers that are in bounds or null.
pub(super) fn gather(
    input: &impl Columns,
    indices: &dyn Array,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let reader = Reader::of(indices);
    let index = |row| if let Value::Integer(index) = reader.get(row) { Some(index as usize) } else { None };
    let take = |array: ArrayRef| {
        check_take(&array, (0..indices.len()).map(index))?;
        // For a null index, arrow-rs fills the other children of a sparse union from an existing row, so the array
        // must have one.
        let needs_a_row = array.is_empty() && !indices.is_empty() && has_sparse_union(array.data_type());
        call_arrow(|| {
            let array = if needs_a_row { new_null_array(array.data_type(), 1) } else { array };
            arrow_select::take::take(&array, indices, None)
        })
    };
    apply_to_columns(input, take, ctx, out)
}

fn has_sparse_union(data_type: &DataType) -> bool {
    match data_type {
        DataType::Union(_, UnionMode::Sparse) => true,
        DataType::Dictionary(..) => false,
        _ => child_types(data_type).into_iter().any(has_sparse_union),
    }
}

fn first_out_of_bounds(indices: &dyn Array, rows: usize) -> Option<usize> {
    downcast_integer_array!(
        indices => indices.iter().position(|index| index.is_some_and(|index| index.to_usize().is_none_or(|at| at >= rows))),
        _ => None,
    )
}
