//! Reducing a column to one row on the host device.

use arrow_array::{Array, UInt64Array};
use arrow_buffer::i256;
use arrow_schema::{DataType, SortOptions};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::rows::Builder;
use super::select::gather;
use super::sort::comparator;
use super::value::{Reader, Value, round_to};
use crate::plan::totals::range_of;

pub(crate) fn first_in_order(
    arrays: &[DeviceArray],
    keys: &[DeviceArray],
    descending: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let first = |(array, key): (&DeviceArray, &DeviceArray)| {
        let key = key.to_host(ctx)?;
        let (compare, nulls) =
            (comparator(&key, SortOptions { descending, nulls_first: false })?, key.logical_nulls());
        let valid = (0..key.len()).filter(|&row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)));
        let row = UInt64Array::from(vec![valid.min_by(|&a, &b| compare(a, b)).map(|row| row as u64)]);
        Ok(gather(array, &row, ctx, out)?.swap_remove(0))
    };
    arrays.iter().zip(keys).map(first).collect()
}

/// `None` if the total does not fit.
pub(crate) fn sum(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<DeviceArray>> {
    /// Adding floats in blocks keeps small values from being lost in a large total.
    const BLOCK: usize = 4096;
    let array = &*array.to_host(ctx)?;
    // `wraps` counts how often the decimals have passed the end of their 256 bits, upwards less downwards.
    let (reader, mut integers, mut decimals, mut wraps, mut floats) =
        (Reader::of(array), 0, i256::ZERO, 0, 0.0);
    for first in (0..array.len()).step_by(BLOCK) {
        let mut block = 0.0;
        for row in first..array.len().min(first + BLOCK) {
            match reader.get(row) {
                Value::Integer(integer) => integers += integer,
                Value::Float(float) => block += float,
                Value::Decimal(decimal) => {
                    let has_wrapped;
                    (decimals, has_wrapped) = decimals.overflowing_add(decimal);
                    wraps += i64::from(has_wrapped) * if decimal.is_negative() { -1 } else { 1 };
                }
                Value::Null | Value::Bytes(_) => {}
            }
        }
        floats += block;
    }
    let (exact, [least, greatest]) = (decimals.wrapping_add(i256::from_i128(integers)), range_of(to));
    let (total, fits) = match round_to(floats, to) {
        _ if array.null_count() == array.len() => (Value::Null, true),
        rounded if to.is_floating() => (Value::Float(rounded), rounded.is_infinite() == floats.is_infinite()),
        _ => (Value::Decimal(exact), wraps == 0 && (least..=greatest).contains(&exact)),
    };
    let mut builder = Builder::new(to, 1)?;
    builder.push(total);
    fits.then(|| DeviceArray::from_host(&builder.finish()?, ctx, out)).transpose()
}
