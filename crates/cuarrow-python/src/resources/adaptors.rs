//! Resources that wrap another and add one thing to it.

use std::path::PathBuf;

use cuarrow::Error;
use cuarrow::memory as core;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::function::{Function, References};
use super::{Resource, base_class};
use crate::error::{Raised, Raises};
use crate::interpreter::call;
use crate::lines;
use crate::reports::{LiveAllocation, Usage};
use crate::size::Size;
use crate::waiting::{detached, raise_in_caller};

/// Counts the allocations that it passes on to `upstream`.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Statistics(core::Statistics);

#[pymethods]
impl Statistics {
    #[new]
    fn new(upstream: &Resource) -> PyClassInitializer<Self> {
        let statistics = core::Statistics::new(&upstream.0);
        base_class(&statistics).add_subclass(Self(statistics))
    }

    /// Returns the current, peak and total bytes and allocations.
    fn usage(&self) -> Usage {
        self.0.usage().into()
    }
}

/// Records each live allocation that it has passed on to `upstream`. With `backtraces`, it records which lines made each.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Tracking(
    core::Tracking,
    #[expect(dead_code, reason = "lines are recorded until it is dropped")] Option<lines::Recorder>,
);

#[pymethods]
impl Tracking {
    #[new]
    #[pyo3(signature = (upstream, *, backtraces=false))]
    fn new(upstream: &Resource, backtraces: bool) -> PyClassInitializer<Self> {
        let tracking = if backtraces {
            core::Tracking::with_lines(&upstream.0, lines::of_the_call)
        } else {
            core::Tracking::new(&upstream.0)
        };
        base_class(&tracking).add_subclass(Self(tracking, backtraces.then(lines::Recorder::start)))
    }

    /// Returns the live allocations, oldest first.
    fn live(&self) -> Vec<LiveAllocation> {
        self.0.live().into_iter().map(Into::into).collect()
    }

    /// Describes the live allocations in words, or returns None if there are none. With `backtraces`, there is one entry for each line that
    /// allocated, largest first. Without them, there is one for each size.
    fn leak_report(&self) -> Option<String> {
        self.0.leak_report()
    }
}

/// Lets up to `bytes` of `upstream`'s memory be live at once. That is a number, or text such as "2GiB" or "70%".
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Limit;

#[pymethods]
impl Limit {
    #[new]
    fn new(upstream: &Resource, bytes: Size) -> PyClassInitializer<Self> {
        base_class(&core::Limit::new(&upstream.0, bytes.of(&upstream.0))).add_subclass(Self)
    }
}

/// Calls `hook(error)` when `upstream` runs out of memory, and tries again for as long as the hook returns true.
///
/// The hook runs on the allocating thread, and may drop arrays or trim a pool. `error.requested_bytes` is the size of the
/// request. The hook is not called for a request above the upstream's whole limit, or for a request that a hook makes. If it
/// raises an exception, so does the call that was allocating.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Retry(References);

#[pymethods]
impl Retry {
    #[new]
    fn new(upstream: &Resource, hook: &Bound<'_, PyAny>) -> PyResult<PyClassInitializer<Self>> {
        let (hook, reference) = Function::new("hook", hook)?;
        let ask = move |hook: &Bound<'_, PyAny>, error: &Error| {
            let error = Raised::from(error.clone()).0.into_value(hook.py());
            call(hook, (error,)).and_then(|answer| answer.is_truthy()).unwrap_or_else(|raised| {
                raise_in_caller(raised)
                    .unwrap_or_else(|raised| raised.write_unraisable(hook.py(), Some(hook)));
                false
            })
        };
        let retry =
            core::Retry::new(&upstream.0, move |error| hook.attach(|hook| ask(hook, error)).unwrap_or(false));
        Ok(base_class(&retry).add_subclass(Self(References::new(&retry, [reference]))))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.0.traverse(&visit)
    }
}

/// Writes each allocation, failure and free to the file at `path`, as a line of RMM's CSV. `cuarrow replay` reads that.
///
/// The file is replaced, unless another log is still being written to it. It is not buffered, so it is whole after a crash.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Logging(core::Logging);

#[pymethods]
impl Logging {
    #[new]
    fn new(py: Python<'_>, upstream: &Resource, path: PathBuf) -> PyResult<PyClassInitializer<Self>> {
        let logging = detached(py, || core::Logging::to_file(&upstream.0, path))?;
        Ok(base_class(&logging).add_subclass(Self(logging)))
    }

    /// Raises an error if any write has failed. A failed write ends the log, and fails no allocation.
    fn flush(&self, py: Python<'_>) -> Raises<()> {
        detached(py, || self.0.flush())
    }
}

/// For tests: fails request number `n` with a `MemoryError`, and passes the others on. The first is number 1.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct FailNth(core::FailNth);

#[pymethods]
impl FailNth {
    #[new]
    fn new(upstream: &Resource, n: usize) -> PyClassInitializer<Self> {
        let failing = core::FailNth::new(&upstream.0, n);
        base_class(&failing).add_subclass(Self(failing))
    }

    /// Returns whether request number `n` has been made, and so has failed.
    fn has_failed(&self) -> bool {
        self.0.has_failed()
    }
}

/// For tests: fills new memory with the byte `NEW` and freed memory with `FREED`, and puts 256 guard bytes on each side of
/// each allocation.
#[pyclass(module = "cuarrow", frozen, extends = Resource)]
pub struct Poison(core::Poison);

#[pymethods]
impl Poison {
    #[classattr]
    const NEW: u8 = core::Poison::NEW;
    #[classattr]
    const FREED: u8 = core::Poison::FREED;

    #[new]
    fn new(upstream: &Resource) -> PyClassInitializer<Self> {
        let poison = core::Poison::new(&upstream.0);
        base_class(&poison).add_subclass(Self(poison))
    }

    /// Waits for the frees so far, and raises an error for the first whose guards had been overwritten.
    fn check(&self, py: Python<'_>) -> Raises<()> {
        detached(py, || self.0.check())
    }
}
