//! Keeping the partial results of many batches small, by aggregating them again.

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Result};

use super::group_by;
use crate::batch::{batch_of, fields_and_arrays, named_column, nullable};
use crate::col;
use crate::ops::{compact, concat, encode, evaluate, take};
use crate::plan::order::values_of;
use crate::plan::{Grouping, NamedAggregate, Query};

/// Batches of partial results. A group may have a row in several of them. The first batch is the result of the last
/// merge, and is usually the largest.
#[derive(Clone, Debug, Default)]
pub(super) struct Partials(Vec<DeviceRecordBatch>);

impl Partials {
    /// No merge happens until the unmerged results have this many rows, or there are more than `MERGE_AT_BATCHES` of
    /// them.
    const MERGE_AT_ROWS: usize = 1 << 16;
    const MERGE_AT_BATCHES: usize = 32;

    /// Adds the partial results of one batch, which start with `keys` key columns. If enough results have built up,
    /// this merges them with the aggregates `merge`.
    pub(super) fn add(
        &mut self,
        results: &DeviceRecordBatch,
        keys: usize,
        merge: &[NamedAggregate],
        ctx: &ExecContext,
    ) -> Result<()> {
        self.0.push(self_contained_copy(results, ctx)?);
        // Merge only when there are as many unmerged rows as merged rows, so that all merges together take linear
        // time.
        let (merged, waiting) = (size(&self.0[0]), self.0[1..].iter().map(size).sum::<usize>());
        let is_due = waiting >= Self::MERGE_AT_ROWS || self.0.len() > Self::MERGE_AT_BATCHES;
        if is_due && waiting >= merged.min(Grouping::MAX_ROWS.saturating_sub(merged) / 2) {
            self.0 = vec![self_contained_copy(&self.merged(keys, merge, ctx)?, ctx)?];
        } else if self.0.len() > 2 * Self::MERGE_AT_BATCHES {
            // There are many small batches, so concatenate the last ones. A batch is included only if the later ones
            // add at least half to its size, so that each row is copied only a few times.
            let (mut start, mut total) = (self.0.len() - 1, size(results));
            while start > 1 && size(&self.0[start - 1]) <= 2 * total {
                (start, total) = (start - 1, total + size(&self.0[start - 1]));
            }
            let last = self.0.split_off(start);
            self.0.push(concatenated(&last, ctx)?);
        }
        Ok(())
    }

    /// Merges the partial results into one row for each group, on `ctx.temp()`.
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

/// The number of rows in a batch, or the number of values in its largest dictionary if that is greater.
fn size(batch: &DeviceRecordBatch) -> usize {
    batch.columns().iter().map(|array| values_of(array).len()).fold(batch.num_rows().max(1), usize::max)
}

fn concatenated(batches: &[DeviceRecordBatch], ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    match batches {
        [only] => Ok(only.clone()),
        _ => concat(batches, ctx, ctx.temp()).map_err(|error| error.context("merging the results so far")),
    }
}

/// The same rows on `ctx.temp()`, sharing no dictionary or view data with the input, so that they do not keep it
/// alive or grow with it. Every column becomes nullable, since batches may differ in which columns are.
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

/// The same dictionary array, with only the values that its rows use. `array` must not be a slice, and `key` is the
/// type of its keys.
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
    // Dictionary-encoding the keys gives the distinct keys that are in use, and a new number for each.
    let encoded = encode(&with_keys_of(array, key, None)?, ctx, ctx.temp())?;
    let values = take(values_of(array), values_of(&encoded), ctx, ctx.temp())?;
    let numbers =
        batch_of([named_column("key", with_keys_of(&encoded, &DataType::Int32, None)?)], array.len())?;
    let numbers = evaluate(&col("key").cast(key.clone()), &numbers, ctx, ctx.temp())?;
    with_keys_of(&numbers, array.data_type(), Some(values))
}
