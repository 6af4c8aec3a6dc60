//! What `to_host` returns: Arrow data in CPU memory, for other libraries to take with no further copy.

use cuarrow::arrow::array::{Array, ArrayRef, RecordBatch, StructArray};
use cuarrow::arrow::datatypes::{Field, FieldRef};
use cuarrow::arrow::ffi::FFI_ArrowArray;
use cuarrow::column::__private::{ArrowArrayStream, field_of};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::capsules::{Pair, schema_capsule};
use crate::error::Raises;

fn capsules<'py>(py: Python<'py>, array: &dyn Array, field: &Field) -> Raises<Pair<'py>> {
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
        &self,
        py: Python<'py>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<Pair<'py>> {
        _ = requested_schema;
        capsules(py, &self.0, &self.1)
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
        &self,
        py: Python<'py>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<Pair<'py>> {
        _ = requested_schema;
        capsules(py, &StructArray::from(self.0.clone()), &field_of(self.0.schema_ref()))
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        _ = requested_schema;
        let array = FFI_ArrowArray::new(&StructArray::from(self.0.clone()).to_data());
        PyCapsule::new_with_value(
            py,
            ArrowArrayStream::once(field_of(self.0.schema_ref()), array),
            c"arrow_array_stream",
        )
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
