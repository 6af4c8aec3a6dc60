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
use crate::waiting::as_python_call;

/// A source of memory on a device, which calls take as `out`. A resource is equal only to itself.
#[pyclass(module = "cuarrow", frozen, subclass, eq)]
#[derive(Clone, PartialEq)]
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

    /// Returns the figures of what the resource holds now. Every adaptor but `Limit` gives its upstream's report.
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

/// The `Resource` part of a subclass's new object.
fn base_class(resource: &core::Resource) -> PyClassInitializer<Resource> {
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
    let broken = as_python_call(py, || find_broken_promise(|| Python::attach(make)))??;
    broken.map_or(Ok(()), |broken| Err(PyAssertionError::new_err(broken).into()))
}
