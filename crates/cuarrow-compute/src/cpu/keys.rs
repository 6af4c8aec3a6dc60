//! Finding the distinct keys of rows on the host device.

use std::collections::HashMap;

use arrow_array::{ArrayRef, BooleanArray, UInt32Array};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::value::{Reader, Value};
use crate::columns::map_columns;

/// Gives each distinct key a number, in the order in which they first appear.
#[derive(Default)]
pub(super) struct KeyNumbers(HashMap<Box<[u8]>, u32>);

impl KeyNumbers {
    /// The number of an [encoded](encode) key, and whether it is new.
    pub(super) fn add(&mut self, key: &[u8]) -> (u32, bool) {
        if let Some(number) = self.get(key) {
            return (number, false);
        }
        let number = self.0.len() as u32;
        self.0.insert(key.into(), number);
        (number, true)
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<u32> {
        self.0.get(key).copied()
    }
}

/// Overwrites `key` with an encoding of `values`. Two encodings are equal exactly when their values are equal as
/// keys. Returns whether any value is null.
pub(super) fn encode<'a>(values: impl Iterator<Item = Value<'a>>, key: &mut Vec<u8>) -> bool {
    let mut has_null = false;
    key.clear();
    for value in values {
        key.push(u8::from(!matches!(value, Value::Null)));
        match value {
            Value::Null => has_null = true,
            Value::Integer(integer) => key.extend((integer as u64).to_le_bytes()),
            Value::Float(float) if float.is_nan() => key.extend(f64::NAN.to_le_bytes()),
            // Adding zero turns -0.0 into 0.0.
            Value::Float(float) => key.extend((float + 0.0).to_le_bytes()),
            Value::Decimal(decimal) => key.extend(decimal.to_le_bytes()),
            Value::Bytes(bytes) => {
                key.extend(bytes.len().to_le_bytes());
                key.extend(bytes);
            }
        }
    }
    has_null
}

/// Calls `look_up` with the encoded key of each row, and collects the results. If `nulls_match` is false, a row with
/// a null key gives `None` instead.
pub(super) fn map_keys(
    keys: &DeviceRecordBatch,
    nulls_match: bool,
    ctx: &ExecContext,
    mut look_up: impl FnMut(&[u8]) -> Option<u32>,
) -> Result<Vec<Option<u32>>> {
    let arrays: Vec<ArrayRef> = map_columns(keys, |key| key.to_host(ctx))?;
    let (readers, mut key): (Vec<_>, _) =
        (arrays.iter().map(|array| Reader::of(array)).collect(), Vec::new());
    let number = |row| match encode(readers.iter().map(|reader| reader.get(row)), &mut key) {
        true if !nulls_match => None,
        _ => look_up(&key),
    };
    Ok((0..keys.num_rows()).map(number).collect())
}

/// A mask of the first row that has each key, on `ctx.temp()`.
pub(crate) fn first_rows(keys: &DeviceRecordBatch, ctx: &ExecContext) -> Result<DeviceArray> {
    mark_first_rows(&numbers_of(keys, true, ctx)?, ctx)
}

/// The mask of [`first_rows`], and the number of each row's key.
pub(crate) fn number_keys(
    keys: &DeviceRecordBatch,
    nulls_match: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(DeviceArray, DeviceArray)> {
    let numbers = numbers_of(keys, nulls_match, ctx)?;
    Ok((mark_first_rows(&numbers, ctx)?, DeviceArray::from_host(&UInt32Array::from(numbers), ctx, out)?))
}

fn numbers_of(keys: &DeviceRecordBatch, nulls_match: bool, ctx: &ExecContext) -> Result<Vec<Option<u32>>> {
    let mut known = KeyNumbers::default();
    map_keys(keys, nulls_match, ctx, |key| Some(known.add(key).0))
}

/// Keys are numbered in order of appearance, so a row is the first with its key if it has the next unused number.
fn mark_first_rows(numbers: &[Option<u32>], ctx: &ExecContext) -> Result<DeviceArray> {
    let mut next = 0;
    let is_first = numbers.iter().map(|&number| {
        let is_new = number == Some(next);
        next += u32::from(is_new);
        is_new
    });
    DeviceArray::from_host(&BooleanArray::from(is_first.collect::<Vec<_>>()), ctx, ctx.temp())
}
