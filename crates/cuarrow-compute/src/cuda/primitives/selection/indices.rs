//! Selecting rows by their numbers.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, ExecContext, Result};

use crate::errors::unsupported;
use crate::kernel::column::{Bits, Column};
use crate::kernel_params;

kernel_params! {
    /// The row of the input that each row of the output comes from.
    #[derive(Clone)]
    pub(crate) struct Indices {
        validity: Bits,
        /// The indices. If this is `None`, each row keeps its position. Only indices of eight bytes can be negative.
        values: Option<Buffer>,
        width: usize,
        /// Each index selects this many consecutive rows, as it does for the items of a fixed-size list.
        list_size: usize,
        /// Whether a null index selects row 0, instead of giving a null.
        null_reads_row_zero: bool,
        pub(super) may_give_nulls: bool,
        pub(crate) len: usize,
    }
    with "indices.cuh";
}

impl Indices {
    /// The indices in an array of integers, none of which may be negative.
    pub(crate) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        let Column { validity, values, width, .. } = Column::of(array, ctx)?;
        Ok(Self {
            may_give_nulls: validity.data.is_some(),
            validity,
            ..Self::plain(values, width, array.len())
        })
    }

    /// `len` unsigned indices of this width. With no buffer, they count up from zero.
    pub(crate) fn plain(values: Option<Buffer>, width: usize, len: usize) -> Self {
        Self {
            validity: Bits::default(),
            values,
            width,
            list_size: 1,
            null_reads_row_zero: false,
            may_give_nulls: false,
            len,
        }
    }

    /// `len` indices of the type `i64`, in which -1 means null.
    pub(crate) fn signed(values: Buffer, len: usize, may_give_nulls: bool) -> Self {
        Self { may_give_nulls, ..Self::plain(Some(values), 8, len) }
    }

    /// The indices of the items in these rows of a fixed-size list.
    pub(crate) fn items(self, list_size: usize) -> Result<Self> {
        let len = self.len.checked_mul(list_size).filter(|&len| i64::try_from(len).is_ok());
        let len = len.ok_or_else(|| unsupported("the result would have 2^63 items or more"))?;
        // With no items, `list_size` is never used.
        Ok(Self { list_size: self.list_size.saturating_mul(list_size).max(1), len, ..self })
    }

    /// The same indices, except that a null selects row 0. The input must have that row.
    pub(crate) fn without_nulls(self) -> Self {
        Self { null_reads_row_zero: true, may_give_nulls: false, ..self }
    }
}

/// The first `len` row numbers in `rows`, as a `UInt32` array. The buffer may have room for more.
pub(crate) fn row_array(len: usize, rows: Buffer, validity: Option<Buffer>) -> Result<DeviceArray> {
    DeviceArray::try_new(DataType::UInt32, len, validity, [rows], [])
}
