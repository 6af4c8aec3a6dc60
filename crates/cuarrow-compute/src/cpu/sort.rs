//! Sorting on the host device.

use std::cmp::Ordering;

use arrow_array::{Array, UInt32Array};
use arrow_ord::ord::{DynComparator, make_comparator};
use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::call;
use super::value::{Reader, Value};
use crate::ops::columns::{Columns, Shape, blame};
use crate::plan::order::value_type;

/// Compares two rows of a key on the host.
pub(super) fn comparator(key: &dyn Array, options: SortOptions) -> Result<DynComparator> {
    if !value_type(key.data_type()).is_floating() {
        return call(|| make_comparator(key, key, options));
    }
    // Numbers come before NaN, and nulls before or after both.
    let place = |value: Value<'_>| match value {
        Value::Float(float) if float.is_nan() => (2, 0.0),
        Value::Float(float) => (1, if options.descending { -float } else { float }),
        _ => (if options.nulls_first { 0 } else { 3 }, 0.0),
    };
    let reader = Reader::of(key);
    let places: Vec<(u8, f64)> = (0..key.len()).map(|row| place(reader.get(row))).collect();
    Ok(Box::new(move |a, b| places[a].partial_cmp(&places[b]).unwrap_or(Ordering::Equal)))
}

/// arrow-rs's own sorts are not stable.
pub(crate) fn sort_indices(
    input: &impl Columns,
    keys: &[DeviceArray],
    options: &[SortOptions],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let download =
        |(index, key): (usize, &DeviceArray)| key.to_host(ctx).map_err(|error| blame(input, index, error));
    let keys = keys.iter().enumerate().map(download).collect::<Result<Vec<_>>>()?;
    let comparators = keys.iter().zip(options).map(|(key, &options)| comparator(key, options));
    let comparators = comparators.collect::<Result<Vec<_>>>()?;
    let mut order: Vec<u32> = (0..input.rows() as u32).collect();
    order.sort_by(|&a, &b| {
        let mut orderings = comparators.iter().map(|compare| compare(a as usize, b as usize));
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    });
    DeviceArray::from_host(&UInt32Array::from(order), ctx, out)
}
