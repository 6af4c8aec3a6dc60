//! The errors that many modules of this crate make.

use arrow_schema::Field;
use cuarrow_memory::{Error, ErrorKind, Result};

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// A size or a count as Arrow's formats give it, which is `what`.
pub(crate) fn unsigned(number: i64, what: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid(format!("{what} is {number}")))
}

/// Names the column in which an error arose.
pub fn in_column(field: &Field, error: Error) -> Error {
    error.context(format!("column {:?}", field.name()))
}
