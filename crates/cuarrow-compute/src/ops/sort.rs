//! The order of rows by their keys.

use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::columns::{Columns, Shape, each};
use super::{on_device, prepare};
use crate::errors::{invalid, unsupported};
use crate::plan::order::Order;
use crate::plan::ranks::by_own_order;

/// The `UInt32` indices that put rows in order of their keys, the first key first. Equal rows keep their order.
///
/// There is one of `options` for each key. Keys may be of any type that is not nested, or dictionaries of one. Strings
/// go by their bytes, and an ordered dictionary by its order. -0.0 equals 0.0, and all NaNs are one value, which comes after
/// every number in either direction. This waits for the minimum and maximum of each key, and then sorts only the
/// bits that vary.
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
    let _range = Profiled::new("sort_indices");
    let count = keys.arrays().len();
    check_keys(keys)?;
    if options.len() != count {
        return Err(invalid(format!("there are {count} keys, and options for {}", options.len())));
    }
    prepare(keys, ctx)?;
    let ranked = each(keys, |key| by_own_order(key, ctx))?;
    // SAFETY: the keys are validated and have passed `check_keys`, and each has its options.
    unsafe { on_device!(ctx, sort_indices(keys, &ranked, options, ctx, out)) }
}

/// Row numbers are `u32`, as in arrow-rs.
pub(super) fn check_keys(keys: &impl Columns) -> Result<()> {
    if keys.arrays().is_empty() {
        return Err(invalid("there must be at least one key"));
    }
    if u32::try_from(keys.rows()).is_err() {
        return Err(unsupported("sorting and partitioning take fewer than 2^32 rows"));
    }
    each(keys, |key| Order::of(key.data_type())).map(drop)
}
