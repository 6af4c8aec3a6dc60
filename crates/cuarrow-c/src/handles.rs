//! Arrow IPC bytes behind CUDA IPC handles.

use std::mem::MaybeUninit;

use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::compute::export::export_stream;
use cuarrow::ipc::handle::{self, Export, Handle};
use cuarrow::prelude::*;

use crate::arguments::{batch_schema, bytes, given, import_all, take, take_all, write};
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, attempt, free};

/// Arrow IPC bytes on a card, which other processes open by a CUDA IPC handle.
pub struct CuarrowExport {
    _export: Export,
    handle: Vec<u8>,
}

fn boxed(export: Export) -> Box<CuarrowExport> {
    Box::new(CuarrowExport { handle: export.handle().to_bytes(), _export: export })
}

/// Copies a schema and batches into one allocation from `out`, as an Arrow IPC stream. `out` is from
/// `cuarrow_direct_new`. Moves the `count` batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_export(
    schema: Option<&FFI_ArrowSchema>,
    batches: *mut ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowExport>>>,
) -> CuarrowStatus {
    attempt(|| {
        // SAFETY: the caller passes so many batches.
        let (batches, schema) = (unsafe { take_all(batches, count) }?, batch_schema(schema)?);
        let (ctx, out) = (&given(ctx, "ctx")?.0, given(out, "out")?.resource());
        write(result, || {
            // SAFETY: they have this schema.
            handle::export(&schema, &unsafe { import_all(batches, &schema, ctx) }?, ctx, out).map(boxed)
        })
    })
}

/// As `cuarrow_handle_export`, for one batch with no schema before it, as Arrow C++'s `cuda::ReadRecordBatch` expects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_export_batch(
    schema: Option<&FFI_ArrowSchema>,
    batch: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowExport>>>,
) -> CuarrowStatus {
    attempt(|| {
        let (batch, schema, ctx, out) =
            (take(batch), batch_schema(schema)?, &given(ctx, "ctx")?.0, given(out, "out")?.resource());
        write(result, || {
            // SAFETY: the caller passes a batch of this schema.
            handle::export_batch(&unsafe { batch.into_batch(schema, ctx) }?, ctx, out).map(boxed)
        })
    })
}

/// The handle as Arrow C++ serialises it, valid until the export is freed. Its size goes to `size`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_export_handle_bytes(
    exported: Option<&CuarrowExport>,
    size: Option<&mut MaybeUninit<usize>>,
) -> *const u8 {
    let handle = exported.map_or(&[][..], |exported| &exported.handle);
    size.map(|size| size.write(handle.len()));
    handle.as_ptr()
}

/// Frees the bytes. Every process that opened them must have let go.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_export_free(exported: Option<Box<CuarrowExport>>) {
    free(exported);
}

/// Reads the batches behind a handle, with no copy. The exporter must keep the bytes unchanged until the stream and its
/// batches have been released, and the context's stream has finished with them.
///
/// `schema` is null, unless the bytes have none. Only dictionaries that grow take memory from `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_open(
    handle: *const u8,
    handle_size: usize,
    schema: Option<&FFI_ArrowSchema>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    attempt(|| {
        let own = given(ctx, "ctx")?.clone();
        let (ctx, out) = (&own.0.clone(), given(out, "out")?.resource());
        let schema = schema.map(|schema| batch_schema(Some(schema))).transpose()?;
        // SAFETY: the caller passes so many bytes, and vouches for the exporter.
        let region =
            unsafe { Handle::from_bytes(bytes(handle, handle_size, "handle")?)?.open(ctx.device()) }?;
        let reader = schema
            .into_iter()
            .fold(IpcReader::builder(), |builder, schema| builder.schema(schema))
            .read_buffer(region, ctx, out)?;
        let schema = reader.schema();
        let batches = reader.map(move |batch| own.wait_unless_on_callers_stream().and(batch));
        write(result, || Ok(export_stream(schema, batches, Some(ctx.stream()), ctx)))
    })
}
