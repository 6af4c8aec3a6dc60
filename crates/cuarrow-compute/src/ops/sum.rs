//! The sum of a whole column.

use arrow_schema::DataType;
use cuarrow_base::NvtxRange;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use super::{on_device, validate_for_kernels};
use crate::columns::{Columns, ColumnsExt, map_columns, with_column_name};
use crate::errors::unsupported;
use crate::plan::totals::{check_summable, sum_type};

/// The sum of each column, as one row. A sum is null if the column has no row that is not null.
///
/// Integers and booleans give `Int64` or `UInt64`, floats give `Float64`, a decimal gives the largest precision of
/// its width, and a duration keeps its type. A total that does not fit is an error, whatever the order of the rows.
/// This waits for the GPU only if the total could overflow.
///
/// Floats are added as `f64`, in an order that depends on the device, to within `rows × 2⁻⁵³ × Σ|x|` of the exact sum.
///
/// ```
/// use arrow_array::{Int8Array, Int64Array};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_compute::{sum, sum_checked};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let ones = DeviceArray::from_host(&Int8Array::from(vec![1; 300]), &ctx, ctx.temp())?;
/// assert_eq!(*sum(&ones, &ctx, ctx.temp())?.to_host(&ctx)?, Int64Array::from(vec![300]));
/// assert!(sum_checked(&ones, &ctx, ctx.temp()).is_err());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn sum<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    sums(input, sum_type, ctx, out)
}

/// As [`sum`], but the total has the column's own type. A total that does not fit that type is an error.
pub fn sum_checked<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    sums(input, DataType::clone, ctx, out)
}

fn sums<T: Columns>(
    input: &T,
    type_of_total: fn(&DataType) -> DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    let _range = NvtxRange::new("sum");
    map_columns(input, |array| match type_of_total(array.data_type()) {
        summable if summable.is_numeric() || matches!(summable, DataType::Duration(_)) => Ok(()),
        _ => Err(unsupported(format!("{} cannot be summed", array.data_type()))),
    })?;
    for (index, field) in (0..input.arrays().len()).filter_map(|index| Some((index, input.field(index)?))) {
        check_summable(&field).map_err(|error| with_column_name(input, index, error))?;
    }
    validate_for_kernels(input, ctx)?;
    input.with_summary_row(map_columns(input, |array| {
        let to = type_of_total(array.data_type());
        // SAFETY: the array is validated, and can be summed as this type.
        let total = unsafe { on_device!(ctx, sum(array, &to, ctx, out)) }?;
        total.ok_or_else(|| Error::new(ErrorKind::Arithmetic, format!("overflow: the sum does not fit {to}")))
    })?)
}
