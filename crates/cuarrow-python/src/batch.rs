//! Columns of one length, with a schema.

use std::iter;
use std::sync::Arc;

use cuarrow::arrow::datatypes as arrow;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::column::ffi::{as_batch, as_struct, field_of, schema_of};
use pyo3::exceptions::{PyIndexError, PyKeyError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::array::{Array, bounds, refuse_pickling, refuse_values, settle_for_nbytes};
use crate::capsules::{Pair, array_capsules, schema_capsule, stream_capsule};
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::host::HostBatch;
use crate::place::{context, place};
use crate::requested::cast_on_device;
use crate::resources::Resource;
use crate::types::{Schema, describe};
use crate::waiting::{detached, settle_with};

/// An immutable Arrow record batch whose columns are on a device. Make one with `cuarrow.record_batch`.
#[pyclass(module = "cuarrow", frozen, weakref)]
pub struct RecordBatch(pub DeviceRecordBatch);

#[derive(FromPyObject)]
enum Key {
    #[pyo3(annotation = "str")]
    Name(String),
    #[pyo3(annotation = "int")]
    Position(isize),
}

impl RecordBatch {
    fn position(&self, key: Key) -> PyResult<usize> {
        let count = self.0.num_columns();
        match key {
            Key::Name(name) => self.0.index_of(&name).map_err(|error| PyKeyError::new_err(error.to_string())),
            Key::Position(position) => usize::try_from(position)
                .ok()
                .or(count.checked_add_signed(position))
                .filter(|&position| position < count)
                .ok_or_else(|| PyIndexError::new_err(format!("there is no column {position} of {count}"))),
        }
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
    fn _from_array(array: &Array) -> Raises<Self> {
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

    /// The names and types.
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
            settle_for_nbytes(self.0.columns(), &ctx).and_then(|()| self.0.nbytes(&ctx))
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

    /// The device. A batch with no buffers has none.
    #[getter]
    fn device(&self) -> Option<Device> {
        self.0.device().cloned().map(Device)
    }

    /// The columns with these names or positions, with no copy.
    fn project(&self, columns: Vec<Key>) -> Raises<Self> {
        let positions = columns.into_iter().map(|key| self.position(key)).collect::<PyResult<Vec<_>>>()?;
        Ok(Self(self.0.project(&positions)?))
    }

    /// Up to `length` rows from `offset`, with no copy.
    #[pyo3(signature = (offset=0, length=None))]
    fn slice(&self, offset: usize, length: Option<usize>) -> Raises<Self> {
        let (offset, length) = bounds(offset, length, self.0.num_rows());
        Ok(Self(self.0.slice(offset, length)?))
    }

    /// Downloads and validates the values, for `pyarrow.record_batch`, Polars, DuckDB or any other reader of Arrow.
    #[pyo3(signature = (*, ctx=None))]
    fn to_host(&self, py: Python<'_>, ctx: Option<&ExecContext>) -> Raises<HostBatch> {
        let download = || {
            let ctx = context(self.0.device(), ctx, None)?;
            settle_with(ctx.stream(), &self.0).and_then(|()| self.0.to_host(&ctx))
        };
        detached(py, download).map(HostBatch)
    }

    /// The same batch with every buffer on `out`. Only those that are elsewhere are copied, and only for its rows.
    #[pyo3(signature = (*, ctx=None, out=None))]
    fn ensure_on(&self, py: Python<'_>, ctx: Option<&ExecContext>, out: Option<&Resource>) -> Raises<Self> {
        detached(py, || place(self.0.device(), ctx, out).and_then(|(ctx, out)| self.0.ensure_on(&ctx, &out)))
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
    ) -> Raises<Pair<'py>> {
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

    fn __getitem__(&self, key: Key) -> PyResult<Array> {
        let position = self.position(key)?;
        Ok(Array::new(self.0.columns()[position].clone(), &self.0.schema().fields()[position]))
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

    fn __repr__(&self) -> String {
        let device = self.0.device().map(|device| format!(" on {device}")).unwrap_or_default();
        format!("<cuarrow.RecordBatch of {} rows{device}: {}>", self.0.num_rows(), describe(&self.0.schema()))
    }
}
