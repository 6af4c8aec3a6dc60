//! The errors that many modules of this crate make.

use cuarrow_memory::{Error, ErrorKind};

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn invalid_data(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}

pub(crate) fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(not(feature = "parquet"))]
pub(crate) fn no_parquet() -> Error {
    unsupported("cuarrow was built without its feature `parquet`")
}
