//! Reading arguments whose errors PyO3 would word in Rust's terms, and Python's ways of naming rows and columns.

use cuarrow::Result;
use pyo3::exceptions::{PyIndexError, PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyString};

use crate::error::{Raises, invalid};
use crate::interpreter::Any;

/// The error for a value of the wrong class. `expected` says what is taken, as in "a shape is a number".
pub fn wrong_type(expected: &str, value: Any<'_, '_>) -> PyErr {
    let class = value.get_type().name().map_or_else(|_| "that".into(), |name| name.to_string());
    PyTypeError::new_err(format!("{expected}, not {class}"))
}

/// The items of a sequence that is not a string. `expected` is as for [`wrong_type`].
pub fn list<'py, T: FromPyObjectOwned<'py>>(expected: &str, value: Any<'_, 'py>) -> PyResult<Vec<T>> {
    if value.is_instance_of::<PyString>() { Err(wrong_type(expected, value)) } else { value.extract() }
}

/// A `columns=` argument.
pub fn column_names(value: Any<'_, '_>) -> PyResult<Option<Vec<String>>> {
    (!value.is_none()).then(|| list("columns= takes a list of names", value)).transpose()
}

/// An argument such as `admit_users=`.
pub fn user_ids(value: Any<'_, '_>) -> PyResult<Vec<u32>> {
    list("users are given as a list of numeric IDs", value)
}

/// The position of one of `count` columns. `key` is a position as Python counts them, or a name for `find` to look up.
pub fn column_position(
    key: Any<'_, '_>,
    count: usize,
    find: impl FnOnce(&str) -> Result<usize>,
) -> PyResult<usize> {
    match key.cast::<PyString>() {
        Ok(name) => find(name.to_str()?).map_err(|error| PyKeyError::new_err(error.to_string())),
        Err(_) => position(
            key,
            count,
            "column",
            "use project for several columns and compute.filter for rows: a column is chosen by its name or position",
        ),
    }
}

/// The position of the row that `key` numbers.
pub fn row_position(key: Any<'_, '_>, rows: usize) -> PyResult<usize> {
    position(
        key,
        rows,
        "row",
        "rows are chosen by a position or a slice (or else with compute.take or compute.filter)",
    )
}

fn position(key: Any<'_, '_>, count: usize, noun: &str, expected: &str) -> PyResult<usize> {
    if !key.hasattr("__index__")? {
        return Err(wrong_type(expected, key));
    }
    let index: i128 = key.extract()?;
    usize::try_from(if index < 0 { index + count as i128 } else { index })
        .ok()
        .filter(|&position| position < count)
        .ok_or_else(|| PyIndexError::new_err(format!("there is no {noun} {index} of {count}")))
}

/// The offset and the length of the rows that `key` selects, or `None` if it is not a slice.
pub fn row_range(key: Any<'_, '_>, rows: usize) -> Raises<Option<(usize, usize)>> {
    let Ok(slice) = key.cast::<PySlice>() else { return Ok(None) };
    match slice.indices(rows as isize)? {
        range if range.step == 1 => Ok(Some((range.start as usize, range.slicelength))),
        range => {
            let step = range.step;
            Err(invalid(format!(
                "a slice copies nothing, so its step must be 1, not {step}: use compute.take"
            ))
            .into())
        }
    }
}

/// The offset and the length of up to `length` rows from `offset`, out of `rows`.
pub fn clamped_range(offset: usize, length: Option<usize>, rows: usize) -> (usize, usize) {
    let offset = offset.min(rows);
    (offset, length.unwrap_or(rows).min(rows - offset))
}
