//! How the values of each type are ordered.

use arrow_schema::{DataType, IntervalUnit};
use cuarrow_column::DeviceArray;
use cuarrow_memory::Result;

use crate::errors::unsupported;
use crate::kernel::kernel_enum;

kernel_enum! {
    /// How two values of a type are compared. The three kinds of number must be the first variants, because kernels
    /// test for them with `order <= Order::Float`.
    pub(crate) enum Order {
        Unsigned,
        Signed,
        Float,
        /// An interval with several fields is compared field by field.
        Interval,
        Bytes,
    }
}

impl Order {
    /// Fails for a nested type.
    pub(crate) fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        Ok(match value_type(data_type) {
            Null | Boolean | UInt8 | UInt16 | UInt32 | UInt64 => Self::Unsigned,
            Float16 | Float32 | Float64 => Self::Float,
            Interval(IntervalUnit::DayTime | IntervalUnit::MonthDayNano) => Self::Interval,
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => {
                Self::Bytes
            }
            other if other.is_primitive() => Self::Signed,
            _ => return Err(unsupported(format!("{data_type} cannot be ordered or hashed"))),
        })
    }
}

/// The type of a dictionary's values, or else the type itself.
pub(crate) fn value_type(data_type: &DataType) -> &DataType {
    if let DataType::Dictionary(_, values) = data_type { values } else { data_type }
}

/// A dictionary's values, or else the array itself.
pub(crate) fn values_of(array: &DeviceArray) -> &DeviceArray {
    if let DataType::Dictionary(..) = array.data_type() { &array.children()[0] } else { array }
}
