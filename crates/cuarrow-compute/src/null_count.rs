//! Counting nulls, and the rows that are not.

use arrow_array::{Array, Int64Array};
use arrow_schema::DataType;
use cuarrow_column::__private::null_count_on_host;
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use crate::columns::{Columns, Shape, check_device, each, may_have_nulls};
use crate::cuda::kernels::COUNT_BITS;
use crate::cuda::scratch::{fetch_words, store_words};
use crate::host::is_host;

/// The number of null rows. Unless that is [known](DeviceArray::known_null_count), this waits for the answer.
///
/// A row of a dictionary, a union or a run-end array is null if the value that it stands for is. If such an array may have
/// null values, it is downloaded to be counted.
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
    if may_stand_for_nulls(array) {
        return Ok(array.to_host(ctx)?.logical_null_count());
    }
    count_clear_bits(array, ctx)
}

fn may_stand_for_nulls(array: &DeviceArray) -> bool {
    matches!(array.data_type(), DataType::Dictionary(..) | DataType::Union(..) | DataType::RunEndEncoded(..))
        && array.children().iter().any(|child| may_have_nulls(child) || may_stand_for_nulls(child))
}

/// The number of nulls, as [`DeviceArray::known_null_count`] counts them.
pub fn count_clear_bits(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    match (array.known_null_count(), array.validity()) {
        (None, Some(_)) if is_host(ctx) => null_count_on_host(array, ctx),
        (None, Some(_)) => Ok(array.len() - fetch_words(&count_valid(array, ctx, ctx.temp())?, ctx)?[0]),
        (known, _) => Ok(known.unwrap_or(0)),
    }
}

/// The rows of each column that [`null_count`] does not count, as one row of `Int64`. A GPU is waited for
/// only if an array has to be downloaded.
pub fn count<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    check_device(input, ctx)?;
    input.summary(each(input, |array| {
        if is_host(ctx) || may_stand_for_nulls(array) {
            let valid = array.len() - null_count(array, ctx)?;
            return DeviceArray::from_host(&Int64Array::from(vec![valid as i64]), ctx, out);
        }
        DeviceArray::try_new(DataType::Int64, 1, None, [count_valid(array, ctx, out)?], [])
    })?)
}

fn count_valid(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    let _range = Profiled::new("count");
    let (first, len) = (array.offset(), array.len());
    let (None, Some(bits)) = (array.known_null_count(), array.validity()) else {
        return store_words(&[len - array.known_null_count().unwrap_or(0)], ctx, out);
    };
    let mut total = BufferMut::zeroed(8, ctx, out)?;
    let launch = COUNT_BITS.launch(ctx).arg(bits).arg(first).arg(first + len).arg(&mut total);
    // SAFETY: the arguments match, the kernel reads only the bytes under those bits, and it adds to one counter.
    unsafe { launch.run_over(len.div_ceil(64)) }?;
    Ok(total.freeze())
}
