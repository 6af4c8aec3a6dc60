//! Memory resources.

use cuarrow::memory as core;
use pyo3::prelude::*;

use crate::device::{Device, chosen};
use crate::error::Raises;
use crate::meter::metered;
use crate::reports::{LiveAllocation, MemoryReport, Usage};
use crate::size::Size;
use crate::waiting::detached;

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

    /// What the resource holds now. `Statistics` and `Tracking` give their upstream's report.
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

fn over(resource: &core::Resource) -> PyClassInitializer<Resource> {
    Resource(resource.clone()).into()
}

/// The usual resource. It grows on demand, up to `limit` bytes, and its memory can be sent without a copy.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Pool(core::Pool);

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (device=None, *, limit=None, initial_size=None))]
    fn new(
        py: Python<'_>,
        device: Option<&Device>,
        limit: Option<Size>,
        initial_size: Option<Size>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let pool = detached(py, || {
            let device = chosen(device)?;
            let builder =
                core::Pool::builder(&device).initial_size(initial_size.map_or(0, |size| size.on(&device)));
            limit.into_iter().fold(builder, |builder, limit| builder.limit(limit.on(&device))).build()
        })?;
        Ok(over(&metered(&pool)).add_subclass(Self(pool)))
    }

    /// Gives unused memory back to the device, and returns its size.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.0.trim())
    }
}

/// One `cuMemAlloc` for each allocation: slow, and what CUDA IPC handles need.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Direct;

#[pymethods]
impl Direct {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python<'_>, device: Option<&Device>) -> PyResult<PyClassInitializer<Self>> {
        Ok(over(&metered(&core::Direct::new(&detached(py, || chosen(device))?))).add_subclass(Self))
    }
}

/// Counts what it passes on to `upstream`.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Statistics(core::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(upstream: &Resource) -> PyClassInitializer<Self> {
        let statistics = core::Statistics::new(&upstream.0);
        over(&statistics).add_subclass(Self(statistics))
    }

    /// The figures now.
    fn usage(&self) -> Usage {
        self.0.usage().into()
    }
}

/// Knows each live allocation that it has passed on to `upstream`.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Tracking(core::Tracking);

#[pymethods]
impl Tracking {
    #[new]
    fn new(upstream: &Resource) -> PyClassInitializer<Self> {
        let tracking = core::Tracking::new(&upstream.0);
        over(&tracking).add_subclass(Self(tracking))
    }

    /// The live allocations, oldest first.
    fn live(&self) -> Vec<LiveAllocation> {
        self.0.live().into_iter().map(Into::into).collect()
    }

    /// The live allocations in words, or None if there are none.
    fn leak_report(&self) -> Option<String> {
        self.0.leak_report()
    }
}

/// Lets up to `bytes` of `upstream`'s memory be live at once.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Limit;

#[pymethods]
impl Limit {
    #[new]
    fn new(upstream: &Resource, bytes: Size) -> PyClassInitializer<Self> {
        over(&core::Limit::new(&upstream.0, bytes.of(&upstream.0))).add_subclass(Self)
    }
}
