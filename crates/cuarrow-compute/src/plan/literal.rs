//! Literals, and their conversion to other types.

use std::fmt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int64Type};
use arrow_array::*;
use arrow_cast::cast;
use arrow_cast::display::array_value_to_string;
use arrow_schema::{ArrowError, DataType, TimeUnit};
use cuarrow_column::arrow_rs::call_arrow;

use crate::cpu::rows::RowBytes;
use crate::cpu::value::{Reader, Value, round_to};

/// A value for [`lit`](crate::lit): a number, a `bool`, a string, or an arrow-rs `Scalar` of any type or a null one.
#[derive(Clone, Debug)]
pub struct Literal(pub(crate) ArrayRef);

macro_rules! literals {
    ($($value:ty => $array:ty),+) => {$(
        impl From<$value> for Literal {
            fn from(value: $value) -> Self {
                Self(Arc::new(<$array>::from(vec![value])))
            }
        }
    )+};
}

literals!(i8 => Int8Array, i16 => Int16Array, i32 => Int32Array, i64 => Int64Array);
literals!(u8 => UInt8Array, u16 => UInt16Array, u32 => UInt32Array, u64 => UInt64Array);
literals!(f32 => Float32Array, f64 => Float64Array, bool => BooleanArray, &str => StringArray, String => StringArray);

impl<T: Array> From<Scalar<T>> for Literal {
    fn from(value: Scalar<T>) -> Self {
        let value = make_array(value.into_inner().to_data());
        let decoded = value
            .as_any_dictionary_opt()
            .and_then(|one| arrow_select::take::take(one.values(), one.keys(), None).ok());
        Self(decoded.unwrap_or(value))
    }
}

/// A group of types among which a value can be converted without changing its meaning.
#[derive(PartialEq)]
pub(crate) enum Family {
    Number,
    Text,
    Binary,
    /// A date or a timestamp. This and the next two variants hold the number of nanoseconds in the type's unit.
    Instant(i128),
    TimeOfDay(i128),
    Duration(i128),
}

pub(crate) fn family(data_type: &DataType) -> Option<Family> {
    use DataType::*;
    let nanoseconds = |unit: &TimeUnit| match unit {
        TimeUnit::Second => 1_000_000_000,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1_000,
        TimeUnit::Nanosecond => 1,
    };
    Some(match data_type {
        number if number.is_numeric() => Family::Number,
        Utf8 | LargeUtf8 | Utf8View => Family::Text,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Family::Binary,
        Date32 => Family::Instant(86_400 * 1_000_000_000),
        Date64 => Family::Instant(1_000_000),
        Timestamp(unit, _) => Family::Instant(nanoseconds(unit)),
        Time32(unit) | Time64(unit) => Family::TimeOfDay(nanoseconds(unit)),
        Duration(unit) => Family::Duration(nanoseconds(unit)),
        _ => return None,
    })
}

pub(super) fn has_zone(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

/// The integer in which a date, time, timestamp or duration is stored.
pub(super) fn temporal_storage(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Date32 | DataType::Time32(_) => Some(DataType::Int32),
        DataType::Date64 | DataType::Time64(_) | DataType::Timestamp(..) | DataType::Duration(_) => {
            Some(DataType::Int64)
        }
        _ => None,
    }
}

/// The same bytes, viewed as another type of the same width.
fn reinterpret(array: &dyn Array, to: &DataType) -> Result<ArrayRef, ArrowError> {
    array.to_data().into_builder().data_type(to.clone()).build().map(make_array)
}

impl Literal {
    /// The same value as the type `to`, if that type can hold it exactly.
    pub(super) fn as_type(&self, to: &DataType) -> Option<Self> {
        let (value, from) = (&self.0, self.0.data_type());
        if from == to {
            return Some(self.clone());
        }
        if value.logical_null_count() > 0 {
            return (to == &DataType::Boolean || family(to).is_some()).then(|| Self(new_null_array(to, 1)));
        }
        match (family(from)?, family(to)?) {
            // A timestamp with no time zone is not an instant, so it cannot be converted to or from one that has a
            // zone.
            _ if has_zone(from) != has_zone(to) => None,
            (Family::Number, _) if from.is_floating() && to.is_decimal() => self.float_as_decimal(to),
            (Family::Instant(step), Family::Instant(other))
            | (Family::TimeOfDay(step), Family::TimeOfDay(other))
            | (Family::Duration(step), Family::Duration(other)) => {
                let steps =
                    cast(&reinterpret(value, &temporal_storage(from)?).ok()?, &DataType::Int64).ok()?;
                let nanoseconds = i128::from(steps.as_primitive::<Int64Type>().value(0)) * step;
                let steps = i64::try_from(nanoseconds / other).ok().filter(|_| nanoseconds % other == 0)?;
                reinterpret(&Self::from(steps).as_type(&temporal_storage(to)?)?.0, to).ok().map(Self)
            }
            // A round trip through a cast would saturate, and so would not show that a float cannot hold 2^63 - 1.
            (Family::Number, _) if from.is_integer() && to.is_floating() => {
                let (Value::Float(float), is_exact) = Reader::of(value).get(0).cast(to) else { return None };
                is_exact.then(|| Self::float(float, to))
            }
            (one, other) if one == other => {
                let there = call_arrow(|| cast(value, to)).ok()?;
                (*call_arrow(|| cast(&there, from)).ok()? == **value).then_some(Self(there))
            }
            _ => None,
        }
    }

    /// As [`as_type`](Self::as_type), except that a float may round to another type of float.
    pub(crate) fn as_type_or_rounded(&self, to: &DataType) -> Option<Self> {
        to.is_floating().then(|| self.rounded(to)).flatten().or_else(|| self.as_type(to))
    }

    /// A float literal of the type `to`, which must hold `value` exactly.
    fn float(value: f64, to: &DataType) -> Self {
        match to {
            DataType::Float16 => Self(Arc::new(Float16Array::from(vec![half::f16::from_f64(value)]))),
            DataType::Float32 => Self::from(value as f32),
            _ => Self::from(value),
        }
    }

    /// This float, rounded to another type of float. `None` if rounding would make it infinite or zero.
    fn rounded(&self, to: &DataType) -> Option<Self> {
        let Value::Float(value) = Reader::of(&self.0).get(0) else { return None };
        let rounded = round_to(value, to);
        let loses_value = rounded.is_infinite() != value.is_infinite() || (rounded == 0.0) != (value == 0.0);
        (!loses_value).then(|| Self::float(rounded, to))
    }

    /// This float as a decimal, with as many digits as it needs.
    pub(super) fn as_exact_decimal(&self) -> Option<Self> {
        let text = self.float_text()?;
        let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let digits = text.bytes().filter(u8::is_ascii_digit).count();
        (1..=76)
            .contains(&digits)
            .then(|| self.float_as_decimal(&DataType::Decimal256(digits as u8, scale as i8)))?
    }

    /// The shortest decimal text that parses to this float, which is taken to be what the user wrote.
    fn float_text(&self) -> Option<String> {
        Some(match self.0.as_primitive_opt::<Float64Type>() {
            Some(wide) => wide.value(0).to_string(),
            None => {
                cast(&self.0, &DataType::Float32).ok()?.as_primitive::<Float32Type>().value(0).to_string()
            }
        })
    }

    fn float_as_decimal(&self, to: &DataType) -> Option<Self> {
        let text = self.float_text()?;
        let decimal = call_arrow(|| cast(&StringArray::from(vec![&*text]), to)).ok()?;
        let shown = array_value_to_string(&decimal, 0).ok()?;
        let shortest =
            if shown.contains('.') { shown.trim_end_matches('0').trim_end_matches('.') } else { &shown };
        (shortest == text || text == "-0").then_some(Self(decimal))
    }

    /// The bytes that a kernel reads: those of the number or the string, or none for a null.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        match self.0.logical_null_count() {
            0 => RowBytes::of(&self.0).get(0).to_vec(),
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARS: usize = 80;
        let mut text = array_value_to_string(&self.0, 0).unwrap_or_default();
        if let Some((end, _)) = text.char_indices().nth(MAX_CHARS) {
            text.replace_range(end.., "...");
        }
        write!(f, "{} ({})", text.escape_debug(), self.0.data_type())
    }
}
