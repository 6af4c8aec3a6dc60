//! Arrow's PyCapsule interface, in and out.

use std::ffi::CStr;
use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::array::ArrayRef;
use cuarrow::arrow::datatypes::{Field, FieldRef, SchemaRef};
use cuarrow::arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::column::ffi::{export_field, import_field, import_to_host, with_owner};
use cuarrow::column::{DeviceArray, DeviceRecordBatch};
use cuarrow::compute::export::{export_stream, validate_for_export};
use cuarrow::memory as core;
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::array::Array;
use crate::device::{ExecContext, Stream};
use crate::error::{Raises, invalid};
use crate::owner::Owner;
use crate::place::{context, output};
use crate::resources::Resource;
use crate::waiting::{detached, wait_for_inputs, wait_for_stream};

pub type CapsulePair<'py> = (Bound<'py, PyCapsule>, Bound<'py, PyCapsule>);

/// What a capsule of this name points to.
pub fn capsule_pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> Option<*mut T> {
    let capsule = capsule.cast::<PyCapsule>().ok()?;
    capsule.pointer_checked(Some(name)).ok().map(|pointer| pointer.as_ptr().cast())
}

pub fn schema_capsule<'py>(py: Python<'py>, field: &Field) -> Raises<Bound<'py, PyCapsule>> {
    Ok(PyCapsule::new_with_value(py, export_field(field)?, c"arrow_schema")?)
}

pub fn read_field(capsule: &Bound<'_, PyAny>) -> Raises<Field> {
    let schema = capsule_pointer::<FFI_ArrowSchema>(capsule, c"arrow_schema")
        .ok_or_else(|| invalid("it gave no capsule of a schema"))?;
    // SAFETY: a capsule of this name holds a schema, and is borrowed.
    Ok(import_field(unsafe { &*schema })?)
}

/// The interface asks that an argument that is not understood be refused, unless it is None.
fn check_understood(kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
    match kwargs.into_iter().flatten().find(|(_, value)| !value.is_none()) {
        Some((name, _)) => Err(PyNotImplementedError::new_err(format!("{name}= is not supported"))),
        None => Ok(()),
    }
}

/// Data with no buffers has no device. It takes its consumer's, or else the CPU, which every consumer can read.
fn export_context(data: Option<&core::Device>, consumer: Option<&Stream>) -> Result<core::ExecContext> {
    let device = data.or(consumer.map(|stream| stream.0.device())).cloned();
    context(Some(&device.unwrap_or_else(core::Device::host)), None, None)
}

pub fn array_capsules<'py>(
    py: Python<'py>,
    (array, field): (&DeviceArray, &Field),
    stream: Option<&Stream>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Raises<CapsulePair<'py>> {
    check_understood(kwargs)?;
    let exported = detached(py, || {
        let ctx = export_context(array.device(), stream)?;
        if stream.is_none() {
            wait_for_inputs(ctx.stream(), array)?;
        }
        validate_for_export(array, &ctx)?;
        ArrowDeviceArray::from_array(array, stream.map(|stream| &stream.0), &ctx)
    })?;
    Ok((schema_capsule(py, field)?, PyCapsule::new_with_value(py, exported, c"arrow_device_array")?))
}

pub fn stream_capsule<'py, I: Iterator<Item = Result<DeviceRecordBatch>> + Send + 'static>(
    py: Python<'py>,
    (schema, device): (SchemaRef, Option<&core::Device>),
    batches: impl FnOnce() -> Raises<I>,
    stream: Option<&Stream>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> Raises<Bound<'py, PyCapsule>> {
    check_understood(kwargs)?;
    let ctx = detached(py, || export_context(device, stream))?;
    let exported = export_stream(schema, batches()?, stream.map(|stream| &stream.0), &ctx);
    Ok(PyCapsule::new_with_value(py, exported, c"arrow_device_array_stream")?)
}

/// Takes over another library's array. CPU memory is uploaded. Device memory stays where it is, unless there is an `out`.
///
/// # Safety
///
/// The array has this type, and does not change.
pub unsafe fn import_onto(
    array: ArrowDeviceArray,
    field: FieldRef,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Result<Array> {
    // SAFETY: an `Owner` keeps what it is given.
    let array = unsafe { with_owner(array, Owner::new) };
    let gpu = Some(array.device()?).filter(|device| device.cuda_ordinal().is_some());
    let ctx = context(gpu.as_ref(), ctx, out)?;
    let array = if gpu.is_some() {
        // SAFETY: the caller's promise.
        let array = unsafe { array.into_array(field.data_type(), &ctx) }?;
        out.map_or(Ok(array.clone()), |out| array.ensure_on(&ctx, &out.0))?
    } else {
        wait_for_stream(ctx.stream())?;
        // SAFETY: the caller's promise.
        let array = unsafe { import_to_host(array, field.data_type()) }?;
        DeviceArray::from_host(&array, &ctx, &output(&ctx, out)?)?
    };
    Ok(Array::new(array, &field))
}

#[pyfunction]
pub fn import_array(
    schema: &Bound<'_, PyAny>,
    array: &Bound<'_, PyAny>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<Array> {
    let (field, moved) = (Arc::new(read_field(schema)?), move_array(array)?);
    // SAFETY: its producer gave this type with it, and Arrow's arrays are immutable.
    detached(array.py(), || unsafe { import_onto(moved, field, ctx, out) })
}

/// An array in CPU memory, where it lies.
pub fn read_host_array(schema: &Bound<'_, PyAny>, array: &Bound<'_, PyAny>) -> Raises<ArrayRef> {
    let (field, moved) = (read_field(schema)?, move_array(array)?);
    // SAFETY: as in `import_array`.
    detached(array.py(), || unsafe { import_to_host(moved, field.data_type()) })
}

fn move_array(capsule: &Bound<'_, PyAny>) -> Result<ArrowDeviceArray> {
    // SAFETY: a capsule of either name holds that struct, for its consumer to move out.
    let moved = unsafe {
        let on_device =
            capsule_pointer(capsule, c"arrow_device_array").map(|raw| ArrowDeviceArray::from_raw(raw));
        on_device.or_else(|| {
            capsule_pointer(capsule, c"arrow_array").map(|raw| FFI_ArrowArray::from_raw(raw).into())
        })
    };
    moved.ok_or_else(|| invalid("it gave no capsule of an array"))
}
