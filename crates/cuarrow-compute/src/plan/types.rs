//! The classes of data type that operators accept.

use arrow_schema::DataType;
use cuarrow_memory::Result;

use super::literal::temporal_storage;
use super::order::Order;
use crate::errors::unsupported;

/// Fails unless the type is allowed. `action` completes the error message, as in "Utf8 cannot be negated".
pub(super) fn require(
    is_allowed: impl Fn(&DataType) -> bool,
    data_type: &DataType,
    action: &str,
) -> Result<()> {
    if is_allowed(data_type) { Ok(()) } else { Err(unsupported(format!("{data_type} cannot {action}"))) }
}

/// Whether the type is an integer or a float. A decimal is not.
pub(super) fn is_number(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_floating()
}

pub(super) fn is_number_bool_or_time(data_type: &DataType) -> bool {
    is_number(data_type) || data_type == &DataType::Boolean || temporal_storage(data_type).is_some()
}

/// Whether a program can write values of this type.
pub(super) fn can_be_output(data_type: &DataType) -> bool {
    is_number_bool_or_time(data_type) || data_type.is_decimal()
}

/// Whether an array's own validity says which rows are null, with no need to look at its children.
pub(super) fn nulls_are_in_validity(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Union(..) | DataType::RunEndEncoded(..) | DataType::Dictionary(..))
}

/// Whether the type is text or binary, in any layout but a dictionary.
pub(super) fn is_bytes(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Dictionary(..))
        && Order::of(data_type).is_ok_and(|order| order == Order::Bytes)
}

pub(crate) fn is_comparable(data_type: &DataType) -> bool {
    is_number_bool_or_time(data_type) || data_type.is_numeric() || is_bytes(data_type)
}
