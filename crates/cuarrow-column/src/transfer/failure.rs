//! The error of a transfer of several arrays, which remembers the array at fault.

use arrow_schema::FieldRef;
use cuarrow_memory::Error;

use crate::error::in_column;

/// An error, with the position of the array that caused it, if one array did.
pub(crate) struct TransferError {
    array: Option<usize>,
    error: Error,
}

impl TransferError {
    pub(super) fn in_array(index: usize) -> impl FnOnce(Error) -> Self {
        move |error| Self { array: Some(index), error }
    }

    pub(crate) fn into_error(self) -> Error {
        self.error
    }

    /// The error, with the name of the column that caused it. `fields` are the arrays' fields, in order.
    pub(crate) fn naming_column<'a>(self, fields: impl IntoIterator<Item = &'a FieldRef>) -> Error {
        match self.array.and_then(|index| fields.into_iter().nth(index)) {
            Some(field) => in_column(field, self.error),
            None => self.error,
        }
    }
}

impl From<Error> for TransferError {
    fn from(error: Error) -> Self {
        Self { array: None, error }
    }
}
