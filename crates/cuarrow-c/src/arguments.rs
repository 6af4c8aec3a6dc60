//! Reading C's arguments, and writing its results.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;
use std::time::Duration;

use cuarrow::arrow::datatypes::{Field, SchemaRef};
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, import_field, schema_of};
use cuarrow::ipc::ReceiverBuilder;
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Fails if a pointer argument is null.
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format!("`{name}` is null")))
}

/// Stores what `work` returns. If `result` is null, `work` is not run.
pub fn write_result<T>(result: Option<&mut MaybeUninit<T>>, work: impl FnOnce() -> Result<T>) -> Result<()> {
    required(result, "result")?.write(work()?);
    Ok(())
}

/// Stores a value that the caller may decline by passing null.
pub fn write_optional<T>(place: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

/// A C string cannot hold a zero byte, so each is written as `\0`.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Later versions may give reserved fields a meaning, so they must be zero today.
pub fn check_reserved(reserved: &[usize]) -> Result<()> {
    if reserved.iter().all(|&word| word == 0) { Ok(()) } else { Err(invalid("`reserved` is not zeros")) }
}

/// A negative number means no limit.
pub fn timeout(milliseconds: i64) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub fn receiver_options(label: &str, timeout_ms: i64) -> ReceiverBuilder {
    let options = Receiver::builder().label(label);
    match timeout(timeout_ms) {
        Some(limit) => options.timeout(limit),
        None => options,
    }
}

pub fn field(schema: Option<&FFI_ArrowSchema>, name: &str) -> Result<Field> {
    import_field(required(schema, name)?)
}

pub fn batch_schema(schema: Option<&FFI_ArrowSchema>) -> Result<SchemaRef> {
    schema_of(&field(schema, "schema")?)
}

/// Takes ownership of an array, and marks the caller's struct as released.
pub fn move_in(array: &mut ArrowDeviceArray) -> ArrowDeviceArray {
    mem::replace(array, ArrowDeviceArray::empty())
}

/// # Safety
///
/// `arrays` is null, or points to `count` arrays.
pub unsafe fn move_all_in(
    arrays: *mut ArrowDeviceArray,
    count: usize,
    name: &str,
) -> Result<Vec<ArrowDeviceArray>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { list_mut(arrays, count, name) }?.iter_mut().map(move_in).collect())
}

/// # Safety
///
/// The arrays are batches of this schema, which nothing changes.
pub unsafe fn import_batches(
    arrays: Vec<ArrowDeviceArray>,
    schema: &SchemaRef,
    ctx: &ExecContext,
) -> Result<Vec<DeviceRecordBatch>> {
    // SAFETY: the caller's promise.
    arrays.into_iter().map(|array| unsafe { array.into_batch(schema.clone(), ctx) }).collect()
}

/// An empty list may be null.
///
/// # Safety
///
/// `first` is null, or points to `count` items that last for `'a`.
pub unsafe fn list<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    required((!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, count) }), name)
}

/// # Safety
///
/// As [`list`], and nothing else uses the items during `'a`.
unsafe fn list_mut<'a, T>(first: *mut T, count: usize, name: &str) -> Result<&'a mut [T]> {
    if count == 0 {
        return Ok(&mut []);
    }
    // SAFETY: the caller's promise.
    required((!first.is_null()).then(|| unsafe { slice::from_raw_parts_mut(first, count) }), name)
}

/// # Safety
///
/// `pointer` is null, or points to a string that lasts for `'a`.
pub unsafe fn path<'a>(pointer: *const c_char, name: &str) -> Result<&'a Path> {
    // SAFETY: the caller's promise.
    let string = required((!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }), name)?;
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
pub unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { text(pointer, name) }).transpose()
}

/// # Safety
///
/// `names` is null, or points to strings that last for `'a`, followed by a null pointer.
pub unsafe fn optional_names<'a>(names: *const *const c_char, name: &str) -> Result<Option<Vec<&'a str>>> {
    if names.is_null() {
        return Ok(None);
    }
    // SAFETY: the list is read only up to its null pointer, and each item before that is a string.
    let read = |index| unsafe { optional_text(*names.add(index), name) }.transpose();
    (0..).map_while(read).collect::<Result<_>>().map(Some)
}
