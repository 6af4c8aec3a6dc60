//! Moving arrays to and from a device, and putting them together.

use std::mem::{self, MaybeUninit};

use cuarrow::Result;
use cuarrow::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use cuarrow::column::ffi::{ArrowDeviceArray, as_struct, import_to_host};
use cuarrow::compute::export::validate_for_export;
use cuarrow::prelude::*;

use crate::arguments::{batch_schema, field, invalid, move_all_in, move_in, required, write_result};
use crate::contexts::CuarrowContext;
use crate::export::{export_array, export_result};
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors};

/// Validates an array or a batch in CPU memory, and copies it to `out`. The call moves `array`. You own the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_upload(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut FFI_ArrowArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let array = mem::replace(required(array, "array")?, FFI_ArrowArray::empty());
        let (field, ctx, out) = (field(schema, "schema")?, required(ctx, "ctx")?, required(out, "out")?);
        write_result(result, || {
            // SAFETY: the caller passes an array of this type.
            let array = unsafe { import_to_host(array.into(), field.data_type()) }?;
            export_result(&DeviceArray::from_host(&array, &ctx.inner, out)?, ctx, out)
        })
    })
}

/// Copies an array or a batch to CPU memory, waits for the copy, and validates it. The call moves `array`. You own the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_download(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<FFI_ArrowArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes an array of this type.
        let (array, ctx) = unsafe { import(schema, required(array, "array")?, ctx) }?;
        write_result(result, || Ok(FFI_ArrowArray::new(&array.to_host(&ctx.inner)?.to_data())))
    })
}

/// Makes a second array over the same memory, so that you can move one into a call and keep the other.
///
/// The call replaces `array` with an equal one, or releases it on a failure. You own both arrays. Both count as this library's
/// from then on, even if `array` came from another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_array_clone(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let place = required(array, "array")?;
        // SAFETY: the caller passes an array of this type.
        let (array, ctx) = unsafe { import(schema, place, ctx) }?;
        let replacement = export_array(&array, ctx)?;
        write_result(result, || export_array(&array, ctx)).map(|()| *place = replacement)
    })
}

/// Checks offsets, dictionary keys, views and text on the device, which on a GPU needs NVRTC. Every array that this library
/// returns has been checked already, so this is for the arrays of other libraries.
///
/// The call replaces `array` with an equal one, or releases it on a failure. You own the new array, which counts as this
/// library's, so operations use it with no further check, wait or copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_validate(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
) -> CuarrowStatus {
    catch_errors(|| {
        let place = required(array, "array")?;
        // SAFETY: the caller passes an array of this type.
        let (array, ctx) = unsafe { import(schema, place, ctx) }?;
        compute::validate(&array, &ctx.inner)?;
        export_array(&array, ctx).map(|replacement| *place = replacement)
    })
}

/// Makes a batch of one column for each of the schema's fields, with no copy. The call moves the `count` columns. You own the
/// result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_batch_from_columns(
    schema: Option<&FFI_ArrowSchema>,
    columns: *mut ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes `count` arrays.
        let columns = unsafe { move_all_in(columns, count, "columns") }?;
        let (schema, ctx) = (batch_schema(schema)?, required(ctx, "ctx")?);
        if count != schema.fields().len() {
            return Err(invalid(format!("the schema has {} fields, not {count}", schema.fields().len())));
        }
        let columns = columns.into_iter().zip(schema.fields()).map(|(column, field)| {
            // SAFETY: the caller passes arrays of these types.
            unsafe { column.into_array(field.data_type(), &ctx.inner) }
        });
        let batch = DeviceRecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?;
        // Validating it as a batch names the column at fault.
        validate_for_export(&batch, &ctx.inner)?;
        write_result(result, || export_array(&as_struct(&batch)?, ctx))
    })
}

/// Moves an array in, even if another argument is bad.
///
/// # Safety
///
/// The array has the schema's type.
unsafe fn import<'a>(
    schema: Option<&FFI_ArrowSchema>,
    array: &mut ArrowDeviceArray,
    ctx: Option<&'a CuarrowContext>,
) -> Result<(DeviceArray, &'a CuarrowContext)> {
    let (array, field, ctx) = (move_in(array), field(schema, "schema")?, required(ctx, "ctx")?);
    // SAFETY: the caller's promise.
    Ok((unsafe { array.into_array(field.data_type(), &ctx.inner) }?, ctx))
}
