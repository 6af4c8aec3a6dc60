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

/// A user's text with its control characters escaped, so that it stays on one line and does nothing to a terminal.
pub fn printable(text: &str) -> String {
    // Beside the controls, these are the separators of lines and the marks that reverse the direction of text.
    let moves_text = |letter: char| {
        letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|letter| if moves_text(letter) { letter.escape_debug().to_string() } else { letter.into() })
        .collect()
}
