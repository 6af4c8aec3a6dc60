//! Receivers that copy each batch, to their own device or to the host.

use arrow_array::{RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_schema::ArrowError;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::{CrossDeviceCopier, Downloader, Keep, Relocation};
use cuarrow_memory::{ExecContext, Resource, Result, check_same_device};

use super::Receiver;

/// How a [`Receiver`]'s batches reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// The batches are in the sender's memory, and are leased until they are dropped.
    Mapped,
    /// The batches are copies in this process's memory.
    Copied,
}

/// Makes a reader's copies.
pub(super) enum Copier {
    OnOneDevice(Relocation),
    Across(CrossDeviceCopier),
    /// The stream has ended. This replaces the copier, which would otherwise keep the last batch's dictionaries leased.
    Finished,
}

impl Copier {
    pub(super) fn copy(&mut self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        match self {
            Self::OnOneDevice(relocation) => {
                relocation.batch(batch).inspect(|_| relocation.release_last_batch())
            }
            Self::Across(crossing) => crossing.batch(batch),
            Self::Finished => Ok(batch.clone()),
        }
    }
}

impl Receiver {
    /// Makes the receiver copy each batch to `out` as it is received.
    pub(crate) fn copying_to(mut self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        check_same_device("context", ctx.device(), "resource", out.device())?;
        self.copier = Some(Box::new(match self.device == *out.device() {
            true => Copier::OnOneDevice(Relocation::new(Keep::OnOut, ctx, out)),
            false => Copier::Across(CrossDeviceCopier::new(ctx, out)),
        }));
        self.device = out.device().clone();
        Ok(self)
    }

    /// Converts the rest of the stream to arrow-rs batches. Each batch is downloaded and validated when it is
    /// requested, and its lease then ends. An error is an [`ArrowError::ExternalError`] that wraps cuarrow's error.
    pub fn to_host(self, ctx: &ExecContext) -> impl RecordBatchReader + Send + use<> {
        let schema = self.schema();
        let ctx = ctx.clone();
        let mut downloader = Downloader::default();
        let download = move |batch: Result<DeviceRecordBatch>| -> Result<RecordBatch, ArrowError> {
            batch
                .and_then(|batch| downloader.download(&batch, &ctx))
                .map_err(|error| ArrowError::ExternalError(error.into()))
        };
        RecordBatchIterator::new(self.map(download), schema)
    }
}
