//! The bytes behind a column.

use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::DeviceArray;
use cuarrow::column::parts::{Layout, dense_array};
use cuarrow::memory::foreign::hold_for_stream;
use cuarrow::{Result, compute, memory as core};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::arguments::clamped_range;
use crate::array::Array;
use crate::device::{Device, ExecContext, Stream};
use crate::error::{Raises, invalid};
use crate::pickling::refuse_pickling;
use crate::place::{context, context_and_output};
use crate::resources::Resource;
use crate::tensor::dlpack::{DeviceCode, device_code};
use crate::tensor::export::{self, DlpackRequest};
use crate::types::{field_from, unnamed};
use crate::waiting::{detached, wait_for_inputs, wait_for_stream};

/// Immutable bytes on a device, such as a column's offsets. Get them from `Array.buffers`.
///
/// As a tensor, it is a column of uint8, and follows the same rules.
#[pyclass(module = "cuarrow", frozen, weakref)]
pub struct Buffer(pub(crate) core::Buffer);

impl Buffer {
    fn as_column(&self) -> Raises<Array> {
        let bytes = dense_array(&DataType::UInt8, self.0.len(), self.0.clone())?;
        Ok(Array::new(bytes, &unnamed(&DataType::UInt8)))
    }
}

/// The bytes of just the rows of a column that has one buffer of values.
fn values_of(array: &DeviceArray, ctx: &core::ExecContext) -> Result<core::Buffer> {
    let (data_type, first, len) = (array.data_type(), array.offset(), array.len());
    let values = match (Layout::of(data_type)?, data_type) {
        (Layout::Fixed(element), _) => {
            array.buffers()[0].slice(first * element.width, len * element.width)?
        }
        (Layout::Bits, _) if first.is_multiple_of(8) => {
            array.buffers()[0].slice(first / 8, len.div_ceil(8))?
        }
        (Layout::Bits, _) => {
            return Err(invalid(format!(
                "these booleans start at bit {first}, and a buffer must start at a whole byte"
            )));
        }
        (Layout::StructOrFixedList(each), DataType::FixedSizeList(..)) => {
            values_of(&array.children()[0].slice(first * each, len * each)?, ctx)?
        }
        _ => {
            return Err(invalid(format!(
                "an array of {data_type} is not one buffer: pass one of its buffers()"
            )));
        }
    };
    if array.known_null_count().is_none() {
        wait_for_inputs(ctx.stream(), array)?;
    }
    match compute::null_count(array, ctx)? {
        0 => Ok(values),
        _ => Err(invalid("an array with nulls is not one buffer: pass one of its buffers()")),
    }
}

#[pymethods]
impl Buffer {
    #[staticmethod]
    fn _from_values(py: Python<'_>, array: &Array, ctx: &ExecContext) -> Raises<(Self, usize)> {
        let width = array.array.data_type().primitive_width().unwrap_or(1);
        Ok((Self(detached(py, || values_of(&array.array, &ctx.0))?), width))
    }

    #[staticmethod]
    fn _from_bytes(py: Python<'_>, data: &[u8], ctx: &ExecContext, out: Option<&Resource>) -> Raises<Self> {
        let upload = || {
            let (ctx, out) = context_and_output(None, Some(ctx), out)?;
            wait_for_stream(ctx.stream()).and_then(|()| core::Buffer::from_host(data, &ctx, &out))
        };
        detached(py, upload).map(Self)
    }

    /// The number of bytes, which is also its `len`.
    #[getter]
    fn size(&self) -> usize {
        self.0.len()
    }

    /// The address of the first byte. Before a kernel reads through it, call `use_on` with the kernel's stream.
    #[getter]
    fn address(&self) -> usize {
        self.0.address()
    }

    /// The device that holds the bytes.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// Returns up to `length` bytes from `offset`, with no copy.
    #[pyo3(signature = (offset=0, length=None))]
    fn slice(&self, offset: usize, length: Option<usize>) -> Raises<Self> {
        let (offset, length) = clamped_range(offset, length, self.0.len());
        Ok(Self(self.0.slice(offset, length)?))
    }

    /// Returns the bytes as a column of a fixed-width type such as "int32", with no copy. It has as many whole values as fit.
    fn view(&self, r#type: &Bound<'_, PyAny>) -> Raises<Array> {
        let field = field_from(r#type)?;
        let data_type = field.data_type();
        let rows = match Layout::of(data_type)? {
            Layout::Fixed(element) if element.width > 0 => self.0.len() / element.width,
            Layout::Bits => self.0.len().saturating_mul(8),
            _ => {
                return Err(invalid(format!(
                    "a buffer can be viewed as values of a fixed width, not as {data_type}"
                ))
                .into());
            }
        };
        Ok(Array::new(dense_array(data_type, rows, self.0.clone())?, &field))
    }

    /// Downloads the buffer, and returns it as `bytes`.
    #[pyo3(signature = (*, ctx=None))]
    fn to_pybytes<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyBytes>> {
        let download = || {
            let ctx = context(Some(self.0.device()), ctx, None)?;
            wait_for_inputs(ctx.stream(), &self.0).and_then(|()| self.0.to_host(&ctx))
        };
        Ok(PyBytes::new(py, &detached(py, download)?))
    }

    /// Makes `stream` wait for the buffer's writes, and keeps its memory for that stream, as `Array.use_on` does.
    fn use_on(&self, stream: &Stream) -> Raises<()> {
        Ok(hold_for_stream(&self.0, &stream.0)?)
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
        export::array_capsule(py, &self.as_column()?, DlpackRequest { stream, max_version, dl_device, copy })
    }

    fn __dlpack_device__(&self) -> DeviceCode {
        device_code(self.0.device())
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        export::array_interface(py, &self.as_column()?)
    }

    /// Without this, NumPy would wrap the buffer as an object.
    #[pyo3(signature = (*_args, **_kwargs))]
    fn __array__(&self, _args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "the bytes are on the device: pass the buffer to from_dlpack, or use to_pybytes()",
        ))
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(refuse_pickling())
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<cuarrow.Buffer of {} bytes on {}>", self.0.len(), self.0.device())
    }
}
