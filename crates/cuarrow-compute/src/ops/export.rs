//! Validating columns on their way to another library, which will trust their contents.

use arrow_schema::SchemaRef;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::ffi::ArrowDeviceArrayStream;
use cuarrow_memory::{ErrorKind, ExecContext, Result, Stream};

use super::columns::Columns;
use super::validate_for_kernels;
use crate::cpu;

/// Validates what is about to be exported: with a kernel, or through a download if no kernel can run, so that exports need
/// only the driver.
pub fn validate_for_export(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    match validate_for_kernels(input, ctx) {
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => cpu::validate(input, ctx),
    }
}

/// As [`ArrowDeviceArrayStream::from_batches`], which on its own validates through a download.
pub fn export_stream(
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<DeviceRecordBatch>> + Send + 'static,
    consumer: Option<&Stream>,
    ctx: &ExecContext,
) -> ArrowDeviceArrayStream {
    let validation_ctx = ctx.clone();
    let validated =
        batches.map(move |batch| batch.and_then(|batch| validate_for_export(&batch, &validation_ctx).map(|()| batch)));
    ArrowDeviceArrayStream::from_batches(schema, validated, consumer, ctx)
}
