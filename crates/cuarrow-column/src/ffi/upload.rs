//! Reading and uploading arrays that another library has in CPU memory.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field};
use cuarrow_base::{core_count, map_on_cores};
use cuarrow_memory::{Buffer, Device, ExecContext, Resource, Result};

use super::array::ArrowDeviceArray;
use super::import::{cpu_bytes, import};
use crate::array::DeviceArray;
use crate::error::{invalid_data, non_negative};
use crate::transfer::{self, Destination, DownloadedDictionaries, TransferError, UploadedDictionaries};

/// A large table is validated in this many steps, and each step is uploaded while the next is validated.
const MAX_STEPS: usize = 4;
/// A step of fewer bytes would not keep all the threads busy.
const MIN_STEP_BYTES: usize = 384 << 20;
/// Importing a chunk takes about as long as reading this many bytes.
const CHUNK_OVERHEAD_BYTES: usize = 64 << 10;

/// Reads and uploads a stream's arrays in turn. A dictionary that consecutive arrays share is validated once and
/// uploaded once, so the last array's dictionaries stay alive until the next call.
#[derive(Debug, Default)]
pub struct CpuArrayUploader {
    validated: DownloadedDictionaries,
    uploaded: UploadedDictionaries,
}

impl CpuArrayUploader {
    /// Validates an array in CPU memory, and returns its rows as an arrow-rs array, which may keep the producer's
    /// memory alive. No resource is used. Fails if the array is malformed, or is not in CPU memory.
    ///
    /// # Safety
    ///
    /// As [`ArrowDeviceArray::into_array`].
    pub unsafe fn read(&mut self, array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
        // SAFETY: the caller's promise. An import onto the host device succeeds only for CPU memory.
        unsafe {
            let array = import(array, data_type, &ExecContext::for_thread(&Device::host())?)?;
            Ok(validate(&[array], &mut self.validated)?.swap_remove(0))
        }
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

/// As [`CpuArrayUploader::read`], for an array on its own.
///
/// # Safety
///
/// As [`ArrowDeviceArray::into_array`].
pub unsafe fn import_to_host(array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
    // SAFETY: the caller's promise.
    unsafe { CpuArrayUploader::default().read(array, data_type) }
}

/// Validates all the chunks of a column in CPU memory, and uploads them as one array on `out`. The call takes ownership
/// of the chunks. Fails if a chunk is malformed, or is not in CPU memory.
///
/// # Safety
///
/// As [`ArrowDeviceArray::into_array`], for each chunk and the field's type.
pub unsafe fn upload_all(
    field: &Field,
    chunks: Vec<ArrowDeviceArray>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    // `roots` is dropped last, so that the other library's memory is released on this thread.
    let (roots, host): (Vec<_>, _) =
        (chunks.into_iter().map(Arc::new).collect(), ExecContext::for_thread(&Device::host())?);
    // SAFETY: the caller's promise.
    let import = |root: &Arc<ArrowDeviceArray>| unsafe { import(root.clone(), field.data_type(), &host) };
    let mut lens = roots.iter().map(|root| non_negative(root.array.length, "its length"));
    let rows = lens.try_fold(0, |rows, len| {
        len?.checked_add(rows).ok_or_else(|| invalid_data("the chunks have 2^64 rows or more"))
    })?;
    // The total size is estimated from the middle chunk.
    let middle = roots.get(roots.len() / 2).filter(|_| roots.len() > 1).map(import).transpose()?;
    let bytes = middle.map_or(0, |chunk| chunk.size_of_buffers()).saturating_mul(roots.len());
    let steps = roots.chunks(roots.len().div_ceil((bytes / MIN_STEP_BYTES).clamp(1, MAX_STEPS)).max(1));

    // Each core takes consecutive chunks, so it validates a dictionary that they share only once.
    let (mut dictionaries, mut valid) = (vec![DownloadedDictionaries::new(); core_count()], Vec::new());
    let validate_run = |(run, dictionaries): (&[_], &mut _)| {
        // SAFETY: an import onto the host device succeeds only for CPU memory.
        unsafe { validate(&run.iter().map(import).collect::<Result<Vec<_>>>()?, dictionaries) }
    };
    let steps = steps.map(|step| {
        let runs = step.chunks(step.len().div_ceil(dictionaries.len())).zip(&mut dictionaries);
        let runs = map_on_cores(runs, bytes.max(step.len() * CHUNK_OVERHEAD_BYTES), validate_run);
        let chunks = runs.into_iter().collect::<Result<Vec<_>>>()?.concat();
        valid.extend_from_slice(&chunks);
        Ok(chunks)
    });
    let array = transfer::upload_in_steps(field, rows, steps, ctx, out);
    // Chunks of views have thousands of buffers each, so even dropping them is worth doing on all cores.
    map_on_cores(valid, roots.len() * CHUNK_OVERHEAD_BYTES, drop);
    array
}

/// Validates imported arrays in place, and returns them as arrow-rs arrays.
///
/// # Safety
///
/// The arrays were imported from CPU memory.
unsafe fn validate(
    arrays: &[DeviceArray],
    dictionaries: &mut DownloadedDictionaries,
) -> Result<Vec<ArrayRef>> {
    // SAFETY: the caller's promise.
    let wrap = |buffer: &Buffer| unsafe { cpu_bytes(buffer) };
    transfer::download(arrays, dictionaries, Destination::InPlace(&wrap)).map_err(TransferError::into_error)
}
