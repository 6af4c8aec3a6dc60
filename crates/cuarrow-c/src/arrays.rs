//! Making arrays on a device, and reading them back.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr;

use cuarrow::Result;
use cuarrow::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use cuarrow::column::WritableArray;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::column::ffi::{as_struct, import_to_host};
use cuarrow::compute::export::validate_for_export;
use cuarrow::prelude::*;

use crate::arguments::{batch_schema, field, given, take, take_all, write};
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, attempt, free};

/// A column that you fill by address.
pub struct CuarrowWritableArray(WritableArray, CuarrowContext);

fn export(array: &DeviceArray, ctx: &CuarrowContext) -> Result<ArrowDeviceArray> {
    validate_for_export(array, &ctx.0)?;
    let exported = ArrowDeviceArray::from_array(array, Some(ctx.0.stream()), &ctx.0)?;
    ctx.wait_unless_on_callers_stream().map(|()| exported)
}

/// Validates an array or a batch in CPU memory, and copies it to `out`. Moves `array`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_upload(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut FFI_ArrowArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    attempt(|| {
        let array = mem::replace(given(array, "array")?, FFI_ArrowArray::empty());
        let (field, ctx, out) = (field(schema)?, given(ctx, "ctx")?, given(out, "out")?.resource());
        write(result, || {
            // SAFETY: the caller passes an array of this type.
            let array = unsafe { import_to_host(array.into(), field.data_type()) }?;
            export(&DeviceArray::from_host(&array, &ctx.0, out)?, ctx)
        })
    })
}

/// Copies an array or a batch to CPU memory, waits for it, and validates it. Moves `array`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_download(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<FFI_ArrowArray>>,
) -> CuarrowStatus {
    attempt(|| {
        let (array, field, ctx) = (take(array), field(schema)?, &given(ctx, "ctx")?.0);
        write(result, || {
            Ok(FFI_ArrowArray::new(
                // SAFETY: the caller passes an array of this type.
                &unsafe { array.into_array(field.data_type(), ctx) }?.to_host(ctx)?.to_data(),
            ))
        })
    })
}

/// Makes a second array over the same memory, so that one can be moved into a call and the other kept. `array` is
/// replaced by an equal one, or released on a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_array_clone(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    attempt(|| {
        let place = given(array, "array")?;
        let (array, field, ctx) = (take(Some(place)), field(schema)?, given(ctx, "ctx")?);
        // SAFETY: the caller passes an array of this type.
        let array = unsafe { array.into_array(field.data_type(), &ctx.0) }?;
        let first = export(&array, ctx)?;
        write(result, || export(&array, ctx)).map(|()| *place = first)
    })
}

/// Checks offsets, keys, views and text on the device, which on a GPU needs NVRTC. Every array that this library returns
/// has been checked, so this is for those of other libraries. `array` is replaced by an equal one, or released on a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_validate(
    schema: Option<&FFI_ArrowSchema>,
    array: Option<&mut ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
) -> CuarrowStatus {
    attempt(|| {
        let place = given(array, "array")?;
        let (array, field, ctx) = (take(Some(place)), field(schema)?, given(ctx, "ctx")?);
        // SAFETY: the caller passes an array of this type.
        let array = unsafe { array.into_array(field.data_type(), &ctx.0) }?;
        compute::validate(&array, &ctx.0)?;
        export(&array, ctx).map(|equal| *place = equal)
    })
}

/// Makes a batch of one column for each of the schema's fields, with no copy. Moves the `count` columns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_batch_from_columns(
    schema: Option<&FFI_ArrowSchema>,
    columns: *mut ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    attempt(|| {
        // SAFETY: the caller passes so many.
        let (columns, schema, ctx) =
            (unsafe { take_all(columns, count) }?, batch_schema(schema)?, given(ctx, "ctx")?);
        if count != schema.fields().len() {
            return Err(crate::arguments::invalid(format!(
                "the schema has {} fields, not {count}",
                schema.fields().len()
            )));
        }
        // SAFETY: the caller passes arrays of these types.
        let columns = columns
            .into_iter()
            .zip(schema.fields())
            .map(|(column, field)| unsafe { column.into_array(field.data_type(), &ctx.0) });
        let batch = DeviceRecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?;
        validate_for_export(&batch, &ctx.0)?;
        write(result, || export(&as_struct(&batch)?, ctx))
    })
}

/// Allocates a column of zeros on `out`, with no nulls. Its type has a fixed width, or is fixed-size lists of such a type.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_new(
    schema: Option<&FFI_ArrowSchema>,
    length: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowWritableArray>>>,
) -> CuarrowStatus {
    attempt(|| {
        let (field, ctx, out) = (field(schema)?, given(ctx, "ctx")?, given(out, "out")?.resource());
        write(result, || {
            let array = WritableArray::new(field.data_type().clone(), length, &ctx.0, out)?;
            if ctx.0.device().cuda_ordinal().is_none() {
                ctx.0.synchronize()?;
            }
            Ok(CuarrowWritableArray(array, ctx.clone()).into())
        })
    })
}

/// The address of the values. Write them on the context's stream, or on the host device from the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_values(array: Option<&CuarrowWritableArray>) -> *mut c_void {
    ptr::with_exposed_provenance_mut(array.map_or(0, |array| array.0.values().address()))
}

/// Ends the writing, and frees `array`. Whoever reads the result waits for the writes that have been queued.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_writable_array_freeze(
    array: Option<Box<CuarrowWritableArray>>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    attempt(|| {
        let CuarrowWritableArray(array, ctx) = *given(array, "array")?;
        // SAFETY: the caller has finished writing.
        write(result, || export(&unsafe { array.freeze() }?, &ctx))
    })
}

/// Frees a column that was not frozen.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_free(array: Option<Box<CuarrowWritableArray>>) {
    free(array);
}
