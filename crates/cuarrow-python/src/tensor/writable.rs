//! A column that another library fills.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::column as core;
use cuarrow::memory::foreign::legacy_stream;
use dlpark::DlpackFlags;
use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::dlpack::{DeviceCode, Export, device_code};
use super::export::{DlpackRequest, check_on_gpu, interface, wait_if_on_host};
use super::shape::{Shape, field_for};
use crate::arguments::wrong_type;
use crate::array::Array;
use crate::device::ExecContext;
use crate::error::{Raised, Raises, invalid};
use crate::place::context_and_output;
use crate::resources::Resource;
use crate::types::{describe_type, field_from};
use crate::waiting::detached;

/// A column of zeros on `out`, to be filled as a tensor and then frozen. `shape` is its rows, or a tuple that starts with them.
///
/// Write it through DLPack or the CUDA array interface: on the context's stream, on a default stream, or on the stream for
/// which DLPack asked, which must then outlive this object. With `stream=-1`, wait for the context first: it writes the zeros.
#[pyclass(module = "cuarrow", frozen)]
pub struct WritableArray {
    array: Arc<core::WritableArray>,
    field: FieldRef,
    shape: Shape,
    is_frozen: AtomicBool,
}

/// A `shape` argument: a number of rows, or a sequence that starts with one.
fn sizes(shape: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let sizes: Vec<i64> =
        (shape.extract().map(|rows| vec![rows]).or_else(|_| shape.extract())).map_err(|_| {
            wrong_type("a shape is a number of rows, or a tuple of numbers that fit in 64 bits", shape)
        })?;
    let size = |size| {
        usize::try_from(size).map_err(|_| Raised::from(invalid(format!("a shape cannot have {size}"))).into())
    };
    sizes.into_iter().map(size).collect()
}

impl WritableArray {
    /// `None` once the column has been frozen.
    fn address(&self) -> Option<usize> {
        (!self.is_frozen.load(Ordering::Relaxed)).then(|| self.array.values().address())
    }
}

const FROZEN: &str = "the column has been frozen";

#[pymethods]
impl WritableArray {
    #[new]
    #[pyo3(signature = (r#type, shape, *, ctx=None, out=None))]
    fn new(
        r#type: &Bound<'_, PyAny>,
        #[pyo3(from_py_with = sizes)] shape: Vec<usize>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Self> {
        let (rows, row) = shape.split_first().ok_or_else(|| invalid("a column needs a number of rows"))?;
        let field = field_for(&field_from(r#type)?, row)?;
        let shape = Shape::of(&field, *rows)?;
        let array = detached(r#type.py(), || {
            context_and_output(None, ctx, out)
                .and_then(|(ctx, out)| core::WritableArray::new(field.data_type().clone(), *rows, &ctx, &out))
        })?;
        Ok(Self { array: Arc::new(array), field, shape, is_frozen: AtomicBool::new(false) })
    }

    /// Returns the column as an `Array`, with the values that the work queued so far writes. Do not write to it again.
    fn freeze(&self) -> Raises<Array> {
        self.is_frozen.store(true, Ordering::Relaxed);
        // SAFETY: no more tensors are given out, and the docstring asks that those which were be left alone.
        Ok(Array::new(unsafe { self.array.freeze() }?, &self.field))
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<DeviceCode>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (asked, values) = (DlpackRequest { stream, max_version, dl_device, copy }, self.array.values());
        let device = values.stream().device();
        if asked.copy == Some(true) || asked.other_device(device).is_some() {
            let message = format!("the column is on {device}, and writing to a copy would not fill it");
            return Err(PyBufferError::new_err(message));
        }
        let address = self.address().ok_or_else(|| PyBufferError::new_err(FROZEN))?;
        let consumer = asked.consumer(py, values.stream())?;
        detached(py, || match &consumer {
            Some(consumer) => values.use_on(consumer).and_then(|()| wait_if_on_host(consumer)),
            // Nothing waits, but `freeze` must still follow what is written on a default stream.
            None => values.keep_for(&legacy_stream(device)?),
        })?;
        Export { address, device, shape: &self.shape, owner: Box::new((self.array.clone(), consumer)) }
            .into_capsule(py, asked.flags(DlpackFlags::empty()))
    }

    fn __dlpack_device__(&self) -> DeviceCode {
        device_code(self.array.values().stream().device())
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (values, stream) = (self.array.values(), self.array.values().stream());
        check_on_gpu(Some(stream.device()))?;
        let address = self.address().ok_or_else(|| PyAttributeError::new_err(FROZEN))?;
        detached(py, || values.use_on(&legacy_stream(stream.device())?))?;
        interface(py, (address, false), &self.shape, stream)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (data_type, device) = (describe_type(py, &self.field)?, self.array.values().stream().device());
        let state = if self.address().is_none() { ", frozen" } else { "" };
        Ok(format!("<cuarrow.WritableArray of {} rows of {data_type} on {device}{state}>", self.__len__()))
    }

    fn __len__(&self) -> usize {
        self.shape.sizes[0]
    }
}
