//! The C structs of an array.

use std::ffi::c_void;
use std::{mem, ptr};

use arrow_data::ffi::FFI_ArrowArray;
use arrow_schema::{DataType, SchemaRef};
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, MemoryKind, Result, Stream};

use super::{export, import};
use crate::array::DeviceArray;
use crate::batch::{DeviceRecordBatch, in_column};
use crate::structure::invalid;
use crate::transfer::{null_count_on_host, validate_on_host};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// C's `ArrowArray`. arrow-rs's has the same layout, but cannot be made over device memory.
#[repr(C)]
#[derive(Debug)]
pub(super) struct Node {
    pub(super) length: i64,
    pub(super) null_count: i64,
    pub(super) offset: i64,
    pub(super) n_buffers: i64,
    pub(super) n_children: i64,
    pub(super) buffers: *mut *const c_void,
    pub(super) children: *mut *mut Node,
    pub(super) dictionary: *mut Node,
    pub(super) release: Option<unsafe extern "C" fn(*mut Node)>,
    pub(super) private_data: *mut c_void,
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: a node that still has its callback is live, and this is its owner.
            unsafe { release(self) }
        }
    }
}

/// C's `struct ArrowDeviceArray`, with the same layout. Dropping it releases it. A batch is a struct array.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArray {
    pub(super) array: Node,
    pub(super) device_id: i64,
    pub(super) device_type: i32,
    pub(super) sync_event: *const c_void,
    reserved: [i64; 3],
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

    /// Exports an array for a consumer that will use it on the stream `consumer`.
    ///
    /// That stream waits for the array's writes, and so does `sync_event`. With no stream, and on the host device, this call
    /// waits for the writes instead, so the array can be read at once. The memory is not reused until the array has been
    /// released and the stream, by default CUDA's legacy one, has finished what it had by then. Children may be moved out,
    /// and outlive their parent.
    ///
    /// Offsets, keys and text that came from outside are validated first, through a download. `compute::validate` does that
    /// faster, and leaves nothing for this call to check.
    ///
    /// Null counts are exact: those that are unknown are counted from a download, which waits for `ctx`. A view array's
    /// sizes are in its staging memory, which both the card and the CPU can read.
    pub fn from_array(array: &DeviceArray, consumer: Option<&Stream>, ctx: &ExecContext) -> Result<Self> {
        let (array, sync_event) = export::export(array, consumer, ctx)?;
        let (device_type, device_id) = device_code(ctx.device());
        Ok(Self { array, device_id, device_type, sync_event, reserved: [0; 3] })
    }

    /// As [`from_array`](Self::from_array), for a batch.
    pub fn from_batch(
        batch: &DeviceRecordBatch,
        consumer: Option<&Stream>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        for (column, field) in batch.columns().iter().zip(batch.schema().fields()) {
            validate_on_host(column, ctx).map_err(|error| in_column(field, error))?;
        }
        Self::from_array(&as_struct(batch)?, consumer, ctx)
    }

    /// The device that the array is on. CPU memory is on the host device.
    pub fn device(&self) -> Result<Device> {
        match (self.kind()?, usize::try_from(self.device_id)) {
            (MemoryKind::Host, _) => Ok(Device::host()),
            (MemoryKind::Device, Err(_)) => Err(invalid(format!("its device id is {}", self.device_id))),
            (_, ordinal) => Device::cuda(ordinal.unwrap_or(0)),
        }
    }

    /// Imports the array, which must be on the context's device. It is released, perhaps on a background thread, when the
    /// last of its buffers has gone and the streams that used them have finished; or at once on an error.
    ///
    /// Whoever reads it waits for its `sync_event`. The interface does not give the sizes of strings and views, so those
    /// are downloaded, which waits for `ctx`. What this library exported comes back as it was, on its resource. A buffer that
    /// is not aligned for its elements is copied, on a GPU to `ctx.temp()`.
    ///
    /// # Safety
    ///
    /// The array has this type, and nothing changes its buffers until it is released.
    pub unsafe fn into_array(self, data_type: &DataType, ctx: &ExecContext) -> Result<DeviceArray> {
        // SAFETY: the caller's promise.
        unsafe { import::import(self, data_type, ctx) }
    }

    /// As [`into_array`](Self::into_array), for a batch.
    ///
    /// # Safety
    ///
    /// The array is a struct of the schema's fields, and nothing changes its buffers until it is released.
    pub unsafe fn into_batch(self, schema: SchemaRef, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
        // SAFETY: the caller's promise.
        as_batch(&unsafe { self.into_array(&DataType::Struct(schema.fields().clone()), ctx) }?, schema, ctx)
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
        let array = unsafe { mem::transmute::<FFI_ArrowArray, Node>(array) };
        Self { array, device_id: -1, device_type: CPU, sync_event: ptr::null(), reserved: [0; 3] }
    }
}

/// The interface's type and id for a device.
pub(super) fn device_code(device: &Device) -> (i32, i64) {
    device.cuda_ordinal().map_or((CPU, -1), |ordinal| (CUDA, ordinal as i64))
}

/// A batch as the interface has it.
pub fn as_struct(batch: &DeviceRecordBatch) -> Result<DeviceArray> {
    let data_type = DataType::Struct(batch.schema().fields().clone());
    DeviceArray::try_new(data_type, batch.num_rows(), None, [], batch.columns().to_vec())
}

/// The batch that a struct array stands for.
pub fn as_batch(array: &DeviceArray, schema: SchemaRef, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
    if null_count_on_host(array, ctx)? > 0 {
        return Err(invalid("a struct array with null rows is not a batch"));
    }
    let columns = array.children().iter().map(|column| column.slice(array.offset(), array.len()));
    DeviceRecordBatch::from_parts(schema, columns.collect::<Result<_>>()?, array.len())
}

/// Moves the array into the wrapper that `wrap` makes, and returns a view of it. Releasing the view drops the wrapper,
/// so the wrapper controls how the producer's release callback runs: with a lock held, for example.
///
/// # Safety
///
/// The wrapper keeps the array until it is dropped.
pub unsafe fn with_owner<T: Send + Sync + 'static>(
    array: ArrowDeviceArray,
    wrap: impl FnOnce(ArrowDeviceArray) -> T,
) -> ArrowDeviceArray {
    unsafe extern "C" fn release<T>(node: *mut Node) {
        // SAFETY: this is called once, with the node that is made below, whose private data is a box of `T`.
        let owner = unsafe {
            (*node).release = None;
            Box::from_raw((*node).private_data.cast::<T>())
        };
        drop(owner);
    }
    // This library's own exports are recognised by their callback.
    if array.array.release.is_none() || export::is_ours(&array.array) {
        return array;
    }
    let node = Node { release: None, ..array.array };
    let mut view = ArrowDeviceArray { array: node, ..array };
    view.array.private_data = Box::into_raw(Box::new(wrap(array))).cast();
    view.array.release = Some(release::<T>);
    view
}
