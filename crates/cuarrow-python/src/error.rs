//! cuarrow's errors as Python's exceptions.

use cuarrow::{Error, ErrorKind};
use pyo3::prelude::*;

use crate::interpreter::call_in;

/// Lets `?` pass on an error of either kind.
pub struct Raised(pub PyErr);

pub type Raises<T> = Result<T, Raised>;

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let requested_bytes = error.out_of_memory().map(|figures| figures.requested_bytes);
        let arguments = (format!("{:?}", error.kind()), error.to_string(), error.os_error(), requested_bytes);
        let exception =
            |py: Python<'_>| call_in(py, ("cuarrow._errors", "error"), arguments).map(PyErr::from_value);
        Self(Python::attach(exception).unwrap_or_else(|failure| failure))
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}
