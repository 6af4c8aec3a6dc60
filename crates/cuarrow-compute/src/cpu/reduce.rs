//! Reducing a column to one row on the host device.

use arrow_array::{Array, UInt64Array};
use arrow_buffer::i256;
use arrow_schema::{DataType, SortOptions};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::rows::ValueBuilder;
use super::select::gather;
use super::sort::comparator;
use super::total::ExactTotal;
use super::value::{Reader, Value, round_to};

/// For each array, the row that a sort by its key would put first, with nulls last.
pub(crate) fn min_or_max(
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

/// The total of the array as the type `to`, or `None` if it does not fit.
pub(crate) fn sum(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<DeviceArray>> {
    /// Adding floats in blocks keeps small values from being lost in a large total.
    const BLOCK_ROWS: usize = 4096;
    let array = &*array.to_host(ctx)?;
    let (reader, mut integers, mut exact, mut floats) = (Reader::of(array), 0, ExactTotal::default(), 0.0);
    for first in (0..array.len()).step_by(BLOCK_ROWS) {
        let mut block = 0.0;
        for row in first..array.len().min(first + BLOCK_ROWS) {
            match reader.get(row) {
                Value::Integer(integer) => integers += integer,
                Value::Float(float) => block += float,
                Value::Decimal(decimal) => exact.add(decimal),
                Value::Null | Value::Bytes(_) => {}
            }
        }
        floats += block;
    }
    exact.add(i256::from_i128(integers));
    let (total, fits) = match round_to(floats, to) {
        _ if array.null_count() == array.len() => (Value::Null, true),
        rounded if to.is_floating() => (Value::Float(rounded), rounded.is_infinite() == floats.is_infinite()),
        _ => exact.as_type(to).map_or((Value::Null, false), |total| (Value::Decimal(total), true)),
    };
    let mut builder = ValueBuilder::new(to, 1)?;
    builder.push(total);
    fits.then(|| DeviceArray::from_host(&builder.finish()?, ctx, out)).transpose()
}
