//! The least and the greatest value.

use std::slice;

use arrow_array::{Array, UInt64Array};
use arrow_schema::{DataType, SortOptions};
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{Outputs, reduce};
use crate::columns::{Columns, Shape, each};
use crate::cuda::kernels::{GREATEST, LEAST};
use crate::cuda::scratch::values;
use crate::host::{self, is_host};
use crate::order::key::{Key, Order};
use crate::order::ranks::by_own_order;
use crate::order::sort::comparator;
use crate::select::{Indices, Ownership, Selection, gather};
use crate::validate::prepare;

/// The least value of each column, as one row of its type, which is null if all of its rows are.
///
/// The types and their order are those of [`sort_indices`](crate::sort_indices), so NaN is the result only if there is no
/// number. A GPU is waited for only to size a string, or to read an ordered dictionary.
pub fn min<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    first_in_order(input, false, ctx, out)
}

/// As [`min`], for the greatest value.
pub fn max<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    first_in_order(input, true, ctx, out)
}

/// The first row of each column, as a sort would have them with their nulls last.
fn first_in_order<T: Columns>(input: &T, descending: bool, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = Profiled::new("min_or_max");
    each(input, |array| Order::of(array.data_type()))?;
    prepare(input, ctx)?;
    input.one_row(each(input, |array| {
        // Rows that take no memory are all alike, and may be numberless.
        let is_void = matches!(array.data_type(), DataType::Null | DataType::FixedSizeBinary(0))
            && array.validity().is_none();
        let array = array.slice(0, if is_void { array.len().min(1) } else { array.len() })?;
        let key = by_own_order(&array, ctx)?;
        if is_host(ctx) {
            let key = key.to_host(ctx)?;
            let (compare, nulls) =
                (comparator(&key, SortOptions { descending, nulls_first: false })?, key.logical_nulls());
            let valid = (0..key.len()).filter(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
            let row = UInt64Array::from(vec![valid.min_by(|&a, &b| compare(a, b)).map(|row| row as u64)]);
            return Ok(host::take(&array, &row, ctx, out)?.swap_remove(0));
        }
        let (kernel, key) =
            (if descending { &GREATEST } else { &LEAST }, Key::of(&key, ctx)?.with_nan_last(descending));
        // SAFETY: the array is validated, and so are its ranks. The kernel writes the number of one of its rows, or -1.
        unsafe {
            let mut row = values(1, 8, ctx, ctx.temp())?;
            reduce(kernel, &key, array.len(), Outputs { value: Some(&mut row), ..Outputs::default() }, ctx)?;
            let row = Selection::Indices(Indices::signed(row.freeze(), 1, true));
            Ok(gather(slice::from_ref(&array), &row, Ownership::Shared, ctx, out)?.swap_remove(0))
        }
    })?)
}
