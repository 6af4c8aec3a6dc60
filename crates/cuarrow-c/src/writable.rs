//! Columns that the caller's own kernel fills.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use cuarrow::arrow::datatypes::Field;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::WritableArray;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::column::parts::{Layout, dense_array};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

use crate::arguments::{field, invalid, required, write_result};
use crate::buffers::CuarrowBuffer;
use crate::contexts::CuarrowContext;
use crate::export::export_result;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A column that you fill by address, and then freeze.
pub struct CuarrowWritableArray {
    field: Field,
    length: usize,
    values: Values,
    validity: Option<CuarrowBuffer>,
    ctx: CuarrowContext,
    out: Resource,
}

/// Fixed-width values are not a [`WritableArray`], whose memory an import would recognise by its address. The result of an
/// operation could then share memory that the caller is still free to write.
enum Values {
    FixedWidth(CuarrowBuffer),
    Strings { offsets: CuarrowBuffer, bytes: Option<CuarrowBuffer> },
}

impl Values {
    fn new(field: &Field, length: usize, ctx: &CuarrowContext, out: &Resource) -> Result<Self> {
        let data_type = field.data_type();
        if let Layout::Bytes(offset_width) = Layout::of(data_type)? {
            let size = length.saturating_add(1).saturating_mul(offset_width);
            return Ok(Self::Strings { offsets: CuarrowBuffer::filled(size, 0, ctx, out)?, bytes: None });
        }
        match WritableArray::size_of(data_type, length) {
            // Its own message would leave out strings.
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let kinds = "strings, binary, values of a fixed width, or fixed-size lists of such values";
                Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("a writable column has {kinds}, not {data_type}"),
                ))
            }
            size => CuarrowBuffer::filled(size?, 0, ctx, out).map(Self::FixedWidth),
        }
    }
}

/// Allocates a column of `length` rows on `out`. It starts as zeros or as empty strings, with no nulls. Its type is a string
/// or binary type with offsets, a type of a fixed width, or fixed-size lists of values of a fixed width.
///
/// On a GPU, write the column on the context's stream. On the host device, write it from the CPU. Its addresses may be written
/// until it is frozen or freed.
///
/// You own the result: pass it to `cuarrow_writable_array_freeze` or to `cuarrow_writable_array_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_new(
    schema: Option<&FFI_ArrowSchema>,
    length: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowWritableArray>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (field, ctx, out) = (field(schema, "schema")?, required(ctx, "ctx")?, required(out, "out")?);
        write_result(result, || {
            let (values, ctx, out) =
                (Values::new(&field, length, ctx, out)?, ctx.clone(), Resource::clone(out));
            Ok(Box::new(CuarrowWritableArray { field, length, values, validity: None, ctx, out }))
        })
    })
}

/// Returns the address of the values, which the column owns. For strings, these are the bytes, and the address is null until
/// `cuarrow_writable_array_allocate_bytes` has been called.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_values(array: Option<&CuarrowWritableArray>) -> *mut c_void {
    match array.map(|array| &array.values) {
        Some(Values::FixedWidth(values)) => values.address(),
        Some(Values::Strings { bytes: Some(bytes), .. }) => bytes.address(),
        _ => ptr::null_mut(),
    }
}

/// Returns the address of the `length + 1` offsets of a string or binary column, which the column owns. They are `int32_t`,
/// or `int64_t` for the large types. For any other type, the address is null.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_offsets(array: Option<&CuarrowWritableArray>) -> *mut c_void {
    match array.map(|array| &array.values) {
        Some(Values::Strings { offsets, .. }) => offsets.address(),
        _ => ptr::null_mut(),
    }
}

/// Gives a string or binary column `size` bytes of zeros on its `out`, for its offsets to point into. Call this once, when you
/// know the size. The result is the address of the bytes, which the column owns. After a failure, the column is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_allocate_bytes(
    array: Option<&mut CuarrowWritableArray>,
    size: usize,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let CuarrowWritableArray { field, values, ctx, out, .. } = required(array, "array")?;
        match values {
            Values::Strings { bytes: bytes @ None, .. } => {
                write_result(result, || Ok(bytes.insert(CuarrowBuffer::filled(size, 0, ctx, out)?).address()))
            }
            Values::Strings { .. } => Err(invalid("the column's bytes have been allocated already")),
            Values::FixedWidth(_) => Err(invalid(format!(
                "only strings and binary have bytes to allocate, not {}",
                field.data_type()
            ))),
        }
    })
}

/// Gives a column a validity bitmap on its `out`, in which every row is valid. To make a row null, clear bit `row % 8` of byte
/// `row / 8`. The bitmap is padded to whole 64-bit words, so a kernel may write it a word at a time.
///
/// Call this once. The column's schema must have `ARROW_FLAG_NULLABLE`. The result is the address of the bitmap, which the
/// column owns. After a failure, the column is unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_allocate_validity(
    array: Option<&mut CuarrowWritableArray>,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let CuarrowWritableArray { field, length, validity, ctx, out, .. } = required(array, "array")?;
        if !field.is_nullable() {
            return Err(invalid(
                "the column cannot have nulls, because its schema lacks ARROW_FLAG_NULLABLE",
            ));
        }
        if validity.is_some() {
            return Err(invalid("the column's validity bitmap has been allocated already"));
        }
        let size = length.div_ceil(64) * 8;
        write_result(result, || Ok(validity.insert(CuarrowBuffer::filled(size, 0xff, ctx, out)?).address()))
    })
}

/// Ends the writing, and turns the column into an array with no copy. Whoever reads the array waits for the writes that you
/// have queued. Offsets that decrease or point outside the bytes, and text that is not UTF-8, give `CUARROW_INVALID_DATA`.
///
/// The call frees `array`. You own the result, and must not write to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_writable_array_freeze(
    array: Option<Box<CuarrowWritableArray>>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let CuarrowWritableArray { field, length, values, validity, ctx, out } = *required(array, "array")?;
        let (buffers, children) = match values {
            Values::FixedWidth(values) => {
                let values = dense_array(field.data_type(), length, values.freeze())?;
                (values.buffers().to_vec(), values.children().to_vec())
            }
            Values::Strings { offsets, bytes } => {
                let bytes = bytes.map_or_else(|| Buffer::empty(ctx.inner.device()), CuarrowBuffer::freeze);
                (vec![offsets.freeze(), bytes], Vec::new())
            }
        };
        let validity = validity.map(CuarrowBuffer::freeze);
        // An array that is made from buffers counts as unchecked, so the export validates it.
        let array = DeviceArray::try_new(field.data_type().clone(), length, validity, buffers, children)?;
        write_result(result, || export_result(&array, &ctx, &out))
    })
}

/// Frees a column that was not frozen.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_writable_array_free(array: Option<Box<CuarrowWritableArray>>) {
    free(array);
}
