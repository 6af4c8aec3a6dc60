//! The errors that many modules of this crate make.

use arrow_schema::Field;
use cuarrow_memory::{Error, ErrorKind, Result};

pub(crate) fn invalid_data(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Converts a size or a count from Arrow's formats, where it is signed. If it is negative, the error calls it `what`.
pub(crate) fn non_negative(number: i64, what: &str) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid_data(format!("{what} is {number}")))
}

/// Adds to an error the name of the column in which it arose.
pub fn in_column(field: &Field, error: Error) -> Error {
    error.context(format!("column {:?}", field.name()))
}
