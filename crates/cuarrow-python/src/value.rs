//! The Python value of an array that has one row.

use cuarrow::arrow::array::{Array, AsArray};
use cuarrow::arrow::compute::cast;
use cuarrow::arrow::datatypes::{DataType, Float64Type, Int64Type, UInt64Type};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::{PyFloat, PyInt, PyString};

use crate::error::{Raises, invalid};
use crate::host::HostArray;
use crate::interpreter::{Any, call_in};
use crate::types::{extension_of_values, unnamed};

/// Checks that there is one row, before anything is downloaded.
pub fn check_one_row(rows: usize) -> cuarrow::Result<()> {
    match rows {
        1 => Ok(()),
        _ => Err(invalid(format!(
            "only one row can become a Python value, and this has {rows}: use a slice such as [:1], or to_pyarrow()"
        ))),
    }
}

pub fn needs_one_column(columns: usize) -> cuarrow::Error {
    invalid(format!("item() needs one column, and this batch has {columns}: use as_py() for a dict"))
}

/// What pyarrow's `as_py` gives. Nulls, booleans, integers, floats, text and bytes do not need pyarrow.
pub fn python_value<'py>(py: Python<'py>, column: HostArray) -> Raises<Bound<'py, PyAny>> {
    let (array, data_type) = (&column.array, column.array.data_type());
    check_one_row(array.len())?;
    let widened =
        |wide| cast(array, &wide).map_err(|cause| invalid("the value cannot be read").with_source(cause));
    let is_extension = column.field.extension_type_name().or(extension_of_values(&column.field)).is_some();
    let value = match data_type {
        _ if array.logical_null_count() == 1 => Ok(py.None().into_bound(py)),
        _ if is_extension => call_in(py, ("cuarrow._export", "as_py"), (column,)),
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let value = dictionary.values().slice(dictionary.normalized_keys()[0], 1);
            return python_value(
                py,
                HostArray { is_reduction: false, field: unnamed(value.data_type()), array: value },
            );
        }
        DataType::Boolean => array.as_boolean().value(0).into_bound_py_any(py),
        DataType::UInt64 => array.as_primitive::<UInt64Type>().value(0).into_bound_py_any(py),
        _ if data_type.is_integer() => {
            widened(DataType::Int64)?.as_primitive::<Int64Type>().value(0).into_bound_py_any(py)
        }
        _ if data_type.is_floating() => {
            widened(DataType::Float64)?.as_primitive::<Float64Type>().value(0).into_bound_py_any(py)
        }
        _ if data_type.is_string() => {
            widened(DataType::LargeUtf8)?.as_string::<i64>().value(0).into_bound_py_any(py)
        }
        DataType::Binary | DataType::LargeBinary | DataType::BinaryView | DataType::FixedSizeBinary(_) => {
            widened(DataType::LargeBinary)?.as_binary::<i64>().value(0).into_bound_py_any(py)
        }
        _ => call_in(py, ("cuarrow._export", "as_py"), (column,)),
    };
    Ok(value?)
}

/// The result of `int` or `float`, whichever is named, for the value of a row.
pub fn python_number<'py>(class: &str, value: Bound<'py, PyAny>) -> Raises<Bound<'py, PyAny>> {
    if value.is_none() {
        return Err(
            invalid(format!("the value is null, which no {class} can hold: as_py() gives None")).into()
        );
    }
    Ok(call_in(value.py(), ("builtins", class), (value,))?)
}

/// `bool` of an array. The result of a reduction is as true as its `value`. Any other array is true if it has rows, as in pyarrow.
pub fn truth<'py>(
    rows: usize,
    data_type: &DataType,
    is_reduction: bool,
    value: impl FnOnce() -> Raises<Bound<'py, PyAny>>,
) -> Raises<bool> {
    if is_reduction {
        return Ok(value()?.is_truthy()?);
    }
    // A caller may mean either "has rows" or "is true", and only here would the answer be a surprise.
    if rows == 1 && data_type == &DataType::Boolean && !value()?.is_truthy()? {
        return Err(invalid(
            "the truth of an array whose one row is false or null is ambiguous: use as_py() for the value, or len() for the rows",
        )
        .into());
    }
    Ok(rows > 0)
}

/// Compares an array with a number or a string. An array of one row stands for its `value`, and any other is an error.
pub fn compare<'py>(
    rows: usize,
    value: impl FnOnce() -> Raises<Bound<'py, PyAny>>,
    other: Any<'_, 'py>,
    operator: CompareOp,
) -> Raises<Bound<'py, PyAny>> {
    if !(other.is_instance_of::<PyInt>()
        || other.is_instance_of::<PyFloat>()
        || other.is_instance_of::<PyString>())
    {
        return Ok(other.py().NotImplemented().into_bound(other.py()));
    }
    if rows != 1 {
        let message = format!(
            "an array of {rows} rows cannot be compared with a value: use an expression, such as col(\"x\") == 1"
        );
        return Err(PyTypeError::new_err(message).into());
    }
    Ok(value()?.rich_compare(other, operator)?)
}
