//! Picking rows: by a mask, by indices, or all of them.

mod encoded;
mod gather;
mod moves;
mod ranges;
mod selection;

use arrow_array::cast::AsArray;
use arrow_array::{Array, downcast_integer_array};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::{Count, Profiled};
use cuarrow_memory::{ExecContext, Resource, Result};

pub(crate) use self::gather::{Ownership, gather, lined_up};
pub(crate) use self::moves::row_numbers;
use self::selection::Mask;
pub(crate) use self::selection::{Indices, Selection};
use crate::columns::{Columns, Shape, check_device, check_nullable, each, invalid};
use crate::cuda::column::Bits;
use crate::cuda::scratch::Faults;
use crate::host::{self, is_host};
use crate::validate::{check_keys, prepare};

/// The rows at which a boolean `mask` is true. Those at which it is null are left out. The mask has the input's length.
///
/// This waits for the number of rows, and for the sizes of strings and lists. The result shares the input's
/// dictionaries and what its views point at; if the mask is all true, it may share everything.
pub fn filter<T: Columns>(input: &T, mask: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = Profiled::new("filter");
    if mask.data_type() != &DataType::Boolean {
        return Err(invalid(format!("a mask must be Boolean, not {}", mask.data_type())));
    }
    if mask.len() != input.rows() {
        let (mask, rows) = (Count(mask.len()), Count(input.rows()));
        return Err(invalid(format!("the mask has {mask} rows, and the input {rows}")));
    }
    check_device(mask, ctx)?;
    prepare(input, ctx)?;
    if is_host(ctx) {
        let predicate = arrow_select::filter::FilterBuilder::new(mask.to_host(ctx)?.as_boolean()).build();
        return input.with(
            host::map(input, |array| host::call(|| predicate.filter(&array)), ctx, out)?,
            predicate.count(),
        );
    }
    let kept = Mask::new(Bits::values(mask), Bits::validity(mask), mask.len(), ctx)?;
    if kept.count == input.rows() {
        return input.with(input.arrays().to_vec(), kept.count);
    }
    // SAFETY: the input is validated, and has all of the mask's rows.
    unsafe { select(input, &Selection::Mask(kept), Ownership::Shared, ctx, out) }
}

/// The rows at `indices`, which are integers of any type. A null index gives a null, and one that is out of
/// bounds an error.
///
/// This waits for the check of the indices, and for the sizes of strings and lists. The result shares the input's
/// dictionaries and what its views point at.
///
/// ```
/// use arrow_array::{Int32Array, StringArray};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let names = DeviceArray::from_host(&StringArray::from(vec!["EWR", "JFK"]), &ctx, ctx.temp())?;
/// let indices = DeviceArray::from_host(&Int32Array::from(vec![Some(1), None]), &ctx, ctx.temp())?;
/// let taken = cuarrow_compute::take(&names, &indices, &ctx, ctx.temp())?;
/// assert_eq!(*taken.to_host(&ctx)?, StringArray::from(vec![Some("JFK"), None]));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn take<T: Columns>(input: &T, indices: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = Profiled::new("take");
    if !indices.data_type().is_integer() {
        return Err(invalid(format!("indices must be integers, not {}", indices.data_type())));
    }
    check_device(indices, ctx)?;
    prepare(input, ctx)?;
    check_nullable(input, 0..input.arrays().len(), indices, ctx)?;
    let out_of_bounds = |row| {
        invalid(format!(
            "the index in row {} is outside the input's {} rows",
            Count(row),
            Count(input.rows())
        ))
    };
    if is_host(ctx) {
        let indices = indices.to_host(ctx)?;
        first_outside(&indices, input.rows()).map_or(Ok(()), |row| Err(out_of_bounds(row)))?;
        let taken = host::take(input, &indices, ctx, out)?;
        return input.with(taken, indices.len());
    }
    let mut faults = Faults::new(1, ctx)?;
    check_keys(indices, input.rows(), &mut faults, 0, ctx)?;
    faults.first(ctx)?.map_or(Ok(()), |(_, fault)| Err(out_of_bounds(fault.row)))?;
    // SAFETY: the input is validated, and the indices are within it.
    unsafe { select(input, &Selection::Indices(Indices::of(indices, ctx)?), Ownership::Shared, ctx, out) }
}

/// The same rows in buffers of their own, which hold no more than those rows need. This lets go of the rest of
/// a sliced array, or of a batch that another process lent.
///
/// A dictionary's values are copied whole.
pub fn compact<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = Profiled::new("compact");
    prepare(input, ctx)?;
    if is_host(ctx) {
        let copy = |array: &DeviceArray| DeviceArray::from_host(&array.to_host(ctx)?, ctx, out);
        return input.with(each(input, copy)?, input.rows());
    }
    // SAFETY: the input is validated, and these are its rows.
    unsafe { select(input, &Selection::all(input.rows()), Ownership::Own, ctx, out) }
}

/// As [`compact`], but dictionaries stay as they are.
pub fn compact_around_dictionaries(
    array: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    if is_host(ctx) {
        return compact(array, ctx, out);
    }
    prepare(array, ctx)?;
    // SAFETY: the array is validated, and these are its rows.
    unsafe { select(array, &Selection::all(array.len()), Ownership::OwnViews, ctx, out) }
}

/// # Safety
///
/// As [`gather`].
pub(crate) unsafe fn select<T: Columns>(
    input: &T,
    rows: &Selection,
    ownership: Ownership,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    // SAFETY: the caller's promise.
    input.with(unsafe { gather(input.arrays(), rows, ownership, ctx, out) }?, rows.len())
}

fn first_outside(indices: &dyn Array, rows: usize) -> Option<usize> {
    downcast_integer_array!(
        indices => indices.iter().position(|index| index.is_some_and(|index| index.to_usize().is_none_or(|at| at >= rows))),
        _ => None,
    )
}
