//! Splitting aggregates into partial results that can be merged, such as a sum and a count for a mean.

use std::collections::HashSet;

use arrow_schema::{DataType, FieldRef};
use cuarrow_base::unused_name;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::{check_same_type, in_column};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::named;
use super::partials::Partials;
use crate::batch::{batch_of, nullable};
use crate::ops::evaluate;
use crate::plan::totals::{scale_of, sum_type};
use crate::plan::{Aggregate, Function, Grouping, Moment, NamedAggregate, Query, referenced_columns};
use crate::{Expr, col};

/// How aggregates are calculated in three stages: for each batch, for merging those results, and for the final
/// result. Distinct counts are not handled here.
#[derive(Debug, Default)]
pub(super) struct Stages {
    /// The fields of the columns that are read, as the first batch has them.
    inputs: Vec<FieldRef>,
    /// The number of key columns.
    keys: usize,
    /// The aggregates that turn a batch into partial results. Their columns follow the keys.
    pub(super) partial: Vec<(String, Aggregate)>,
    /// The aggregates that merge many rows of partial results into one row with the same columns.
    pub(super) merge: Vec<(String, Aggregate)>,
    /// The aggregates that turn partial results into the final results, in order. An exact mean, which is a mean of
    /// integers or decimals, has two: its total and its count.
    last: Vec<(String, Aggregate)>,
    /// The field of each column of the result. For an exact mean, it comes with the name of the count to divide by.
    outputs: Vec<(FieldRef, Option<String>)>,
}

impl Stages {
    pub(super) fn new(
        batch: &DeviceRecordBatch,
        by: &[&str],
        aggregates: &[NamedAggregate],
        predicate: Option<&Expr>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let field =
            |name: &str| Result::<FieldRef>::Ok(batch.schema_ref().fields()[batch.index_of(name)?].clone());
        let taken: HashSet<_> = by.iter().chain(aggregates.iter().map(|(name, _)| name)).copied().collect();
        let unused =
            |name: &str, part: &str| unused_name(format!("{name} ({part})"), |name| taken.contains(name));
        let empty = batch.slice(0, 0)?;
        let mut stages = Self { keys: by.len(), ..Self::default() };
        for &name in by {
            // A later batch may have null keys, even if this one cannot.
            stages.outputs.push((nullable(field(name)?.as_ref()), None));
        }
        for &(name, aggregate) in aggregates.iter().filter(|(_, aggregate)| !aggregate.is_distinct) {
            let alone = Query { aggregates: &[(name, aggregate)], ..Query::default() };
            let grouping = Grouping::new(&empty, &empty.project(&[])?, alone, ctx)?;
            let measure = &grouping.measures[0];
            let names = [name.into(), unused(name, "count"), unused(name, "variance"), unused(name, "rest")];
            let is_exact_mean = stages.split(&names, aggregate, &measure.value_type);
            stages.outputs.push((measure.field.clone(), is_exact_mean.then(|| names[1].clone())));
        }
        let exprs = aggregates.iter().flat_map(|(_, aggregate)| &aggregate.operands).chain(predicate);
        let names = exprs.flat_map(referenced_columns).chain(by.iter().copied());
        stages.inputs = names.map(field).collect::<Result<_>>()?;
        Ok(stages)
    }

    /// Adds the three stages of an aggregate whose operand has the type `value_type`. Its partial results take their
    /// names from the start of `names`. Returns whether the aggregate is an exact mean.
    fn split(&mut self, names: &[String; 4], aggregate: &Aggregate, value_type: &DataType) -> bool {
        use Function::*;
        let [value, count, variance, rest] = names.clone().map(col);
        let of_batch = |function| Aggregate::new(function, aggregate.operands.clone());
        let of = |function, operands: &[&Expr]| {
            Aggregate::new(function, operands.iter().copied().cloned().collect::<Vec<_>>())
        };
        // Partial totals use a wide type, since one may be out of range even if the final total is not.
        let wide_sum = Sum(Some(match value_type {
            _ if value_type.is_floating() => DataType::Float64,
            _ if value_type.is_decimal() => DataType::Decimal256(76, scale_of(value_type)),
            _ => DataType::Decimal128(38, 0),
        }));
        // No type is wider than Decimal256, so means of that type are merged by weight, as means of floats are.
        let is_exact_mean = aggregate.function == Mean
            && !value_type.is_floating()
            && value_type.primitive_width() != Some(32);
        let counts = of(Sum(None), &[&count]);
        let (partial, merge, last) = match aggregate.function.clone() {
            Count => (vec![of_batch(Count)], vec![of(Sum(None), &[&value])], None),
            Sum(_) => {
                let total = of(Sum(Some(sum_type(value_type))), &[&value]);
                (vec![of_batch(wide_sum.clone())], vec![of(wide_sum, &[&value])], Some(total))
            }
            Mean if is_exact_mean => (
                vec![of_batch(wide_sum.clone()), of_batch(Count)],
                vec![of(wide_sum, &[&value]), counts],
                None,
            ),
            Mean => {
                let weighted = of(Mean, &[&value, &count]);
                (vec![of_batch(Mean), of_batch(Count)], vec![weighted.clone(), counts], Some(weighted))
            }
            moment @ Moment(_) => {
                use self::Moment::{Mean, MeanResidual, Variance};
                let parts = [Moment(Mean), Count, Moment(Variance { ddof: 0 }), Moment(MeanResidual)];
                let merged = |part| {
                    if part == Count { counts.clone() } else { of(part, &[&value, &count, &variance, &rest]) }
                };
                (parts.clone().map(of_batch).into(), parts.map(merged).into(), Some(merged(moment)))
            }
            extreme @ (Min | Max | Any | All) => {
                (vec![of_batch(extreme.clone())], vec![of(extreme, &[&value])], None)
            }
        };
        let with_names = |aggregates| names.iter().cloned().zip(aggregates);
        self.last.extend(with_names(last.map_or_else(|| merge.clone(), |last| vec![last])));
        self.partial.extend(with_names(partial));
        self.merge.extend(with_names(merge));
        is_exact_mean
    }

    /// Fails unless the columns that are read have the same types in `batch` as in the first batch.
    pub(super) fn check(&self, batch: &DeviceRecordBatch) -> Result<()> {
        self.inputs.iter().try_for_each(|first| {
            let field = batch.schema_ref().field(batch.index_of(first.name())?);
            check_same_type(first, field).map_err(|error| in_column(field, error))
        })
    }

    /// Merges the partial results, and puts the final result on `out`.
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
