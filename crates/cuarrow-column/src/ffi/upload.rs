//! Reading and uploading arrays that another library has in CPU memory.

use arrow_array::ArrayRef;
use arrow_schema::DataType;
use cuarrow_memory::{Buffer, Device, ExecContext, Resource, Result};

use super::array::ArrowDeviceArray;
use super::import::{cpu_bytes, import};
use crate::array::DeviceArray;
use crate::transfer::{self, Dictionaries, Landing, Uploaded};

/// Takes the arrays of a stream in turn. A dictionary that consecutive ones have is validated once, and goes up once.
#[derive(Debug, Default)]
pub struct Uploader {
    validated: Dictionaries,
    uploaded: Uploaded,
}

impl Uploader {
    /// Validates an array in CPU memory, and presents what its rows need to arrow-rs. No resource is used.
    ///
    /// # Safety
    ///
    /// As [`ArrowDeviceArray::into_array`].
    pub unsafe fn read(&mut self, array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
        // SAFETY: the caller's promise.
        let array = unsafe { import(array, data_type, &ExecContext::for_thread(&Device::host())?) }?;
        // SAFETY: an import onto the host device is all of CPU memory.
        let present = |buffer: &Buffer| unsafe { cpu_bytes(buffer) };
        transfer::download_one(&array, &mut self.validated, Landing::InPlace(&present))
    }

    /// As [`DeviceArray::from_host`]. Each call must have the same `out`.
    pub fn upload(&mut self, array: &ArrayRef, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
        transfer::upload_one(array.as_ref(), &mut self.uploaded, ctx, out)
    }
}

/// As [`Uploader::read`], for an array on its own.
///
/// # Safety
///
/// As [`ArrowDeviceArray::into_array`].
pub unsafe fn import_to_host(array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
    // SAFETY: the caller's promise.
    unsafe { Uploader::default().read(array, data_type) }
}
