//! A device's default resource and shared streams.

use cuarrow::memory::Defaults;
use cuarrow_base::{Mutex, PerProcess};
use pyo3::prelude::*;

use super::Resource;
use crate::device::{Device, device_or_default};
use crate::error::{Raises, invalid};
use crate::plugin::{keep_as_default, metered_default};
use crate::size::Size;
use crate::waiting::detached;

/// The objects that `set_defaults` was given, so that `default_resource` can return them with their own classes.
static GIVEN: PerProcess<Mutex<Vec<Py<Resource>>>> = PerProcess::new();

/// Sets what a device's calls use when they are given no `ctx` or `out`. Call it once, before anything uses the defaults.
///
/// `resource` replaces the default pool. Otherwise that pool has `pool_limit` and `pool_initial_size`, and
/// `CUARROW_MEMORY_LIMIT` overrides the limit. Temporaries may take up to `temp_limit` of the default resource. Threads share
/// `thread_streams` streams, 16 by default.
#[pyfunction]
#[pyo3(signature = (
    device=None, *, resource=None, pool_limit=None, pool_initial_size=None, temp_limit=None, thread_streams=None
))]
pub fn set_defaults(
    py: Python<'_>,
    device: Option<&Device>,
    resource: Option<Py<Resource>>,
    pool_limit: Option<Size>,
    pool_initial_size: Option<Size>,
    temp_limit: Option<Size>,
    thread_streams: Option<usize>,
) -> Raises<()> {
    let own = resource.as_ref().map(|resource| &resource.get().0);
    if own.is_some() && pool_limit.or(pool_initial_size).is_some() {
        let message = "pool_limit and pool_initial_size are for the default pool, which resource= replaces: pass \
                       resource=Pool(limit=..., initial_size=...)";
        return Err(invalid(message).into());
    }
    detached(py, || {
        let device = match (device, own) {
            (None, Some(own)) => own.device().clone(),
            _ => device_or_default(device)?,
        };
        let bytes =
            |size: Option<Size>| size.map(|size| own.map_or_else(|| size.on(&device), |own| size.of(own)));
        let defaults = own.into_iter().fold(Defaults::new(&device), Defaults::resource);
        let defaults = bytes(pool_limit).into_iter().fold(defaults, Defaults::pool_limit);
        let defaults = bytes(pool_initial_size).into_iter().fold(defaults, Defaults::pool_initial_size);
        let defaults = bytes(temp_limit).into_iter().fold(defaults, Defaults::temp_limit);
        thread_streams.into_iter().fold(defaults, Defaults::thread_streams).install()
    })?;
    own.into_iter().for_each(keep_as_default);
    GIVEN.get().lock().extend(resource);
    Ok(())
}

/// Returns the resource that a device's calls use when they are given no `out`. After this, `set_defaults` is an error.
#[pyfunction]
#[pyo3(signature = (device=None))]
pub fn default_resource(py: Python<'_>, device: Option<&Device>) -> Raises<Py<Resource>> {
    let resource = detached(py, || Defaults::resource_of(&device_or_default(device)?))?;
    let given =
        GIVEN.get().lock().iter().find(|given| given.get().0 == resource).map(|given| given.clone_ref(py));
    Ok(given.map_or_else(|| Py::new(py, Resource(metered_default(&resource))), Ok)?)
}
