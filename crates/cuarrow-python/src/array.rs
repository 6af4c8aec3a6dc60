//! One column.

use std::slice;
use std::sync::Arc;

use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::column::DeviceArray;
use cuarrow::column::HoldsBuffers;
use cuarrow::column::parts::nbytes_waits;
use cuarrow::memory::foreign::hold_for;
use cuarrow::{Result, memory as core};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::buffer::Buffer;
use crate::capsules::{Pair, array_capsules};
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::host::HostArray;
use crate::interpreter::call_in;
use crate::parts::{self, Counts};
use crate::place::{context, place};
use crate::requested::cast_on_device;
use crate::resources::Resource;
use crate::tensor::dlpack::{DeviceCode, device_code};
use crate::tensor::export::{self, Asked};
use crate::types::{DataType, field_from};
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

/// Waits for what `nbytes` will read of these arrays, in a way that Ctrl-C can end.
pub fn settle_for_nbytes(arrays: &[DeviceArray], ctx: &core::ExecContext) -> Result<()> {
    let read: Vec<_> = arrays.iter().filter(|array| nbytes_waits(array.data_type())).cloned().collect();
    if read.is_empty() { Ok(()) } else { settle_with(ctx.stream(), &read) }
}

pub fn refuse_pickling() -> PyErr {
    PyTypeError::new_err(
        "device memory cannot be pickled, since the bytes would outlive it: multiprocessing's queues, pipes and pools take \
         batches and arrays as they are; otherwise put the batch on a cuarrow.Server and pass its ticket, or pass to_host() to pyarrow",
    )
}

pub fn refuse_values() -> PyErr {
    PyTypeError::new_err(
        "the values are on the device: pass to_host() to pyarrow, or a column to from_dlpack",
    )
}

#[pymethods]
impl Array {
    /// Makes an array from buffers in Arrow's layout, as pyarrow does: the validity bits or None, and then the others.
    ///
    /// Each is a `Buffer`, an array with no nulls (for its values), a `WritableArray` (which this freezes), a tensor or bytes.
    /// Booleans give bits. What is on the device is not copied, so do not write to it again. The rest is uploaded to `out`.
    /// A dictionary's values are its one child.
    ///
    /// Sizes are checked now, and contents when cuarrow first uses them. A `null_count` other than -1 is trusted.
    #[staticmethod]
    #[pyo3(signature = (r#type, length, buffers, null_count=-1, offset=0, children=None, *, ctx=None, out=None))]
    #[pyo3(
        text_signature = "(type, length, buffers, null_count=-1, offset=0, children=None, *, ctx=None, out=None)"
    )]
    #[expect(clippy::too_many_arguments, reason = "they are pyarrow's, with `ctx` and `out`")]
    fn from_buffers<'py>(
        r#type: &Bound<'py, PyAny>,
        length: i64,
        buffers: Vec<Bound<'py, PyAny>>,
        null_count: i64,
        offset: i64,
        children: Option<Vec<Bound<'py, Self>>>,
        ctx: Option<&Bound<'py, ExecContext>>,
        out: Option<&Bound<'py, Resource>>,
    ) -> Raises<Self> {
        let (field, counts) = (field_from(r#type)?, Counts::new(length, offset, null_count)?);
        let children = children.unwrap_or_default();
        type WithWidth<'py> = (Option<Bound<'py, Buffer>>, usize);
        let (buffers, device): (Vec<WithWidth>, Bound<'py, Device>) =
            call_in(r#type.py(), ("cuarrow._buffers", "to_buffers"), (buffers, &children, ctx, out))?
                .extract()?;
        let (buffers, widths): (_, Vec<_>) = buffers
            .into_iter()
            .map(|(buffer, width)| (buffer.map(|buffer| buffer.get().0.clone()), width))
            .unzip();
        parts::check_widths(field.data_type(), &widths)?;
        let children = children.iter().map(|child| child.get().array.clone()).collect();
        Ok(parts::assemble(&field, counts, buffers, children, &device.get().0)?)
    }

    /// The validity bits or None, the other buffers, and then those of the children, as in pyarrow. Nothing is copied.
    ///
    /// A slice has the buffers of its whole array: see `offset`. If the array came from buffers or from another process,
    /// call `compute.validate` before your kernel relies on their contents.
    fn buffers(&self) -> Vec<Option<Buffer>> {
        parts::buffers(&self.array)
    }

    /// The rows in the buffers that come before this array's first. It also applies to the children of a struct, a fixed-size
    /// list and a sparse union.
    #[getter]
    fn offset(&self) -> usize {
        self.array.offset()
    }

    /// The children, whole even for a slice, as `from_buffers` takes them. A dictionary's one child is its values.
    #[getter]
    fn children(&self) -> Vec<Self> {
        parts::children(&self.array)
    }

    /// The bytes that the rows refer to, as pyarrow counts them.
    ///
    /// This waits for the device if the type has strings, binaries, lists, maps, dense unions or runs in it.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || {
            let ctx = context(self.array.device(), None, None)?;
            settle_for_nbytes(slice::from_ref(&self.array), &ctx).and_then(|()| self.array.nbytes(&ctx))
        })
    }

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
