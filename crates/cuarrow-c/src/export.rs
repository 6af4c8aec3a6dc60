//! Handing arrays and streams to C, as the header promises them: validated, and ready to read.

use cuarrow::Result;
use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::compute::export::{export_stream, validate_for_export};
use cuarrow::ipc::Transport;
use cuarrow::memory::check_same_device;
use cuarrow::prelude::*;

use crate::contexts::CuarrowContext;

pub fn export_array(array: &DeviceArray, ctx: &CuarrowContext) -> Result<ArrowDeviceArray> {
    export_result(array, ctx, ctx.inner.temp())
}

/// Exports the result of an operation. An empty array may lack its one offset, which is then allocated from `out`.
pub fn export_result(array: &DeviceArray, ctx: &CuarrowContext, out: &Resource) -> Result<ArrowDeviceArray> {
    let stream = ctx.inner.stream();
    validate_for_export(array, &ctx.inner)?;
    let on_out = ExecContext::builder(stream.device()).stream(stream).staging(ctx.inner.staging()).temp(out);
    let exported = ArrowDeviceArray::from_array(array, Some(stream), &on_out.build()?)?;
    ctx.wait_unless_on_callers_stream().map(|()| exported)
}

/// Exports batches that are made on the context's stream, one at a time.
pub fn export_batches(
    schema: SchemaRef,
    batches: impl Iterator<Item = Result<DeviceRecordBatch>> + Send + 'static,
    ctx: &CuarrowContext,
) -> ArrowDeviceArrayStream {
    let maker = ctx.clone();
    let ready = batches.map(move |batch| maker.wait_unless_on_callers_stream().and(batch));
    export_stream(schema, ready, Some(ctx.inner.stream()), &ctx.inner)
}

/// Exports what another process sends. With no context, the batches are ready for any stream.
pub fn export_receiver(receiver: Receiver, ctx: Option<&CuarrowContext>) -> Result<ArrowDeviceArrayStream> {
    let (schema, device) = (receiver.schema(), receiver.device().clone());
    let Some(ctx) = ctx else {
        return Ok(export_stream(schema, receiver, None, &ExecContext::for_thread(&device)?));
    };
    check_same_device("context", ctx.inner.device(), "sender", &device)?;
    Ok(match receiver.transport() {
        // The sender finished writing each batch before it sent it.
        Transport::Mapped => export_stream(schema, receiver, Some(ctx.inner.stream()), &ctx.inner),
        _ => export_batches(schema, receiver, ctx),
    })
}
