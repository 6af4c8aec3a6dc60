//! The resources that divide up larger blocks, and the one that routes between them.

use cuarrow::memory as core;
use cuarrow::memory::diagnostics::Meter;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use super::reservation::Reservation;
use super::{Resource, base_class};
use crate::device::{Device, device_or_default};
use crate::error::{Raised, Raises, invalid};
use crate::owner::Owner;
use crate::plugin::metered;
use crate::size::Size;
use crate::waiting::{detached, timeout};

/// The usual resource. It grows on demand, up to `limit`, and its memory can be sent without a copy.
///
/// It takes `initial_size` at once, and keeps that much. Other memory goes back to the driver when it has been unused for
/// `idle_time` seconds, or never if that is None. Errors call the pool by its `name`.
///
/// A size is a number of bytes, or text such as "2GiB" or "70%".
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Pool(pub core::Pool);

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (device=None, *, limit=None, initial_size=None, idle_time=Some(2.0), name=None), text_signature = "(device=None, *, limit=None, initial_size=None, idle_time=2.0, name=None)")]
    fn new(
        py: Python<'_>,
        device: Option<&Device>,
        limit: Option<Size>,
        initial_size: Option<Size>,
        idle_time: Option<f64>,
        name: Option<&str>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let pool = detached(py, || {
            let device = device_or_default(device)?;
            let builder =
                core::Pool::builder(&device).initial_size(initial_size.map_or(0, |size| size.on(&device)));
            let builder = limit.into_iter().fold(builder, |builder, limit| builder.limit(limit.on(&device)));
            let builder = builder.idle_time(timeout(idle_time).map_err(|error| error.context("idle_time"))?);
            name.into_iter().fold(builder, core::PoolBuilder::name).build()
        })?;
        Ok(base_class(&metered(&pool)).add_subclass(Self(pool)))
    }

    /// The most that the pool will hand out at once, in bytes.
    #[getter]
    fn limit(&self) -> usize {
        self.0.limit()
    }

    /// Waits until `size` of the pool is free, and sets it aside. Use the result in a `with` block, as `out`.
    ///
    /// Requests are served in the order in which they came. One above the pool's limit raises `MemoryError` at once, and one that
    /// has waited for `timeout` seconds raises `TimeoutError`. A percentage is of the pool's limit.
    #[pyo3(signature = (size, *, timeout=None))]
    fn reserve(&self, py: Python<'_>, size: Size, timeout: Option<f64>) -> PyResult<Py<Reservation>> {
        let timeout = self::timeout(timeout).map_err(Raised::from)?;
        Reservation::wait_for(py, &self.0, size.share_of(self.0.limit()), timeout)
    }

    /// Gives unused memory back to the device, and returns its size.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.0.trim())
    }
}

/// Host memory that is page-locked for fast copies, and that kernels can use too. It suits a context's `staging`.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct PinnedPool(core::PinnedPool);

#[pymethods]
impl PinnedPool {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(py: Python<'_>, device: Option<&Device>) -> PyResult<PyClassInitializer<Self>> {
        let pool = core::PinnedPool::new(&detached(py, || device_or_default(device))?);
        Ok(base_class(&metered(&pool)).add_subclass(Self(pool)))
    }

    /// Unpins the memory that is unused, and returns its size.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.0.trim())
    }
}

/// Takes `size` from `upstream` at once, and serves every allocation from that range.
///
/// `placement` is "segregated", which takes constant time; "best-fit", which uses the smallest free block that fits; or
/// "bump", which puts each block after the one before.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Arena;

/// Evaluates `$make` with the placement of this name.
macro_rules! with_placement {
    ($name:expr, |$placement:ident| $make:expr) => {
        match $name {
            "segregated" => with_placement!(@ core::Segregated, $placement, $make),
            "best-fit" => with_placement!(@ core::BestFit, $placement, $make),
            "bump" => with_placement!(@ core::Bump, $placement, $make),
            other => Err(invalid(format!("{other:?} is not a placement: use segregated, best-fit or bump"))),
        }
    };
    (@ $type:ty, $placement:ident, $make:expr) => {{
        let $placement = <$type>::default();
        $make
    }};
}

#[pymethods]
impl Arena {
    #[new]
    #[pyo3(signature = (upstream, size, *, placement="segregated"))]
    fn new(
        py: Python<'_>,
        upstream: &Resource,
        size: Size,
        placement: &str,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (upstream, len) = (&upstream.0, size.of(&upstream.0));
        let make = || with_placement!(placement, |policy| core::Arena::with_placement(upstream, len, policy));
        // The pytest plugin counts the arena's blocks, and so must not count its range too.
        let arena = detached(py, || Meter::uncounted(make))?;
        Ok(base_class(&metered(&arena)).add_subclass(Self))
    }

    /// Divides `size` bytes at `address`, which another library lends for as long as `owner` is kept.
    ///
    /// The memory must be on the device, with no work pending on it, and nothing else may use it meanwhile.
    #[staticmethod]
    #[pyo3(signature = (address, size, owner, device=None, *, placement="segregated"))]
    fn from_raw(
        py: Python<'_>,
        address: usize,
        size: Size,
        owner: Py<PyAny>,
        device: Option<&Device>,
        placement: &str,
    ) -> PyResult<Py<Self>> {
        let owner = Owner::new(owner);
        let arena = detached(py, || {
            let device = device_or_default(device)?;
            let len = size.on(&device);
            let end = address.checked_add(len).filter(|_| address != 0 && len <= isize::MAX as usize);
            let end = end.ok_or_else(|| invalid(format!("there cannot be {len} bytes at {address:#x}")))?;
            if device.cuda_ordinal().is_some() {
                core::cuda::check_address(&device, address)?;
            }
            with_placement!(placement, |policy| {
                // SAFETY: Python's protocols pass memory as integers, for which the caller vouches.
                unsafe {
                    core::Arena::from_raw(&device, core::MemoryKind::Device, address..end, owner, policy)
                }
            })
        })?;
        Py::new(py, base_class(&metered(&arena)).add_subclass(Self))
    }
}

/// Hands out blocks of one size, which it takes from `upstream` `blocks_at_once` at a time.
///
/// A smaller request gets a whole block. A larger one fails, so put a `BySize` in front.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct FixedSize(core::FixedSize);

#[pymethods]
impl FixedSize {
    #[new]
    #[pyo3(signature = (upstream, block_size, blocks_at_once=128))]
    fn new(
        upstream: &Resource,
        block_size: Size,
        blocks_at_once: usize,
    ) -> PyResult<PyClassInitializer<Self>> {
        let blocks = core::FixedSize::new(&upstream.0, block_size.of(&upstream.0), blocks_at_once)
            .map_err(Raised::from)?;
        Ok(base_class(&metered(&blocks)).add_subclass(Self(blocks)))
    }

    /// Gives the groups of blocks that are wholly free back to the upstream, and returns their size.
    fn trim(&self, py: Python<'_>) -> Raises<usize> {
        detached(py, || self.0.trim())
    }
}

/// Chooses a resource for each request by its size. `routes` maps the largest size that each resource serves to that
/// resource, and larger requests go to `rest`.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct BySize;

#[pymethods]
impl BySize {
    #[new]
    fn new(routes: &Bound<'_, PyMapping>, rest: &Resource) -> PyResult<PyClassInitializer<Self>> {
        let routes: Vec<(Size, Py<Resource>)> = routes.items()?.extract()?;
        let routes: Vec<_> = routes.iter().map(|(size, route)| (size.of(&rest.0), &route.get().0)).collect();
        let router = core::BySize::new(&routes, &rest.0).map_err(Raised::from)?;
        Ok(base_class(&router).add_subclass(Self))
    }
}
