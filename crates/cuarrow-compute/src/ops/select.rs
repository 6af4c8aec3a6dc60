//! Copying rows: `filter` by a mask, `take` by indices, and `compact`.

use std::borrow::Cow;

use arrow_schema::DataType;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{evaluate, on_device, validate_for_kernels};
use crate::Expr;
use crate::columns::{Columns, ColumnsExt, check_device, check_nullable};
use crate::errors::invalid;

/// Says which rows of a `T` to keep. It is a boolean [`DeviceArray`] or, for a batch, an [`Expr`].
pub trait Predicate<T>: sealed::Predicate<T> {}

impl<T, P: sealed::Predicate<T>> Predicate<T> for P {}

mod sealed {
    use super::*;

    pub trait Predicate<T> {
        fn mask(&self, input: &T, ctx: &ExecContext) -> Result<Cow<'_, DeviceArray>>;
    }

    impl<T> Predicate<T> for DeviceArray {
        fn mask(&self, _: &T, _: &ExecContext) -> Result<Cow<'_, DeviceArray>> {
            Ok(Cow::Borrowed(self))
        }
    }

    impl Predicate<DeviceRecordBatch> for Expr {
        fn mask(&self, input: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Cow<'_, DeviceArray>> {
            evaluate(self, input, ctx, ctx.temp()).map(Cow::Owned)
        }
    }

    impl<T, P: Predicate<T>> Predicate<T> for &P {
        fn mask(&self, input: &T, ctx: &ExecContext) -> Result<Cow<'_, DeviceArray>> {
            P::mask(self, input, ctx)
        }
    }
}

/// The rows at which a boolean `mask` is true. Rows at which it is null are left out. The mask is an array of the
/// input's length, or an expression over a batch.
///
/// This waits for the number of rows, and for the sizes of strings and lists. The result shares the input's
/// dictionaries, and the data buffers of its views. If the mask is all true, the result may share every buffer.
pub fn filter<T: Columns>(
    input: &T,
    mask: &impl Predicate<T>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    let _range = NvtxRange::new("filter");
    let mask = checked_mask(mask, input, ctx)?;
    validate_for_kernels(input, ctx)?;
    // SAFETY: the input is validated, and has all of the mask's rows.
    let (arrays, rows) = unsafe { on_device!(ctx, select(input, &[], &mask, ctx, out)) }?;
    input.with_arrays(arrays, rows)
}

/// The predicate as a mask. Fails unless the mask is boolean, is on the context's device, and has the input's length.
pub(super) fn checked_mask<'a, T: Columns>(
    predicate: &'a impl Predicate<T>,
    input: &T,
    ctx: &ExecContext,
) -> Result<Cow<'a, DeviceArray>> {
    let mask = predicate.mask(input, ctx)?;
    if mask.data_type() != &DataType::Boolean {
        return Err(invalid(format!("a mask must be Boolean, not {}", mask.data_type())));
    }
    if mask.len() != input.rows() {
        let (mask, rows) = (Count(mask.len()), Count(input.rows()));
        return Err(invalid(format!("the mask has {mask} rows, and the input {rows}")));
    }
    check_device(&*mask, ctx).map(|()| mask)
}

/// The rows at `indices`, which are integers of any type. A null index gives a null. An index that is out of bounds
/// is an error.
///
/// This waits for the check of the indices, and for the sizes of strings and lists. The result shares the input's
/// dictionaries, and the data buffers of its views.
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
    let _range = NvtxRange::new("take");
    if !indices.data_type().is_integer() {
        return Err(invalid(format!("indices must be integers, not {}", indices.data_type())));
    }
    check_device(indices, ctx)?;
    validate_for_kernels(input, ctx)?;
    check_nullable(input, 0..input.arrays().len(), indices, ctx)?;
    // SAFETY: the input is validated, and the indices are integers.
    let taken = unsafe { on_device!(ctx, take(input, indices, ctx, out)) }?;
    let taken = taken.map_err(|row| {
        invalid(format!(
            "the index in row {} is outside the input's {} rows",
            Count(row),
            Count(input.rows())
        ))
    })?;
    input.with_arrays(taken, indices.len())
}

/// Copies the rows into new buffers, which hold no more than those rows need. Use it to release the rest of a sliced
/// array, or a batch that another process lent.
///
/// A dictionary's values are copied whole.
pub fn compact<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = NvtxRange::new("compact");
    compact_with(input, true, ctx, out)
}

/// As [`compact`], but without the cost of copying dictionaries.
///
/// On a GPU, the result shares the values of each dictionary with `array`, and keeps them alive. All other buffers
/// are new, and lie on `out`. The host device copies the dictionaries too. This fails if `array` is not on the
/// context's device, if its contents are invalid, or if `out` has no room.
pub fn compact_sharing_dictionaries(
    array: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    compact_with(array, false, ctx, out)
}

fn compact_with<T: Columns>(
    input: &T,
    copies_dictionaries: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    validate_for_kernels(input, ctx)?;
    // SAFETY: the input is validated.
    input
        .with_arrays(unsafe { on_device!(ctx, compact(input, copies_dictionaries, ctx, out)) }?, input.rows())
}
