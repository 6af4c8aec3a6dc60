//! Combining the validity of several arrays.

use cuarrow_base::Count;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};

use super::evaluate;
use crate::batch::{batch_of, named_column};
use crate::columns::check_device;
use crate::errors::invalid;
use crate::kernel::column::may_have_logical_nulls;
use crate::{col, lit};

/// A kernel's parameters are limited in size, so more arrays than this take several launches.
const ARRAYS_PER_LAUNCH: usize = 32;

/// A bitmap of the rows in which none of the arrays is null, for use as the validity of a result. The bitmap starts
/// at bit 0, whatever the arrays' offsets. The result is `None` if the arrays are known to have no nulls.
///
/// A row of a dictionary is also null if its value is null. The arrays must have the same length, and none of them
/// may be a union or a run-end array with nulls.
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
    let nullable: Vec<_> =
        arrays.into_iter().enumerate().filter(|(_, array)| may_have_logical_nulls(array)).collect();
    let (mut groups, mut all_valid) = (nullable.chunks(ARRAYS_PER_LAUNCH).peekable(), None);
    while let Some(group) = groups.next() {
        let out = if groups.peek().is_some() { ctx.temp() } else { out };
        all_valid = Some(still_valid(all_valid, group, ctx, out)?);
    }
    Ok(all_valid.map(|flags| flags.buffers()[0].clone()))
}

/// Whether each row is true in `so_far`, and is not null in any of `arrays`. Each array comes with its position, for
/// errors.
fn still_valid(
    so_far: Option<DeviceArray>,
    arrays: &[(usize, &DeviceArray)],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut expr = so_far.as_ref().map_or(lit(true), |_| col("so far"));
    let mut columns: Vec<_> = so_far.into_iter().map(|flags| named_column("so far", flags)).collect();
    for &(index, array) in arrays {
        let name = format!("array {index}");
        expr = expr.and(col(&name).is_not_null());
        columns.push(named_column(&name, array.clone()));
    }
    let rows = columns.first().map_or(0, |(_, array)| array.len());
    evaluate(&expr, &batch_of(columns, rows)?, ctx, out)
}
