//! Sorting on the host device.

use std::cmp::Ordering;

use arrow_array::{Array, UInt32Array};
use arrow_ord::ord::{DynComparator, make_comparator};
use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::call_arrow;
use cuarrow_memory::{Error, ExecContext, Resource, Result};

use super::value::{Reader, Value};
use crate::columns::{Columns, ColumnsExt, with_column_name};
use crate::plan::order::value_type;

/// A function that compares two rows of one key.
pub(super) fn comparator(key: &dyn Array, options: SortOptions) -> Result<DynComparator> {
    if !value_type(key.data_type()).is_floating() {
        return call_arrow(|| make_comparator(key, key, options));
    }
    // Numbers come before NaN, and nulls before or after both.
    let sort_key = |value: Value<'_>| match value {
        Value::Float(float) if float.is_nan() => (2, 0.0),
        Value::Float(float) => (1, if options.descending { -float } else { float }),
        _ => (if options.nulls_first { 0 } else { 3 }, 0.0),
    };
    let reader = Reader::of(key);
    let sort_keys: Vec<(u8, f64)> = (0..key.len()).map(|row| sort_key(reader.get(row))).collect();
    Ok(Box::new(move |a, b| sort_keys[a].partial_cmp(&sort_keys[b]).unwrap_or(Ordering::Equal)))
}

/// A function that compares two rows by all of their keys, and breaks ties by row number. `with_column_name` adds the
/// name of the key at a position to an error.
fn row_comparator(
    keys: &[DeviceArray],
    options: &[SortOptions],
    with_column_name: impl Fn(usize, Error) -> Error,
    ctx: &ExecContext,
) -> Result<impl Fn(&u32, &u32) -> Ordering> {
    let of_key = |(index, (key, &options)): (usize, (&DeviceArray, _))| {
        comparator(&key.to_host(ctx).map_err(|error| with_column_name(index, error))?, options)
    };
    let comparators = keys.iter().zip(options).enumerate().map(of_key).collect::<Result<Vec<_>>>()?;
    Ok(move |&a: &u32, &b: &u32| {
        let mut orderings = comparators.iter().map(|compare| compare(a as usize, b as usize));
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(a.cmp(&b))
    })
}

/// This does not use arrow-rs's sorts, because they are not stable.
pub(crate) fn sort_indices(
    input: &impl Columns,
    keys: &[DeviceArray],
    options: &[SortOptions],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut order: Vec<u32> = (0..input.rows() as u32).collect();
    order.sort_by(row_comparator(keys, options, |index, error| with_column_name(input, index, error), ctx)?);
    DeviceArray::from_host(&UInt32Array::from(order), ctx, out)
}

/// The numbers of the first `k` rows in order, on `ctx.temp()`.
pub(crate) fn top_rows(
    input: &impl Columns,
    keys: &[DeviceArray],
    options: &[SortOptions],
    k: usize,
    ctx: &ExecContext,
) -> Result<DeviceArray> {
    let compare = row_comparator(keys, options, |index, error| error.context(format!("key {index}")), ctx)?;
    let mut order: Vec<u32> = (0..input.rows() as u32).collect();
    order.select_nth_unstable_by(k - 1, &compare);
    order.truncate(k);
    order.sort_by(compare);
    DeviceArray::from_host(&UInt32Array::from(order), ctx, ctx.temp())
}
