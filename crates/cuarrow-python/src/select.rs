//! `select` and `with_columns`, which in Python take whole arrays beside expressions.

use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::datatypes::Schema;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::compute as core;
use cuarrow_base::unused_name;
use pyo3::prelude::*;

use crate::array::Array;
use crate::batch::RecordBatch;
use crate::compute::run_operation;
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::expression::Expr;
use crate::resources::Resource;
use crate::waiting::wait_for_inputs;

#[derive(FromPyObject)]
pub enum Column {
    Expr(Py<Expr>),
    Array(Py<Array>),
}

#[pyfunction]
pub fn select(
    py: Python<'_>,
    batch: &RecordBatch,
    columns: Vec<(String, Column)>,
    predicate: Option<Column>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let mut batch = batch.0.clone();
    let columns = as_exprs(&columns, &mut batch)?;
    let predicate = predicate.map(|column| as_expr("where", &column, &mut batch)).transpose()?;
    run_operation(py, ctx, out, |ctx, out| {
        if predicate.is_some() {
            wait_for_inputs(ctx.stream(), &batch)?;
        }
        core::select(&batch, &columns, predicate.as_ref(), ctx, out)
    })
    .map(RecordBatch)
}

#[pyfunction]
pub fn with_columns(
    py: Python<'_>,
    batch: &RecordBatch,
    columns: Vec<(String, Column)>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let (own_columns, mut batch) = (batch.0.num_columns(), batch.0.clone());
    let columns = as_exprs(&columns, &mut batch)?;
    run_operation(py, ctx, out, |ctx, out| {
        let result = core::with_columns(&batch, &columns, ctx, out)?;
        // This leaves out the arrays that `as_exprs` added to the input.
        result.project(&(0..own_columns).chain(batch.num_columns()..result.num_columns()).collect::<Vec<_>>())
    })
    .map(RecordBatch)
}

fn as_exprs<'a>(
    columns: &'a [(String, Column)],
    batch: &mut DeviceRecordBatch,
) -> Result<Vec<(&'a String, core::Expr)>> {
    columns.iter().map(|(name, column)| Ok((name, as_expr(name, column, batch)?))).collect()
}

/// The expression for a column. An array as long as the batch is added to the batch, under an unused name.
pub fn as_expr(name: &str, column: &Column, batch: &mut DeviceRecordBatch) -> Result<core::Expr> {
    let Array { array, field, .. } = match column {
        Column::Expr(expr) => return Ok(expr.get().expr.clone()),
        Column::Array(array) => array.get(),
    };
    match (array.len(), batch.num_rows()) {
        (given, rows) if given == rows => {}
        (1, _) => return Ok(core::scalar(array)),
        (given, rows) => return Err(invalid(format!("{name:?} has {given} rows, and the batch {rows}"))),
    }
    let schema = batch.schema();
    let added = unused_name(format!("{name} (given)"), |name| schema.fields().find(name).is_some());
    let field = (**field).clone().with_name(&added).with_nullable(true);
    let fields: Vec<_> = schema.fields().iter().cloned().chain([Arc::new(field)]).collect();
    let arrays = batch.columns().iter().chain([array]).cloned().collect();
    *batch = DeviceRecordBatch::from_parts(
        Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone())),
        arrays,
        array.len(),
    )?;
    Ok(core::col(added))
}
