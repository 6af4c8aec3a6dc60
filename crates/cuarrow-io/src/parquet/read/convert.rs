//! Turning what the `parquet` crate has decoded into the type that the user gets.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteViewType, Int32Type, IntervalDayTime, IntervalMonthDayNano};
use arrow_array::*;
use arrow_schema::{DataType, IntervalUnit, TimeUnit};
use cuarrow_base::Count;
use cuarrow_column::dictionary::{key_capacity, merge};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::column::RAW_12_BYTES;
use crate::error::{invalid_data, unsupported};
use crate::parquet::OrInvalid;
use crate::parquet::arrays::{bytes_at, reinterpreted, rescaled, with_children};
use crate::types::has_dictionary;

/// The rows of `array` as the type `to`. They come in several arrays if they have too many distinct values for one
/// dictionary's keys.
pub(super) fn converted(array: ArrayRef, to: &DataType) -> Result<Vec<ArrayRef>> {
    match (convert(array.clone(), to), to) {
        (Err(error), DataType::Dictionary(..))
            if error.kind() == ErrorKind::InvalidArgument && array.len() > 1 =>
        {
            let half = array.len() / 2;
            Ok([converted(array.slice(0, half), to)?, converted(array.slice(half, array.len() - half), to)?]
                .concat())
        }
        (whole, _) => Ok(vec![whole?]),
    }
}

fn convert(array: ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    match (array.data_type(), to) {
        (Utf8View, Utf8View) => Ok(Arc::new(compacted(array.as_string_view()))),
        (BinaryView, BinaryView) => Ok(Arc::new(compacted(array.as_binary_view()))),
        (from, _) if from == to && !has_dictionary(to) => Ok(array),
        (Null, _) => Ok(new_null_array(to, array.len())),
        (Dictionary(..), Dictionary(key_type, _)) => {
            let dictionary = array.as_dictionary::<Int32Type>();
            let (keys, values) = (dictionary.keys(), dictionary.values());
            // For a dictionary with no values, the `parquet` crate gives one with an empty string.
            let is_empty =
                keys.null_count() == keys.len() && values.len() == 1 && bytes_at(values, 0).is_empty();
            with_keys(keys, values.slice(0, if is_empty { 0 } else { values.len() }), key_type)
        }
        (_, Dictionary(key_type, value_type)) => {
            let values = convert(array, value_type)?;
            let merged = merge(&values, &[values.len()], false)?;
            let keys = Int32Array::new(
                merged.positions.iter().map(|&key| key as i32).collect(),
                values.logical_nulls(),
            );
            // No key points to the null value, so this drops it.
            let (keys, values) = only_used(&keys, &merged.values)?;
            with_keys(&keys, values, key_type)
        }
        (&RAW_12_BYTES, Timestamp(unit, _)) => {
            reinterpreted(&from_raw::<Int64Array, _>(&array, |words| int96(words, *unit))?, to)
        }
        (&RAW_12_BYTES, Interval(unit)) => interval(&array, *unit),
        _ if to.is_nested() => with_children(&array, to, "it does not fit its type", convert),
        _ => rescaled(&array, to),
    }
}

/// Views point into whole pages, which have other bytes between the values. Dropping those bytes now, while the page is
/// in the CPU's cache, is cheaper than leaving it to the upload. Values that many rows share are left as they are.
fn compacted<T: ByteViewType + ?Sized>(views: &GenericByteViewArray<T>) -> GenericByteViewArray<T> {
    let held: usize = views.data_buffers().iter().map(|buffer| buffer.len()).sum();
    if held > 0 && views.total_buffer_bytes_used() < held { views.gc() } else { views.clone() }
}

/// A dictionary array with keys of `key_type`. If there are too many values for those keys, the values that no row uses
/// are dropped.
fn with_keys(keys: &Int32Array, values: ArrayRef, key_type: &DataType) -> Result<ArrayRef> {
    let fits = |values: &ArrayRef| values.len() as u128 <= key_capacity(key_type);
    let (keys, values) = if fits(&values) { (keys.clone(), values) } else { only_used(keys, &values)? };
    if !fits(&values) {
        let message = format!(
            "a row group has {} distinct values, more than its {key_type} keys can count",
            Count(values.len())
        );
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    macro_rules! narrow {
        ($key:ty) => {
            DictionaryArray::<$key>::try_new(keys.unary(|key| key as _), values)
                .map(|array| Arc::new(array) as ArrayRef)
        };
    }
    let array = downcast_integer! { key_type => (narrow), _ => return Err(invalid_data("its keys are not integers")) };
    array.or_invalid("a key is past the end of its dictionary")
}

/// Drops the values that no key refers to. Its cost depends only on the number of keys, unlike that of the same step in
/// a merge of dictionaries, because [`converted`] may call it for many short slices of an array with one large
/// dictionary.
fn only_used(keys: &Int32Array, values: &ArrayRef) -> Result<(Int32Array, ArrayRef)> {
    let mut used: Vec<i32> = keys.iter().flatten().collect();
    used.sort_unstable();
    used.dedup();
    let keys = keys.unary(|key| used.binary_search(&key).unwrap_or(0) as i32);
    let values = arrow_select::take::take(values, &Int32Array::from(used), None);
    Ok((keys, values.or_invalid("a key is past the end of its dictionary")?))
}

/// Makes a value from each twelve bytes, read as three integers.
fn from_raw<A: FromIterator<Option<T>>, T>(
    array: &ArrayRef,
    make: impl Fn([i32; 3]) -> Result<T>,
) -> Result<A> {
    let words = |bytes: &[u8]| std::array::from_fn(|index| i32::from_le_bytes(bytes.as_chunks().0[index]));
    array.as_fixed_size_binary().iter().map(|bytes| bytes.map(words).map(&make).transpose()).collect()
}

/// Converts an INT96 timestamp, which holds the nanoseconds within a day and then the day's Julian number. A date that
/// 64-bit nanoseconds cannot reach is an error of the kind `Arithmetic`.
fn int96([low, high, day]: [i32; 3], unit: TimeUnit) -> Result<i64> {
    const DAY: i128 = 86_400_000_000_000;
    const EPOCH: i128 = 2_440_588 * DAY;
    let julian = i128::from(day) * DAY + i128::from(i64::from(high) << 32 | i64::from(low as u32));
    if unit == TimeUnit::Nanosecond {
        return i64::try_from(julian - EPOCH)
            .map_err(|_| Error::new(ErrorKind::Arithmetic, "a date is outside the years 1677 to 2262"));
    }
    match i64::try_from(julian / 1000) {
        // When Spark adds the epoch, the sum wraps for the last 6,700 years that it can hold. This subtraction wraps it
        // back.
        Ok(microseconds) if julian % 1000 == 0 => Ok(microseconds.wrapping_sub((EPOCH / 1000) as i64)),
        _ => Err(unsupported(
            "it has INT96 timestamps outside the years 1677 to 2262, and some that microseconds cannot hold",
        )),
    }
}

/// Converts Parquet's intervals, which hold months, days and milliseconds.
fn interval(array: &ArrayRef, unit: IntervalUnit) -> Result<ArrayRef> {
    let does_not_fit = || invalid_data(format!("an interval does not fit its stored type, {unit:?}"));
    Ok(match unit {
        IntervalUnit::YearMonth => {
            Arc::new(from_raw::<IntervalYearMonthArray, _>(array, |words| match words {
                [months, 0, 0] => Ok(months),
                _ => Err(does_not_fit()),
            })?)
        }
        IntervalUnit::DayTime => Arc::new(from_raw::<IntervalDayTimeArray, _>(array, |words| match words {
            [0, days, milliseconds] => Ok(IntervalDayTime::new(days, milliseconds)),
            _ => Err(does_not_fit()),
        })?),
        IntervalUnit::MonthDayNano => {
            Arc::new(from_raw::<IntervalMonthDayNanoArray, _>(array, |[months, days, milliseconds]| {
                Ok(IntervalMonthDayNano::new(months, days, i64::from(milliseconds as u32) * 1_000_000))
            })?)
        }
    })
}
