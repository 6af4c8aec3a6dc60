//! One column.

use std::slice;
use std::sync::Arc;

use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::column::DeviceArray;
use cuarrow::column::HoldsBuffers;
use cuarrow::column::parts::nbytes_reads_device;
use cuarrow::memory::foreign::hold_for_stream;
use cuarrow::{Result, memory as core};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::PyDict;

use crate::arguments::{clamped_range, list, row_position, row_range};
use crate::buffer::Buffer;
use crate::capsules::{CapsulePair, array_capsules};
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::host::HostArray;
use crate::interpreter::{Any, call_in};
use crate::parts::{self, Counts};
use crate::pickling::refuse_pickling;
use crate::place::{context, context_and_output};
use crate::requested::cast_on_device;
use crate::resources::Resource;
use crate::tensor::dlpack::{DeviceCode, device_code};
use crate::tensor::export::{self, DlpackRequest};
use crate::types::{DataType, field_from, unnamed};
use crate::value::{check_one_row, compare, python_number, python_value, truth};
use crate::waiting::{detached, wait_for_inputs};

/// An immutable Arrow array whose values are on a device. Make one with `cuarrow.array`.
///
/// `array[a:b]` is a slice that copies nothing. `array[i]` downloads one row, and gives it as a pyarrow scalar.
#[pyclass(module = "cuarrow", frozen, weakref, mapping)]
pub struct Array {
    pub array: DeviceArray,
    /// The field holds what the array's own type lacks, such as the name of an extension type.
    pub field: FieldRef,
    /// Whether this is the one row that `compute.sum` or the like gave, which `bool` treats as a value.
    pub is_reduction: bool,
}

impl Array {
    pub fn new(array: DeviceArray, field: &FieldRef) -> Self {
        Self {
            array: array.with_ordered(field.dict_is_ordered() == Some(true)),
            field: field.clone(),
            is_reduction: false,
        }
    }

    /// An array that has no name and no extension type.
    pub fn unnamed(array: DeviceArray) -> Self {
        let field = (*unnamed(array.data_type())).clone().with_dict_is_ordered(array.is_ordered());
        Self::new(array, &field.into())
    }

    /// Another array of this one's type, which may have nulls.
    pub fn with_same_type(&self, array: DeviceArray) -> Self {
        Self::new(array, &Arc::new((*self.field).clone().with_nullable(true)))
    }

    pub fn hold_for_stream(&self, stream: &core::Stream) -> Result<()> {
        let mut outcome = Ok(());
        self.array
            .for_each_buffer(&mut |buffer| outcome = outcome.clone().and(hold_for_stream(buffer, stream)));
        outcome
    }
}

/// Waits for what `nbytes` will read of these arrays, in a way that Ctrl-C can end.
pub fn wait_for_nbytes(arrays: &[DeviceArray], ctx: &core::ExecContext) -> Result<()> {
    let read: Vec<_> =
        arrays.iter().filter(|array| nbytes_reads_device(array.data_type())).cloned().collect();
    if read.is_empty() { Ok(()) } else { wait_for_inputs(ctx.stream(), &read) }
}

pub fn refuse_values() -> PyErr {
    PyTypeError::new_err(
        "the values are on the device: use to_pyarrow(), to_pandas() or to_numpy(), or pass a column to from_dlpack",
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
        buffers: Any<'_, 'py>,
        null_count: i64,
        offset: i64,
        children: Option<Vec<Bound<'py, Self>>>,
        ctx: Option<&Bound<'py, ExecContext>>,
        out: Option<&Bound<'py, Resource>>,
    ) -> Raises<Self> {
        let (field, counts) = (field_from(r#type)?, Counts::new(length, offset, null_count)?);
        let children = children.unwrap_or_default();
        let buffers: Vec<Bound<'py, PyAny>> = list("buffers takes a list", buffers)?;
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

    /// Returns the validity bits or None, the other buffers, and then those of the children, as in pyarrow. Nothing is copied.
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
            wait_for_nbytes(slice::from_ref(&self.array), &ctx).and_then(|()| self.array.nbytes(&ctx))
        })
    }

    /// The Arrow type of the values.
    #[getter]
    fn r#type(&self) -> DataType {
        DataType(self.field.clone())
    }

    /// The device that holds the buffers. It is None for an array that has no buffers.
    #[getter]
    fn device(&self) -> Option<Device> {
        self.array.device().cloned().map(Device)
    }

    /// Returns up to `length` rows from `offset`, with no copy.
    #[pyo3(signature = (offset=0, length=None))]
    fn slice(&self, offset: usize, length: Option<usize>) -> Raises<Self> {
        let (offset, length) = clamped_range(offset, length, self.array.len());
        Ok(Self::new(self.array.slice(offset, length)?, &self.field))
    }

    /// Downloads and validates the values, for `pyarrow.array` or any other reader of Arrow.
    #[pyo3(signature = (*, ctx=None))]
    fn to_host(&self, py: Python<'_>, ctx: Option<&ExecContext>) -> Raises<HostArray> {
        let download = || {
            let ctx = context(self.array.device(), ctx, None)?;
            wait_for_inputs(ctx.stream(), &self.array).and_then(|()| self.array.to_host(&ctx))
        };
        Ok(HostArray {
            is_reduction: self.is_reduction,
            array: detached(py, download)?,
            field: self.field.clone(),
        })
    }

    /// Downloads the array, and returns it as a `pyarrow.Array`.
    #[pyo3(signature = (*, ctx=None))]
    fn to_pyarrow<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pyarrow"), (self.to_host(py, ctx)?,))?)
    }

    /// Downloads the array, and returns it as a pandas `Series`. The `options` are those of pyarrow's `to_pandas`.
    #[pyo3(signature = (*, ctx=None, **options))]
    fn to_pandas<'py>(
        &self,
        py: Python<'py>,
        ctx: Option<&ExecContext>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pandas"), (self.to_host(py, ctx)?, options))?)
    }

    /// Downloads the array, and returns it as the NumPy array that pyarrow's `to_numpy` gives.
    ///
    /// Integers with nulls become floats with NaN, and text becomes objects. `zero_copy_only=True` refuses such conversions.
    /// The result may be read-only, unless you pass `writable=True`.
    #[pyo3(signature = (*, zero_copy_only=false, writable=false, ctx=None))]
    fn to_numpy<'py>(
        &self,
        py: Python<'py>,
        zero_copy_only: bool,
        writable: bool,
        ctx: Option<&ExecContext>,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(
            py,
            ("cuarrow._export", "array_to_numpy"),
            (self.to_host(py, ctx)?, zero_copy_only, writable),
        )?)
    }

    /// Downloads the value of an array that has one row, such as the result of `compute.sum`. A null gives None.
    ///
    /// `int(array)` and `float(array)` convert that value. Dates, times, decimals and nested values need pyarrow.
    #[pyo3(signature = (*, ctx=None))]
    pub fn as_py<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyAny>> {
        check_one_row(self.array.len())?;
        python_value(py, self.to_host(py, ctx)?)
    }

    /// Does the same as `as_py`, under the name that NumPy and PyTorch use.
    fn item<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        self.as_py(py, None)
    }

    fn __int__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        python_number("int", self.item(py)?)
    }

    fn __float__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        python_number("float", self.item(py)?)
    }

    fn __bool__(&self, py: Python<'_>) -> Raises<bool> {
        truth(self.array.len(), self.array.data_type(), self.is_reduction, || self.item(py))
    }

    fn __richcmp__<'py>(&self, other: Any<'_, 'py>, operator: CompareOp) -> Raises<Bound<'py, PyAny>> {
        compare(self.array.len(), || self.item(other.py()), other, operator)
    }

    /// Defining comparisons removes Python's default hash. This restores a hash of the object's identity.
    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr()
    }

    fn __getitem__<'py>(&self, key: Any<'_, 'py>) -> Raises<Bound<'py, PyAny>> {
        let (py, rows) = (key.py(), self.array.len());
        if let Some((offset, length)) = row_range(key, rows)? {
            return Ok(self.slice(offset, Some(length))?.into_bound_py_any(py)?);
        }
        let row = self.slice(row_position(key, rows)?, Some(1))?.to_host(py, None)?;
        Ok(call_in(py, ("cuarrow._export", "to_scalar"), (row,))?)
    }

    /// Returns the same array with every buffer on `out`.
    ///
    /// Only the buffers that are elsewhere are copied, and only the parts that the rows use.
    #[pyo3(signature = (*, ctx=None, out=None))]
    fn ensure_on(&self, py: Python<'_>, ctx: Option<&ExecContext>, out: Option<&Resource>) -> Raises<Self> {
        let copy = || {
            context_and_output(self.array.device(), ctx, out)
                .and_then(|(ctx, out)| self.array.ensure_on(&ctx, &out))
        };
        Ok(Self::new(detached(py, copy)?, &self.field))
    }

    /// Makes `stream` wait for the array's writes, and keeps its memory until that stream has finished with it.
    ///
    /// DLPack does this for its consumer's stream, and the CUDA array interface for the default stream. Another library's
    /// stream is kept for as long as the memory, so reuse such streams, and give them no owner that refers to the array.
    fn use_on(&self, stream: &Stream) -> Raises<()> {
        Ok(self.hold_for_stream(&stream.0)?)
    }

    #[pyo3(signature = (requested_schema=None, *, stream=None, **kwargs))]
    fn __arrow_c_device_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
        stream: Option<&Stream>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Raises<CapsulePair<'py>> {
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
        export::array_capsule(py, self, DlpackRequest { stream, max_version, dl_device, copy })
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
            Err(reason) => Err(PyTypeError::new_err(format!("{reason}; or download it with to_numpy()"))),
            Ok(_) => Err(refuse_values()),
        }
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(refuse_pickling())
    }

    fn __len__(&self) -> usize {
        self.array.len()
    }

    fn __repr__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "array_text"), (this,))
    }

    /// Returns the first rows as an HTML table, which notebooks show.
    fn _repr_html_<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "array_html"), (this,))
    }
}
