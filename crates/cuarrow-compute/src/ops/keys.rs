//! Helpers for the operations that hash keys: aggregates, joins, `distinct` and `encode`.

use cuarrow_base::Count;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{on_device, validate_for_kernels};
use crate::batch::replace_arrays;
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::errors::unsupported;
use crate::plan::order::Order;
use crate::plan::ranks::with_numbered_values;

/// The columns at these positions, validated. Fails if one of them is nested.
pub(super) fn validated_keys(
    batch: &DeviceRecordBatch,
    column_indices: &[usize],
    ctx: &ExecContext,
) -> Result<DeviceRecordBatch> {
    let keys = batch.project(column_indices)?;
    map_columns(&keys, |key| Order::of(key.data_type()))?;
    validate_for_kernels(&keys, ctx).map(|()| keys)
}

/// Applies [`with_numbered_values`] to each key.
pub(super) fn with_numbered_dictionaries(
    keys: &DeviceRecordBatch,
    ctx: &ExecContext,
) -> Result<DeviceRecordBatch> {
    replace_arrays(keys, map_columns(keys, |key| with_numbered_values(key, ctx))?)
}

/// Fails unless the row numbers fit a `u32`. `what` names the owner of the rows in the error.
pub(crate) fn check_row_limit(what: &str, rows: usize) -> Result<()> {
    match u32::try_from(rows) {
        Ok(_) => Ok(()),
        Err(_) => Err(unsupported(format!(
            "{what} has {} rows, and the limit is {}: work on it in parts",
            Count(rows),
            Count(u32::MAX as usize)
        ))),
    }
}

/// As [`take`](crate::take), without checking the indices.
///
/// # Safety
///
/// The indices are integers on the context's device. Each is null, or is one of the input's rows.
pub(super) unsafe fn take_unchecked<T: Columns>(
    input: &T,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    validate_for_kernels(input, ctx)?;
    // SAFETY: the caller's promise, and the input is validated.
    input.with_arrays(unsafe { on_device!(ctx, take_unchecked(input, indices, ctx, out)) }?, indices.len())
}
