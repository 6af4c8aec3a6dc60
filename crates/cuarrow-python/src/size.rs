//! Sizes as Python gives them: a number of bytes, or text such as "2GiB" or "70%".

use cuarrow::memory::MemoryAmount;
use cuarrow::memory::{Device, MemoryKind, Resource};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{Raised, invalid};

/// An argument that is an amount of memory. Its type in `_native.pyi` is `_Size`.
#[derive(Clone, Copy)]
pub struct Size(MemoryAmount);

impl Size {
    /// In bytes. A percentage is of the device's memory.
    pub fn on(self, device: &Device) -> usize {
        self.0.bytes_on(device)
    }

    /// In bytes. A percentage is of `whole`.
    pub fn share_of(self, whole: usize) -> usize {
        self.0.bytes_of(whole)
    }

    /// In bytes. A percentage is of the memory that the resource draws on, which is the host's for pinned memory.
    pub fn of(self, resource: &Resource) -> usize {
        match resource.kind() {
            MemoryKind::Pinned => self.on(&Device::host()),
            _ => self.on(resource.device()),
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Size {
    type Error = PyErr;

    fn extract(size: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(text) = size.cast::<PyString>() {
            return Ok(Self(MemoryAmount::parse_or_zero(&text.to_string_lossy()).map_err(Raised::from)?));
        }
        match size.extract() {
            Ok(bytes) => Ok(Self(MemoryAmount::Bytes(bytes))),
            Err(error) if error.is_instance_of::<PyOverflowError>(size.py()) => {
                let message = format!("a size must be from 0 to 2**64 - 1 bytes, not {}", size.str()?);
                Err(Raised::from(invalid(message)).into())
            }
            Err(error) if error.is_instance_of::<PyTypeError>(size.py()) => {
                Err(PyTypeError::new_err(format!(
                    "a size is a whole number of bytes, or text such as \"2GiB\" or \"70%\", not {}",
                    size.get_type().name()?
                )))
            }
            Err(error) => Err(error),
        }
    }
}
