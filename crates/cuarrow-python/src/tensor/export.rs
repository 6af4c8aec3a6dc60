//! Presenting a column as a tensor.

use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::DeviceArray;
use cuarrow::memory::foreign::legacy_stream;
use cuarrow::memory::transfer::download;
use cuarrow::memory::{Buffer, Device, ExecContext, Stream};
use cuarrow::{Error, ErrorKind, Result, compute};
use dlpark::DlpackFlags;
use dlpark::ffi::DLDeviceType;
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::dlpack::{DeviceCode, Export, device_code};
use super::shape::{Shape, contiguous};
use crate::array::Array;
use crate::device::stream_at;
use crate::error::{Raised, Raises, invalid, unsupported};
use crate::interpreter::call_in;
use crate::place::{context, context_and_output, output};
use crate::waiting::{detached, wait_for_stream};

/// The arguments of `__dlpack__`.
pub struct DlpackRequest {
    pub stream: Option<isize>,
    pub max_version: Option<(u32, u32)>,
    pub dl_device: Option<DeviceCode>,
    pub copy: Option<bool>,
}

/// The `stream` of a consumer that wants no synchronisation.
const NO_STREAM: isize = -1;

impl DlpackRequest {
    /// The stream that must wait for the memory, or `None` if the consumer orders its own work. On the host device it is
    /// `own`, which the caller then waits for.
    pub fn consumer(&self, py: Python<'_>, own: &Stream) -> Raises<Option<Stream>> {
        let device = own.device();
        match self.stream {
            Some(raw @ ..NO_STREAM) => Err(invalid(format!("{raw} is not a stream")).into()),
            _ if device.cuda_ordinal().is_none() => Ok(Some(own.clone())),
            Some(NO_STREAM) => Ok(None),
            Some(raw @ 3..) => {
                let owner = call_in(py, ("cuarrow._libraries", "owner_of_stream"), (raw,))?.unbind();
                // SAFETY: DLPack's consumer vouches for its stream, and must keep it for as long as the tensor.
                let stream = unsafe { stream_at(device, raw as usize, owner) }?;
                stream.check_not_capturing()?;
                Ok(Some(stream))
            }
            // The per-thread default stream and the legacy one wait for each other.
            _ => Ok(Some(legacy_stream(device)?)),
        }
    }

    /// The device that the consumer wants, if that is not `own`.
    pub fn other_device(&self, own: &Device) -> Option<DeviceCode> {
        self.dl_device.filter(|&asked| asked != device_code(own))
    }

    pub fn flags(&self, flags: DlpackFlags) -> Option<DlpackFlags> {
        self.max_version.filter(|&(major, _)| major >= 1).map(|_| flags)
    }
}

/// DLPack asks that what cannot be exported be a `BufferError`.
fn refusal(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::Unsupported => PyBufferError::new_err(error.to_string()),
        _ => Raised::from(error).into(),
    }
}

/// The bytes of just a dense column's rows.
fn values(array: &DeviceArray, size: usize, ctx: &ExecContext) -> Result<Buffer> {
    if compute::null_count(array, ctx)? > 0 {
        return Err(unsupported("a tensor cannot hold nulls: evaluate .fill_null(value) first"));
    }
    match array.data_type() {
        &DataType::FixedSizeList(_, each) => values(
            &array.children()[0].slice(array.offset() * each as usize, array.len() * each as usize)?,
            size,
            ctx,
        ),
        _ => array.buffers()[0].slice(array.offset() * size, array.len() * size),
    }
}

pub fn view(py: Python<'_>, array: &Array) -> Result<(Shape, Buffer, ExecContext)> {
    py.detach(|| {
        let (shape, ctx) =
            (Shape::of(&array.field, array.array.len())?, context(array.array.device(), None, None)?);
        values(&array.array, shape.element.size, &ctx).map(|values| (shape, values, ctx))
    })
}

pub fn array_capsule<'py>(
    py: Python<'py>,
    array: &Array,
    asked: DlpackRequest,
) -> PyResult<Bound<'py, PyAny>> {
    let (shape, values, ctx) = view(py, array).map_err(refusal)?;
    if let Some(code) = asked.other_device(ctx.device()) {
        return moved_capsule(py, (&shape, &values, &ctx), code, &asked);
    }
    let consumer = asked.consumer(py, ctx.stream())?;
    // PyTorch and CuPy ignore the read-only flag, so a tensor is a copy unless it is a kernel's argument. A consumer that names
    // no stream wants such an argument, and could not wait for a copy. So does Numba, which deletes its tensor before the
    // launch, and would free a copy.
    let copies = match (asked.copy, asked.stream) {
        (Some(copy), _) => copy,
        (None, Some(NO_STREAM)) => false,
        (None, _) => !call_in(py, ("cuarrow._libraries", "is_numba_calling"), ())?.is_truthy()?,
    };
    let values = detached(py, || {
        let values = if copies { values.copy(&ctx, &output(&ctx, None)?)? } else { values };
        match &consumer {
            Some(consumer) => values.ptr(consumer).and_then(|_| wait_if_on_host(consumer))?,
            None if copies => wait_for_stream(ctx.stream())?,
            None => {}
        }
        Ok(values)
    })?;
    let flags = asked.flags(if copies { DlpackFlags::IS_COPIED } else { DlpackFlags::READ_ONLY });
    Export {
        address: values.address(),
        device: ctx.device(),
        shape: &shape,
        owner: Box::new((values, consumer)),
    }
    .into_capsule(py, flags)
}

/// A finished copy on the device that `code` names.
fn moved_capsule<'py>(
    py: Python<'py>,
    (shape, values, ctx): (&Shape, &Buffer, &ExecContext),
    code: DeviceCode,
    asked: &DlpackRequest,
) -> PyResult<Bound<'py, PyAny>> {
    if asked.copy == Some(false) {
        let message = format!("the column is on {}, and cannot move without a copy", ctx.device());
        return Err(PyBufferError::new_err(message));
    }
    let device =
        py.detach(|| device_named(code)).map_err(|error| PyBufferError::new_err(error.to_string()))?;
    let bytes = detached(py, || {
        values.ptr(ctx.stream()).and_then(|_| wait_for_stream(ctx.stream()))?;
        Ok(download(&[values], ctx, None)?.swap_remove(0))
    })?;
    let (address, owner): (_, Box<dyn Send>) = if device.cuda_ordinal().is_none() {
        (bytes.as_ref().as_ptr().expose_provenance(), Box::new(bytes))
    } else {
        let (ctx, out) = detached(py, || context_and_output(Some(&device), None, None))?;
        let consumer = asked.consumer(py, ctx.stream())?;
        let copy = detached(py, || {
            let copy = Buffer::from_host(bytes.as_ref(), &ctx, &out)?;
            consumer.iter().try_for_each(|consumer| copy.ptr(consumer).map(drop))?;
            wait_for_stream(ctx.stream()).map(|()| copy)
        })?;
        (copy.address(), Box::new((copy, consumer)))
    };
    Export { address, device: &device, shape, owner }.into_capsule(py, asked.flags(DlpackFlags::IS_COPIED))
}

fn device_named((kind, ordinal): DeviceCode) -> Result<Device> {
    match (DLDeviceType(kind), usize::try_from(ordinal)) {
        (DLDeviceType::CPU, Ok(0)) => Ok(Device::host()),
        (DLDeviceType::CUDA, Ok(ordinal)) => Device::cuda(ordinal),
        _ => Err(unsupported(format!("dl_device=({kind}, {ordinal}) is neither the CPU nor a CUDA device"))),
    }
}

/// Waits for `stream` if it is the host device's, whose consumers read from the CPU.
pub fn wait_if_on_host(stream: &Stream) -> Result<()> {
    stream.device().cuda_ordinal().map_or_else(|| wait_for_stream(stream), |_| Ok(()))
}

pub fn check_on_gpu(device: Option<&Device>) -> PyResult<()> {
    device
        .and_then(Device::cuda_ordinal)
        .map(drop)
        .ok_or_else(|| PyAttributeError::new_err("it is not on a CUDA device"))
}

pub fn array_interface<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyDict>> {
    check_on_gpu(array.array.device())?;
    // Libraries look for this interface with `hasattr`, which passes on any other class of error.
    let (shape, values, ctx) = view(py, array).map_err(|error| match error.kind() {
        ErrorKind::Unsupported | ErrorKind::InvalidArgument => PyAttributeError::new_err(error.to_string()),
        _ => Raised::from(error).into(),
    })?;
    // This interface is not told its consumer's stream. The legacy one waits for every blocking stream.
    let legacy = legacy_stream(ctx.device()).map_err(Raised::from)?;
    detached(py, || array.hold_for_stream(&legacy))?;
    interface(py, (values.address(), true), &shape, &legacy)
}

pub fn interface<'py>(
    py: Python<'py>,
    (address, is_read_only): (usize, bool),
    shape: &Shape,
    stream: &Stream,
) -> PyResult<Bound<'py, PyDict>> {
    let (interface, size) = (PyDict::new(py), shape.element.size);
    let strides = (shape.strides != contiguous(&shape.sizes))
        .then(|| PyTuple::new(py, shape.strides.iter().map(|stride| stride * size)));
    interface.set_item("version", 3)?;
    interface.set_item("data", (shape.exported_address(address), is_read_only))?;
    interface
        .set_item("typestr", format!("{}{}{size}", if size == 1 { '|' } else { '<' }, shape.element.kind))?;
    interface.set_item("shape", PyTuple::new(py, &shape.sizes)?)?;
    interface.set_item("strides", strides.transpose()?)?;
    interface.set_item("stream", crate::device::raw(stream))?;
    Ok(interface)
}
