//! Receiving a whole stream as one batch. That takes an operation, which `cuarrow-ipc` cannot run by itself.

use cuarrow_column::DeviceRecordBatch;
use cuarrow_ipc::Receiver;
use cuarrow_memory::{ExecContext, Resource, Result};

/// Gives a [`Receiver`] its `read_all`. It is in the [prelude](crate::prelude).
pub trait ReadAll {
    /// The rest of the stream as one batch on `out`. The sender's memory is held until all has come, and is then handed back.
    fn read_all(self, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch>;
}

impl ReadAll for Receiver {
    fn read_all(self, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        let schema = self.schema();
        match &self.collect::<Result<Vec<_>>>()?[..] {
            [] => DeviceRecordBatch::from_host_chunks(schema, &[], ctx, out),
            [only] => only.ensure_on(ctx, out),
            several => cuarrow_compute::concat(several, ctx, out)?.ensure_on(ctx, out),
        }
    }
}
