//! Running totals, and the offsets of rows of given lengths.

use arrow_schema::DataType;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::check_fits;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use super::on_device;
use crate::Offset;
use crate::columns::check_device;
use crate::errors::{invalid, unsupported};
use crate::plan::totals::{BadLength, sum_type};

/// Arrow's offsets for rows of these lengths, and the total of the lengths.
///
/// The lengths are integers of any type, and a null counts as zero. There is one more offset than there are
/// lengths. `O` is `i32`, or `i64` for the large types. A negative length is an error, and so is a total that
/// `O` cannot hold. This waits for the total.
///
/// ```
/// use arrow_array::{Int32Array, UInt8Array};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let lengths = DeviceArray::from_host(&UInt8Array::from(vec![Some(3), None, Some(2)]), &ctx, ctx.temp())?;
/// let (offsets, total) = cuarrow_compute::offsets::<i32>(&lengths, &ctx, ctx.temp())?;
/// assert_eq!(*offsets.to_host(&ctx)?, Int32Array::from(vec![0, 3, 3, 5]));
/// assert_eq!(total, 5);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn offsets<O: Offset>(
    lengths: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(DeviceArray, usize)> {
    let _range = NvtxRange::new("offsets");
    if !lengths.data_type().is_integer() {
        return Err(invalid(format!("lengths must be integers, not {}", lengths.data_type())));
    }
    check_device(lengths, ctx)?;
    let to = if size_of::<O>() == 4 { DataType::Int32 } else { DataType::Int64 };
    // SAFETY: the lengths are integers, and the offsets have four bytes or eight.
    let (offsets, total) =
        unsafe { on_device!(ctx, offsets(lengths, &to, ctx, out)) }?.map_err(|bad| match bad {
            BadLength::Negative(row) => invalid(format!("the length in row {} is negative", Count(row))),
            BadLength::Overflow(row) => {
                invalid(format!("the lengths up to row {} add up to 2^63 or more", Count(row)))
            }
        })?;
    check_fits(total, size_of::<O>()).map(|()| (offsets, total))
}

/// The running total: the sum of each row and the rows before it. A null row stays null, and adds nothing.
///
/// The array must have integers, booleans, floats or durations. The totals have the type that [`sum`](crate::sum)
/// gives. A total that does not fit is an error, so this waits for the GPU unless the values are floats. Floats are
/// added in an order that depends on the device.
pub fn cumulative_sum(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    let _range = NvtxRange::new("cumulative_sum");
    let to = sum_type(array.data_type());
    if !matches!(to, DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Duration(_)) {
        return Err(unsupported(format!("{} has no cumulative sum", array.data_type())));
    }
    check_device(array, ctx)?;
    // SAFETY: the array has plain numbers, and `to` is their widened type.
    unsafe { on_device!(ctx, cumulative_sum(array, &to, ctx, out)) }?.map_err(|row| {
        Error::new(
            ErrorKind::Arithmetic,
            format!("overflow: the sum up to row {} does not fit {to}", Count(row)),
        )
    })
}
