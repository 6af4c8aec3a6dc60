//! Concatenating arrays or batches.

use std::borrow::Cow;

use cuarrow_base::NvtxRange;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::{on_device, validate_for_kernels};
use crate::columns::{Columns, ColumnsExt, check_nullable};
use crate::errors::invalid;
use crate::plan::totals::total_rows;

/// The rows of each input in turn. There must be at least one input, and their types must match. The columns of
/// batches are matched by name, and the result has the schema of the first batch.
///
/// This waits for the sizes of strings and lists. The result shares the data buffers of views, and shares a
/// dictionary if every input has the same one. Different dictionaries are merged on the CPU, so that no value
/// repeats. Ordered dictionaries keep their order, and it is an error if their orders conflict.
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
    let _range = NvtxRange::new("concat");
    let inputs: Vec<&T> = inputs.into_iter().collect();
    let first = *inputs.first().ok_or_else(|| invalid("there is nothing to concatenate"))?;
    let match_input =
        |(index, input)| matched(first, input, ctx).map_err(|error| error.context(format!("input {index}")));
    let matched = inputs.iter().copied().enumerate().map(match_input).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<&T> = matched.iter().map(AsRef::as_ref).collect();
    let rows = total_rows(inputs.iter().map(|input| input.rows()))?;
    // SAFETY: there are inputs, which are validated and have the same types.
    first.with_arrays(unsafe { on_device!(ctx, concat(&inputs, ctx, out)) }?, rows)
}

/// `other`, validated, with its columns reordered to match `first`.
fn matched<'a, T: Columns>(first: &T, other: &'a T, ctx: &ExecContext) -> Result<Cow<'a, T>> {
    let matched = other.matched_to(first)?;
    // A borrowed result has exactly the fields of `first`, so its nullability needs no check.
    if let Cow::Owned(matched) = &matched {
        for (index, array) in matched
            .arrays()
            .iter()
            .enumerate()
            .filter(|(index, _)| first.field(*index) != other.field(*index))
        {
            check_nullable(first, index..index + 1, array, ctx)?;
        }
    }
    validate_for_kernels(&*matched, ctx).map(|()| matched)
}
