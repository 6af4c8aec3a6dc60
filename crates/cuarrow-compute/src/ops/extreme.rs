//! The minimum and the maximum of a whole column.

use arrow_schema::DataType;
use cuarrow_base::NvtxRange;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{on_device, validate_for_kernels};
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::plan::order::Order;
use crate::plan::ranks::sort_key_of;

/// The least value of each column, as one row of the column's type. It is null if the column has no row that is not
/// null.
///
/// The types and their order are those of [`sort_indices`](crate::sort_indices), so the result is NaN only if the
/// column has no other number. This waits for the GPU only to size a string, or to read an ordered dictionary.
pub fn min<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    min_or_max(input, false, ctx, out)
}

/// As [`min`], for the greatest value.
pub fn max<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    min_or_max(input, true, ctx, out)
}

/// For each column, the row that a sort with nulls last would put first.
fn min_or_max<T: Columns>(input: &T, descending: bool, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = NvtxRange::new("min_or_max");
    map_columns(input, |array| Order::of(array.data_type()))?;
    validate_for_kernels(input, ctx)?;
    let keyed = map_columns(input, |array| {
        // Rows that take no memory are all equal, and there can be a vast number of them, so only the first is read.
        let takes_no_memory = matches!(array.data_type(), DataType::Null | DataType::FixedSizeBinary(0))
            && array.validity().is_none();
        let array = array.slice(0, if takes_no_memory { array.len().min(1) } else { array.len() })?;
        Ok((sort_key_of(&array, ctx)?, array))
    })?;
    let (keys, arrays): (Vec<_>, Vec<_>) = keyed.into_iter().unzip();
    // SAFETY: each array is validated, and so is its key, which has the same rows.
    input.with_one_row(unsafe { on_device!(ctx, min_or_max(&arrays, &keys, descending, ctx, out)) }?)
}
