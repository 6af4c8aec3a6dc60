//! Sorting: `sort_indices`, `sort` and `top_k`.

use arrow_schema::{DataType, SortOptions};
use cuarrow_base::NvtxRange;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};

use super::keys::take_unchecked;
use super::{on_device, validate_for_kernels};
use crate::batch::column_indices;
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::errors::{invalid, unsupported};
use crate::plan::order::Order;
use crate::plan::ranks::sort_key_of;

/// The `UInt32` indices that sort the rows by their keys, of which the first is the most significant. The sort is
/// stable.
///
/// `options` has one entry for each key. A key may have any type that is not nested, or be a dictionary of such a
/// type. Strings are ordered by their bytes, and an ordered dictionary by the order of its values. -0.0 equals 0.0,
/// and all NaNs are one value, which comes after every number in either direction. This waits for the minimum and
/// maximum of each key, and then sorts only the bits that vary.
///
/// ```
/// use arrow_array::record_batch;
/// use arrow_schema::SortOptions;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{sort_indices, take};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int64, [2, 75]), ("to", Utf8, ["IAH", "MIA"]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let order = sort_indices(&flights.project(&[0])?, &[SortOptions::default().desc()], &ctx, ctx.temp())?;
/// let sorted = take(&flights, &order, &ctx, ctx.temp())?;
/// assert_eq!(sorted.to_host(&ctx)?, record_batch!(("delay", Int64, [75, 2]), ("to", Utf8, ["MIA", "IAH"]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn sort_indices(
    keys: &impl Columns,
    options: &[SortOptions],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let _range = NvtxRange::new("sort_indices");
    let count = keys.arrays().len();
    check_sort_keys(keys)?;
    if options.len() != count {
        return Err(invalid(format!("there are {count} keys, and options for {}", options.len())));
    }
    validate_for_kernels(keys, ctx)?;
    let sort_keys = map_columns(keys, |key| sort_key_of(key, ctx))?;
    // SAFETY: the keys are validated and have passed `check_sort_keys`, and each has its options.
    unsafe { on_device!(ctx, sort_indices(keys, &sort_keys, options, ctx, out)) }
}

/// The batch with its rows in the order of [`sort_indices`]. `by` has the name and the options of each key.
///
/// The other columns may have any type. The result shares the same buffers with the input as a result of
/// [`take`](crate::take) does.
pub fn sort(
    batch: &DeviceRecordBatch,
    by: &[(&str, SortOptions)],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = NvtxRange::new("sort");
    let (names, options): (Vec<_>, Vec<_>) = by.iter().copied().unzip();
    let order = sort_indices(&batch.project(&column_indices(batch, &names)?)?, &options, ctx, ctx.temp())?;
    // SAFETY: these are the batch's rows.
    unsafe { take_unchecked(batch, &order, ctx, out) }
}

/// The first `k` rows in order of their keys, or all rows if there are fewer. The other rows are not sorted. `by` has
/// the name of each key, and whether its greatest values come first.
///
/// In both directions, NaN comes after the numbers, and the nulls come last. Otherwise the order is that of [`sort`],
/// so equal rows keep their order.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int64, [None, Some(4), Some(9)]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let latest = cuarrow_compute::top_k(&flights, 2, &[("delay", true)], &ctx, ctx.temp())?;
/// assert_eq!(latest.to_host(&ctx)?, record_batch!(("delay", Int64, [9, 4]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn top_k(
    batch: &DeviceRecordBatch,
    k: usize,
    by: &[(&str, bool)],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = NvtxRange::new("top_k");
    let (names, options): (Vec<_>, Vec<_>) =
        by.iter().map(|&(name, descending)| (name, SortOptions { descending, nulls_first: false })).unzip();
    let (keys, k) = (batch.project(&column_indices(batch, &names)?)?, k.min(batch.num_rows()));
    check_sort_keys(&keys)?;
    validate_for_kernels(batch, ctx)?;
    let sort_keys = map_columns(&keys, |key| sort_key_of(key, ctx))?;
    // SAFETY: the keys are validated and have passed `check_sort_keys`, each has its options, and there are `k` rows. The
    // result is some of the batch's rows.
    unsafe {
        let rows = match k {
            0 => DeviceArray::try_new(DataType::UInt32, 0, None, [Buffer::empty(ctx.device())], [])?,
            _ => on_device!(ctx, top_rows(batch, &sort_keys, &options, k, ctx))?,
        };
        take_unchecked(batch, &rows, ctx, out)
    }
}

/// Fails unless there is a key, every key's type has an order, and the row numbers fit a `u32`, as they must in
/// arrow-rs.
pub(super) fn check_sort_keys(keys: &impl Columns) -> Result<()> {
    if keys.arrays().is_empty() {
        return Err(invalid("there must be at least one key"));
    }
    if u32::try_from(keys.rows()).is_err() {
        return Err(unsupported("sorting and partitioning take fewer than 2^32 rows"));
    }
    map_columns(keys, |key| Order::of(key.data_type())).map(drop)
}
