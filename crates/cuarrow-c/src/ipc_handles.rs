//! Arrow IPC bytes behind CUDA IPC handles.

use std::mem::MaybeUninit;

use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::ipc::handle::{self, Export, Handle};
use cuarrow::prelude::*;

use crate::arguments::{
    batch_schema, import_batches, list, move_all_in, move_in, required, write_optional, write_result,
};
use crate::contexts::CuarrowContext;
use crate::export::export_batches;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// Arrow IPC bytes on a GPU, which other processes open by a CUDA IPC handle.
pub struct CuarrowExport {
    _export: Export,
    handle: Vec<u8>,
}

fn boxed(export: Export) -> Box<CuarrowExport> {
    Box::new(CuarrowExport { handle: export.handle().to_bytes(), _export: export })
}

/// Copies a schema and batches into one allocation from `out`, as an Arrow IPC stream. `out` must be from `cuarrow_direct_new`.
///
/// The call moves the `count` batches. You own the result: free it with `cuarrow_export_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_export(
    schema: Option<&FFI_ArrowSchema>,
    batches: *mut ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowExport>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes `count` batches.
        let (batches, schema) = (unsafe { move_all_in(batches, count, "batches") }?, batch_schema(schema)?);
        let (ctx, out) = (&required(ctx, "ctx")?.inner, required(out, "out")?);
        write_result(result, || {
            // SAFETY: the batches have this schema.
            handle::export(&schema, &unsafe { import_batches(batches, &schema, ctx) }?, ctx, out).map(boxed)
        })
    })
}

/// Exports one batch with no schema before it, as Arrow C++'s `cuda::ReadRecordBatch` expects. `out` must be from
/// `cuarrow_direct_new`.
///
/// The call moves `batch`. You own the result: free it with `cuarrow_export_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_export_batch(
    schema: Option<&FFI_ArrowSchema>,
    batch: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowExport>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (batch, schema, ctx, out) = (
            move_in(required(batch, "batch")?),
            batch_schema(schema)?,
            &required(ctx, "ctx")?.inner,
            required(out, "out")?,
        );
        write_result(result, || {
            // SAFETY: the caller passes a batch of this schema.
            handle::export_batch(&unsafe { batch.into_batch(schema, ctx) }?, ctx, out).map(boxed)
        })
    })
}

/// Returns the CUDA IPC handle as Arrow C++ serialises it, and writes its size to `size`. The export owns the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_export_handle_bytes(
    exported: Option<&CuarrowExport>,
    size: Option<&mut MaybeUninit<usize>>,
) -> *const u8 {
    let handle = exported.map_or(&[][..], |exported| &exported.handle);
    write_optional(size, handle.len());
    handle.as_ptr()
}

/// Frees an export and its memory. Every process that opened its handle must have released the batches.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_export_free(exported: Option<Box<CuarrowExport>>) {
    free(exported);
}

/// Reads the batches behind a CUDA IPC handle, with no copy. `schema` is null, unless the bytes have no schema of their own.
/// Only dictionaries that grow take memory from `out`.
///
/// You own the stream and its batches, but the exporter still owns their memory. It must keep the bytes unchanged until you have
/// released them all, and the context's stream has finished with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_handle_open(
    handle: *const u8,
    handle_size: usize,
    schema: Option<&FFI_ArrowSchema>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (ctx, out) = (required(ctx, "ctx")?, required(out, "out")?);
        let schema = schema.map(|schema| batch_schema(Some(schema))).transpose()?;
        // SAFETY: the caller passes `handle_size` bytes, and vouches for the exporter.
        let region =
            unsafe { Handle::from_bytes(list(handle, handle_size, "handle")?)?.open(ctx.inner.device()) }?;
        let mut builder = IpcReader::builder();
        if let Some(schema) = schema {
            builder = builder.schema(schema);
        }
        let reader = builder.read_buffer(region, &ctx.inner, out)?;
        write_result(result, || Ok(export_batches(reader.schema(), reader, ctx)))
    })
}
