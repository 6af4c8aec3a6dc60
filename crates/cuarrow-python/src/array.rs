//! One column.

use std::sync::Arc;

use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::column::DeviceArray;
use cuarrow::memory::__private::hold_for;
use cuarrow::testing::HoldsBuffers;
use cuarrow::{Result, memory as core};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::capsules::{Pair, array_capsules};
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::host::HostArray;
use crate::place::{context, place};
use crate::requested::cast_on_device;
use crate::resources::Resource;
use crate::tensor::dlpack::{DeviceCode, device_code};
use crate::tensor::export::{self, Asked};
use crate::types::DataType;
use crate::waiting::{detached, settle_with};

/// An immutable Arrow array whose values are on a device. Make one with `cuarrow.array`.
#[pyclass(module = "cuarrow", frozen, weakref)]
pub struct Array {
    pub array: DeviceArray,
    /// It names an extension type.
    pub field: FieldRef,
}

impl Array {
    pub fn new(array: DeviceArray, field: &FieldRef) -> Self {
        Self { array: array.with_ordered(field.dict_is_ordered() == Some(true)), field: field.clone() }
    }

    /// Another array of this one's type, which may have nulls.
    pub fn like(&self, array: DeviceArray) -> Self {
        Self::new(array, &Arc::new((*self.field).clone().with_nullable(true)))
    }

    pub fn hold_for(&self, stream: &core::Stream) -> Result<()> {
        let mut outcome = Ok(());
        self.array.for_each_buffer(&mut |buffer| outcome = outcome.clone().and(hold_for(buffer, stream)));
        outcome
    }
}

/// `length` rows from `offset`, cut short at the end as Python's slices are.
pub fn bounds(offset: usize, length: Option<usize>, rows: usize) -> (usize, usize) {
    let offset = offset.min(rows);
    (offset, length.unwrap_or(rows).min(rows - offset))
}

pub fn refuse_pickling() -> PyErr {
    PyTypeError::new_err(
        "device memory cannot be pickled: put the batch on a cuarrow.Server and pass its ticket, or use to_host()",
    )
}

pub fn refuse_values() -> PyErr {
    PyTypeError::new_err(
        "the values are on the device: pass to_host() to pyarrow, or a column to from_dlpack",
    )
}

#[pymethods]
impl Array {
    /// The type.
    #[getter]
    fn r#type(&self) -> DataType {
        DataType(self.field.clone())
    }

    /// The device. An array with no buffers has none.
    #[getter]
    fn device(&self) -> Option<Device> {
        self.array.device().cloned().map(Device)
    }

    /// Up to `length` rows from `offset`, with no copy.
    #[pyo3(signature = (offset=0, length=None))]
    fn slice(&self, offset: usize, length: Option<usize>) -> Raises<Self> {
        let (offset, length) = bounds(offset, length, self.array.len());
        Ok(Self::new(self.array.slice(offset, length)?, &self.field))
    }

    /// Downloads and validates the values, for `pyarrow.array` or any other reader of Arrow.
    #[pyo3(signature = (*, ctx=None))]
    fn to_host(&self, py: Python<'_>, ctx: Option<&ExecContext>) -> Raises<HostArray> {
        let download = || {
            let ctx = context(self.array.device(), ctx, None)?;
            settle_with(ctx.stream(), &self.array).and_then(|()| self.array.to_host(&ctx))
        };
        Ok(HostArray(detached(py, download)?, self.field.clone()))
    }

    /// The same array with every buffer on `out`. Only those that are elsewhere are copied, and only for its rows.
    #[pyo3(signature = (*, ctx=None, out=None))]
    fn ensure_on(&self, py: Python<'_>, ctx: Option<&ExecContext>, out: Option<&Resource>) -> Raises<Self> {
        let copy =
            || place(self.array.device(), ctx, out).and_then(|(ctx, out)| self.array.ensure_on(&ctx, &out));
        Ok(Self::new(detached(py, copy)?, &self.field))
    }

    /// Makes `stream` wait for the array's writes, and keeps its memory until that stream has finished with it.
    ///
    /// DLPack does this for its consumer's stream, and the CUDA array interface for the default stream. Another library's
    /// stream is kept for as long as the memory, so reuse such streams, and give them no owner that refers to the array.
    fn use_on(&self, stream: &Stream) -> Raises<()> {
        Ok(self.hold_for(&stream.0)?)
    }

    #[pyo3(signature = (requested_schema=None, *, stream=None, **kwargs))]
    fn __arrow_c_device_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
        stream: Option<&Stream>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Pair<'py>> {
        let cast = cast_on_device(this, &this.get().field, requested_schema)?;
        array_capsules(this.py(), (&cast.get().array, &cast.get().field), stream, kwargs)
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
        export::array_capsule(py, self, Asked { stream, max_version, dl_device, copy })
    }

    fn __dlpack_device__(&self) -> Raises<DeviceCode> {
        Ok(device_code(context(self.array.device(), None, None)?.device()))
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        export::array_interface(py, self)
    }

    /// Without this, NumPy would wrap the array as an object.
    #[pyo3(signature = (*_args, **_kwargs))]
    fn __array__(
        &self,
        py: Python<'_>,
        _args: &Bound<'_, PyAny>,
        _kwargs: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        // CuPy and JAX end up here when the column has no CUDA array interface, and would hide the reason.
        match export::view(py, self) {
            Err(reason) => Err(PyTypeError::new_err(format!("{reason}; or pass to_host() to pyarrow"))),
            Ok(_) => Err(refuse_values()),
        }
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(refuse_pickling())
    }

    fn __len__(&self) -> usize {
        self.array.len()
    }

    fn __repr__(&self) -> String {
        let device = self.array.device().map(|device| format!(" on {device}")).unwrap_or_default();
        format!("<cuarrow.Array of {} rows of {}{device}>", self.array.len(), self.array.data_type())
    }
}
