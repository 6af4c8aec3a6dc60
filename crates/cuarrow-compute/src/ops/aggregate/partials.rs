//! Keeping the partial results of many batches small, by aggregating them again.

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Result};

use super::group_by;
use crate::col;
use crate::ops::batch::{batch_of, fields_and_arrays, named_column, nullable};
use crate::ops::{compact, concat, encode, evaluate, take};
use crate::plan::order::values_of;
use crate::plan::{Grouping, NamedAggregate, Query};

/// Batches of partial results. A group may have several rows among them. The first batch is usually the largest.
#[derive(Clone, Debug, Default)]
pub(super) struct Partials(Vec<DeviceRecordBatch>);

impl Partials {
    /// Small results are merged when they have this many rows, or when this many of them are waiting.
    const MERGE_AT_ROWS: usize = 1 << 16;
    const MERGE_AT_BATCHES: usize = 32;

    pub(super) fn add(
        &mut self,
        results: &DeviceRecordBatch,
        keys: usize,
        merge: &[NamedAggregate],
        ctx: &ExecContext,
    ) -> Result<()> {
        self.0.push(self_contained_copy(results, ctx)?);
        // Merge only when the waiting rows are as many as the merged ones, so that all merges together take linear time.
        let (merged, waiting) = (size(&self.0[0]), self.0[1..].iter().map(size).sum::<usize>());
        let is_due = waiting >= Self::MERGE_AT_ROWS || self.0.len() > Self::MERGE_AT_BATCHES;
        if is_due && waiting >= merged.min(Grouping::MAX_ROWS.saturating_sub(merged) / 2) {
            self.0 = vec![self_contained_copy(&self.merged(keys, merge, ctx)?, ctx)?];
        } else if self.0.len() > 2 * Self::MERGE_AT_BATCHES {
            // Concatenate the last batches. A batch joins them only if they add half to its size, so a row is copied few times.
            let (mut start, mut total) = (self.0.len() - 1, size(results));
            while start > 1 && size(&self.0[start - 1]) <= 2 * total {
                (start, total) = (start - 1, total + size(&self.0[start - 1]));
            }
            let last = self.0.split_off(start);
            self.0.push(concatenated(&last, ctx)?);
        }
        Ok(())
    }

    /// One row for each group, on `ctx.temp()`.
    pub(super) fn merged(
        &self,
        keys: usize,
        merge: &[NamedAggregate],
        ctx: &ExecContext,
    ) -> Result<DeviceRecordBatch> {
        let all = concatenated(&self.0, ctx)?;
        let query = Query { aggregates: merge, predicate: None, is_multi_batch: true };
        group_by(&all, &(0..keys).collect::<Vec<_>>(), query, ctx, ctx.temp())
    }
}

/// The rows of a batch, or the values of its largest dictionary if those are more.
fn size(batch: &DeviceRecordBatch) -> usize {
    batch.columns().iter().map(|array| values_of(array).len()).fold(batch.num_rows().max(1), usize::max)
}

fn concatenated(batches: &[DeviceRecordBatch], ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    match batches {
        [only] => Ok(only.clone()),
        _ => concat(batches, ctx, ctx.temp()).map_err(|error| error.context("merging the results so far")),
    }
}

/// The same rows, on `ctx.temp()`, with nothing that keeps the input alive or grows with it. Batches may differ in which
/// columns can have nulls, so all of these can.
fn self_contained_copy(batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    let copy_column = |(field, array): (FieldRef, DeviceArray)| {
        let array = match array.data_type() {
            // An ordered dictionary needs its unused values too, to be merged with others in the right order.
            DataType::Dictionary(key, _) if !array.is_ordered() && values_of(&array).len() > array.len() => {
                compact(&without_unused_values(&array, key, ctx)?, ctx, ctx.temp())?
            }
            DataType::Dictionary(..) | DataType::Utf8View | DataType::BinaryView => {
                compact(&array, ctx, ctx.temp())?
            }
            _ => array,
        };
        Ok((nullable(&field), array))
    };
    batch_of(fields_and_arrays(batch).map(copy_column).collect::<Result<Vec<_>>>()?, batch.num_rows())
}

/// The dictionary array with only the values that it uses. It must not be a slice, and `key` is the type of its keys.
fn without_unused_values(array: &DeviceArray, key: &DataType, ctx: &ExecContext) -> Result<DeviceArray> {
    let with_keys_of = |keys: &DeviceArray, data_type: &DataType, values: Option<DeviceArray>| {
        DeviceArray::try_new(
            data_type.clone(),
            keys.len(),
            keys.validity().cloned(),
            keys.buffers().to_vec(),
            values,
        )
    };
    // Encoding the keys gives those that are used, and a new number for each.
    let encoded = encode(&with_keys_of(array, key, None)?, ctx, ctx.temp())?;
    let values = take(values_of(array), values_of(&encoded), ctx, ctx.temp())?;
    let numbers =
        batch_of([named_column("key", with_keys_of(&encoded, &DataType::Int32, None)?)], array.len())?;
    let numbers = evaluate(&col("key").cast(key.clone()), &numbers, ctx, ctx.temp())?;
    with_keys_of(&numbers, array.data_type(), Some(values))
}
