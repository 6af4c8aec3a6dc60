//! Supplying other libraries' memory. `python/cuarrow/_allocators.py` has the parts that can be written in Python.

pub mod torch;

use cuarrow::memory::foreign;
use pyo3::prelude::*;

use crate::device::Stream;
use crate::error::Raises;
use crate::resources::Resource;
use crate::waiting::detached;

/// Memory for another library to use on `stream`, for as long as it keeps this object.
#[pyclass(module = "cuarrow._native", frozen)]
pub struct Loan(foreign::Loan);

#[pymethods]
impl Loan {
    #[new]
    fn new(py: Python<'_>, size: usize, stream: &Stream, resource: &Resource) -> Raises<Self> {
        detached(py, || foreign::Loan::allocate(size, &stream.0, &resource.0)).map(Self)
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.address()
    }

    /// Keeps the memory until another stream has finished with it too.
    fn keep_for(&self, stream: &Stream) -> Raises<()> {
        Ok(self.0.keep_for(&stream.0)?)
    }
}
