//! Aggregates, behind `cuarrow.compute`, which documents them.

use cuarrow::Result;
use cuarrow::arrow::array::RecordBatch as HostBatch;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::compute as core;
use pyo3::prelude::*;

use crate::batch::RecordBatch;
use crate::compute::{as_strs, run_operation};
use crate::device::ExecContext;
use crate::error::Raises;
use crate::expression::Expr;
use crate::interpreter::Any;
use crate::recipe::{Recipe, Reduced};
use crate::resources::Resource;
use crate::select::{Column, as_expr};
use crate::types::schema_from;
use crate::waiting::{detached, wait_for_inputs};

/// One value for each group of rows, for `aggregate`. Make one with a method of an expression, such as `sum`, or with
/// `count_rows`.
///
/// Aggregates skip nulls. For a group with no values, a count is zero and every other aggregate is null.
#[pyclass(module = "cuarrow.compute", frozen)]
pub struct Aggregate {
    pub aggregate: core::Aggregate,
    pub recipe: Recipe,
}

#[pymethods]
impl Aggregate {
    fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        self.recipe.reduce(py)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        self.recipe.repr(py)
    }
}

/// Makes an aggregate that counts the rows in each group.
#[pyfunction]
pub fn count_rows() -> Aggregate {
    Aggregate { aggregate: core::count_rows(), recipe: Recipe::call("count_rows", &[]) }
}

fn unwrapped(aggregates: Vec<(String, Py<Aggregate>)>) -> Vec<(String, core::Aggregate)> {
    aggregates.into_iter().map(|(name, aggregate)| (name, aggregate.get().aggregate.clone())).collect()
}

#[pyfunction]
pub fn aggregate(
    py: Python<'_>,
    batch: &RecordBatch,
    aggregates: Vec<(String, Py<Aggregate>)>,
    by: Vec<String>,
    predicate: Option<Column>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let (aggregates, mut batch) = (unwrapped(aggregates), batch.0.clone());
    let predicate = predicate.map(|column| as_expr("where", &column, &mut batch)).transpose()?;
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &batch)?;
        core::aggregate(&batch, &aggregates, &as_strs(&by), predicate.as_ref(), ctx, out)
    })
    .map(RecordBatch)
}

#[pyclass(module = "cuarrow._native")]
pub struct Aggregator(core::Aggregator);

#[pymethods]
impl Aggregator {
    #[new]
    fn new(
        aggregates: Vec<(String, Py<Aggregate>)>,
        by: Vec<String>,
        predicate: Option<&Expr>,
    ) -> Raises<Self> {
        Ok(Self(core::Aggregator::new(
            &unwrapped(aggregates),
            &as_strs(&by),
            predicate.map(|predicate| &predicate.expr),
        )?))
    }

    fn push(&mut self, py: Python<'_>, batch: &RecordBatch, ctx: &ExecContext) -> Raises<()> {
        detached(py, || {
            wait_for_inputs(ctx.0.stream(), &batch.0).and_then(|()| self.0.push(&batch.0, &ctx.0))
        })
    }

    /// Pushes a batch with no rows.
    fn push_schema(&mut self, schema: Any<'_, '_>, ctx: &ExecContext) -> Raises<()> {
        let (empty, ctx) = (HostBatch::new_empty(schema_from(schema)?), &ctx.0);
        let push =
            || -> Result<()> { self.0.push(&DeviceRecordBatch::from_host(&empty, ctx, ctx.temp())?, ctx) };
        detached(schema.py(), push)
    }

    fn finish(&self, py: Python<'_>, ctx: &ExecContext, out: Option<&Resource>) -> Raises<RecordBatch> {
        run_operation(py, ctx, out, |ctx, out| self.0.finish(ctx, out)).map(RecordBatch)
    }
}
