//! Receiving copies: on the reader's own device, or on the host.

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::ArrowError;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::{Crossing, Downloader, Keep, Relocation};
use cuarrow_memory::check_same_device;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::Receiver;

/// How a [`Receiver`]'s batches get to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// They lie in the sender's memory, and are leased until they are dropped.
    Mapped,
    /// They are copies in this process's memory.
    Copied,
}

/// Makes a reader's copies.
pub(super) enum Copier {
    OnOneDevice(Relocation),
    Across(Crossing),
    /// The stream has ended, so the last batch's dictionaries need not be held.
    Finished,
}

impl Copier {
    pub(super) fn copy(&mut self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        match self {
            Self::OnOneDevice(relocation) => relocation.batch(batch).inspect(|_| relocation.forget_rows()),
            Self::Across(crossing) => crossing.batch(batch),
            Self::Finished => Ok(batch.clone()),
        }
    }
}

impl Receiver {
    /// Has each batch copied to `out` as it is received.
    pub(crate) fn copying_to(mut self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        check_same_device("context", ctx.device(), "resource", out.device())?;
        self.copier = Some(Box::new(match self.device == *out.device() {
            true => Copier::OnOneDevice(Relocation::new(Keep::OnOut, ctx, out)),
            false => Copier::Across(Crossing::new(ctx, out)),
        }));
        self.device = out.device().clone();
        Ok(self)
    }

    /// The rest of the stream as arrow-rs batches. Each is downloaded and validated when it is asked for, and its memory is
    /// then handed back. An error is an [`ArrowError::ExternalError`] that holds cuarrow's.
    pub fn to_host(self, ctx: &ExecContext) -> impl RecordBatchReader + Send + use<> {
        let (schema, ctx, mut downloader) = (self.schema(), ctx.clone(), Downloader::default());
        let download = move |batch: Result<DeviceRecordBatch>| -> Result<RecordBatch, ArrowError> {
            batch
                .and_then(|batch| downloader.download(&batch, &ctx))
                .map_err(|error| ArrowError::ExternalError(error.into()))
        };
        RecordBatchIterator::new(self.map(download), schema)
    }
}
