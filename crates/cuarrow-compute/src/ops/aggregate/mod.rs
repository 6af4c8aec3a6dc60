//! `aggregate`, which gives one row for each group of rows.

mod batches;
mod distinct_counts;
mod partials;
mod stages;

use std::borrow::Cow;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

pub use self::batches::Aggregator;
use self::distinct_counts::rewrite_as_plain_count;
use super::keys::{check_row_limit, take_unchecked, validated_keys, with_numbered_dictionaries};
use super::{concat, on_device};
use crate::batch::{
    batch_of, check_names_differ, column_indices, fields_and_arrays, named_column, replace_arrays,
};
use crate::columns::check_device;
use crate::cuda::codegen::groups::{GroupKernels, Purpose};
use crate::errors::{invalid, unsupported};
use crate::plan::{Aggregate, GroupKeys, Grouping, NamedAggregate, Program, Query};
use crate::{Expr, Kernel};

/// One row for each distinct value of the columns `by`, in no fixed order: the keys, and then the named aggregates.
/// With no keys, there is one row. Only the rows at which `predicate` is true count, also for arithmetic errors.
///
/// Keys may be of any type that is not nested. A null is a key of its own, -0.0 equals 0.0, all NaNs are one value, and
/// dictionaries are compared by value. The predicate, the expressions and the aggregates are one kernel, which keeps no
/// intermediate column. A distinct count adds a pass before it. This waits for the number of groups.
/// For many batches, use an [`Aggregator`].
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{aggregate, col, count_rows, lit};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("to", Utf8, ["IAH", "MIA", "IAH"]), ("delay", Int32, [2, -4, 75]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let aggregates = [("flights", count_rows()), ("worst", col("delay").max())];
/// let late = aggregate(&flights, &aggregates, &["to"], Some(&col("delay").gt(lit(0))), &ctx, ctx.temp())?;
/// let expected = record_batch!(("to", Utf8, ["IAH"]), ("flights", Int64, [2]), ("worst", Int32, [75]))?;
/// assert_eq!(late.to_host(&ctx)?.columns(), expected.columns());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn aggregate(
    batch: &DeviceRecordBatch,
    aggregates: &[(impl AsRef<str>, Aggregate)],
    by: &[&str],
    predicate: Option<&Expr>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = NvtxRange::new("aggregate");
    if batch.num_rows() > Grouping::MAX_ROWS {
        let mut aggregator = Aggregator::new(aggregates, by, predicate)?;
        aggregator.push(batch, ctx)?;
        return aggregator.finish(ctx, out);
    }
    let aggregates = named(aggregates);
    check_names(&aggregates, by)?;
    check_device(batch, ctx)?;
    let keys = column_indices(batch, by)?;
    let (mut marked, mut plain) = (batch.clone(), Vec::new());
    for &(name, aggregate) in &aggregates {
        plain.push(match aggregate.is_distinct {
            true => {
                Cow::Owned(rewrite_as_plain_count(&mut marked, &keys, (name, aggregate), predicate, ctx)?)
            }
            false => Cow::Borrowed(aggregate),
        });
    }
    let plain: Vec<_> =
        aggregates.iter().zip(&plain).map(|(&(name, _), aggregate)| (name, &**aggregate)).collect();
    group_by(&marked, &keys, Query { aggregates: &plain, predicate, is_multi_batch: false }, ctx, out)
}

fn check_names(aggregates: &[NamedAggregate], by: &[&str]) -> Result<()> {
    if aggregates.is_empty() && by.is_empty() {
        return Err(invalid("there must be at least one key or aggregate"));
    }
    check_names_differ(by.iter().copied().chain(aggregates.iter().map(|&(name, _)| name)))
}

/// Groups the batch by the columns at the positions `keys`, in as many passes as the aggregates need. The query must
/// have no distinct count.
fn group_by(
    batch: &DeviceRecordBatch,
    keys: &[usize],
    query: Query,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    if batch.num_rows() > Grouping::MAX_ROWS {
        let (found, limit) = (Count(batch.num_rows()), Count(Grouping::MAX_ROWS));
        return Err(unsupported(format!(
            "there are {found} groups to merge, and the limit is {limit}: split the rows with hash_partition"
        )));
    }
    let keys = validated_keys(batch, keys, ctx)?;
    let mut compared = with_numbered_dictionaries(&keys, ctx)?;
    if keys.num_columns() > Grouping::MAX_KEYS {
        let (_, numbers) = on_device!(ctx, number_keys(&compared, true, ctx, ctx.temp()))?;
        compared = batch_of([named_column("", numbers)], batch.num_rows())?;
    }
    let pass = |aggregates, out| {
        run_pass(Grouping::new(batch, &compared, Query { aggregates, ..query }, ctx)?, &keys, ctx, out)
    };
    let (first, mut rest) = split_pass(query.aggregates);
    let mut result = pass(first, out)?;
    while !rest.is_empty() {
        let next;
        (next, rest) = split_pass(rest);
        result = append_aggregates(&result, &pass(next, ctx.temp())?, keys.num_columns(), ctx, out)?;
    }
    Ok(result)
}

fn named(aggregates: &[(impl AsRef<str>, Aggregate)]) -> Vec<NamedAggregate<'_>> {
    aggregates.iter().map(|(name, aggregate)| (name.as_ref(), aggregate)).collect()
}

/// Splits `aggregates` into as many as fit in one kernel, and the rest.
fn split_pass<'a>(
    aggregates: &'a [NamedAggregate<'a>],
) -> (&'a [NamedAggregate<'a>], &'a [NamedAggregate<'a>]) {
    let mut steps = 0_usize;
    let fits = |&(index, (_, aggregate)): &(usize, &NamedAggregate)| {
        steps = steps.saturating_add(aggregate.size());
        index == 0 || steps <= Program::MAX_SHARED_STEPS
    };
    aggregates.split_at(aggregates.iter().take(Grouping::MAX_MEASURES).enumerate().take_while(fits).count())
}

/// Runs one grouping. The result's key columns are gathered from `keys`, because the grouping may have compared
/// numbers that stand in for them.
fn run_pass(
    grouping: Grouping,
    keys: &DeviceRecordBatch,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let groups = on_device!(ctx, aggregate(&grouping, keys, ctx, out))?;

    let key_arrays = match groups.keys {
        GroupKeys::Values(values) => values.into_iter().collect(),
        // SAFETY: these are rows of the batch.
        GroupKeys::Rows(rows) => unsafe { take_unchecked(keys, &rows, ctx, out) }?.columns().to_vec(),
    };
    let mut columns: Vec<_> = keys.schema_ref().fields().iter().cloned().zip(key_arrays).collect();
    for (measure, mut result) in grouping.measures.into_iter().zip(groups.results) {
        if let Some(source) = &measure.source {
            // SAFETY: a measure with a source gives rows of the batch, or nulls.
            result = unsafe { take_unchecked(source, &result, ctx, out) }?;
        }
        columns.push((measure.field, result));
    }
    batch_of(columns, groups.len)
}

/// Appends the aggregate columns of `more` to `result`. The two have the same groups, in different orders, and both
/// start with `keys` key columns.
fn append_aggregates(
    result: &DeviceRecordBatch,
    more: &DeviceRecordBatch,
    keys: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let len = result.num_rows();
    let added = more.project(&(keys..more.num_columns()).collect::<Vec<_>>())?;
    let added = if keys == 0 {
        added.ensure_on(ctx, out)?
    } else {
        // Keys are numbered in the order in which they first appear. With `more` first, each key of `result` gets the
        // number of its row in `more`.
        check_row_limit("twice the result", 2 * len)?;
        let result_keys = result.project(&(0..keys).collect::<Vec<_>>())?;
        let both = concat(
            [&replace_arrays(&result_keys, more.columns()[..keys].to_vec())?, &result_keys],
            ctx,
            ctx.temp(),
        )?;
        let (_, numbers) = on_device!(ctx, number_keys(&both, true, ctx, ctx.temp()))?;
        super::take(&added, &numbers.slice(len, len)?, ctx, out)?
    };
    batch_of(fields_and_arrays(result).chain(fields_and_arrays(&added)), len)
}

/// The kernels that a GPU would use to aggregate a batch with this schema, followed by those that it would use to
/// join on the keys `by`. Nothing is compiled or run, and no GPU is needed.
///
/// Each aggregate comes with its name, and none may be a distinct count. This fails if a column is missing, or has a
/// type that [`aggregate`] refuses.
pub fn aggregate_kernels(
    schema: &Schema,
    aggregates: &[NamedAggregate],
    by: &[&str],
    predicate: Option<&Expr>,
) -> Result<Vec<Kernel>> {
    let ctx = &ExecContext::for_thread(&Device::host())?;
    let empty =
        DeviceRecordBatch::from_host(&RecordBatch::new_empty(schema.clone().into()), ctx, ctx.temp())?;
    let keys = validated_keys(&empty, &column_indices(&empty, by)?, ctx)?;
    let (grouping, index) = (
        Grouping::new(&empty, &keys, Query { aggregates, predicate, is_multi_batch: true }, ctx)?,
        Grouping::of_keys(&keys, ctx)?,
    );
    let for_aggregate = GroupKernels::new(&grouping, Purpose::Aggregate(&keys))?;
    let for_join = GroupKernels::new(&index, Purpose::Join)?;
    Ok(vec![
        for_aggregate.build,
        for_aggregate.estimate,
        for_aggregate.finish,
        for_join.look_up(&index)?,
        for_join.build,
    ])
}
