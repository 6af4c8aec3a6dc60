//! Working without the GIL, and breaking off a wait for a signal.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::thread;
use std::time::{Duration, Instant};

use cuarrow::column::HoldsBuffers;
use cuarrow::ipc::interruptible;
use cuarrow::memory::Stream;
use cuarrow::{Error, ErrorKind, Result};
use pyo3::prelude::*;

use crate::error::{Raises, invalid};
use crate::lines;

thread_local! {
    /// What a signal's handler, or other Python code, raised during the present call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    /// Whether this thread is inside [`as_python_call`], which will raise that exception.
    static HAS_CALLER: Cell<bool> = const { Cell::new(false) };
}

/// Has the present [`detached`] call raise this, whatever else it returns. The first exception wins.
pub fn raise_later(exception: PyErr) {
    RAISED.set(RAISED.take().or(Some(exception)));
}

/// As [`raise_later`], for code that any thread may run. Gives the exception back if no call from Python would raise it.
pub fn raise_in_caller(exception: PyErr) -> PyResult<()> {
    if !HAS_CALLER.get() {
        return Err(exception);
    }
    raise_later(exception);
    Ok(())
}

/// Runs the handlers of signals. If one raises, so will the present [`detached`] call.
pub fn is_interrupted() -> bool {
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    raised.map(|raised| RAISED.set(Some(raised))).is_some()
}

/// Runs `work` without the GIL. If a signal's handler ends one of its waits, that exception is the result.
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Raises<T> {
    Ok(as_python_call(py, || interruptible(is_interrupted, work))??)
}

/// Runs `work` without the GIL, as one call from Python. Its allocations are traced to the caller's line, and an exception
/// from Python code that it runs is the result.
pub fn as_python_call<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    let _restore = scopeguard::guard(HAS_CALLER.replace(true), |outer| HAS_CALLER.set(outer));
    // Python code that another call runs may make this call, and must not be given that call's exception.
    let outer = RAISED.take();
    let outcome = lines::recording(py, || py.detach(work));
    RAISED.replace(outer).map_or(Ok(outcome), Err)
}

/// As [`detached`], for a call from another library, to which an exception can only be an error. The exception is raised
/// again as soon as that library has returned to Python.
pub fn for_other_library<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn raise(exception: *mut c_void) -> c_int {
        // SAFETY: Python calls this at most once, with the pointer from `Box::into_raw` below.
        let exception = unsafe { Box::from_raw(exception.cast::<PyErr>()) };
        Python::attach(|py| exception.restore(py));
        -1
    }
    let outcome = interruptible(is_interrupted, work);
    if let Some(raised) = RAISED.take() {
        // SAFETY: any thread may call this, attached or not.
        unsafe { pyo3::ffi::Py_AddPendingCall(Some(raise), Box::into_raw(Box::new(raised)).cast()) };
    }
    outcome
}

/// Waits for a stream. The driver's own wait cannot be interrupted.
pub fn wait_for_stream(stream: &Stream) -> Result<()> {
    const SPIN: Duration = Duration::from_millis(2);
    // Otherwise the thread that is capturing would wait for ever.
    stream.check_not_capturing()?;
    let (event, start) = (stream.record_lazily(), Instant::now());
    while !event.is_complete()? {
        if start.elapsed() < SPIN {
            thread::yield_now();
            continue;
        }
        thread::sleep((start.elapsed() / 16).min(SPIN));
        if start.elapsed() > 10 * SPIN && is_interrupted() {
            return Err(Error::new(ErrorKind::TimedOut, "the wait was interrupted"));
        }
    }
    Ok(())
}

/// Before a call that will wait for the device: waits for what may take long, which is all that came before.
pub fn wait_for_inputs(stream: &Stream, inputs: &(impl HoldsBuffers + ?Sized)) -> Result<()> {
    // The call itself will report a buffer that it cannot use.
    inputs.for_each_buffer(&mut |buffer| _ = buffer.ptr(stream));
    wait_for_stream(stream)
}

/// Seconds as Python gives them. What is too long to count is no limit.
pub fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(format!("a timeout cannot be {seconds}")))
        }
        _ => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}
