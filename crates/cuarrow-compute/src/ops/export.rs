//! Validating columns on their way to another library, which will trust their contents.

use arrow_schema::SchemaRef;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::ffi::ArrowDeviceArrayStream;
use cuarrow_memory::{ErrorKind, ExecContext, Result, Stream};

use super::validate_for_kernels;
use crate::columns::Columns;
use crate::cpu;

/// Checks the contents of columns that are about to be exported, as [`validate`](crate::validate) does.
///
/// It uses a kernel if it can. If no kernel can run, as when NVRTC is missing, it downloads the columns and checks
/// them on the CPU, so that an export needs only the driver. It waits for the answer, and does not check an array
/// twice. It fails if the input is not on the context's device, or if its contents are invalid.
pub fn validate_for_export(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    match validate_for_kernels(input, ctx) {
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
        _ => cpu::validate(input, ctx),
    }
}

/// Exports batches as an Arrow device stream, and checks each with [`validate_for_export`] when the consumer asks for
/// it.
///
/// The arguments are those of [`ArrowDeviceArrayStream::from_batches`], which on its own would download each
/// unchecked batch to validate it. The stream owns `batches` and a clone of `ctx` until it is released. An invalid
/// batch, or an error from `batches`, reaches the consumer as an error of the stream.
pub fn export_stream(
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<DeviceRecordBatch>> + Send + 'static,
    consumer: Option<&Stream>,
    ctx: &ExecContext,
) -> ArrowDeviceArrayStream {
    let validation_ctx = ctx.clone();
    let validated = batches.map(move |batch| {
        batch.and_then(|batch| validate_for_export(&batch, &validation_ctx).map(|()| batch))
    });
    ArrowDeviceArrayStream::from_batches(schema, validated, consumer, ctx)
}
