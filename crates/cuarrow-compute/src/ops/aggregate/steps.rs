//! Splitting aggregates into partial results that can be merged, such as a sum and a count for a mean.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::__private::check_same_type;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::in_column;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::named;
use super::partials::Partials;
use crate::ops::evaluate;
use crate::ops::keys::batch_of;
use crate::plan::totals::{scale_of, widened};
use crate::plan::{Aggregate, Function, Grouping, Moment, Named, Query, columns_of};
use crate::{Expr, col};

/// How the aggregates that do not count distinct values are split up, merged and put together.
#[derive(Debug, Default)]
pub(super) struct Steps {
    /// The columns of the first batch that are read.
    inputs: Vec<FieldRef>,
    keys: usize,
    /// These read a batch, and give the columns that follow the keys.
    pub(super) partial: Vec<(String, Aggregate)>,
    /// These give the same columns from many rows of them.
    pub(super) merge: Vec<(String, Aggregate)>,
    /// These give the results from those columns, in order. An exact mean has two: its total and its count.
    last: Vec<(String, Aggregate)>,
    /// The field of each column of the result. That of an exact mean comes with the name of its count.
    outputs: Vec<(FieldRef, Option<String>)>,
}

impl Steps {
    pub(super) fn new(
        batch: &DeviceRecordBatch,
        by: &[&str],
        aggregates: &[Named],
        predicate: Option<&Expr>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let field = |name: &str| Ok(batch.schema_ref().fields()[batch.index_of(name)?].clone());
        let taken: HashSet<_> = by.iter().chain(aggregates.iter().map(|(name, _)| name)).copied().collect();
        let unused = |name: &str, part: &str| {
            let mut unused = format!("{name} ({part})");
            while taken.contains(&*unused) {
                unused.push('\'');
            }
            unused
        };
        let mut steps = Self { keys: by.len(), ..Self::default() };
        for &name in by {
            // A later batch may have null keys, even if this one cannot.
            steps.outputs.push((Arc::new(field(name)?.as_ref().clone().with_nullable(true)), None));
        }
        for &(name, aggregate) in aggregates.iter().filter(|(_, aggregate)| !aggregate.is_distinct) {
            let alone = Query { aggregates: &[(name, aggregate)], ..Query::default() };
            let grouping = Grouping::new(batch, &batch.project(&[])?, alone, ctx)?;
            let measure = &grouping.measures[0];
            let own = measure.operands.first().map_or(&DataType::Null, |&value| grouping.type_of(value));
            let names = [name.into(), unused(name, "count"), unused(name, "variance")];
            let is_exact_mean = steps.split(&names, aggregate, own);
            steps.outputs.push((measure.field.clone(), is_exact_mean.then(|| names[1].clone())));
        }
        let exprs = aggregates.iter().flat_map(|(_, aggregate)| &aggregate.operands).chain(predicate);
        let names = exprs.flat_map(columns_of).chain(by.iter().copied());
        steps.inputs = names.map(field).collect::<Result<_>>()?;
        Ok(steps)
    }

    /// Adds the steps of an aggregate whose value has the type `own`, and whose partial results get some of these names.
    /// Returns whether it is an exact mean.
    fn split(&mut self, names: &[String; 3], aggregate: &Aggregate, own: &DataType) -> bool {
        use Function::*;
        let [a, b, c] = names.clone().map(col);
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
        let with_names = |aggregates| names.iter().cloned().zip(aggregates);
        self.last.extend(with_names(last.map_or_else(|| merge.clone(), |last| vec![last])));
        self.partial.extend(with_names(partial));
        self.merge.extend(with_names(merge));
        is_exact_mean
    }

    pub(super) fn check(&self, batch: &DeviceRecordBatch) -> Result<()> {
        self.inputs.iter().try_for_each(|first| {
            let own = batch.schema_ref().field(batch.index_of(first.name())?);
            check_same_type(first, own).map_err(|error| in_column(own, error))
        })
    }

    pub(super) fn finish(
        &self,
        partials: &Partials,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let last = partials.merged(self.keys, &named(&self.last), ctx)?;
        let column = |(field, count): &(FieldRef, Option<String>)| {
            let array = match count {
                Some(count) => evaluate(&col(field.name()).true_div(col(count)), &last, ctx, out),
                None => last.columns()[last.index_of(field.name())?].ensure_on(ctx, out),
            };
            Ok((field.clone(), array?))
        };
        batch_of(self.outputs.iter().map(column).collect::<Result<Vec<_>>>()?, last.num_rows())
    }
}
