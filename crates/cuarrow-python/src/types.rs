//! Types and schemas, which other libraries read and give through `__arrow_c_schema__`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use cuarrow::arrow::datatypes::{self as arrow, Field, FieldRef, SchemaRef};
use cuarrow::column::ffi::{field_of, schema_of};
use cuarrow::column::parts::check_same_type;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyString};

use crate::capsules::{read_field, schema_capsule};
use crate::error::{Raises, invalid};
use crate::interpreter::call;
use crate::tensor::ELEMENTS;

/// An array's type. `pyarrow.field(type).type` gives pyarrow's.
#[pyclass(module = "cuarrow", frozen)]
pub struct DataType(pub FieldRef);

#[pymethods]
impl DataType {
    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &self.0)
    }

    fn __eq__(&self, other: &Self) -> bool {
        check_same_type(&self.0, &other.0).is_ok() && self.0.metadata() == other.0.metadata()
    }

    fn __hash__(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self.0.data_type())
    }

    fn __repr__(&self) -> String {
        self.0.data_type().to_string()
    }
}

/// A batch's names and types. `pyarrow.schema(schema)` gives pyarrow's.
#[pyclass(module = "cuarrow", frozen, eq)]
#[derive(PartialEq)]
pub struct Schema(pub SchemaRef);

#[pymethods]
impl Schema {
    /// The columns' names.
    #[getter]
    fn names(&self) -> Vec<&String> {
        self.0.fields().iter().map(|field| field.name()).collect()
    }

    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> Raises<Bound<'py, PyCapsule>> {
        schema_capsule(py, &field_of(&self.0))
    }

    fn __repr__(&self) -> String {
        format!("Schema({})", describe(&self.0))
    }
}

pub fn describe(schema: &SchemaRef) -> String {
    let fields = schema.fields().iter().map(|field| format!("{:?}: {}", field.name(), field.data_type()));
    fields.collect::<Vec<_>>().join(", ")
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
