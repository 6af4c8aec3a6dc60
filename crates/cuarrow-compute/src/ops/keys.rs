//! What the operations that hash keys have in common.

use std::sync::Arc;

use arrow_schema::{FieldRef, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Count;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::columns::{Columns, Shape, each};
use super::{on_device, prepare};
use crate::errors::unsupported;
use crate::plan::order::Order;
use crate::plan::ranks::with_numbered_values;

/// The positions of the columns with these names.
pub(super) fn positions(batch: &DeviceRecordBatch, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
    names.iter().map(|name| batch.index_of(name.as_ref())).collect()
}

/// The columns at these positions, validated. None may be nested.
pub(super) fn keys_at(
    batch: &DeviceRecordBatch,
    positions: &[usize],
    ctx: &ExecContext,
) -> Result<DeviceRecordBatch> {
    let keys = batch.project(positions)?;
    each(&keys, |key| Order::of(key.data_type()))?;
    prepare(&keys, ctx).map(|()| keys)
}

/// Keys that put the rows in the same groups, and are no slower to compare.
pub(super) fn simplified(keys: &DeviceRecordBatch, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    with_arrays(keys, each(keys, |key| with_numbered_values(key, ctx))?)
}

/// A batch with the names of `like`'s columns, and the types of these arrays.
pub(super) fn with_arrays(like: &DeviceRecordBatch, arrays: Vec<DeviceArray>) -> Result<DeviceRecordBatch> {
    let retype = |(field, array): (&FieldRef, DeviceArray)| match field.data_type() == array.data_type() {
        true => (field.clone(), array),
        false => (Arc::new(field.as_ref().clone().with_data_type(array.data_type().clone())), array),
    };
    batch_of(like.schema_ref().fields().iter().zip(arrays).map(retype), like.num_rows())
}

pub(crate) fn batch_of(
    columns: impl IntoIterator<Item = (FieldRef, DeviceArray)>,
    rows: usize,
) -> Result<DeviceRecordBatch> {
    let (fields, arrays): (Vec<_>, _) = columns.into_iter().unzip();
    DeviceRecordBatch::from_parts(Arc::new(Schema::new(fields)), arrays, rows)
}

/// Each column with its field.
pub(crate) fn columns_in(batch: &DeviceRecordBatch) -> impl Iterator<Item = (FieldRef, DeviceArray)> {
    batch.schema_ref().fields().iter().cloned().zip(batch.columns().iter().cloned())
}

/// Row numbers are `u32`. `what` says whose rows these are.
pub(crate) fn check_rows(what: &str, rows: usize) -> Result<()> {
    match u32::try_from(rows) {
        Ok(_) => Ok(()),
        Err(_) => Err(unsupported(format!(
            "{what} has {} rows, and the limit is {}: work on it in parts",
            Count(rows),
            Count(u32::MAX as usize)
        ))),
    }
}

/// The rows at `indices`, which are not checked.
///
/// # Safety
///
/// The indices are integers on the context's device. Each is null, or is one of the input's rows.
pub(super) unsafe fn rows_at<T: Columns>(
    input: &T,
    indices: &DeviceArray,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    prepare(input, ctx)?;
    // SAFETY: the caller's promise, and the input is validated.
    input.with(unsafe { on_device!(ctx, take_unchecked(input, indices, ctx, out)) }?, indices.len())
}
