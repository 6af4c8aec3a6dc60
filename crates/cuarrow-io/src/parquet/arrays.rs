//! Operations on host arrays that both reading and writing Parquet need.

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int32Array, Int64Array, make_array};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, TimeUnit};
use cuarrow_column::dictionary::key_capacity;
use cuarrow_column::parts::{child_fields, child_types};
use cuarrow_memory::Result;

use super::OrInvalid;
use crate::error::unsupported;

/// The bytes in an array's buffers, apart from the values of its dictionaries.
pub(super) fn size_of_rows(data: &ArrayData) -> usize {
    let children = data.child_data().iter().filter(|_| !matches!(data.data_type(), DataType::Dictionary(..)));
    data.buffers().iter().map(|buffer| buffer.len()).chain(children.map(size_of_rows)).sum()
}

/// The same bytes as another type that has the same layout.
pub(super) fn reinterpreted(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    array
        .to_data()
        .into_builder()
        .data_type(to.clone())
        .build()
        .map(make_array)
        .or_invalid("it does not fit its type")
}

/// An array as the nested type `to`, with `change` made to each child. `failure` is the error's message if the children
/// do not fit that type.
pub(super) fn with_children(
    array: &dyn Array,
    to: &DataType,
    failure: &str,
    mut change: impl FnMut(ArrayRef, &DataType) -> Result<ArrayRef>,
) -> Result<ArrayRef> {
    let data = array.to_data();
    let child = |(child, to): (&ArrayData, _)| Ok(change(make_array(child.clone()), to)?.to_data());
    let children = data.child_data().iter().zip(child_types(to)).map(child).collect::<Result<_>>()?;
    data.into_builder().data_type(to.clone()).child_data(children).build().map(make_array).or_invalid(failure)
}

/// Converts dates or times to another unit. Each value must fit that unit exactly.
pub(super) fn rescaled(array: &dyn Array, to: &DataType) -> Result<ArrayRef> {
    let from = array.data_type();
    let (Some(old), Some(new)) = (nanoseconds_per_unit(from), nanoseconds_per_unit(to)) else {
        return Err(unsupported(format!("it is {from}, which cannot become {to}")));
    };
    let steps: Int64Array = match from.primitive_width() {
        Some(4) => reinterpreted(array, &DataType::Int32)?
            .as_primitive::<arrow_array::types::Int32Type>()
            .unary(i64::from),
        _ => reinterpreted(array, &DataType::Int64)?.as_primitive::<Int64Type>().clone(),
    };
    let does_not_fit = |value| unsupported(format!("the {from} value {value} does not fit {to}"));
    let rescale = |value: i64| match old >= new {
        true => value.checked_mul(old / new),
        false => (value % (new / old) == 0).then_some(value / (new / old)),
    };
    if to.primitive_width() == Some(4) {
        let narrow: Int32Array = steps.try_unary(|value| {
            rescale(value).and_then(|new| new.try_into().ok()).ok_or_else(|| does_not_fit(value))
        })?;
        return reinterpreted(&narrow, to);
    }
    let wide: Int64Array = steps.try_unary(|value| rescale(value).ok_or_else(|| does_not_fit(value)))?;
    reinterpreted(&wide, to)
}

/// The nanoseconds in one unit of a date, timestamp or 32-bit time type.
pub(super) fn nanoseconds_per_unit(data_type: &DataType) -> Option<i64> {
    Some(match data_type {
        DataType::Date32 => 86_400_000_000_000,
        DataType::Date64 => 1_000_000,
        DataType::Timestamp(unit, _) | DataType::Time32(unit) => match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1_000,
            TimeUnit::Nanosecond => 1,
        },
        _ => return None,
    })
}

/// The bytes of one row of any text or binary array.
pub(super) fn bytes_at(values: &ArrayRef, row: usize) -> &[u8] {
    match values.data_type() {
        DataType::Utf8 => values.as_string::<i32>().value(row).as_bytes(),
        DataType::LargeUtf8 => values.as_string::<i64>().value(row).as_bytes(),
        DataType::Utf8View => values.as_string_view().value(row).as_bytes(),
        DataType::Binary => values.as_binary::<i32>().value(row),
        DataType::LargeBinary => values.as_binary::<i64>().value(row),
        _ => values.as_binary_view().value(row),
    }
}

/// The dictionaries in an array that are not inside another, each with its field.
pub(super) fn dictionaries_in<'a>(field: &'a Field, data: &'a ArrayData) -> Vec<(&'a Field, &'a ArrayData)> {
    if let DataType::Dictionary(..) = field.data_type() {
        return vec![(field, &data.child_data()[0])];
    }
    let children = child_fields(field.data_type()).into_iter().zip(data.child_data());
    children.flat_map(|(field, child)| dictionaries_in(field, child)).collect()
}

/// Tracks the dictionaries of a column's consecutive chunks, to tell how many chunks can safely be joined.
#[derive(Default)]
pub(super) struct DictionaryTracker {
    /// For each dictionary in the column: its last values, and the total length of the different values that it has
    /// had.
    seen: Vec<(ArrayData, usize)>,
}

impl DictionaryTracker {
    /// Adds a chunk. Returns false if its dictionaries might not merge with those of earlier chunks, because ordered
    /// dictionaries differ or the keys could run out.
    pub(super) fn try_add(&mut self, field: &Field, chunk: &ArrayData) -> bool {
        for (index, (field, values)) in dictionaries_in(field, chunk).into_iter().enumerate() {
            let (Some((last, count)), DataType::Dictionary(keys, _)) =
                (self.seen.get_mut(index), field.data_type())
            else {
                self.seen.push((values.clone(), values.len()));
                continue;
            };
            if values.is_empty() {
                continue;
            } else if !last.ptr_eq(values) && last != values {
                *count += values.len();
                if !last.is_empty()
                    && (field.dict_is_ordered() == Some(true) || *count as u128 > key_capacity(keys))
                {
                    return false;
                }
            }
            *last = values.clone();
        }
        true
    }

    /// The length of the longest dictionary of the last chunk.
    pub(super) fn longest(&self) -> usize {
        self.seen.iter().map(|(values, _)| values.len()).max().unwrap_or(0)
    }
}
