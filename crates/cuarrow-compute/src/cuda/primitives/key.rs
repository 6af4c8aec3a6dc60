//! [`Key`], the kernel argument for a column that is sorted, compared or hashed.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Result};

use crate::kernel::column::{Column, Kind};
use crate::kernel_params;
use crate::plan::order::{Order, values_of};

kernel_params! {
    /// A column whose values have an order. A kernel reads each value as a sequence of *limbs*: unsigned words, the
    /// most significant first, that compare in the same order as the values.
    #[derive(Clone)]
    pub(crate) struct Key {
        /// The keys of a dictionary. For any other column, this has the kind `Nothing`.
        keys: Column,
        pub(crate) values: Column,
        pub(crate) order: Order,
        /// All NaNs are one value, which is above every number unless this is set.
        nan_is_least: bool,
        /// The number of bytes at the start of each string that its limbs leave out.
        pub(crate) skipped: usize,
    }
    with "key.cuh";
    /// A special limb index, which gives the length of a string in bytes.
    pub(crate) const LENGTH_LIMB: i64 = -1;
    /// A special limb index, which gives the same limb for every value.
    pub(crate) const CONSTANT_LIMB: i64 = -2;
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
            skipped: 0,
        })
    }

    /// The same key, with NaN placed after every number when sorted in this direction.
    pub(crate) fn with_nan_last(self, descending: bool) -> Self {
        Self { nan_is_least: descending, ..self }
    }

    /// The width of the key's values if they are numbers that are not in a dictionary, and otherwise zero.
    pub(crate) fn number_width(&self) -> usize {
        let is_number = matches!(self.order, Order::Unsigned | Order::Signed | Order::Float);
        if is_number && !self.is_dictionary() && self.values.kind == Kind::Fixed {
            self.values.width
        } else {
            0
        }
    }

    pub(crate) fn is_dictionary(&self) -> bool {
        self.keys.kind != Kind::Nothing
    }
}

/// Chooses among the versions of a kernel for `specialized<8>`, `specialized<4>` and `specialized<0>` in key.cuh.
pub(crate) fn select_by_width<T>(number_width: usize, [wide, narrow, any]: [T; 3]) -> T {
    match number_width {
        8 => wide,
        4 => narrow,
        _ => any,
    }
}
