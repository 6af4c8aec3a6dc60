//! The C structs `ArrowArray` and `ArrowDeviceArray`, and how a batch is passed as a struct array.

use std::ffi::c_void;
use std::{mem, ptr};

use arrow_data::ffi::FFI_ArrowArray;
use arrow_schema::{DataType, SchemaRef};
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, MemoryKind, Result};

use super::export::is_own_export;
use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::error::invalid_data;
use crate::transfer::null_count_on_host;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// C's `ArrowArray`. arrow-rs's `FFI_ArrowArray` has the same layout, but cannot be made over device memory.
#[repr(C)]
#[derive(Debug)]
pub(super) struct RawArray {
    pub(super) length: i64,
    pub(super) null_count: i64,
    pub(super) offset: i64,
    pub(super) n_buffers: i64,
    pub(super) n_children: i64,
    pub(super) buffers: *mut *const c_void,
    pub(super) children: *mut *mut RawArray,
    pub(super) dictionary: *mut RawArray,
    pub(super) release: Option<unsafe extern "C" fn(*mut RawArray)>,
    pub(super) private_data: *mut c_void,
}

impl Drop for RawArray {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: an array that still has its release callback is live, and this struct owns it.
            unsafe { release(self) }
        }
    }
}

/// C's `struct ArrowDeviceArray`, with the same layout. Dropping it releases it. A batch is a struct array.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArray {
    pub(super) array: RawArray,
    pub(super) device_id: i64,
    pub(super) device_type: i32,
    pub(super) sync_event: *const c_void,
    pub(super) reserved: [i64; 3],
}

// SAFETY: the interface lets an array be moved to, and released on, any thread.
unsafe impl Send for ArrowDeviceArray {}
// SAFETY: nothing is changed through a shared reference.
unsafe impl Sync for ArrowDeviceArray {}

impl ArrowDeviceArray {
    /// A released array, for a producer to fill in.
    pub fn empty() -> Self {
        FFI_ArrowArray::empty().into()
    }

    /// Moves an array out of `raw`, which is left released.
    ///
    /// # Safety
    ///
    /// `raw` points to an `ArrowDeviceArray` that follows the specification, or is released.
    pub unsafe fn from_raw(raw: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { raw.replace(Self::empty()) }
    }

    /// The device that the array is on. CPU memory is on the host device.
    pub fn device(&self) -> Result<Device> {
        match (self.kind()?, usize::try_from(self.device_id)) {
            (MemoryKind::Host, _) => Ok(Device::host()),
            (MemoryKind::Device, Err(_)) => Err(invalid_data(format!("its device id is {}", self.device_id))),
            (_, ordinal) => Device::cuda(ordinal.unwrap_or(0)),
        }
    }

    /// Whether this library exported the array, which has not been released. Another copy of cuarrow in the same process
    /// counts as another library.
    pub fn is_own_export(&self) -> bool {
        is_own_export(&self.array)
    }

    pub(super) fn kind(&self) -> Result<MemoryKind> {
        match self.device_type {
            CPU => Ok(MemoryKind::Host),
            CUDA => Ok(MemoryKind::Device),
            CUDA_HOST => Ok(MemoryKind::Pinned),
            CUDA_MANAGED => Ok(MemoryKind::Managed),
            other => Err(Error::new(
                ErrorKind::Unsupported,
                format!("its device type, {other}, is neither CPU nor CUDA"),
            )),
        }
    }
}

/// An array in CPU memory.
impl From<FFI_ArrowArray> for ArrowDeviceArray {
    fn from(array: FFI_ArrowArray) -> Self {
        // SAFETY: both are C's `ArrowArray`, and own it in the same way.
        let array = unsafe { mem::transmute::<FFI_ArrowArray, RawArray>(array) };
        Self { array, device_id: -1, device_type: CPU, sync_event: ptr::null(), reserved: [0; 3] }
    }
}

/// The interface's type and id for a device.
pub(super) fn device_code(device: &Device) -> (i32, i64) {
    device.cuda_ordinal().map_or((CPU, -1), |ordinal| (CUDA, ordinal as i64))
}

/// A batch as a struct array with no nulls, which is how the interface passes it. The result shares the batch's
/// buffers.
pub fn as_struct(batch: &DeviceRecordBatch) -> Result<DeviceArray> {
    let data_type = DataType::Struct(batch.schema().fields().clone());
    DeviceArray::try_new(data_type, batch.num_rows(), None, [], batch.columns().to_vec())
}

/// The batch whose columns are a struct array's children. It shares their buffers. Fails if the array has null rows, or
/// does not match `schema`. If the null count is unknown, the call downloads the validity bits.
pub fn as_batch(array: &DeviceArray, schema: SchemaRef, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    if null_count_on_host(array, ctx)? > 0 {
        return Err(invalid_data("a struct array with null rows is not a batch"));
    }
    let columns = array.children().iter().map(|column| column.slice(array.offset(), array.len()));
    DeviceRecordBatch::from_parts(schema, columns.collect::<Result<_>>()?, array.len())
}
