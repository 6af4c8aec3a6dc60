//! Dense columns, which are one buffer with no nulls: what C and Python fill by address, and what tensors become.

use arrow_schema::DataType;
use cuarrow_memory::foreign::Loan;
use cuarrow_memory::{Buffer, BufferMut, Error, ErrorKind, ExecContext, Resource, Result};

use crate::array::DeviceArray;
use crate::layout::{Layout, check_type};

/// A dense column that is being filled. It starts as zeros.
#[derive(Debug)]
pub struct WritableArray {
    data_type: DataType,
    len: usize,
    values: Loan,
}

impl WritableArray {
    /// `data_type` has a fixed width, or is fixed-size lists of such a type.
    pub fn new(data_type: DataType, len: usize, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let values = Loan::new(BufferMut::zeroed(Self::size_of(&data_type, len)?, ctx, out)?, ctx.stream())?;
        Ok(Self { data_type, len, values })
    }

    /// The bytes that a dense column of `len` rows needs, or `usize::MAX` if that overflows. Fails for a type that
    /// [`new`](Self::new) refuses.
    pub fn size_of(data_type: &DataType, len: usize) -> Result<usize> {
        check_type(data_type).and_then(|()| size(data_type, len))
    }

    /// The memory.
    pub fn values(&self) -> &Loan {
        &self.values
    }

    /// The column, as the work queued so far leaves it.
    ///
    /// # Safety
    ///
    /// Nothing changes the values afterwards.
    #[allow(unsafe_code)]
    pub unsafe fn freeze(&self) -> Result<DeviceArray> {
        // SAFETY: the caller's promise, and they began as zeros.
        dense_array(&self.data_type, self.len, unsafe { self.values.freeze() }?)
    }
}

/// The bytes of `len` rows, or the most there is if that overflows.
fn size(data_type: &DataType, len: usize) -> Result<usize> {
    match (data_type, Layout::of(data_type)?) {
        (DataType::FixedSizeList(item, _), Layout::StructOrFixedList(each)) => {
            size(item.data_type(), len.saturating_mul(each))
        }
        (_, Layout::Fixed(element)) => Ok(len.saturating_mul(element.width)),
        (_, Layout::Bits) => Ok(len.div_ceil(8)),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "a writable column has values of a fixed width, or fixed-size lists of them, not {data_type}"
            ),
        )),
    }
}

/// `len` rows whose innermost values are `values`.
pub fn dense_array(data_type: &DataType, len: usize, values: Buffer) -> Result<DeviceArray> {
    match (data_type, Layout::of(data_type)?) {
        (DataType::FixedSizeList(item, _), Layout::StructOrFixedList(each)) => {
            let items = dense_array(item.data_type(), len.saturating_mul(each), values)?;
            DeviceArray::try_new(data_type.clone(), len, None, [], [items])
        }
        _ => DeviceArray::try_new(data_type.clone(), len, None, [values], []),
    }
}
