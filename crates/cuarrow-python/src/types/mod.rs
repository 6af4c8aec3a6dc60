//! Types and schemas, which other libraries read and give through `__arrow_c_schema__`.

mod equality;
mod name;

use std::sync::Arc;

use cuarrow::arrow::datatypes::{self as arrow, Field, FieldRef, SchemaRef};
use cuarrow::column::ffi::{field_of, schema_of};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyFrozenSet, PyString, PyTuple};

pub use self::equality::extension_of_values;
use self::equality::{same_fields, same_type};
use self::name::{ItemNames, type_name};
use crate::capsules::{read_field, schema_capsule};
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call, call_in};
use crate::pickling::{Reduced, reduce_schema, reduce_type};
use crate::tensor::ELEMENTS;

/// The Arrow type of an array.
///
/// It equals the same type of pyarrow's, and a name such as "int64". `str` spells it as pyarrow does.
#[pyclass(module = "cuarrow", frozen)]
pub struct DataType(pub FieldRef);

#[pymethods]
impl DataType {
    /// Returns the type as a `pyarrow.DataType`.
    fn to_pyarrow<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._export", "to_pyarrow"), (this,))
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &self.0)
    }

    fn __eq__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        let py = other.py();
        if let Ok(other) = other.cast::<Self>() {
            same_type(&self.0, &other.get().0).into_py_any(py)
        } else if other.is_instance_of::<PyString>() && other.eq(type_name(&self.0, ItemNames::Actual))? {
            true.into_py_any(py)
        } else if other.is_instance_of::<PyString>() || is_pyarrows("DataType", other)? {
            field_from(other).is_ok_and(|other| same_type(&self.0, &other)).into_py_any(py)
        } else {
            Ok(py.NotImplemented())
        }
    }

    /// pyarrow's hash is that of the name.
    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &type_name(&self.0, ItemNames::Standard)).hash()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        reduce_type(py, &self.0)
    }

    fn __str__(&self, py: Python<'_>) -> PyResult<String> {
        describe_type(py, &self.0)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("DataType({})", self.__str__(py)?))
    }
}

/// The names and types of a batch's columns.
///
/// It equals a schema of pyarrow's that has the same names, types and nullability. As in pyarrow, metadata does not count.
#[pyclass(module = "cuarrow", frozen)]
pub struct Schema(pub SchemaRef);

#[pymethods]
impl Schema {
    /// The names of the columns, in order.
    #[getter]
    fn names(&self) -> Vec<&String> {
        self.0.fields().iter().map(|field| field.name()).collect()
    }

    /// The types of the columns, in order.
    #[getter]
    fn types(&self) -> Vec<DataType> {
        self.0.fields().iter().cloned().map(DataType).collect()
    }

    /// Returns the schema as a `pyarrow.Schema`, with its metadata.
    fn to_pyarrow<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._export", "to_pyarrow"), (this,))
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(&self.0))
    }

    fn __eq__(&self, other: Any<'_, '_>) -> PyResult<Py<PyAny>> {
        if !other.is_instance_of::<Self>() && !is_pyarrows("Schema", other)? {
            return Ok(other.py().NotImplemented());
        }
        schema_from(other)
            .is_ok_and(|other| same_fields(self.0.fields(), other.fields()))
            .into_py_any(other.py())
    }

    /// This is pyarrow's hash of a schema that has no metadata.
    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        let fields = self.0.fields().iter();
        let fields =
            fields.map(|field| (field.name().as_bytes(), DataType(field.clone()), field.is_nullable()));
        (PyTuple::new(py, fields)?, PyFrozenSet::empty(py)?).into_pyobject(py)?.hash()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        reduce_schema(py, &self.0)
    }

    fn __repr__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let schema = &this.get().0;
        let nullable: Vec<_> = schema.fields().iter().map(|field| field.is_nullable()).collect();
        let metadata: Vec<_> = schema.metadata().iter().collect();
        call_in(this.py(), ("cuarrow._display", "schema_text"), (this, nullable, metadata))
    }
}

/// The name of a field's type, as pyarrow spells it, with control characters escaped.
pub fn describe_type(py: Python<'_>, field: &Field) -> PyResult<String> {
    call_in(py, ("cuarrow._display", "escape"), (type_name(field, ItemNames::Actual),))?.extract()
}

/// The names of the first few columns, for the `repr` of something that gives batches.
pub fn describe_columns(schema: &arrow::Schema) -> String {
    const SHOWN: usize = 6;
    let names =
        schema.fields().iter().take(SHOWN).map(|field| format!("{:?}", format!("{:.32}", field.name())));
    let others =
        (schema.fields().len() > SHOWN).then(|| format!("and {} more", schema.fields().len() - SHOWN));
    format!("[{}]", names.chain(others).collect::<Vec<_>>().join(", "))
}

/// Whether `object` is of the pyarrow class with this name. This does not import pyarrow.
fn is_pyarrows(class: &str, object: Any<'_, '_>) -> PyResult<bool> {
    call_in(object.py(), ("cuarrow._libraries", "is_pyarrows"), (class, object))?.is_truthy()
}

/// The field of an array that has no name.
pub fn unnamed(data_type: &arrow::DataType) -> FieldRef {
    Arc::new(Field::new("", data_type.clone(), true))
}

/// A type from a name, such as "float32" or "string", or from any library's Arrow type.
pub fn field_from(object: &Bound<'_, PyAny>) -> Raises<FieldRef> {
    if let Ok(name) = object.cast::<PyString>() {
        let name = name.to_str()?;
        let mut numbers = ELEMENTS.iter().map(|element| &element.data_type);
        let data_type = match name {
            "bool" => Some(&arrow::DataType::Boolean),
            "string" => Some(&arrow::DataType::Utf8),
            "binary" => Some(&arrow::DataType::Binary),
            _ => numbers.find(|data_type| data_type.to_string().eq_ignore_ascii_case(name)),
        };
        let unknown = || invalid(format!("{name:?} is not a type's name, such as \"float32\" or \"string\""));
        return Ok(unnamed(data_type.ok_or_else(unknown)?));
    }
    if !object.hasattr("__arrow_c_schema__")? {
        return Err(PyTypeError::new_err(format!(
            "{object:?} is neither an Arrow type or schema, nor a name such as \"int8\""
        ))
        .into());
    }
    read_field(&call(&object.getattr("__arrow_c_schema__")?, ())?).map(Arc::new)
}

pub fn schema_from(object: &Bound<'_, PyAny>) -> Raises<SchemaRef> {
    object
        .cast::<Schema>()
        .map_or_else(|_| Ok(schema_of(&*field_from(object)?)?), |schema| Ok(schema.get().0.clone()))
}
