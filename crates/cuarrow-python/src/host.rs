//! What `to_host` returns: Arrow data in CPU memory, for other libraries to take with no further copy.

use cuarrow::arrow::array::{Array, ArrayRef, RecordBatch, StructArray};
use cuarrow::arrow::datatypes::{Field, FieldRef};
use cuarrow::arrow::ffi::FFI_ArrowArray;
use cuarrow::column::ffi::{ArrowArrayStream, field_of};
use cuarrow::column::parts::ColumnNames;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::{PyCapsule, PyDict, PyIterator};

use crate::arguments::{column_position, row_position, row_range};
use crate::capsules::{CapsulePair, schema_capsule};
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call, call_in};
use crate::pickling::{Reduced, reduce_array, reduce_batch};
use crate::requested;
use crate::types::{DataType, Schema};
use crate::value::{check_one_row, compare, needs_one_column, python_number, python_value, truth};

/// Exports `array`, which is what `data` holds.
fn capsules<'py>(
    data: Any<'_, 'py>,
    array: &dyn Array,
    field: &Field,
    requested: Option<Any<'_, 'py>>,
) -> Raises<CapsulePair<'py>> {
    if let Some(cast) = requested::cast(data, field, requested)? {
        return Ok(call(&cast.getattr("__arrow_c_array__")?, ())?.extract()?);
    }
    let py = data.py();
    Ok((
        schema_capsule(py, field)?,
        PyCapsule::new_with_value(py, FFI_ArrowArray::new(&array.to_data()), c"arrow_array")?,
    ))
}

/// An array that `Array.to_host` has downloaded. Pass it to `pyarrow.array`, `polars.Series`, `numpy.asarray` or the like.
///
/// It is indexed as an `Array` is, and it can be pickled.
#[pyclass(module = "cuarrow", frozen, mapping)]
#[derive(Clone)]
pub struct HostArray {
    pub array: ArrayRef,
    pub field: FieldRef,
    /// Whether it was downloaded from the result of a reduction, which `bool` treats as a value.
    pub is_reduction: bool,
}

impl HostArray {
    fn slice(&self, offset: usize, length: usize) -> Self {
        Self { array: self.array.slice(offset, length), field: self.field.clone(), is_reduction: false }
    }
}

#[pymethods]
impl HostArray {
    /// The Arrow type of the values.
    #[getter]
    fn r#type(&self) -> DataType {
        DataType(self.field.clone())
    }

    /// The name of the column that this came from, which pandas gives to the series.
    #[getter]
    fn _name(&self) -> &str {
        self.field.name()
    }

    /// Returns the array as a `pyarrow.Array`.
    fn to_pyarrow<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pyarrow"), (self.clone(),))?)
    }

    /// Returns the array as a pandas `Series`. The `options` are those of pyarrow's `to_pandas`.
    #[pyo3(signature = (**options))]
    fn to_pandas<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pandas"), (self.clone(), options))?)
    }

    /// Returns the array as the NumPy array that pyarrow's `to_numpy` gives.
    ///
    /// Integers with nulls become floats with NaN, and text becomes objects. `zero_copy_only=True` refuses such conversions.
    /// The result may be read-only, unless you pass `writable=True`.
    #[pyo3(signature = (*, zero_copy_only=false, writable=false))]
    fn to_numpy<'py>(
        &self,
        py: Python<'py>,
        zero_copy_only: bool,
        writable: bool,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "array_to_numpy"), (self.clone(), zero_copy_only, writable))?)
    }

    /// Returns the value of an array that has one row, as `Array.as_py` does.
    fn as_py<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        python_value(py, self.clone())
    }

    /// Does the same as `as_py`, under the name that NumPy and PyTorch use.
    fn item<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        self.as_py(py)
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
        Ok(match row_range(key, rows)? {
            Some((offset, length)) => self.slice(offset, length).into_bound_py_any(py),
            None => call_in(py, ("cuarrow._export", "to_scalar"), (self.slice(row_position(key, rows)?, 1),)),
        }?)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Any<'_, 'py>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        call_in(py, ("cuarrow._export", "as_ndarray"), (self.clone(), dtype, copy))
    }

    /// pandas takes an object that cannot be iterated over for a single value.
    fn __iter__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyIterator>> {
        Ok(self.to_pyarrow(py)?.try_iter()?)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        reduce_array(py, self)
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<CapsulePair<'py>> {
        capsules(this, &this.get().array, &this.get().field, requested_schema)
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

/// A batch that `RecordBatch.to_host` has downloaded. Pass it to `pyarrow.record_batch`, `polars.DataFrame`, a DuckDB query
/// or the like.
///
/// It is indexed as a `RecordBatch` is, and it can be pickled.
#[pyclass(module = "cuarrow", frozen, mapping)]
#[derive(Clone)]
pub struct HostBatch(pub RecordBatch);

impl HostBatch {
    fn column(&self, position: usize) -> HostArray {
        HostArray {
            is_reduction: false,
            array: self.0.column(position).clone(),
            field: self.0.schema_ref().fields()[position].clone(),
        }
    }
}

#[pymethods]
impl HostBatch {
    /// The names and types of the columns.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.0.schema())
    }

    /// The number of rows, which is also the batch's `len`.
    #[getter]
    fn num_rows(&self) -> usize {
        self.0.num_rows()
    }

    /// The number of columns.
    #[getter]
    fn num_columns(&self) -> usize {
        self.0.num_columns()
    }

    /// The columns, in the schema's order.
    #[getter]
    fn columns(&self) -> Vec<HostArray> {
        (0..self.0.num_columns()).map(|position| self.column(position)).collect()
    }

    /// Returns the batch as a `pyarrow.RecordBatch`.
    fn to_pyarrow<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pyarrow"), (self.clone(),))?)
    }

    /// Returns the batch as a pandas `DataFrame`. The `options` are those of pyarrow's `to_pandas`.
    ///
    /// A batch that came from pandas gets its index and its dtypes back.
    #[pyo3(signature = (**options))]
    fn to_pandas<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "to_pandas"), (self.clone(), options))?)
    }

    /// Returns the batch as a two-dimensional NumPy array, with one row for each of its rows.
    ///
    /// The columns are converted as by `Array.to_numpy`, and then to one dtype by NumPy's rules, as in `numpy.asarray` of a
    /// pyarrow batch.
    fn to_numpy<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        Ok(call_in(py, ("cuarrow._export", "batch_to_numpy"), (self.clone(),))?)
    }

    /// Returns the values of a batch that has one row, as a dict from the columns' names.
    ///
    /// Each value is what `Array.as_py` gives.
    pub fn as_py<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyDict>> {
        check_one_row(self.0.num_rows())?;
        let values = PyDict::new(py);
        for column in self.columns() {
            let name = column.field.name();
            if values.contains(name)? {
                return Err(invalid(format!(
                    "several columns are named {name:?}, and a dict would keep only one"
                ))
                .into());
            }
            values.set_item(name, column.as_py(py)?)?;
        }
        Ok(values)
    }

    /// Returns the value of a batch that has one row and one column.
    fn item<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyAny>> {
        match &self.columns()[..] {
            [only] => only.as_py(py),
            all => Err(needs_one_column(all.len()).into()),
        }
    }

    fn __getitem__<'py>(&self, key: Any<'_, 'py>) -> Raises<Bound<'py, PyAny>> {
        let find = |name: &str| ColumnNames::of(self.0.schema_ref()).position(name);
        Ok(match row_range(key, self.0.num_rows())? {
            Some((offset, length)) => Self(self.0.slice(offset, length)).into_bound_py_any(key.py()),
            None => {
                self.column(column_position(key, self.0.num_columns(), find)?).into_bound_py_any(key.py())
            }
        }?)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Any<'_, 'py>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        call_in(py, ("cuarrow._export", "as_ndarray"), (self.clone(), dtype, copy))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        reduce_batch(py, &self.0)
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(self.0.schema_ref()))
    }

    #[pyo3(signature = (requested_schema=None))]
    fn __arrow_c_array__<'py>(
        this: &Bound<'py, Self>,
        requested_schema: Option<&Bound<'py, PyAny>>,
    ) -> Raises<CapsulePair<'py>> {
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

    fn __repr__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "batch_text"), (this,))
    }

    /// Returns the first rows as an HTML table, which notebooks show.
    fn _repr_html_<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._display", "batch_html"), (this,))
    }
}
