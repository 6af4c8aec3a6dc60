//! Reading C's arguments, and writing its results.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;
use std::time::Duration;

use cuarrow::arrow::datatypes::{Field, SchemaRef};
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::column::ffi::{import_field, schema_of};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is null")))
}

/// Checks the place for a result before the work is done.
pub fn write<T>(result: Option<&mut MaybeUninit<T>>, work: impl FnOnce() -> Result<T>) -> Result<()> {
    given(result, "result")?.write(work()?);
    Ok(())
}

pub fn timeout(milliseconds: i64) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub fn field(schema: Option<&FFI_ArrowSchema>) -> Result<Field> {
    import_field(given(schema, "schema")?)
}

pub fn batch_schema(schema: Option<&FFI_ArrowSchema>) -> Result<SchemaRef> {
    schema_of(&field(schema)?)
}

/// Moves an array in. A null one counts as released.
pub fn take(array: Option<&mut ArrowDeviceArray>) -> ArrowDeviceArray {
    array.map_or_else(ArrowDeviceArray::empty, |array| mem::replace(array, ArrowDeviceArray::empty()))
}

/// # Safety
///
/// `arrays` is null, or points to `count` arrays.
pub unsafe fn take_all(arrays: *mut ArrowDeviceArray, count: usize) -> Result<Vec<ArrowDeviceArray>> {
    given((count == 0 || !arrays.is_null()).then_some(()), "arrays")?;
    // SAFETY: the caller's promise.
    Ok((0..count).map(|index| unsafe { ArrowDeviceArray::from_raw(arrays.add(index)) }).collect())
}

/// # Safety
///
/// The arrays are batches of this schema, which nothing changes.
pub unsafe fn import_all(
    arrays: Vec<ArrowDeviceArray>,
    schema: &SchemaRef,
    ctx: &ExecContext,
) -> Result<Vec<DeviceRecordBatch>> {
    // SAFETY: the caller's promise.
    arrays.into_iter().map(|array| unsafe { array.into_batch(schema.clone(), ctx) }).collect()
}

/// # Safety
///
/// `pointer` is null, or is to `len` bytes that last for `'a`.
pub unsafe fn bytes<'a>(pointer: *const u8, len: usize, name: &str) -> Result<&'a [u8]> {
    if len == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    given((!pointer.is_null()).then(|| unsafe { slice::from_raw_parts(pointer, len) }), name)
}

/// # Safety
///
/// `pointer` is null, or is to a string that lasts for `'a`.
pub unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    let string = given((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name)?;
    Ok(OsStr::from_bytes(string.to_bytes()).as_ref())
}

/// # Safety
///
/// As [`path`].
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { path(pointer, name) }?.to_str().ok_or_else(|| invalid(format!("`{name}` is not UTF-8")))
}

/// # Safety
///
/// As [`path`].
pub unsafe fn label<'a>(pointer: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    if pointer.is_null() { Ok("") } else { unsafe { text(pointer, "label") } }
}
