//! The operations on the host device, mostly through arrow-rs. [`cuda`](crate::cuda) has a function of the same name
//! for each.
//!
//! Each input is copied and the copy is validated, because the input may lie in memory that another process can
//! change.

mod aggregate;
mod evaluate;
mod join;
mod keys;
mod partition;
mod reduce;
pub(crate) mod rows;
mod scan;
mod select;
mod sort;
mod total;
pub(crate) mod value;

use arrow_array::Int64Array;
use cuarrow_column::DeviceArray;
use cuarrow_column::dictionary::concat_on_host;
pub(crate) use cuarrow_column::parts::null_count_on_host as physical_null_count;
use cuarrow_column::parts::validate_on_host;
use cuarrow_memory::{ExecContext, Resource, Result};

pub(crate) use self::aggregate::aggregate;
pub(crate) use self::evaluate::evaluate;
pub(crate) use self::join::JoinIndex;
pub(crate) use self::keys::{first_rows, number_keys};
pub(crate) use self::partition::partition;
pub(crate) use self::reduce::{min_or_max, sum};
pub(crate) use self::scan::{cumulative_sum, offsets};
pub(crate) use self::select::{compact, select, take, take_unchecked};
pub(crate) use self::sort::{sort_indices, top_rows};
use crate::columns::{Columns, ColumnsExt, map_columns, with_column_name};

pub(crate) fn validate(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    map_columns(input, |array| validate_on_host(array, ctx)).map(drop)
}

/// Does nothing, because each operation on the host device validates the copy that it works on.
pub(crate) fn validate_for_kernels(_: &impl Columns, _: &ExecContext) -> Result<()> {
    Ok(())
}

pub(crate) fn count(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    let valid = array.len() - crate::ops::physical_null_count(array, ctx)?;
    DeviceArray::from_host(&Int64Array::from(vec![valid as i64]), ctx, out)
}

pub(crate) fn concat<T: Columns>(
    inputs: &[&T],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let join = |index: usize| {
        let parts: Vec<_> = inputs.iter().map(|input| input.arrays()[index].clone()).collect();
        DeviceArray::from_host(&concat_on_host(&parts, ctx)?, ctx, out)
    };
    (0..inputs[0].arrays().len())
        .map(|index| join(index).map_err(|error| with_column_name(inputs[0], index, error)))
        .collect()
}
