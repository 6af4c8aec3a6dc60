//! Reading and uploading arrays that another library has in CPU memory.

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field};
use cuarrow_memory::{Buffer, Device, ExecContext, Resource, Result};

use super::array::ArrowDeviceArray;
use super::import::{cpu_bytes, import};
use crate::array::DeviceArray;
use crate::transfer::{self, Dictionaries, Failure, Landing, Uploaded};

/// Takes the arrays of a stream in turn. A dictionary that consecutive ones have is validated once, and goes up once.
#[derive(Debug, Default)]
pub struct Uploader {
    validated: Dictionaries,
    uploaded: Uploaded,
}

impl Uploader {
    /// Validates arrays in CPU memory, and presents their rows to arrow-rs. No resource is used.
    ///
    /// # Safety
    ///
    /// As [`ArrowDeviceArray::into_array`].
    pub unsafe fn read(
        &mut self,
        arrays: Vec<ArrowDeviceArray>,
        data_type: &DataType,
    ) -> Result<Vec<ArrayRef>> {
        let ctx = ExecContext::for_thread(&Device::host())?;
        // SAFETY: the caller's promise.
        let arrays = arrays.into_iter().map(|array| unsafe { import(array, data_type, &ctx) });
        let arrays = arrays.collect::<Result<Vec<_>>>()?;
        // SAFETY: an import onto the host device is all of CPU memory.
        let present = |buffer: &Buffer| unsafe { cpu_bytes(buffer) };
        transfer::download(&arrays, &mut self.validated, Landing::InPlace(&present))
            .map_err(Failure::into_error)
    }

    /// As [`DeviceArray::from_host_chunks`]. Each call must have the same `out`.
    pub fn upload(
        &mut self,
        field: &Field,
        chunks: &[ArrayRef],
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceArray> {
        transfer::upload_chunks(field, chunks, &mut self.uploaded, ctx, out)
    }
}

/// As [`Uploader::read`], for an array on its own.
///
/// # Safety
///
/// As [`ArrowDeviceArray::into_array`].
pub unsafe fn import_to_host(array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Uploader::default().read(vec![array], data_type) }?.swap_remove(0))
}
