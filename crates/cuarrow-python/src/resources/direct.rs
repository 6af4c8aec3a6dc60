//! The resources that call the driver for each allocation.

use std::ptr;

use cuarrow::memory as core;
use pyo3::prelude::*;

use super::{Resource, base_class};
use crate::device::{Device, device_or_default};
use crate::error::{Raises, invalid};
use crate::owner::Owner;
use crate::plugin::metered;
use crate::waiting::detached;

/// Calls `cuMemAlloc` for each allocation. That is slow, but CUDA IPC handles need it.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Direct;

#[pymethods]
impl Direct {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python<'_>, device: Option<&Device>) -> PyResult<PyClassInitializer<Self>> {
        Ok(base_class(&metered(&core::Direct::new(&detached(py, || device_or_default(device))?)))
            .add_subclass(Self))
    }
}

/// Managed memory, which the driver moves between the host and the GPU as each touches it. It may be larger than the GPU.
///
/// With `prefetch`, each allocation is moved to the GPU at once. Each is a driver call: for many, put an `Arena` over this.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Managed;

#[pymethods]
impl Managed {
    #[new]
    #[pyo3(signature = (device=None, *, prefetch=false))]
    fn new(py: Python<'_>, device: Option<&Device>, prefetch: bool) -> PyResult<PyClassInitializer<Self>> {
        let make = if prefetch { core::Managed::prefetching } else { core::Managed::new };
        Ok(base_class(&metered(&make(&detached(py, || device_or_default(device))?))).add_subclass(Self))
    }
}

/// The driver's stream-ordered pool, as behind `cudaMallocAsync`. Its memory is copied to be sent.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct DriverPool(core::DriverPool);

impl DriverPool {
    fn of(pool: core::DriverPool) -> PyClassInitializer<Self> {
        base_class(&metered(&pool)).add_subclass(Self(pool))
    }
}

#[pymethods]
impl DriverPool {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python<'_>, device: Option<&Device>) -> PyResult<PyClassInitializer<Self>> {
        Ok(Self::of(detached(py, || core::DriverPool::new(&device_or_default(device)?))?))
    }

    /// Uses another library's `CUmemoryPool`, which must be valid for as long as `owner` is kept.
    #[staticmethod]
    #[pyo3(signature = (raw, owner, device=None))]
    fn from_raw(py: Python<'_>, raw: usize, owner: Py<PyAny>, device: Option<&Device>) -> PyResult<Py<Self>> {
        let owner = Owner::new(owner);
        let borrow = || match raw {
            0 => Err(invalid("a CUmemoryPool cannot be null")),
            // SAFETY: Python's libraries pass pools as integers, for which the caller vouches.
            _ => unsafe {
                core::DriverPool::from_raw(
                    &device_or_default(device)?,
                    ptr::with_exposed_provenance_mut(raw),
                    owner,
                )
            },
        };
        Py::new(py, Self::of(detached(py, borrow)?))
    }

    /// Gives back the memory whose frees have run, and returns its size. Synchronise first to include the latest.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.0.trim())
    }
}
