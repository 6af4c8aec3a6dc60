//! Turning downloaded arrays into what the `parquet` crate writes without loss.

use std::slice::IterMut;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::*;
use arrow_schema::{DataType, IntervalUnit};
use cuarrow_column::parts::child_types;
use cuarrow_memory::Result;

use super::CANNOT_ENCODE;
use super::categories::Categories;
use crate::error::unsupported;
use crate::parquet::OrInvalid;
use crate::parquet::arrays::{rescaled, with_children};

/// An array as the type `to`, which has values in place of its runs and of some of its dictionaries.
pub(super) fn expanded(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let array = &**array;
    let values = downcast_run_array! {
        array => {
            let rows = array.get_physical_indices(&(0..array.len() as u64).collect::<Vec<_>>()).or_invalid("its runs are malformed")?;
            taken(array.values(), &rows.into_iter().map(|row| row as u64).collect::<UInt64Array>())?
        }
        from if from == to => return Ok(make_array(array.to_data())),
        DataType::Dictionary(..) => taken(array.as_any_dictionary().values(), array.as_any_dictionary().keys())?,
        _ => return with_children(array, to, CANNOT_ENCODE, |child, to| expanded(&child, to))
    };
    expanded(&values, to)
}

/// An array as the type `to`, which the `parquet` crate is given. `categories` has an item for each leaf in turn.
pub(super) fn convert(
    array: ArrayRef,
    to: &DataType,
    categories: &mut IterMut<'_, Option<Categories>>,
) -> Result<ArrayRef> {
    if to.is_nested() {
        // A value under a null must not cause an error. A `take` passes a row's null on to its children, or drops their
        // values.
        let array = match array.nulls() {
            Some(nulls) if may_be_refused(array.data_type()) => {
                taken(&array, &UInt64Array::new((0..array.len() as u64).collect(), Some(nulls.clone())))?
            }
            _ => array,
        };
        return with_children(&array, to, CANNOT_ENCODE, |child, to| convert(child, to, categories));
    }
    let array = match (categories.next(), array.as_any_dictionary_opt()) {
        (Some(Some(categories)), Some(dictionary)) => return Ok(Arc::new(categories.next_keys(dictionary))),
        (_, Some(dictionary)) => taken(dictionary.values(), dictionary.keys())?,
        (_, None) => array,
    };
    // A decimal is stored in as few bytes as its precision needs, so a larger value would be truncated.
    let fits = match *array.data_type() {
        DataType::Decimal32(digits, _) => {
            array.as_primitive::<Decimal32Type>().validate_decimal_precision(digits)
        }
        DataType::Decimal64(digits, _) => {
            array.as_primitive::<Decimal64Type>().validate_decimal_precision(digits)
        }
        DataType::Decimal128(digits, _) => {
            array.as_primitive::<Decimal128Type>().validate_decimal_precision(digits)
        }
        DataType::Decimal256(digits, _) => {
            array.as_primitive::<Decimal256Type>().validate_decimal_precision(digits)
        }
        DataType::Interval(unit) => return intervals(&array, unit),
        _ => Ok(()),
    };
    fits.or_invalid("a value has more digits than its type")?;
    if array.data_type() == to {
        Ok(array)
    } else {
        rescaled(&array, to).map_err(|error| error.context("Parquet cannot hold it"))
    }
}

/// Whether some values of this type do not fit Parquet's.
fn may_be_refused(data_type: &DataType) -> bool {
    data_type.is_temporal()
        || data_type.is_decimal()
        || child_types(data_type).into_iter().any(may_be_refused)
}

fn taken(values: &dyn Array, rows: &dyn Array) -> Result<ArrayRef> {
    arrow_select::take::take(values, rows, None).or_invalid("its values cannot be written out")
}

/// Parquet's intervals are months, days and milliseconds, each an unsigned integer of 32 bits.
fn intervals(array: &ArrayRef, unit: IntervalUnit) -> Result<ArrayRef> {
    const MILLISECOND: i64 = 1_000_000;
    let parts = |row| match unit {
        IntervalUnit::YearMonth => (array.as_primitive::<IntervalYearMonthType>().value(row), 0, 0),
        IntervalUnit::DayTime => {
            let IntervalDayTime { days, milliseconds } =
                array.as_primitive::<IntervalDayTimeType>().value(row);
            (0, days, i64::from(milliseconds) * MILLISECOND)
        }
        IntervalUnit::MonthDayNano => {
            IntervalMonthDayNanoType::to_parts(array.as_primitive::<IntervalMonthDayNanoType>().value(row))
        }
    };
    let mut bytes = Vec::with_capacity(12 * array.len());
    for row in 0..array.len() {
        let (months, days, nanoseconds) = if array.is_valid(row) { parts(row) } else { (0, 0, 0) };
        for part in [months.into(), days.into(), nanoseconds / MILLISECOND] {
            let part = u32::try_from(part).ok().filter(|_| nanoseconds % MILLISECOND == 0).ok_or_else(|| {
                unsupported(format!(
                    "Parquet cannot hold an interval of {months} months, {days} days and {nanoseconds} nanoseconds: \
                     it has no negative parts, and up to 2^32 whole milliseconds"
                ))
            })?;
            bytes.extend(part.to_le_bytes());
        }
    }
    Ok(Arc::new(FixedSizeBinaryArray::new(12, bytes.into(), array.nulls().cloned())))
}
