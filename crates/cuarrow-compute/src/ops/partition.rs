//! Splitting rows by a hash of their keys.

use cuarrow_base::{Count, NvtxRange};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::sort::check_sort_keys;
use super::{on_device, validate_for_kernels};
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::errors::invalid;

const MAX_PARTITIONS: usize = 1 << 20;

/// Splits rows into 1 to 2^20 `partitions` by a hash of their `keys`. Rows keep their order within each.
///
/// Keys may have the types that [`sort_indices`](crate::sort_indices) takes. A row's partition depends only on the
/// bytes of its keys. So it is the same on both devices, and for a string in any layout or in a dictionary. -0.0 is
/// in the same partition as 0.0, and all NaNs are in one partition.
///
/// The partitions are slices of one result, so they can be sent without a copy. The result's memory is freed when the
/// last partition is dropped. This waits for the sizes of the partitions.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int64, [2, 75, -4]), ("to", Utf8, ["MIA", "MIA", "MIA"]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let parts = cuarrow_compute::hash_partition(&flights, &flights.project(&[1])?, 4, &ctx, ctx.temp())?;
/// assert_eq!(parts.iter().map(|part| part.num_rows()).max(), Some(3));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn hash_partition<T: Columns>(
    input: &T,
    keys: &impl Columns,
    partitions: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<T>> {
    let _range = NvtxRange::new("hash_partition");
    let rows = input.rows();
    check_sort_keys(keys)?;
    if !(1..=MAX_PARTITIONS).contains(&partitions) {
        return Err(invalid(format!("there can be 1 to 2^20 partitions, not {}", Count(partitions))));
    }
    if keys.rows() != rows {
        return Err(invalid(format!(
            "the keys have {} rows, and the input {}",
            Count(keys.rows()),
            Count(rows)
        )));
    }
    validate_for_kernels(input, ctx)?;
    validate_for_kernels(keys, ctx)?;
    // SAFETY: both are validated and have the same rows, and the keys have passed `check_sort_keys`.
    let (arrays, ends) = unsafe { on_device!(ctx, partition(input, keys, partitions, ctx, out)) }?;
    let whole = input.with_arrays(arrays, rows)?;
    let starts = [0].into_iter().chain(ends.iter().copied());
    let slice = |(start, end): (usize, &usize)| {
        whole.with_arrays(map_columns(&whole, |array| array.slice(start, end - start))?, end - start)
    };
    starts.zip(&ends).map(slice).collect()
}
