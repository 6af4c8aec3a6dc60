//! Running totals on the host device.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::rows::ValueBuilder;
use super::value::{Reader, Value, wrap_to};
use crate::plan::totals::BadLength;

pub(crate) fn offsets(
    lengths: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<(DeviceArray, usize), BadLength>> {
    let (array, mut offsets, mut total) =
        (lengths.to_host(ctx)?, ValueBuilder::new(to, lengths.len() + 1)?, 0);
    let reader = Reader::of(&array);
    offsets.push(Value::Integer(0));
    for row in 0..lengths.len() {
        match reader.get(row) {
            Value::Integer(..0) => return Ok(Err(BadLength::Negative(row))),
            Value::Integer(len) if total + len > i64::MAX.into() => return Ok(Err(BadLength::Overflow(row))),
            Value::Integer(len) => total += len,
            _ => {}
        }
        offsets.push(Value::Integer(total));
    }
    Ok(Ok((DeviceArray::from_host(&offsets.finish()?, ctx, out)?, total as usize)))
}

pub(crate) fn cumulative_sum(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Result<DeviceArray, usize>> {
    let (array, mut totals) = (array.to_host(ctx)?, ValueBuilder::new(to, array.len())?);
    let (reader, mut integers, mut floats) = (Reader::of(&array), 0, 0.0);
    let stored = if to == &DataType::UInt64 { to } else { &DataType::Int64 };
    for row in 0..array.len() {
        totals.push(match reader.get(row) {
            Value::Integer(integer) => {
                integers += integer;
                if wrap_to(integers, stored) != integers {
                    return Ok(Err(row));
                }
                Value::Integer(integers)
            }
            Value::Float(float) => {
                floats += float;
                Value::Float(floats)
            }
            _ => Value::Null,
        });
    }
    DeviceArray::from_host(&totals.finish()?, ctx, out).map(Ok)
}
