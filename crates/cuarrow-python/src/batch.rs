//! Columns of one length, with a schema.

use std::iter;
use std::sync::Arc;

use cuarrow::arrow::datatypes as arrow;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::column::ffi::{as_batch, as_struct, field_of, schema_of};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::arguments::{clamped_range, column_position, list, row_range};
use crate::array::{Array, refuse_values, wait_for_nbytes};
use crate::capsules::{CapsulePair, array_capsules, schema_capsule, stream_capsule};
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::host::HostBatch;
use crate::interpreter::{Any, call_in};
use crate::pickling::refuse_pickling;
use crate::place::{context, context_and_output};
use crate::requested::cast_on_device;
use crate::resources::Resource;
use crate::types::Schema;
use crate::value::{check_one_row, needs_one_column};
use crate::waiting::{detached, wait_for_inputs};

/// An immutable Arrow record batch whose columns are on a device. Make one with `cuarrow.record_batch`.
///
/// `batch[name]` and `batch[i]` give a column, and `batch[a:b]` gives some rows. None of them copies anything.
#[pyclass(module = "cuarrow", frozen, weakref)]
pub struct RecordBatch(pub DeviceRecordBatch);

impl RecordBatch {
    fn position(&self, key: Any<'_, '_>) -> PyResult<usize> {
        column_position(key, self.0.num_columns(), |name| self.0.index_of(name))
    }

    fn as_requested<'py>(
        this: &Bound<'py, Self>,
        requested: Option<&Bound<'py, PyAny>>,
    ) -> Raises<DeviceRecordBatch> {
        Ok(cast_on_device(this, &field_of(&this.get().0.schema()), requested)?.get().0.clone())
    }
}

#[pymethods]
impl RecordBatch {
    #[staticmethod]
    fn _from_columns(columns: Vec<(String, PyRef<'_, Array>)>) -> Raises<Self> {
        let fields: Vec<_> =
            columns.iter().map(|(name, column)| (*column.field).clone().with_name(name)).collect();
        let rows = columns.first().map_or(0, |(_, column)| column.array.len());
        let columns = columns.iter().map(|(_, column)| column.array.clone()).collect();
        Ok(Self(DeviceRecordBatch::from_parts(Arc::new(arrow::Schema::new(fields)), columns, rows)?))
    }

    /// A batch whose one column keeps its field as it is.
    #[staticmethod]
    pub fn _from_array(array: &Array) -> Raises<Self> {
        let schema = Arc::new(arrow::Schema::new([array.field.clone()]));
        Ok(Self(DeviceRecordBatch::from_parts(schema, vec![array.array.clone()], array.array.len())?))
    }

    #[staticmethod]
    fn _from_struct(py: Python<'_>, array: &Array, ctx: Option<&ExecContext>) -> Raises<Self> {
        detached(py, || {
            as_batch(&array.array, schema_of(&array.field)?, &context(array.array.device(), ctx, None)?)
        })
        .map(Self)
    }

    /// The batch as an array of structs, with no copy.
    fn _to_struct(&self) -> Raises<Array> {
        Ok(Array::new(as_struct(&self.0)?, &field_of(self.0.schema_ref()).into()))
    }

    /// The names and types of the columns.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.0.schema())
    }

    /// The number of rows, which is also its `len`.
    #[getter]
    fn num_rows(&self) -> usize {
        self.0.num_rows()
    }

    /// The number of columns.
    #[getter]
    fn num_columns(&self) -> usize {
        self.0.num_columns()
    }

    /// The sum of the columns' `nbytes`, which may wait for the device.
    #[getter]
    fn nbytes(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || {
            let ctx = context(self.0.device(), None, None)?;
            wait_for_nbytes(self.0.columns(), &ctx).and_then(|()| self.0.nbytes(&ctx))
        })
    }

    /// The columns, in the schema's order.
    #[getter]
    fn columns(&self) -> Vec<Array> {
        self.0
            .columns()
            .iter()
            .zip(self.0.schema().fields())
            .map(|(column, field)| Array::new(column.clone(), field))
            .collect()
    }

    /// The device that holds the columns. It is None for a batch that has no buffers.
    #[getter]
    fn device(&self) -> Option<Device> {
        self.0.device().cloned().map(Device)
    }

    /// Returns the columns with these names or positions, with no copy.
    fn project(&self, columns: Any<'_, '_>) -> Raises<Self> {
        let keys: Vec<Bound<'_, PyAny>> = list("project takes a list of names or positions", columns)?;
        let positions = keys.iter().map(|key| self.position(key)).collect::<PyResult<Vec<_>>>()?;
        Ok(Self(self.0.project(&positions)?))
    }

    /// Returns up to `length` rows from `offset`, with no copy.
    #[pyo3(signature = (offset=0, length=None))]
    fn slice(&self, offset: usize, length: Option<usize>) -> Raises<Self> {
        let (offset, length) = clamped_range(offset, length, self.0.num_rows());
        Ok(Self(self.0.slice(offset, length)?))
    }

    /// Downloads and validates the values, for `pyarrow.record_batch`, Polars, DuckDB or any other reader of Arrow.
    #[pyo3(signature = (*, ctx=None))]
    fn to_host(&self, py: Python<'_>, ctx: Option<&ExecContext>) -> Raises<HostBatch> {
        let download = || {
            let ctx = context(self.0.device(), ctx, None)?;
            wait_for_inputs(ctx.stream(), &self.0).and_then(|()| self.0.to_host(&ctx))
        };
        detached(py, download).map(HostBatch)
    }

    /// Downloads the batch, and returns it as a `pyarrow.RecordBatch`.
    #[pyo3(signature = (*, ctx=None))]
    fn to_pyarrow<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pyarrow"), (self.to_host(py, ctx)?,))?)
    }

    /// Downloads the batch, and returns it as a pandas `DataFrame`. The `options` are those of pyarrow's `to_pandas`.
    ///
    /// A batch that came from pandas gets its index and its dtypes back.
    #[pyo3(signature = (*, ctx=None, **options))]
    fn to_pandas<'py>(
        &self,
        py: Python<'py>,
        ctx: Option<&ExecContext>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pandas"), (self.to_host(py, ctx)?, options))?)
    }

    /// Downloads the batch, and returns it as a two-dimensional NumPy array, with one row for each of its rows.
    ///
    /// The columns are converted as by `Array.to_numpy`, and then to one dtype by NumPy's rules, as in `numpy.asarray` of a
    /// pyarrow batch.
    #[pyo3(signature = (*, ctx=None))]
    fn to_numpy<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "batch_to_numpy"), (self.to_host(py, ctx)?,))?)
    }

    /// Returns the values of a batch that has one row, as a dict from the columns' names.
    ///
    /// Each value is what `Array.as_py` gives.
    #[pyo3(signature = (*, ctx=None))]
    fn as_py<'py>(&self, py: Python<'py>, ctx: Option<&ExecContext>) -> Raises<Bound<'py, PyDict>> {
        check_one_row(self.0.num_rows())?;
        self.to_host(py, ctx)?.as_py(py)
    }

    /// Returns the value of a batch that has one row and one column.
    fn item<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        match &self.columns()[..] {
            [only] => only.as_py(py, None),
            all => Err(needs_one_column(all.len()).into()),
        }
    }

    /// Returns the same batch with every buffer on `out`.
    ///
    /// Only the buffers that are elsewhere are copied, and only the parts that the rows use.
    #[pyo3(signature = (*, ctx=None, out=None))]
    fn ensure_on(&self, py: Python<'_>, ctx: Option<&ExecContext>, out: Option<&Resource>) -> Raises<Self> {
        detached(py, || {
            context_and_output(self.0.device(), ctx, out).and_then(|(ctx, out)| self.0.ensure_on(&ctx, &out))
        })
        .map(Self)
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(&self.0.schema()))
    }

    #[pyo3(signature = (requested_schema=None, *, stream=None, **kwargs))]
    fn __arrow_c_device_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
        stream: Option<&Stream>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Raises<CapsulePair<'py>> {
        let batch = Self::as_requested(this, requested_schema)?;
        array_capsules(this.py(), (&as_struct(&batch)?, &field_of(&batch.schema())), stream, kwargs)
    }

    #[pyo3(signature = (requested_schema=None, *, stream=None, **kwargs))]
    fn __arrow_c_device_stream__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
        stream: Option<&Stream>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyCapsule>> {
        let batch = Self::as_requested(this, requested_schema)?;
        stream_capsule(
            this.py(),
            (batch.schema(), batch.device()),
            || Ok(iter::once(Ok(batch.clone()))),
            stream,
            kwargs,
        )
    }

    fn __getitem__<'py>(&self, key: Any<'_, 'py>) -> Raises<Bound<'py, PyAny>> {
        if let Some((offset, length)) = row_range(key, self.0.num_rows())? {
            return Ok(self.slice(offset, Some(length))?.into_bound_py_any(key.py())?);
        }
        let position = self.position(key)?;
        let column = Array::new(self.0.columns()[position].clone(), &self.0.schema_ref().fields()[position]);
        Ok(column.into_bound_py_any(key.py())?)
    }

    /// Without this, Python would iterate over the columns of something whose `len` counts rows.
    fn __iter__(&self) -> PyResult<()> {
        Err(refuse_values())
    }

    #[pyo3(signature = (*_args, **_kwargs))]
    fn __array__(&self, _args: &Bound<'_, PyAny>, _kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
        Err(refuse_values())
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(refuse_pickling())
    }

    fn __len__(&self) -> usize {
        self.0.num_rows()
    }

    fn __repr__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "batch_text"), (this,))
    }

    /// Returns the first rows as an HTML table, which notebooks show.
    fn _repr_html_<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "batch_html"), (this,))
    }
}
