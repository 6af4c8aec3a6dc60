//! Counting the rows that are null, and the rows that are not.

use arrow_array::{Array, Int64Array};
use cuarrow_base::NvtxRange;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::on_device;
use crate::columns::{Columns, ColumnsExt, check_device, map_columns};
use crate::kernel::column::may_have_null_values;

/// The number of null rows. Unless that number is already [known](DeviceArray::known_null_count), this waits for the
/// count.
///
/// A row of a dictionary, a union or a run-end array is null if the value that it refers to is null. If such an array
/// may have null values, it is downloaded to be counted.
///
/// ```
/// use arrow_array::Int32Array;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::host())?;
/// let array = DeviceArray::from_host(&Int32Array::from(vec![None, Some(1), None]), &ctx, ctx.temp())?;
/// assert_eq!(cuarrow_compute::null_count(&array.slice(1, 2)?, &ctx)?, 1);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn null_count(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    if may_have_null_values(array) {
        return Ok(array.to_host(ctx)?.logical_null_count());
    }
    physical_null_count(array, ctx)
}

/// The number of nulls in the array's own validity bitmap, as [`DeviceArray::known_null_count`] counts them. Nulls
/// among the values that rows refer to are not counted.
pub fn physical_null_count(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    match (array.known_null_count(), array.validity()) {
        (None, Some(_)) => on_device!(ctx, physical_null_count(array, ctx)),
        (known, _) => Ok(known.unwrap_or(0)),
    }
}

/// The number of rows in each column that are not null, as one row of `Int64`. Nulls are defined as in
/// [`null_count`]. This waits for the GPU only if an array has to be downloaded.
pub fn count<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    let _range = NvtxRange::new("count");
    check_device(input, ctx)?;
    input.with_summary_row(map_columns(input, |array| {
        if may_have_null_values(array) {
            let valid = array.len() - null_count(array, ctx)?;
            return DeviceArray::from_host(&Int64Array::from(vec![valid as i64]), ctx, out);
        }
        on_device!(ctx, count(array, ctx, out))
    })?)
}
