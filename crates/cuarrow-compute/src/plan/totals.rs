//! The types and the limits of sums.

use arrow_buffer::i256;
use arrow_schema::{DataType, Field};
use cuarrow_memory::Result;

use crate::errors::{invalid, unsupported};

/// The type of a sum of values of this type.
pub(crate) fn sum_type(data_type: &DataType) -> DataType {
    use DataType::*;
    match *data_type {
        Int8 | Int16 | Int32 => Int64,
        Boolean | UInt8 | UInt16 | UInt32 => UInt64,
        Float16 | Float32 => Float64,
        Decimal32(_, scale) => Decimal32(9, scale),
        Decimal64(_, scale) => Decimal64(18, scale),
        Decimal128(_, scale) => Decimal128(38, scale),
        Decimal256(_, scale) => Decimal256(76, scale),
        ref other => other.clone(),
    }
}

/// Fails with [`Unsupported`](cuarrow_memory::ErrorKind::Unsupported) if the field has an extension type, such as a period or a UUID.
/// Such a type gives its storage a meaning that a sum would not keep.
///
/// [`sum`](crate::sum) and the aggregates check the fields of a batch themselves. A lone array has no field, so a caller that
/// keeps a field beside the array should call this first. The storage type is not checked here.
pub fn check_summable(field: &Field) -> Result<()> {
    let refusal = |name| Err(unsupported(format!("the extension type {name:?} cannot be summed")));
    field.extension_type_name().map_or(Ok(()), refusal)
}

/// The least and the greatest value of a type that is stored as an integer.
pub(crate) fn range_of(data_type: &DataType) -> [i256; 2] {
    use DataType::*;
    let power = |base: i32, exponent: usize| i256::from(base).wrapping_pow(exponent as u32) - i256::ONE;
    match (data_type, 8 * data_type.primitive_width().unwrap_or(1)) {
        (Decimal32(digits, _) | Decimal64(digits, _) | Decimal128(digits, _) | Decimal256(digits, _), _) => {
            [-power(10, (*digits).into()), power(10, (*digits).into())]
        }
        (unsigned, bits) if unsigned.is_unsigned_integer() => [i256::ZERO, power(2, bits)],
        (_, bits) => [-power(2, bits - 1) - i256::ONE, power(2, bits - 1)],
    }
}

/// An integer as four words, the least significant first, and a fifth word that extends its sign.
pub(crate) fn to_five_words(integer: i256) -> [u64; 5] {
    let (low, high) = integer.to_parts();
    [low as u64, (low >> 64) as u64, high as u64, (high >> 64) as u64, (high >> 127) as u64]
}

/// The number of digits after a decimal's point. It is zero for any other type.
pub(crate) fn scale_of(data_type: &DataType) -> i8 {
    use DataType::*;
    match *data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => scale,
        _ => 0,
    }
}

/// The first row at which some lengths cannot be turned into offsets, and the reason.
pub(crate) enum BadLength {
    Negative(usize),
    Overflow(usize),
}

/// The sum of some lengths. Fails if it does not fit an `i64`.
pub(crate) fn total_rows(mut lens: impl Iterator<Item = usize>) -> Result<usize> {
    let total = lens.try_fold(0, usize::checked_add).filter(|&total| i64::try_from(total).is_ok());
    total.ok_or_else(|| invalid("the result would have 2^63 rows or more"))
}
