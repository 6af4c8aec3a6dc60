//! What `to_host` returns: Arrow data in CPU memory, for other libraries to take with no further copy.

use cuarrow::arrow::array::{Array, ArrayRef, RecordBatch, StructArray};
use cuarrow::arrow::datatypes::{Field, FieldRef};
use cuarrow::arrow::ffi::FFI_ArrowArray;
use cuarrow::column::ffi::{ArrowArrayStream, field_of};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsules::{Pair, schema_capsule};
use crate::error::Raises;
use crate::interpreter::{Any, call, call_in};
use crate::requested;

/// Exports `array`, which is what `data` holds.
fn capsules<'py>(
    data: Any<'_, 'py>,
    array: &dyn Array,
    field: &Field,
    requested: Option<Any<'_, 'py>>,
) -> Raises<Pair<'py>> {
    if let Some(cast) = requested::cast(data, field, requested)? {
        return Ok(call(&cast.getattr("__arrow_c_array__")?, ())?.extract()?);
    }
    let py = data.py();
    Ok((
        schema_capsule(py, field)?,
        PyCapsule::new_with_value(py, FFI_ArrowArray::new(&array.to_data()), c"arrow_array")?,
    ))
}

/// A downloaded array. Pass it to `pyarrow.array`, `polars.Series` or the like.
#[pyclass(module = "cuarrow", frozen)]
pub struct HostArray(pub ArrayRef, pub FieldRef);

#[pymethods]
impl HostArray {
    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<Pair<'py>> {
        capsules(this, &this.get().0, &this.get().1, requested_schema)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<cuarrow.HostArray: {:?}>", self.0)
    }
}

/// A downloaded batch. Pass it to `pyarrow.record_batch`, `polars.DataFrame`, a DuckDB query or the like.
#[pyclass(module = "cuarrow", frozen)]
pub struct HostBatch(pub RecordBatch);

#[pymethods]
impl HostBatch {
    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(self.0.schema_ref()))
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<Pair<'py>> {
        let batch = &this.get().0;
        capsules(this, &StructArray::from(batch.clone()), &field_of(batch.schema_ref()), requested_schema)
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (batch, field) = (&this.get().0, field_of(this.get().0.schema_ref()));
        if let Some(cast) = requested::cast(this, &field, requested_schema)? {
            let table = call_in(this.py(), ("pyarrow", "table"), (cast,))?;
            return Ok(call(&table.getattr("__arrow_c_stream__")?, ())?.cast_into()?);
        }
        let array = FFI_ArrowArray::new(&StructArray::from(batch.clone()).to_data());
        PyCapsule::new_with_value(this.py(), ArrowArrayStream::once(field, array), c"arrow_array_stream")
    }

    fn __len__(&self) -> usize {
        self.0.num_rows()
    }

    fn __repr__(&self) -> String {
        format!(
            "<cuarrow.HostBatch of {} rows: {}>",
            self.0.num_rows(),
            crate::types::describe(self.0.schema_ref())
        )
    }
}
