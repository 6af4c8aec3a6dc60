//! The rows that are valid in several arrays at once.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Count;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};

use super::columns::check_device;
use super::count::may_stand_for_nulls;
use super::evaluate;
use crate::errors::invalid;
use crate::kernel::column::may_have_nulls;
use crate::{Expr, col};

/// A bitmap of the rows in which none of the arrays is null, for the result of an operation on them. It starts at
/// bit 0, whatever their offsets. There is none if the arrays are known to have no nulls.
///
/// A row of a dictionary is also null if its value is. There may be up to 1,000 arrays, all of one length, and none
/// of them a union or runs with nulls.
///
/// ```
/// use arrow_array::StringArray;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let words = DeviceArray::from_host(&StringArray::from(vec![None, Some("a"), None]), &ctx, ctx.temp())?;
/// let bits = cuarrow_compute::validity([&words.slice(1, 2)?], &ctx, ctx.temp())?;
/// assert_eq!(bits.unwrap().to_host(&ctx)?[0], 0b01);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn validity<'a>(
    arrays: impl IntoIterator<Item = &'a DeviceArray>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<Buffer>> {
    let arrays: Vec<_> = arrays.into_iter().collect();
    if let Some(pair) = arrays.windows(2).find(|pair| pair[0].len() != pair[1].len()) {
        return Err(invalid(format!(
            "the arrays have {} and {} rows",
            Count(pair[0].len()),
            Count(pair[1].len())
        )));
    }
    arrays.iter().try_for_each(|array| check_device(*array, ctx))?;
    let nullable = arrays
        .into_iter()
        .enumerate()
        .filter(|(_, array)| may_have_nulls(array) || may_stand_for_nulls(array));
    let field =
        |index: usize, data_type: &DataType| Field::new(format!("array {index}"), data_type.clone(), true);
    let (fields, columns): (Vec<_>, _) =
        nullable.map(|(index, array)| (field(index, array.data_type()), array.clone())).unzip();
    let Some(all_valid) = fields.iter().map(|field| col(field.name()).is_not_null()).reduce(Expr::and) else {
        return Ok(None);
    };
    let batch = DeviceRecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
    Ok(Some(evaluate(&all_valid, &batch, ctx, out)?.buffers()[0].clone()))
}
