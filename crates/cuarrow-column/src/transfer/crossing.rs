//! Copying batches from one device to another.

use arrow_array::Array;
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use super::destination::Destination;
use super::download::{DownloadedDictionaries, download};
use super::upload::{UploadedDictionaries, upload};
use crate::batch::DeviceRecordBatch;

/// Copies batches to another device, through the host. A dictionary that consecutive batches share is copied once, so
/// the last batch's dictionaries stay alive until the next call.
#[derive(Debug)]
pub struct CrossDeviceCopier {
    ctx: ExecContext,
    out: Resource,
    downloaded: DownloadedDictionaries,
    uploaded: UploadedDictionaries,
}

impl CrossDeviceCopier {
    /// Starts with nothing copied. The copies will be made on `out`, on the stream of `ctx`.
    pub fn new(ctx: &ExecContext, out: &Resource) -> Self {
        Self {
            ctx: ctx.clone(),
            out: out.clone(),
            downloaded: Vec::new(),
            uploaded: UploadedDictionaries::default(),
        }
    }

    /// Copies a batch: downloads it on this thread's stream for the batch's device, validates it, and uploads it. Fails
    /// if its contents are invalid, or if memory runs out.
    pub fn batch(&mut self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        let source = ExecContext::for_thread(&batch.device().cloned().unwrap_or_else(Device::host))?;
        let fields = batch.schema_ref().fields();
        let on_host = download(batch.columns(), &mut self.downloaded, Destination::Pageable(&source))
            .map_err(|failure| failure.naming_column(fields))?;
        let on_host: Vec<&dyn Array> = on_host.iter().map(AsRef::as_ref).collect();
        let columns = upload(&on_host, &mut self.uploaded, &self.ctx, &self.out)
            .map_err(|failure| failure.naming_column(fields))?;
        DeviceRecordBatch::from_parts(batch.schema(), columns, batch.num_rows())
    }
}
