//! One value on the host device, and the operators on it. `cuda/codegen/operators.cuh` has the same rules for a GPU.

use std::cmp::Ordering;
use std::sync::LazyLock;

use arrow_array::Array;
use arrow_buffer::{NullBuffer, i256};
use arrow_schema::DataType;
use half::f16;

use super::rows::RowBytes;
use crate::plan::order::value_type;
use crate::plan::{Arithmetic, Failure};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Value<'a> {
    Null,
    /// An integer, a boolean, a date or a time.
    Integer(i128),
    Float(f64),
    Decimal(i256),
    /// Text or binary. It is empty for a type of which only the nulls matter, such as a list.
    Bytes(&'a [u8]),
}

/// A row's value, or the first error among the operands that it depends on.
pub(super) type Outcome<'a> = Result<Value<'a>, Failure>;

/// Reads the rows of an array as [`Value`]s. A row of a dictionary gives the value that it refers to.
pub(crate) struct Reader<'a> {
    data_type: &'a DataType,
    nulls: Option<NullBuffer>,
    rows: RowBytes<'a>,
}

impl<'a> Reader<'a> {
    pub(crate) fn of(array: &'a dyn Array) -> Self {
        Self {
            data_type: value_type(array.data_type()),
            nulls: array.logical_nulls(),
            rows: RowBytes::of(array),
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, row: usize) -> Value<'_> {
        use DataType::*;
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Value::Null;
        }
        let bytes = self.rows.get(row);
        macro_rules! read {
            ($number:ty) => {
                <$number>::from_le_bytes(bytes.first_chunk().copied().unwrap_or_default())
            };
        }
        match self.data_type {
            Boolean | UInt8 => Value::Integer(read!(u8).into()),
            UInt16 => Value::Integer(read!(u16).into()),
            UInt32 => Value::Integer(read!(u32).into()),
            UInt64 => Value::Integer(read!(u64).into()),
            Int8 => Value::Integer(read!(i8).into()),
            Int16 => Value::Integer(read!(i16).into()),
            Int32 | Date32 | Time32(_) => Value::Integer(read!(i32).into()),
            Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) => Value::Integer(read!(i64).into()),
            Float16 => Value::Float(read!(f16).into()),
            Float32 => Value::Float(read!(f32).into()),
            Float64 => Value::Float(read!(f64)),
            Decimal32(..) => Value::Decimal(read!(i32).into()),
            Decimal64(..) => Value::Decimal(read!(i64).into()),
            Decimal128(..) => Value::Decimal(i256::from_i128(read!(i128))),
            Decimal256(..) => Value::Decimal(read!(i256)),
            _ => Value::Bytes(bytes),
        }
    }
}

impl Value<'_> {
    pub(super) fn as_bool(self) -> Option<bool> {
        if let Self::Integer(flag) = self { Some(flag != 0) } else { None }
    }

    pub(super) fn from_bool(flag: Option<bool>) -> Self {
        flag.map_or(Self::Null, |flag| Self::Integer(flag.into()))
    }

    /// Appends the value's bytes, as a type of this width. A null appends zeros.
    #[inline]
    pub(crate) fn write(self, width: usize, bytes: &mut Vec<u8>) {
        match (self, width) {
            (Self::Integer(integer), 1) => bytes.push(integer as u8),
            (Self::Integer(integer), _) => bytes.extend_from_slice(&integer.to_le_bytes()[..width]),
            (Self::Decimal(decimal), _) => bytes.extend_from_slice(&decimal.to_le_bytes()[..width]),
            (Self::Float(float), 2) => bytes.extend(f16::from_f64(float).to_le_bytes()),
            (Self::Float(float), 4) => bytes.extend((float as f32).to_le_bytes()),
            (Self::Float(float), _) => bytes.extend(float.to_le_bytes()),
            (Self::Null | Self::Bytes(_), _) => bytes.resize(bytes.len() + width, 0),
        }
    }

    /// The order of two values. It is `None` if either is NaN or null.
    #[inline]
    pub(crate) fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Some(a.cmp(&b)),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(&b),
            // Rounding the integer to a float keeps the order, so the integers are compared only to break a tie.
            (Self::Integer(a), Self::Float(b)) => Some((a as f64).partial_cmp(&b)?.then(a.cmp(&(b as i128)))),
            (Self::Float(_), Self::Integer(_)) => other.compare(self).map(Ordering::reverse),
            (Self::Decimal(a), Self::Decimal(b)) => Some(a.cmp(&b)),
            (Self::Bytes(a), Self::Bytes(b)) => Some(a.cmp(b)),
            _ => None,
        }
    }

    /// The value as a number or a boolean of another type, and whether it fits.
    pub(crate) fn cast(self, to: &DataType) -> (Self, bool) {
        match self {
            Self::Integer(integer) if to == &DataType::Boolean => {
                (Self::Integer((integer != 0).into()), true)
            }
            Self::Float(float) if to == &DataType::Boolean => (Self::Integer((float != 0.0).into()), true),
            Self::Integer(integer) if to.is_floating() => {
                let float = round_to(integer as f64, to);
                (Self::Float(float), float as i128 == integer)
            }
            Self::Integer(integer) => (self, wrap_to(integer, to) == integer),
            Self::Float(float) if to.is_floating() => {
                let rounded = round_to(float, to);
                (Self::Float(rounded), rounded.is_infinite() == float.is_infinite())
            }
            Self::Float(float) => (Self::Integer(float as i128), wrap_to(float as i128, to) as f64 == float),
            Self::Decimal(decimal) => (Self::Float(digits_as_float(decimal)), true),
            _ => (self, true),
        }
    }
}

/// The digits of a decimal as a float. They are converted a word at a time, to round as a GPU does.
pub(super) fn digits_as_float(digits: i256) -> f64 {
    let magnitude = digits.wrapping_abs().to_le_bytes();
    let words = magnitude.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as f64);
    let float = words.rfold(0.0, |high, word| high * 2_f64.powi(64) + word);
    if digits.is_negative() { -float } else { float }
}

/// Rounds a value to the nearest float of the type `to`.
pub(crate) fn round_to(value: f64, to: &DataType) -> f64 {
    let single = value as f32;
    match to {
        DataType::Float32 => single.into(),
        DataType::Float16 if f64::from(single) == value || !single.is_finite() => {
            f16::from_f32(single).into()
        }
        // Rounding to `f32` and then to `f16` could turn a value that is not a tie into one. So this rounds to the
        // odd one of the two nearest `f32`s, which is never a tie.
        DataType::Float16 => {
            let towards_zero = single.to_bits() - u32::from(f64::from(single).abs() > value.abs());
            f16::from_f32(f32::from_bits(towards_zero | 1)).into()
        }
        _ => value,
    }
}

/// Wraps a value around to the range of the integer type `to`.
pub(super) fn wrap_to(value: i128, to: &DataType) -> i128 {
    let unused_bits = 128 - 8 * to.primitive_width().unwrap_or(8);
    if to.is_signed_integer() {
        value << unused_bits >> unused_bits
    } else {
        ((value as u128) << unused_bits >> unused_bits) as i128
    }
}

/// The exact result, or `None` for a division by zero. The product of two large `UInt64`s wraps, but to a value that
/// fits no Arrow integer, so its overflow is still detected.
pub(super) fn calculate_integer(operation: Arithmetic, a: i128, b: i128) -> Option<i128> {
    let rounds_up = || a % b != 0 && (a < 0) != (b < 0);
    Some(match operation {
        Arithmetic::Add => a + b,
        Arithmetic::Subtract => a - b,
        Arithmetic::Multiply => a.wrapping_mul(b),
        Arithmetic::Divide => a.checked_div(b)?,
        Arithmetic::Remainder => a.checked_rem(b)?,
        Arithmetic::FloorDivide => a.checked_div(b)? - i128::from(rounds_up()),
        Arithmetic::Modulo => a.checked_rem(b)? + if rounds_up() { b } else { 0 },
    })
}

/// The sum, difference or product of two decimals' digits, and whether it fits the largest precision of the width of
/// `to`.
pub(super) fn calculate_decimal(operation: Arithmetic, a: i256, b: i256, to: &DataType) -> (i256, bool) {
    static BOUNDS: LazyLock<[i256; 2]> =
        LazyLock::new(|| [38, 76].map(|digits| i256::from(10).wrapping_pow(digits)));
    let (wrapped, exact) = match operation {
        Arithmetic::Add => (a.wrapping_add(b), a.checked_add(b)),
        Arithmetic::Subtract => (a.wrapping_sub(b), a.checked_sub(b)),
        _ => (a.wrapping_mul(b), a.checked_mul(b)),
    };
    let bound = BOUNDS[usize::from(matches!(to, DataType::Decimal256(..)))];
    (wrapped, exact.and_then(i256::checked_abs).is_some_and(|magnitude| magnitude < bound))
}

/// A narrower float is calculated as `f64` and then rounded, which gives the same result as its own arithmetic.
pub(super) fn calculate_float(operation: Arithmetic, a: f64, b: f64) -> f64 {
    let has_other_sign = |rest: f64| rest != 0.0 && (rest < 0.0) != (b < 0.0);
    match operation {
        Arithmetic::Add => a + b,
        Arithmetic::Subtract => a - b,
        Arithmetic::Multiply => a * b,
        Arithmetic::Divide => a / b,
        Arithmetic::Remainder => a % b,
        Arithmetic::Modulo => match a % b {
            0.0 => 0_f64.copysign(b),
            rest => rest + if has_other_sign(rest) { b } else { 0.0 },
        },
        Arithmetic::FloorDivide if b == 0.0 => a / b,
        // `a / b` may round up to a whole number, so this subtracts the remainder before it divides.
        Arithmetic::FloorDivide => match (a - a % b) / b - f64::from(has_other_sign(a % b)) {
            0.0 => 0_f64.copysign(a / b),
            quotient => quotient.floor() + f64::from(quotient - quotient.floor() > 0.5),
        },
    }
}
