//! Evaluating expressions over a batch: `evaluate`, `select` and `with_columns`.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Field, Schema};
use cuarrow_base::NvtxRange;
use cuarrow_column::parts::check_same_type;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use super::pandas;
use super::select::checked_mask;
use super::{on_device, validate_for_kernels};
use crate::batch::{batch_of, check_names_differ, fields_and_arrays};
use crate::columns::check_device;
use crate::plan::Program;
use crate::{Expr, Kernel};

/// The value of an expression in each row of a batch, from one kernel that keeps no intermediate column.
///
/// The kernel is compiled once for each shape of expression and its types. This waits for the GPU only if the
/// expression can fail, or if it compares an ordered dictionary. An error names the first row that fails.
///
/// ```
/// use arrow_array::{Int32Array, record_batch};
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{col, evaluate, if_else, lit};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int32, [Some(-2), Some(75), None]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let seconds_late = if_else(col("delay").gt(lit(0)), col("delay") * lit(60), lit(0));
/// let result = evaluate(&seconds_late, &flights, &ctx, ctx.temp())?;
/// assert_eq!(*result.to_host(&ctx)?, Int32Array::from(vec![0, 4500, 0]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn evaluate(
    expr: &Expr,
    batch: &DeviceRecordBatch,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let _range = NvtxRange::new("evaluate");
    check_device(batch, ctx)?;
    if let Some(index) = expr.as_column(batch) {
        return validate_for_kernels(&batch.project(&[index])?, ctx).map(|()| batch.columns()[index].clone());
    }
    let programs = plan_programs([(None, expr)], batch, ctx)?;
    // SAFETY: the programs' inputs are validated, and have the batch's rows.
    Ok(unsafe { on_device!(ctx, evaluate(&programs, batch.num_rows(), ctx, out)) }?.swap_remove(0))
}

/// A batch with a column for each named expression. It has the rows at which `predicate` is true, or all rows if
/// there is no predicate.
///
/// The expressions share a kernel and their common subexpressions, and keep no intermediate column. They are
/// calculated only in the rows that are kept, so an arithmetic error counts only in those rows. An expression that is
/// just a column may have any type, and with no predicate the result shares that column. The names must differ.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{col, lit, select};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let trips = record_batch!(("to", Utf8, ["IAH", "MIA"]), ("miles", Int32, [1400, 1089]), ("hours", Int32, [4, 0]))?;
/// let trips = DeviceRecordBatch::from_host(&trips, &ctx, ctx.temp())?;
/// let columns = [("to", col("to")), ("speed", col("miles") / col("hours"))];
/// let speeds = select(&trips, &columns, Some(&col("hours").gt(lit(0))), &ctx, ctx.temp())?;
/// assert_eq!(speeds.to_host(&ctx)?, record_batch!(("to", Utf8, ["IAH"]), ("speed", Int32, [350]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn select(
    batch: &DeviceRecordBatch,
    columns: &[(impl AsRef<str>, Expr)],
    predicate: Option<&Expr>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = NvtxRange::new("select");
    check_device(batch, ctx)?;
    check_names_differ(columns.iter().map(|(name, _)| name.as_ref()))?;
    let sources: Vec<_> = columns.iter().map(|(_, expr)| expr.as_column(batch)).collect();
    let computed = columns.iter().zip(&sources).filter(|(_, source)| source.is_none());
    let programs = plan_programs(computed.map(|((name, expr), _)| (Some(name.as_ref()), expr)), batch, ctx)?;
    let copied = batch.project(&sources.iter().flatten().copied().collect::<Vec<_>>())?;
    validate_for_kernels(&copied, ctx)?;
    let mask = predicate.map(|predicate| checked_mask(predicate, batch, ctx)).transpose()?;

    // SAFETY: the columns and the programs' inputs are validated, and have the batch's rows, as the mask does.
    let (mut arrays, rows) = unsafe {
        match mask {
            Some(mask) => on_device!(ctx, select(&copied, &programs, &mask, ctx, out))?,
            None => {
                let computed = on_device!(ctx, evaluate(&programs, batch.num_rows(), ctx, out))?;
                ([copied.columns(), &computed].concat(), batch.num_rows())
            }
        }
    };
    let (computed, schema) = (arrays.split_off(copied.num_columns()), batch.schema());
    let mut arrays = [arrays.into_iter(), computed.into_iter()];
    let column = |((name, _), source): (&(_, _), &Option<usize>)| {
        let (name, array) = (AsRef::<str>::as_ref(name), arrays[usize::from(source.is_none())].next()?);
        let field = source.map_or_else(
            || Field::new("", array.data_type().clone(), true),
            |index| schema.field(index).clone(),
        );
        Some((field.with_name(name).into(), array))
    };
    batch_of(columns.iter().zip(&sources).filter_map(column), rows)
}

/// The batch with more columns, which are calculated as by [`select`]. A new column that has the name of an existing
/// column replaces it, and the others go at the end. Every expression reads the original batch. The result shares the
/// columns that are not replaced.
pub fn with_columns(
    batch: &DeviceRecordBatch,
    columns: &[(impl AsRef<str>, Expr)],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let (added, schema) = (select(batch, columns, None, ctx, out)?, batch.schema());
    let mut all: Vec<_> = fields_and_arrays(batch).collect();
    // Columns that are new count too, since pandas' metadata may still describe an earlier column of the same name.
    let mut with_new_type = HashSet::new();
    let taken: HashSet<_> = schema.fields().iter().map(|field| field.name()).collect();
    for (field, array) in added.schema_ref().fields().iter().zip(added.columns()) {
        let column = (field.clone(), array.clone());
        let keeps_its_type = if taken.contains(field.name()) {
            let (old_field, _) = mem::replace(&mut all[batch.index_of(field.name())?], column);
            check_same_type(&old_field, field).is_ok()
        } else {
            all.push(column);
            false
        };
        if !keeps_its_type {
            with_new_type.insert(field.name().as_str());
        }
    }
    let mut metadata = schema.metadata().clone();
    pandas::forget_dtypes(&mut metadata, with_new_type);
    let (fields, arrays): (Vec<_>, _) = all.into_iter().unzip();
    DeviceRecordBatch::from_parts(
        Arc::new(Schema::new_with_metadata(fields, metadata)),
        arrays,
        batch.num_rows(),
    )
}

/// Plans the programs for some expressions, and validates the arrays that they read.
fn plan_programs<'a>(
    exprs: impl IntoIterator<Item = (Option<&'a str>, &'a Expr)>,
    batch: &DeviceRecordBatch,
    ctx: &ExecContext,
) -> Result<Vec<Program>> {
    let (programs, mut columns) = (Program::for_exprs(exprs, batch, ctx)?, Vec::new());
    for input in programs.iter().flat_map(|program| &program.inputs) {
        match input.column {
            Some((index, _)) => columns.push(index),
            None => validate_for_kernels(&input.array, ctx)?,
        }
    }
    validate_for_kernels(&batch.project(&columns)?, ctx).map(|()| programs)
}

/// The two kernels that a GPU would use to evaluate an expression over a batch with this schema. The first evaluates
/// every row, and the second only the rows that a mask keeps. Nothing is compiled or run, and no GPU is needed.
///
/// This fails if a column is missing, or if the expression cannot take the columns' types.
pub fn expression_kernels(expr: &Expr, schema: &Schema) -> Result<[Kernel; 2]> {
    let ctx = ExecContext::for_thread(&Device::host())?;
    let empty =
        DeviceRecordBatch::from_host(&RecordBatch::new_empty(schema.clone().into()), &ctx, ctx.temp())?;
    let program = Program::for_exprs([(None, expr)], &empty, &ctx)?.swap_remove(0);
    Ok([crate::cuda::codegen::kernel(&program, false)?, crate::cuda::codegen::kernel(&program, true)?])
}
