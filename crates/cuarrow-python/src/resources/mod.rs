//! Memory resources.

pub mod adaptors;
pub mod callback;
pub mod defaults;
pub mod direct;
mod function;
pub mod pools;
pub mod reservation;

use cuarrow::memory as core;
use cuarrow::testing::find_broken_promise;
use pyo3::exceptions::{PyAssertionError, PyTypeError};
use pyo3::prelude::*;

pub use self::function::without_python;
use crate::device::Device;
use crate::error::Raises;
use crate::interpreter::call;
use crate::reports::MemoryReport;
use crate::waiting::for_caller;

/// A source of memory on a device: what `out` takes. Two are equal if they are the same one.
#[pyclass(module = "cuarrow", frozen, subclass, eq)]
#[derive(PartialEq)]
pub struct Resource(pub core::Resource);

#[pymethods]
impl Resource {
    /// The device whose streams can use the memory.
    #[getter]
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    /// Where the memory lives: "device", "pinned" or "managed". On the host device it is always "host".
    #[getter]
    fn kind(&self) -> String {
        format!("{:?}", self.0.kind()).to_lowercase()
    }

    /// What the resource holds now. Every adaptor but `Limit` gives its upstream's report.
    fn report(&self, py: Python<'_>) -> MemoryReport {
        py.detach(|| self.0.report()).unwrap_or_default().into()
    }

    fn __hash__(&self) -> usize {
        self.0.device().cuda_ordinal().unwrap_or(0)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// The base of a subclass's new object.
fn over(resource: &core::Resource) -> PyClassInitializer<Resource> {
    Resource(resource.clone()).into()
}

#[pyfunction]
pub fn check_resource_conforms(py: Python<'_>, make: Py<PyAny>) -> Raises<()> {
    let make = |py: Python<'_>| {
        let made = call(make.bind(py), ())?;
        match made.cast::<Resource>() {
            Ok(resource) => Ok(resource.get().0.clone()),
            Err(_) => Err(PyTypeError::new_err(format!(
                "make() must return a resource, not {}",
                made.get_type().name()?
            ))),
        }
    };
    let broken = for_caller(py, || find_broken_promise(|| Python::attach(make)))??;
    broken.map_or(Ok(()), |broken| Err(PyAssertionError::new_err(broken).into()))
}
