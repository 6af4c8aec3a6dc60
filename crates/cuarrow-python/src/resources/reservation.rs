//! Reservations.

use std::time::{Duration, Instant};

use cuarrow::memory as core;
use cuarrow_base::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Resource, base_class};
use crate::plugin::metered;
use crate::waiting::{detached, is_interrupted};

/// Room in a pool that no other request can take, from `Pool.reserve`. Use it as `out`, and as a context's `temp`.
///
/// An allocation that does not fit takes room that nobody has reserved, or fails. Leaving its `with` block, or dropping it,
/// gives the unused room back: a context that uses it does not keep it open. Arrays that outlive it stay valid, and count as the pool's.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Reservation {
    open: Mutex<Option<core::Reservation>>,
    /// The number of bytes that were reserved.
    #[pyo3(get)]
    size: usize,
}

impl Reservation {
    pub(super) fn wait_for(
        py: Python<'_>,
        pool: &core::Pool,
        size: usize,
        timeout: Option<Duration>,
    ) -> PyResult<Py<Self>> {
        let start = Instant::now();
        let keep_waiting = || timeout.is_none_or(|timeout| start.elapsed() < timeout) && !is_interrupted();
        let reservation = detached(py, || pool.reserve_while(size, keep_waiting))?;
        let base = base_class(&metered(&reservation));
        Py::new(py, base.add_subclass(Self { size: reservation.size(), open: Mutex::new(Some(reservation)) }))
    }
}

#[pymethods]
impl Reservation {
    /// Gives the unused room back. Later allocations take room that nobody has reserved.
    fn close(&self, py: Python<'_>) {
        let reservation = self.open.lock().take();
        py.detach(|| drop(reservation));
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
