//! A column whose values have an order. `kernels/key.cuh` has the other side.

use arrow_schema::{DataType, IntervalUnit};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Result};

use crate::columns::unsupported;
use crate::cuda::column::{Column, Kind};
use crate::launch::Launch;
use crate::launch::sealed::Argument;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    Unsigned,
    Signed,
    Float,
    /// Field by field.
    Interval,
    Bytes,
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

#[derive(Clone)]
pub(crate) struct Key {
    keys: Column,
    pub(crate) values: Column,
    pub(crate) order: Order,
    nan_is_least: bool,
}

impl Key {
    pub(crate) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        let keys = if let DataType::Dictionary(..) = array.data_type() {
            Column::of(array, ctx)?
        } else {
            Column::default()
        };
        Ok(Self {
            keys,
            values: Column::of(values_of(array), ctx)?,
            order: Order::of(array.data_type())?,
            nan_is_least: false,
        })
    }

    /// The same key, with NaN after every number in this direction.
    pub(crate) fn with_nan_last(self, descending: bool) -> Self {
        Self { nan_is_least: descending, ..self }
    }

    pub(crate) fn is_dictionary(&self) -> bool {
        self.keys.kind != Kind::Nothing
    }
}

impl<'a> Argument<'a> for &'a Key {
    fn add_to(self, launch: &mut Launch<'a>) {
        self.keys.add_to(launch);
        self.values.add_to(launch);
        launch.word(self.order as usize);
        launch.word(self.nan_is_least.into());
    }
}
