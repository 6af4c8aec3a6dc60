//! Joining arrays end to end.

mod join;
mod pieces;

use cuarrow_column::__private::concat_on_host;
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::columns::{Columns, Shape, blame, check_nullable, invalid};
use crate::host::is_host;
use crate::validate::prepare;

/// The rows of each input in turn. There must be at least one, and their types must match. The columns of batches are
/// matched by name, and the result has the first's schema.
///
/// This waits for the sizes of strings and lists. The result shares what views point at, and a dictionary that all
/// inputs have. The values of other dictionaries are merged on the CPU, so that none repeats. Ordered ones keep their
/// order, and it is an error if they do not agree on one.
///
/// ```
/// use arrow_array::StringArray;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let names = DeviceArray::from_host(&StringArray::from(vec!["EWR", "JFK"]), &ctx, ctx.temp())?;
/// let joined = cuarrow_compute::concat([&names.slice(1, 1)?, &names], &ctx, ctx.temp())?;
/// assert_eq!(*joined.to_host(&ctx)?, StringArray::from(vec!["JFK", "EWR", "JFK"]));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn concat<'a, T: Columns + 'a>(
    inputs: impl IntoIterator<Item = &'a T>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    let _range = Profiled::new("concat");
    let inputs: Vec<&T> = inputs.into_iter().collect();
    let first = *inputs.first().ok_or_else(|| invalid("there is nothing to concatenate"))?;
    let match_input =
        |(index, input)| matched(first, input, ctx).map_err(|error| error.context(format!("input {index}")));
    let inputs = inputs.iter().copied().enumerate().map(match_input).collect::<Result<Vec<T>>>()?;
    let rows = total(inputs.iter().map(|input| input.rows()))?;
    let column = |index: usize| inputs.iter().map(|input| input.arrays()[index].clone()).collect::<Vec<_>>();
    let columns = (0..first.arrays().len()).map(column);
    if is_host(ctx) {
        let joined = columns.enumerate();
        let joined = joined.map(|(index, parts)| {
            concat_on_host(&parts, ctx)
                .and_then(|joined| DeviceArray::from_host(&joined, ctx, out))
                .map_err(|error| blame(first, index, error))
        });
        return first.with(joined.collect::<Result<_>>()?, rows);
    }
    // SAFETY: each column's parts are validated, and have one type.
    first.with(unsafe { join::join(columns, |index, error| blame(first, index, error), ctx, out) }?, rows)
}

/// `other`, validated, with its columns in the order of `first`'s.
fn matched<T: Columns>(first: &T, other: &T, ctx: &ExecContext) -> Result<T> {
    let matched = other.matched_to(first)?;
    for (index, array) in
        matched.arrays().iter().enumerate().filter(|(index, _)| first.field(*index) != other.field(*index))
    {
        check_nullable(first, index..index + 1, array, ctx)?;
    }
    prepare(&matched, ctx).map(|()| matched)
}

fn total(mut lens: impl Iterator<Item = usize>) -> Result<usize> {
    let total = lens.try_fold(0, usize::checked_add).filter(|&total| i64::try_from(total).is_ok());
    total.ok_or_else(|| invalid("the result would have 2^63 rows or more"))
}
