//! `distinct` and `encode`, which find the distinct keys of some rows.

use arrow_schema::DataType;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::parts::mark_checked;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::keys::{check_row_limit, validated_keys, with_numbered_dictionaries};
use super::{filter, on_device, validate_for_kernels};
use crate::batch::{batch_of, column_indices, named_column};
use crate::errors::{invalid, unsupported};
use crate::plan::order::Order;

/// The first row that has each key, in the batch's order. `on` names the key columns. If it is empty, every column is
/// a key.
///
/// Keys are compared as in [`aggregate`](crate::aggregate). The other columns may have any type. This waits for the
/// number of rows. The result shares the same buffers with the input as a result of [`filter`] does.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("to", Utf8, ["IAH", "MIA", "IAH"]), ("delay", Int64, [2, 75, -4]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let first = cuarrow_compute::distinct(&flights, &["to"], &ctx, ctx.temp())?;
/// assert_eq!(first.to_host(&ctx)?, record_batch!(("to", Utf8, ["IAH", "MIA"]), ("delay", Int64, [2, 75]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn distinct(
    batch: &DeviceRecordBatch,
    on: &[&str],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = NvtxRange::new("distinct");
    let on = if on.is_empty() { (0..batch.num_columns()).collect() } else { column_indices(batch, on)? };
    if on.is_empty() {
        return Err(invalid("there must be at least one key"));
    }
    check_row_limit("the batch", batch.num_rows())?;
    let keys = with_numbered_dictionaries(&validated_keys(batch, &on, ctx)?, ctx)?;
    filter(batch, &on_device!(ctx, first_rows(&keys, ctx))?, ctx, out)
}

/// The array as a dictionary with `Int32` keys, whose values are in the order in which they first appear.
///
/// A null stays null. Values are compared as the keys of [`aggregate`](crate::aggregate) are. A dictionary array is
/// returned as it is. This waits for the number of values.
///
/// ```
/// use arrow_array::types::Int32Type;
/// use arrow_array::{DictionaryArray, StringArray};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let to = DeviceArray::from_host(&StringArray::from(vec!["MIA", "IAH", "MIA"]), &ctx, ctx.temp())?;
/// let encoded = cuarrow_compute::encode(&to, &ctx, ctx.temp())?;
/// assert_eq!(encoded.children()[0].len(), 2);
/// assert_eq!(*encoded.to_host(&ctx)?, DictionaryArray::<Int32Type>::from_iter(["MIA", "IAH", "MIA"]));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn encode(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    let _range = NvtxRange::new("encode");
    validate_for_kernels(array, ctx)?;
    if let DataType::Dictionary(..) = array.data_type() {
        return Ok(array.clone());
    }
    Order::of(array.data_type())?;
    check_row_limit("the array", array.len())?;
    let keys = batch_of([named_column("values", array.clone())], array.len())?;
    let (is_first, numbers) = on_device!(ctx, number_keys(&keys, false, ctx, out))?;
    let values = filter(array, &is_first, ctx, out)?;
    if i32::try_from(values.len()).is_err() {
        let found = Count(values.len());
        return Err(unsupported(format!("there are {found} distinct values, too many for Int32 keys")));
    }
    let data_type = DataType::Dictionary(DataType::Int32.into(), array.data_type().clone().into());
    let (validity, buffers) = (numbers.validity().cloned(), numbers.buffers().to_vec());
    let encoded = DeviceArray::try_new(data_type, array.len(), validity, buffers, [values])?;
    // SAFETY: each number that is not null is the position of the row's key among the first rows, so it is an index
    // into `values`. Those values are rows of a validated array.
    unsafe { mark_checked(&encoded) };
    Ok(encoded)
}
