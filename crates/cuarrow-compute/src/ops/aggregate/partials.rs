//! Keeping the partial results of many batches small, by aggregating them again.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Result};

use super::group;
use crate::ops::keys::{batch_of, columns_in};
use crate::ops::{compact, concat};
use crate::plan::order::values_of;
use crate::plan::{Grouping, Named, Query};

/// Batches of partial results, in which a group may appear once each. The first is usually the largest.
#[derive(Clone, Debug, Default)]
pub(super) struct Partials(Vec<DeviceRecordBatch>);

impl Partials {
    /// Small results are merged when they have this many rows, or when this many of them are waiting.
    const FEW_ROWS: usize = 1 << 16;
    const FEW_BATCHES: usize = 32;

    pub(super) fn add(
        &mut self,
        results: &DeviceRecordBatch,
        keys: usize,
        merge: &[Named],
        ctx: &ExecContext,
    ) -> Result<()> {
        use DataType::*;
        // Views and dictionaries would keep parts of the input alive.
        let is_shared =
            |array: &DeviceArray| matches!(array.data_type(), Utf8View | BinaryView | Dictionary(..));
        let owned = |batch: DeviceRecordBatch| match batch.columns().iter().any(is_shared) {
            true => compact(&batch, ctx, ctx.temp()),
            false => Ok(batch),
        };
        self.0.push(owned(nullable(results)?)?);
        // Waiting until as much has come as was there makes all the merges together take linear time.
        let size = |batch: &DeviceRecordBatch| {
            batch
                .columns()
                .iter()
                .map(|array| values_of(array).len())
                .fold(batch.num_rows(), usize::max)
                .max(1)
        };
        let (merged, waiting) = (size(&self.0[0]), self.0[1..].iter().map(size).sum::<usize>());
        let is_enough = waiting >= Self::FEW_ROWS || self.0.len() > Self::FEW_BATCHES;
        if is_enough && waiting >= merged.min(Grouping::MOST_ROWS.saturating_sub(merged) / 2) {
            self.0 = vec![owned(self.merged(keys, merge, ctx)?)?];
        } else if self.0.len() > 2 * Self::FEW_BATCHES {
            let small = self.0.split_off(Self::FEW_BATCHES);
            self.0.push(concat(&small, ctx, ctx.temp())?);
        }
        Ok(())
    }

    /// One row for each group, on `ctx.temp()`.
    pub(super) fn merged(
        &self,
        keys: usize,
        merge: &[Named],
        ctx: &ExecContext,
    ) -> Result<DeviceRecordBatch> {
        let all = if let [only] = &self.0[..] { only.clone() } else { concat(&self.0, ctx, ctx.temp())? };
        let query = Query { aggregates: merge, predicate: None, is_one_of_many: true };
        nullable(&group(&all, &(0..keys).collect::<Vec<_>>(), query, ctx, ctx.temp())?)
    }
}

/// Batches may differ in which columns can have nulls, so all can in their partial results.
fn nullable(batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
    let loosen =
        |(field, array): (FieldRef, _)| (Arc::new(field.as_ref().clone().with_nullable(true)), array);
    batch_of(columns_in(batch).map(loosen), batch.num_rows())
}
