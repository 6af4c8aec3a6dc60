//! Presenting a column as a tensor.

use std::ptr;

use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::DeviceArray;
use cuarrow::memory::__private::{Mutex, PerProcess};
use cuarrow::memory::{Buffer, Device, ExecContext, Stream};
use cuarrow::{Error, ErrorKind, Result, compute};
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};

use super::dlpack::{self, CPU, CUDA, IS_COPIED, READ_ONLY};
use super::shape::{Shape, contiguous};
use crate::array::Array;
use crate::device::stream_at;
use crate::error::{Raised, Raises, unsupported};
use crate::interpreter::call_in;
use crate::place::{context, output};
use crate::waiting::{detached, settle};

/// The arguments of `__dlpack__`.
pub struct Asked {
    pub stream: Option<isize>,
    pub max_version: Option<(u32, u32)>,
    pub dl_device: Option<(i32, i32)>,
    pub copy: Option<bool>,
}

impl Asked {
    /// The consumer's stream. On the host device that is `own`, which the caller then waits for.
    pub fn consumer(&self, py: Python<'_>, own: &Stream) -> Raises<Stream> {
        let device = own.device();
        if self.dl_device.is_some_and(|asked| asked != device_code(device)) {
            return Err(PyBufferError::new_err(format!(
                "the column is on {device}: use to_host() to move it"
            ))
            .into());
        }
        match self.stream {
            _ if device.cuda_ordinal().is_none() => Ok(own.clone()),
            Some(raw @ 3..) => {
                let owner = call_in(py, ("cuarrow._libraries", "owner_of_stream"), (raw,))?.unbind();
                // SAFETY: DLPack's consumer vouches for its stream, and must keep it for as long as the tensor.
                Ok(unsafe { stream_at(device, raw as usize, owner) }?)
            }
            // The per-thread default stream and the legacy one wait for each other.
            _ => Ok(legacy_stream(device)?),
        }
    }

    pub fn flags(&self, flags: u64) -> Option<u64> {
        self.max_version.filter(|&(major, _)| major >= 1).map(|_| flags)
    }
}

pub fn legacy_stream(device: &Device) -> Result<Stream> {
    static STREAMS: PerProcess<Mutex<Vec<Stream>>> = PerProcess::new();
    let mut streams = STREAMS.get().lock();
    if let Some(stream) = streams.iter().find(|stream| stream.device() == device) {
        return Ok(stream.clone());
    }
    // SAFETY: the legacy stream is always there, and cannot be captured.
    unsafe { Stream::from_raw(device, ptr::null_mut(), ()) }.inspect(|stream| streams.push(stream.clone()))
}

pub fn device_code(device: &Device) -> (i32, i32) {
    device.cuda_ordinal().map_or((CPU, 0), |ordinal| (CUDA, ordinal as i32))
}

/// DLPack asks that what cannot be exported be a `BufferError`.
pub fn refusal(error: Error) -> PyErr {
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

fn view(py: Python<'_>, array: &Array) -> PyResult<(Shape, Buffer, ExecContext)> {
    let view = || {
        let (shape, ctx) =
            (Shape::of(&array.field, array.array.len())?, context(array.array.device(), None, None)?);
        values(&array.array, shape.element.size, &ctx).map(|values| (shape, values, ctx))
    };
    py.detach(view).map_err(refusal)
}

fn address(values: &Buffer) -> usize {
    if values.is_empty() { 0 } else { values.address() }
}

pub fn array_capsule<'py>(py: Python<'py>, array: &Array, asked: Asked) -> PyResult<Bound<'py, PyCapsule>> {
    let (shape, values, ctx) = view(py, array)?;
    // PyTorch and CuPy ignore the read-only flag, so a tensor is a copy unless its consumer says otherwise. Numba asks for a
    // kernel's argument, and deletes its tensor before the launch, which would free a copy.
    let is_for_numba = || call_in(py, ("cuarrow._libraries", "is_numba_calling"), ())?.is_truthy();
    let copies = asked.copy.map_or_else(|| is_for_numba().map(|is_for_numba| !is_for_numba), Ok)?;
    let consumer = asked.consumer(py, ctx.stream())?;
    let values = detached(py, || {
        let values = if copies { values.copy(&ctx, &output(&ctx, None)?)? } else { values };
        values.ptr(&consumer)?;
        settle_on_host(&consumer).map(|()| values)
    })?;
    let (place, flags) = (
        (address(&values), device_code(ctx.device())),
        asked.flags(if copies { IS_COPIED } else { READ_ONLY }),
    );
    dlpack::capsule(py, place, &shape, flags, Box::new((values, consumer)))
}

/// Waits for `stream` if it is the host device's, whose consumers read from the CPU.
pub fn settle_on_host(stream: &Stream) -> Result<()> {
    stream.as_raw().map_or_else(|| settle(stream), |_| Ok(()))
}

pub fn check_on_card(device: Option<&Device>) -> PyResult<()> {
    device
        .and_then(Device::cuda_ordinal)
        .map(drop)
        .ok_or_else(|| PyAttributeError::new_err("it is not on a CUDA device"))
}

pub fn array_interface<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyDict>> {
    check_on_card(array.array.device())?;
    let (shape, values, ctx) = view(py, array)?;
    // This interface is not told its consumer's stream. The legacy one waits for every blocking stream.
    let legacy = legacy_stream(ctx.device())
        .and_then(|legacy| array.hold_for(&legacy).map(|()| legacy))
        .map_err(Raised::from)?;
    interface(py, (address(&values), true), &shape, &legacy)
}

/// `data` is the address, and whether it is read-only.
pub fn interface<'py>(
    py: Python<'py>,
    data: (usize, bool),
    shape: &Shape,
    stream: &Stream,
) -> PyResult<Bound<'py, PyDict>> {
    let (interface, size) = (PyDict::new(py), shape.element.size);
    let strides = (shape.strides != contiguous(&shape.sizes))
        .then(|| PyTuple::new(py, shape.strides.iter().map(|stride| stride * size)));
    interface.set_item("version", 3)?;
    interface.set_item("data", data)?;
    interface
        .set_item("typestr", format!("{}{}{size}", if size == 1 { '|' } else { '<' }, shape.element.kind))?;
    interface.set_item("shape", PyTuple::new(py, &shape.sizes)?)?;
    interface.set_item("strides", strides.transpose()?)?;
    interface.set_item("stream", crate::device::raw(stream))?;
    Ok(interface)
}
