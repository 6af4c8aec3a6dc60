//! The arrays that `OutputSink`, in store.cuh, writes.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::faults::{FaultReporter, Faults};
use crate::kernel::BoundedVec;
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::plan::{Grouping, Program};
use crate::{Out, kernel_params};

kernel_params! {
    struct Target<'a> {
        values: Out<'a, u8>,
        /// It is null if no row can be null.
        validity: Out<'a, u32>,
    }

    pub(super) struct Targets<'a> {
        columns: BoundedVec<Target<'a>, MAX_TARGETS>,
        /// There is a slot for each output, or none if no output can fail.
        faults: FaultReporter<'a>,
    }
}

/// A grouping has an output for each measure, and one for its key.
const MAX_TARGETS: usize = Grouping::MAX_MEASURES + 1;
const _: () = assert!(MAX_TARGETS >= Program::MAX_OUTPUTS);

/// An array that a kernel is to write. It has booleans, or values of a fixed width.
pub(super) struct OutputArray {
    data_type: DataType,
    len: usize,
    values: BufferMut,
    validity: Option<BufferMut>,
}

impl OutputArray {
    /// # Safety
    ///
    /// A kernel writes every value, and every word of a bitmap, before the array is finished.
    pub(super) unsafe fn new(
        data_type: &DataType,
        len: usize,
        may_be_null: bool,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let width = data_type.primitive_width();
            let values = width
                .map_or_else(|| uninit_bitmap(len, ctx, out), |width| uninit_values(len, width, ctx, out))?;
            let validity = may_be_null.then(|| uninit_bitmap(len, ctx, out)).transpose()?;
            Ok(Self { data_type: data_type.clone(), len, values, validity })
        }
    }

    pub(super) fn finish(self) -> Result<DeviceArray> {
        let validity = self.validity.map(BufferMut::freeze);
        DeviceArray::try_new(self.data_type, self.len, validity, [self.values.freeze()], [])
    }
}

impl<'a> Targets<'a> {
    pub(super) fn of(arrays: &'a mut [OutputArray], faults: &'a mut Faults) -> Self {
        let target = |array: &'a mut OutputArray| Target {
            values: (&mut array.values).into(),
            validity: array.validity.as_mut().into(),
        };
        Self { columns: arrays.iter_mut().map(target).collect(), faults: faults.reporter(0) }
    }
}
