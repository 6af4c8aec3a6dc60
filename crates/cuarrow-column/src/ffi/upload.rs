//! Reading and uploading arrays that another library has in CPU memory.

use std::sync::{Arc, mpsc};
use std::thread;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field};
use cuarrow_memory::__private::IoContext;
use cuarrow_memory::{Buffer, Device, ExecContext, Resource, Result};

use super::array::ArrowDeviceArray;
use super::import::{cpu_bytes, import};
use crate::array::DeviceArray;
use crate::cores::{STACK, core_count, map_on_cores};
use crate::structure::invalid;
use crate::transfer::{self, ColumnUpload, Dictionaries, Failure, Landing, Uploaded};

/// A large table is validated in this many steps, and each goes up while the next is validated.
const STEPS: usize = 8;
/// A smaller step would not keep all the threads busy.
const SMALLEST_STEP: usize = 256 << 20;
/// Importing a chunk takes about as long as reading this many bytes.
const COST_OF_A_CHUNK: usize = 64 << 10;

/// Takes the arrays of a stream in turn. A dictionary that consecutive ones have is validated once, and goes up once.
#[derive(Debug, Default)]
pub struct Uploader {
    validated: Dictionaries,
    uploaded: Uploaded,
}

impl Uploader {
    /// Validates an array in CPU memory, and presents its rows to arrow-rs. No resource is used.
    ///
    /// # Safety
    ///
    /// As [`ArrowDeviceArray::into_array`].
    pub unsafe fn read(&mut self, array: ArrowDeviceArray, data_type: &DataType) -> Result<ArrayRef> {
        // SAFETY: the caller's promise. An import onto the host device is all of CPU memory.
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
        ColumnUpload::new(field, None, ctx, out)?.append(chunks)?.finish(&mut self.uploaded)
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

/// Validates all the chunks of a column in CPU memory, and uploads them as one array.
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
    // These are dropped last, so that the other library's memory is released on this thread.
    let (roots, host): (Vec<_>, _) =
        (chunks.into_iter().map(Arc::new).collect(), ExecContext::for_thread(&Device::host())?);
    // SAFETY: the caller's promise.
    let import = |root: &Arc<ArrowDeviceArray>| unsafe { import(root.clone(), field.data_type(), &host) };
    let chunks = map_on_cores(&roots, roots.len() * COST_OF_A_CHUNK, import)
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let rows = chunks.iter().try_fold(0, |rows, chunk| chunk.len().checked_add(rows));
    let rows = rows.ok_or_else(|| invalid("the chunks have 2^64 rows or more"))?;
    let bytes = chunks.iter().map(DeviceArray::size_of_buffers).fold(0, usize::saturating_add);
    let steps: Vec<_> =
        chunks.chunks(chunks.len().div_ceil((bytes / SMALLEST_STEP).clamp(1, STEPS)).max(1)).collect();

    // Each core validates a run of chunks, so it meets a dictionary that they share only once.
    let mut dictionaries = vec![Dictionaries::new(); core_count()];
    let mut validate_step = |chunks: &[DeviceArray]| {
        let runs = chunks.chunks(chunks.len().div_ceil(dictionaries.len())).zip(&mut dictionaries);
        // SAFETY: an import onto the host device is all of CPU memory.
        let runs = map_on_cores(runs, bytes, |(run, dictionaries)| unsafe { validate(run, dictionaries) });
        Ok(runs.into_iter().collect::<Result<Vec<_>>>()?.concat())
    };
    let (mut upload, mut valid) = (ColumnUpload::new(field, Some(rows), ctx, out)?, Vec::new());
    if let [only] = steps[..] {
        valid = validate_step(only)?;
        upload = upload.append(&valid)?;
    } else {
        upload = thread::scope(|scope| {
            let (sender, validated) = mpsc::channel::<Result<Vec<ArrayRef>>>();
            let validator = thread::Builder::new().name("cuarrow-check".into()).stack_size(STACK);
            let work = move || steps.into_iter().try_for_each(|step| sender.send(validate_step(step)));
            validator.spawn_scoped(scope, work).or_io("cannot start a thread")?;
            validated.into_iter().try_fold(upload, |upload, step| {
                let step = step?;
                valid.extend_from_slice(&step);
                upload.append(&step)?.send()
            })
        })?;
    }
    let array = upload.finish(&mut Uploaded::default());
    // Chunks of views have thousands of buffers each.
    map_on_cores(valid.into_iter().zip(chunks), roots.len() * COST_OF_A_CHUNK, drop);
    array
}

/// # Safety
///
/// The arrays were imported from CPU memory.
unsafe fn validate(arrays: &[DeviceArray], dictionaries: &mut Dictionaries) -> Result<Vec<ArrayRef>> {
    // SAFETY: the caller's promise.
    let present = |buffer: &Buffer| unsafe { cpu_bytes(buffer) };
    transfer::download(arrays, dictionaries, Landing::InPlace(&present)).map_err(Failure::into_error)
}
