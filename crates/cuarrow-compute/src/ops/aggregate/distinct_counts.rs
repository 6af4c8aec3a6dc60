//! Counting the distinct values of each group.
//!
//! For a single batch, we mark the first row that has each value in each group, and then count the marks. Across
//! batches, we keep the distinct pairs of a group and a value, and count those pairs at the end.

use std::sync::Arc;

use arrow_array::{NullArray, Scalar};
use arrow_schema::{DataType, Field};
use cuarrow_base::unused_name;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{append_aggregates, group_by};
use crate::batch::{batch_of, column_indices, fields_and_arrays};
use crate::ops::keys::{validated_keys, with_numbered_dictionaries};
use crate::ops::{on_device, select};
use crate::plan::{Aggregate, NamedAggregate, Query};
use crate::{Expr, col, if_else, lit};

/// Turns a distinct count into a plain count of marked rows. This adds the marks to `batch` as a new column, on
/// `ctx.temp()`.
pub(super) fn rewrite_as_plain_count(
    batch: &mut DeviceRecordBatch,
    keys: &[usize],
    (name, aggregate): NamedAggregate,
    predicate: Option<&Expr>,
    ctx: &ExecContext,
) -> Result<Aggregate> {
    let (value, rows) = (&aggregate.operands[0], batch.num_rows());
    let only_if = |condition, value| if_else(condition, value, lit(Scalar::new(NullArray::new(1))));
    // The predicate is compared as one more key. Otherwise a row that it rejects could take the mark from a row that
    // it accepts.
    let mut compared = Vec::new();
    compared.extend(
        predicate.map(|predicate| (format!("{name} (filter)"), only_if(predicate.clone(), lit(true)))),
    );
    compared.push(match predicate.filter(|_| value.as_column(batch).is_none()) {
        Some(predicate) => (name.into(), only_if(predicate.clone(), value.clone())),
        None => (name.into(), value.clone()),
    });
    let (compared, keys) = (select(batch, &compared, None, ctx, ctx.temp())?, batch.project(keys)?);
    let all = batch_of(fields_and_arrays(&keys).chain(fields_and_arrays(&compared)), rows)?;
    let all = with_numbered_dictionaries(
        &validated_keys(&all, &(0..all.num_columns()).collect::<Vec<_>>(), ctx)?,
        ctx,
    )?;
    let marks = on_device!(ctx, first_rows(&all, ctx))?;

    let column =
        unused_name(format!("{name} (first)"), |name| batch.schema_ref().fields().find(name).is_some());
    let field = Arc::new(Field::new(&column, DataType::Boolean, false));
    *batch = batch_of(fields_and_arrays(batch).chain([(field, marks)]), rows)?;
    Ok(only_if(col(column).and(value.clone().is_not_null()), lit(true)).count())
}

/// The distinct combinations of the keys `by` and the value that an aggregate counts, on `ctx.temp()`.
pub(super) fn distinct_pairs(
    batch: &DeviceRecordBatch,
    by: &[&str],
    (name, aggregate): NamedAggregate,
    predicate: Option<&Expr>,
    ctx: &ExecContext,
) -> Result<DeviceRecordBatch> {
    let columns = by.iter().map(|&key| (key, col(key))).chain([(name, aggregate.operands[0].clone())]);
    let pairs = select(batch, &columns.collect::<Vec<_>>(), predicate, ctx, ctx.temp())?;
    group_by(&pairs, &(0..=by.len()).collect::<Vec<_>>(), Query::default(), ctx, ctx.temp())
}

/// Adds the distinct counts to `main`, which has `keys` key columns and then the other aggregates. `pairs` has the
/// [`distinct_pairs`] of each count. The result's aggregates are in the order of `aggregates`.
pub(super) fn with_distinct_counts(
    main: DeviceRecordBatch,
    keys: usize,
    pairs: impl ExactSizeIterator<Item = Result<DeviceRecordBatch>>,
    aggregates: &[NamedAggregate],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    if pairs.len() == 0 {
        return Ok(main);
    }
    let mut result = main;
    for (pairs, (name, _)) in pairs.zip(aggregates.iter().filter(|(_, aggregate)| aggregate.is_distinct)) {
        let (pairs, key_positions): (_, Vec<_>) = (pairs?, (0..keys).collect());
        let value = col(pairs.schema_ref().field(keys).name());
        let count = Query { aggregates: &[(name, &value.count())], ..Query::default() };
        let counts = group_by(&pairs, &key_positions, count, ctx, ctx.temp())?;
        result = append_aggregates(&result, &counts, keys, ctx, out)?;
    }
    let names: Vec<_> = aggregates.iter().map(|(name, _)| name).collect();
    result.project(&(0..keys).chain(column_indices(&result, &names)?).collect::<Vec<_>>())
}
