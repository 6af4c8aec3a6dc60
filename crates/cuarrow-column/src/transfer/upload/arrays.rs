//! Uploading arrays, and the chunks of one column.

use std::slice;

use arrow_array::{Array, ArrayRef};
use arrow_schema::Field;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::dictionaries::UploadedDictionaries;
use super::finish::finish;
use super::level::LevelPlan;
use super::steps::{append, new_level, plan_and_send};
use super::target::PartialUploads;
use crate::array::DeviceArray;
use crate::layout::check_type;
use crate::transfer::failure::TransferError;

impl DeviceArray {
    /// Uploads an array. If it is a slice, only the bytes that its rows need are copied. A dictionary's values are
    /// copied in full.
    ///
    /// The call waits for the work that is already on the stream. The copy may still be running when the call returns,
    /// but it no longer reads `array`.
    pub fn from_host(array: &dyn Array, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Ok(upload(&[array], &mut Default::default(), ctx, out)
            .map_err(TransferError::into_error)?
            .swap_remove(0))
    }

    /// Uploads the chunks of a column as one array. Each chunk is copied straight to its place in the result, and the
    /// chunks' dictionaries are merged.
    ///
    /// `field` gives the chunks' type, and says whether a dictionary is ordered.
    pub fn from_host_chunks(
        field: &Field,
        chunks: &[ArrayRef],
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        upload_chunks(field, chunks, &mut Default::default(), ctx, out)
    }
}

/// Uploads arrays, without joining them. Dictionaries that are in `dictionaries` are not uploaded again. Afterwards,
/// `dictionaries` holds those of these arrays.
pub(crate) fn upload(
    arrays: &[&dyn Array],
    dictionaries: &mut UploadedDictionaries,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, TransferError> {
    let mut levels = Vec::with_capacity(arrays.len());
    for (index, array) in arrays.iter().enumerate() {
        let (data, data_type) = (array.to_data(), array.data_type());
        let mut plan = || {
            check_type(data_type)?;
            levels.push(LevelPlan::new(data_type, false)?);
            levels[index].append(&[(&data, (0..data.len()).into())])
        };
        plan().map_err(TransferError::in_array(index))?;
    }
    finish(levels, PartialUploads::default(), false, dictionaries, ctx, out)
}

/// Uploads the chunks of a column as one array. See [`upload`] for `dictionaries`.
pub(crate) fn upload_chunks(
    field: &Field,
    chunks: &[ArrayRef],
    dictionaries: &mut UploadedDictionaries,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut level = new_level(field, None)?;
    append(&mut level, chunks)?;
    finish_column(field, level, PartialUploads::default(), dictionaries, ctx, out)
}

/// As [`upload_chunks`], for chunks that take time to produce, and that have `rows` rows in all. Buffers whose size is
/// known are uploaded while the next step is being produced.
pub(crate) fn upload_in_steps(
    field: &Field,
    rows: usize,
    steps: impl Iterator<Item = Result<Vec<ArrayRef>>> + Send,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let (mut level, mut partial) = (new_level(field, Some(rows))?, PartialUploads::default());
    let plan = |levels: &mut [LevelPlan], chunks: Vec<ArrayRef>| append(&mut levels[0], &chunks);
    let send = |partial: &mut PartialUploads| partial.send(ctx, out);
    plan_and_send(
        slice::from_mut(&mut level),
        &mut partial,
        |target| target.final_size.is_some(),
        steps,
        plan,
        send,
    )?;
    finish_column(field, level, partial, &mut UploadedDictionaries::default(), ctx, out)
}

fn finish_column(
    field: &Field,
    level: LevelPlan,
    partial: PartialUploads,
    dictionaries: &mut UploadedDictionaries,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut array = finish(vec![level], partial, false, dictionaries, ctx, out)
        .map_err(TransferError::into_error)?
        .swap_remove(0);
    array.set_ordered_from(field);
    Ok(array)
}
