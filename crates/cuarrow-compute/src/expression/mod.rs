//! Expressions over a batch.
//!
//! An [`Expr`] is checked against a batch to give a `Program`, which either device then runs.

mod cuda;
mod expr;
mod host;
mod literal;
mod program;
mod promotion;
pub(crate) mod value;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

pub use self::expr::{Expr, col, if_else, lit};
pub use self::literal::Literal;
use self::program::Program;
use crate::columns::{blame, check_device};
use crate::host::is_host;
use crate::kernel::Kernel;
use crate::validate::prepare;

/// The value of an expression in each row of a batch, from one kernel that keeps no intermediate column.
///
/// The kernel is compiled once for each shape of expression and its types. A GPU is waited for only if the
/// expression can fail, or compares an ordered dictionary. An error names the first row that fails.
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
    let _range = Profiled::new("evaluate");
    check_device(batch, ctx)?;
    let (program, rows) = (Program::of(expr, batch, ctx)?, batch.num_rows());
    prepare(&batch.project(&program.columns.iter().map(|(index, _)| *index).collect::<Vec<_>>())?, ctx)?;
    if let Some(column) = program.unchanged_column(expr) {
        return Ok(column.clone());
    }
    if is_host(ctx) {
        let download = |(index, column): &(usize, DeviceArray)| {
            column.to_host(ctx).map_err(|error| blame(batch, *index, error))
        };
        let columns = program.columns.iter().map(download).collect::<Result<Vec<_>>>()?;
        return DeviceArray::from_host(&host::run(&program, &columns, rows)?, ctx, out);
    }
    // SAFETY: the program's columns are the batch's, or have their keys. Those have been validated.
    unsafe { cuda::run(&program, rows, ctx, out) }
}

/// The kernel that evaluates an expression over a schema.
pub fn kernel_of(expr: &Expr, schema: &Schema) -> Result<Kernel> {
    let ctx = ExecContext::for_thread(&Device::host())?;
    let empty =
        DeviceRecordBatch::from_host(&RecordBatch::new_empty(schema.clone().into()), &ctx, ctx.temp())?;
    Ok(cuda::kernel(&Program::of(expr, &empty, &ctx)?)?.0)
}
