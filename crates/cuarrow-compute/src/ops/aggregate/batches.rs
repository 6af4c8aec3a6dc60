//! Aggregating batch by batch.
//!
//! Each batch gives partial results for its groups, such as a sum and a count for a mean. Those are merged by
//! aggregating them again.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::__private::check_same_type;
use cuarrow_column::parts::in_column;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::{Count, Profiled};
use cuarrow_memory::{Error, ExecContext, Resource, Result};

use super::{Named, check_names, distinct_pairs, group, with_distinct_counts};
use crate::errors::{invalid, unsupported};
use crate::ops::columns::check_device;
use crate::ops::keys::{batch_of, columns_in, positions};
use crate::ops::{compact, concat, evaluate};
use crate::plan::order::values_of;
use crate::plan::totals::{scale_of, widened};
use crate::plan::{Aggregate, Function, Grouping, Moment, columns_of};
use crate::{Expr, col};

/// Calculates what [`aggregate`](crate::aggregate) would for the rows of many batches, which it takes one at a time.
///
/// It keeps no batch. What it holds is on `ctx.temp()`, and grows with the number of groups, and with the number of
/// values that a distinct count has seen. The columns that it reads must have the same types in every batch.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{Aggregator, col};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let mut delays = Aggregator::new(&[("mean", col("delay").mean())], &[], None)?;
/// for batch in [record_batch!(("delay", Int32, [2, 7]))?, record_batch!(("delay", Int32, [9]))?] {
///     delays.push(&DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp())?, &ctx)?;
/// }
/// assert_eq!(delays.finish(&ctx, ctx.temp())?.to_host(&ctx)?, record_batch!(("mean", Float64, [6.0]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Aggregator {
    aggregates: Vec<(String, Aggregate)>,
    by: Vec<String>,
    predicate: Option<Expr>,
    /// It is made from the first batch.
    plan: Option<Arc<Plan>>,
    /// The partial results of the plan, and then the pairs of each distinct count.
    partials: Vec<Partials>,
    batches: usize,
}

impl Aggregator {
    /// Takes the arguments of [`aggregate`](crate::aggregate).
    pub fn new(
        aggregates: &[(impl AsRef<str>, Aggregate)],
        by: &[&str],
        predicate: Option<&Expr>,
    ) -> Result<Self> {
        let aggregates: Vec<(String, _)> =
            aggregates.iter().map(|(name, aggregate)| (name.as_ref().into(), aggregate.clone())).collect();
        check_names(&named(&aggregates), by)?;
        let distinct = aggregates.iter().filter(|(_, aggregate)| aggregate.is_distinct).count();
        Ok(Self {
            aggregates,
            by: by.iter().map(|&name| name.into()).collect(),
            predicate: predicate.cloned(),
            plan: None,
            partials: vec![Partials::default(); 1 + distinct],
            batches: 0,
        })
    }

    /// Adds the rows of a batch. If this fails, none of them have been added, and the error says which batch it was.
    pub fn push(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<()> {
        let _range = Profiled::new("aggregate");
        let added = self.with_batch(batch, ctx);
        let (plan, partials) = added.map_err(|error| error.context(format!("batch {}", self.batches)))?;
        (self.plan, self.partials, self.batches) = (Some(plan), partials, self.batches + 1);
        Ok(())
    }

    /// The result for the batches so far. There must have been one, which may be empty, to give the types.
    pub fn finish(&self, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        let _range = Profiled::new("aggregate");
        let plan = self.plan.as_ref().ok_or_else(|| invalid("there is no batch to aggregate"))?;
        let main = plan.finish(&self.partials[0], ctx, out)?;
        let pairs = self.partials[1..].iter().map(|pairs| pairs.merged(self.by.len() + 1, &[], ctx));
        with_distinct_counts(main, pairs, &named(&self.aggregates), ctx, out)
    }

    fn with_batch(&self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<(Arc<Plan>, Vec<Partials>)> {
        check_device(batch, ctx)?;
        let (by, predicate): (Vec<_>, _) =
            (self.by.iter().map(String::as_str).collect(), self.predicate.as_ref());
        let aggregates = named(&self.aggregates);
        let plan = match &self.plan {
            Some(plan) => plan.check(batch).map(|()| plan.clone())?,
            None => Arc::new(Plan::new(batch, &by, &aggregates, predicate, ctx)?),
        };
        let (keys, rows, mut partials) = (positions(batch, &by)?, batch.num_rows(), self.partials.clone());
        for first in (0..rows.max(1)).step_by(Grouping::MOST_ROWS) {
            let slice = batch.slice(first, Grouping::MOST_ROWS.min(rows - first))?;
            let mut add_slice = || {
                let results = group(&slice, &keys, &named(&plan.partial), predicate, ctx, ctx.temp())?;
                partials[0].add(&results, by.len(), &named(&plan.merge), ctx)?;
                let distinct = aggregates.iter().filter(|(_, aggregate)| aggregate.is_distinct);
                distinct.zip(&mut partials[1..]).try_for_each(|(&named, pairs)| {
                    pairs.add(&distinct_pairs(&slice, &by, named, predicate, ctx)?, by.len() + 1, &[], ctx)
                })
            };
            add_slice().map_err(|error| match first {
                0 => error,
                _ => error.context(format!("counting from row {}", Count(first))),
            })?;
        }
        Ok((plan, partials))
    }
}

fn named(aggregates: &[(String, Aggregate)]) -> Vec<Named<'_>> {
    aggregates.iter().map(|(name, aggregate)| (name.as_str(), aggregate)).collect()
}

pub(super) fn too_many_groups(rows: usize) -> Error {
    let (found, most) = (Count(rows), Count(Grouping::MOST_ROWS));
    unsupported(format!(
        "there are {found} groups to merge, and the limit is {most}: split the rows with hash_partition"
    ))
}

/// How the aggregates that do not count distinct values are split up, merged and put together. Each step keeps the name
/// of the aggregate that it is for. A column of partial results is named by its position.
#[derive(Debug, Default)]
struct Plan {
    /// The columns of the first batch that are read.
    inputs: Vec<FieldRef>,
    keys: usize,
    /// These read a batch, and give the columns that follow the keys.
    partial: Vec<(String, Aggregate)>,
    /// These give the same columns from many rows of them.
    merge: Vec<(String, Aggregate)>,
    /// These give the results from those columns, in order. An exact mean has two: its total and its count.
    last: Vec<(String, Aggregate)>,
    /// The field of each column of the result, and whether it is an exact mean.
    outputs: Vec<(FieldRef, bool)>,
}

impl Plan {
    fn new(
        batch: &DeviceRecordBatch,
        by: &[&str],
        aggregates: &[Named],
        predicate: Option<&Expr>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let field = |name: &str| Ok(batch.schema_ref().fields()[batch.index_of(name)?].clone());
        let mut plan = Self { keys: by.len(), ..Self::default() };
        for &name in by {
            // A later batch may have null keys, even if this one cannot.
            plan.outputs.push((Arc::new(field(name)?.as_ref().clone().with_nullable(true)), false));
        }
        for &(name, aggregate) in aggregates.iter().filter(|(_, aggregate)| !aggregate.is_distinct) {
            let grouping = Grouping::new(batch, &batch.project(&[])?, &[(name, aggregate)], None, ctx)?;
            let measure = &grouping.measures[0];
            let own = measure.operands.first().map_or(&DataType::Null, |&value| grouping.type_of(value));
            let is_exact_mean = plan.split(name, aggregate, own);
            plan.outputs.push((measure.field.clone(), is_exact_mean));
        }
        let exprs = aggregates.iter().flat_map(|(_, aggregate)| &aggregate.operands).chain(predicate);
        let names = exprs.flat_map(columns_of).chain(by.iter().copied());
        plan.inputs = names.map(field).collect::<Result<_>>()?;
        Ok(plan)
    }

    /// Adds the steps of an aggregate whose value has the type `own`. Returns whether it is an exact mean.
    fn split(&mut self, name: &str, aggregate: &Aggregate, own: &DataType) -> bool {
        use Function::*;
        // The columns that this aggregate's partial results will be in.
        let [a, b, c] = [0, 1, 2].map(|at| col((self.keys + self.partial.len() + at).to_string()));
        let of_batch = |function| Aggregate::new(function, aggregate.operands.clone());
        let of = |function, operands: &[&Expr]| {
            Aggregate::new(function, operands.iter().copied().cloned().collect::<Vec<_>>())
        };
        // A partial total may be out of range even if the whole is not.
        let roomy = Sum(Some(match own {
            _ if own.is_floating() => DataType::Float64,
            _ if own.is_decimal() => DataType::Decimal256(76, scale_of(own)),
            _ => DataType::Decimal128(38, 0),
        }));
        let is_exact_mean =
            aggregate.function == Mean && !own.is_floating() && own.primitive_width() != Some(32);
        let (counts, mean) = (of(Sum(None), &[&b]), Moment(self::Moment::Mean));
        let (partial, merge, last) = match aggregate.function.clone() {
            Count => (vec![of_batch(Count)], vec![of(Sum(None), &[&a])], None),
            Sum(_) => {
                let total = of(Sum(Some(widened(own))), &[&a]);
                (vec![of_batch(roomy.clone())], vec![of(roomy, &[&a])], Some(total))
            }
            Mean if is_exact_mean => {
                (vec![of_batch(roomy.clone()), of_batch(Count)], vec![of(roomy, &[&a]), counts], None)
            }
            Mean => {
                let weighted = of(Mean, &[&a, &b]);
                (vec![of_batch(Mean), of_batch(Count)], vec![weighted.clone(), counts], Some(weighted))
            }
            moment @ Moment(_) => {
                let variance = Moment(self::Moment::Variance { ddof: 0 });
                let partial = vec![of_batch(mean.clone()), of_batch(Count), of_batch(variance.clone())];
                let merge = vec![of(mean, &[&a, &b, &c]), counts, of(variance, &[&a, &b, &c])];
                (partial, merge, Some(of(moment, &[&a, &b, &c])))
            }
            extreme @ (Min | Max | Any | All) => {
                (vec![of_batch(extreme.clone())], vec![of(extreme, &[&a])], None)
            }
        };
        let with_name = |aggregate| (name.to_owned(), aggregate);
        self.last.extend(last.map_or_else(|| merge.clone(), |last| vec![last]).into_iter().map(with_name));
        self.partial.extend(partial.into_iter().map(with_name));
        self.merge.extend(merge.into_iter().map(with_name));
        is_exact_mean
    }

    fn check(&self, batch: &DeviceRecordBatch) -> Result<()> {
        self.inputs.iter().try_for_each(|first| {
            let own = batch.schema_ref().field(batch.index_of(first.name())?);
            check_same_type(first, own).map_err(|error| in_column(own, error))
        })
    }

    fn finish(&self, partials: &Partials, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        let last = partials.merged(self.keys, &named(&self.last), ctx)?;
        let (mut next, mut columns) = (0, Vec::new());
        for (field, is_exact_mean) in &self.outputs {
            let [total, count] = [next, next + 1].map(|position| col(position.to_string()));
            let array = match is_exact_mean {
                true => evaluate(&total.true_div(count), &last, ctx, out)?,
                false => last.columns()[next].ensure_on(ctx, out)?,
            };
            columns.push((field.clone(), array));
            next += 1 + usize::from(*is_exact_mean);
        }
        batch_of(columns, last.num_rows())
    }
}

/// The same columns, nullable, and named by their positions.
fn by_position(batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
    let rename = |(position, (field, array)): (usize, (FieldRef, DeviceArray))| {
        (Arc::new(field.as_ref().clone().with_name(position.to_string()).with_nullable(true)), array)
    };
    batch_of(columns_in(batch).enumerate().map(rename), batch.num_rows())
}

/// Batches of partial results, in which a group may appear once each. The first is usually the largest.
#[derive(Clone, Debug, Default)]
struct Partials(Vec<DeviceRecordBatch>);

impl Partials {
    /// Small results are merged when they have this many rows, or when this many of them are waiting.
    const FEW_ROWS: usize = 1 << 16;
    const FEW_BATCHES: usize = 32;

    fn add(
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
        self.0.push(owned(by_position(results)?)?);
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
            let small = Self(self.0.split_off(Self::FEW_BATCHES));
            self.0.push(concat(&small.0, ctx, ctx.temp())?);
        }
        Ok(())
    }

    /// One row for each group, on `ctx.temp()`.
    fn merged(&self, keys: usize, merge: &[Named], ctx: &ExecContext) -> Result<DeviceRecordBatch> {
        let all = if let [only] = &self.0[..] { only.clone() } else { concat(&self.0, ctx, ctx.temp())? };
        by_position(&group(&all, &(0..keys).collect::<Vec<_>>(), merge, None, ctx, ctx.temp())?)
    }
}
