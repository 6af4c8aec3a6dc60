//! Arrays whose buffers are yet to be written. Planning many arrays first lets one launch write all of their buffers.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::mark_checked;
use cuarrow_memory::{Buffer, Result};
use smallvec::SmallVec;

/// A buffer that exists already, or the id of one that is yet to be written.
pub(crate) enum DraftBuffer<T> {
    Ready(Buffer),
    Pending(T),
}

/// An array that exists already, or the description of one whose buffers have ids of the type `T`.
pub(crate) enum Draft<T> {
    Ready(DeviceArray),
    Pending {
        data_type: DataType,
        len: usize,
        validity: Option<T>,
        buffers: SmallVec<[DraftBuffer<T>; 2]>,
        children: Vec<Draft<T>>,
    },
}

impl<T> Draft<T> {
    /// Makes the array, and marks it as validated. `resolve` gives the buffer for each id.
    ///
    /// # Safety
    ///
    /// With the buffers that `resolve` gives, the array's contents are valid.
    pub(crate) unsafe fn finish(self, resolve: &impl Fn(T) -> Buffer) -> Result<DeviceArray> {
        match self {
            Self::Ready(array) => Ok(array),
            Self::Pending { data_type, len, validity, buffers, children } => {
                let buffers = buffers.into_iter().map(|part| match part {
                    DraftBuffer::Ready(buffer) => buffer,
                    DraftBuffer::Pending(id) => resolve(id),
                });
                // SAFETY: the caller's promise covers the children.
                let children = children.into_iter().map(|child| unsafe { child.finish(resolve) });
                let children = children.collect::<Result<Vec<_>>>()?;
                let array = DeviceArray::try_new(data_type, len, validity.map(resolve), buffers, children)?;
                // SAFETY: the caller's promise.
                unsafe { mark_checked(&array) };
                Ok(array)
            }
        }
    }
}
