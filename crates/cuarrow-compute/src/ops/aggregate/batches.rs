//! Aggregating batch by batch.

use std::sync::Arc;

use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::check_same_device;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use super::distinct_counts::{distinct_pairs, with_distinct_counts};
use super::partials::Partials;
use super::stages::Stages;
use super::{check_names, group_by, named};
use crate::Expr;
use crate::batch::column_indices;
use crate::columns::check_device;
use crate::errors::invalid;
use crate::plan::{Aggregate, Grouping, Query};

/// Calculates what [`aggregate`](crate::aggregate) would give for the rows of many batches, and takes the batches one
/// at a time.
///
/// An aggregator keeps none of the batches. Its state is on `ctx.temp()`, and grows with the number of groups, and
/// with the number of values that a distinct count has seen. The columns that it reads must have the same types in
/// every batch. The keys of its result are nullable.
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
    /// `None` until the first batch, which gives the types that the stages depend on.
    stages: Option<Arc<Stages>>,
    /// The first entry has the partial results of the stages. Each other entry has the distinct pairs of one distinct
    /// count.
    partials: Vec<Partials>,
    batches: usize,
    /// The device of the first batch's context.
    device: Option<Device>,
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
            stages: None,
            partials: vec![Partials::default(); 1 + distinct],
            batches: 0,
            device: None,
        })
    }

    /// Adds the rows of a batch. If this fails, none of them have been added, and the error says which batch it was.
    ///
    /// If the batches have dictionaries that cannot be merged, the error appears only when the partial results are
    /// merged, which may be in a later call. Every merge after that fails too.
    pub fn push(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<()> {
        let _range = NvtxRange::new("aggregate");
        let added = self.with_batch(batch, ctx);
        let (stages, partials) = added.map_err(|error| error.context(format!("batch {}", self.batches)))?;
        (self.stages, self.partials, self.batches) = (Some(stages), partials, self.batches + 1);
        self.device = Some(ctx.device().clone());
        Ok(())
    }

    /// The result for the batches so far. At least one batch must have been pushed, to give the types. It may be
    /// empty.
    pub fn finish(&self, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        let _range = NvtxRange::new("aggregate");
        let stages = self.stages.as_ref().ok_or_else(|| invalid("there is no batch to aggregate"))?;
        self.check_context(ctx)?;
        let main = stages.finish(&self.partials[0], ctx, out)?;
        let pairs = self.partials[1..].iter().map(|pairs| pairs.merged(self.by.len() + 1, &[], ctx));
        with_distinct_counts(main, self.by.len(), pairs, &named(&self.aggregates), ctx, out)
    }

    fn check_context(&self, ctx: &ExecContext) -> Result<()> {
        self.device
            .iter()
            .try_for_each(|device| check_same_device("aggregator", device, "context", ctx.device()))
    }

    /// The stages and partial results that this aggregator would have with `batch` added. `self` is not changed, so a
    /// failure leaves it as it was.
    fn with_batch(
        &self,
        batch: &DeviceRecordBatch,
        ctx: &ExecContext,
    ) -> Result<(Arc<Stages>, Vec<Partials>)> {
        check_device(batch, ctx)?;
        self.check_context(ctx)?;
        let (by, predicate): (Vec<_>, _) =
            (self.by.iter().map(String::as_str).collect(), self.predicate.as_ref());
        let aggregates = named(&self.aggregates);
        let stages = match &self.stages {
            Some(stages) => stages.check(batch).map(|()| stages.clone())?,
            None => Arc::new(Stages::new(batch, &by, &aggregates, predicate, ctx)?),
        };
        let (keys, rows, mut partials) =
            (column_indices(batch, &by)?, batch.num_rows(), self.partials.clone());
        for first in (0..rows.max(1)).step_by(Grouping::MAX_ROWS) {
            let slice = batch.slice(first, Grouping::MAX_ROWS.min(rows - first))?;
            let mut add_slice = || {
                let query = Query { aggregates: &named(&stages.partial), predicate, is_multi_batch: true };
                let results = group_by(&slice, &keys, query, ctx, ctx.temp())?;
                partials[0].add(&results, by.len(), &named(&stages.merge), ctx)?;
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
        Ok((stages, partials))
    }
}
