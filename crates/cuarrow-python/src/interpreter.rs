//! Running Python code from Rust, on a thread that may outlive the interpreter.
//!
//! Before Python 3.14, a daemon thread that wants the GIL after the interpreter has exited is ended by `pthread_exit`.
//! Unwinding through Rust's frames would then abort the process, so the thread is parked instead, as Python 3.14 does.

use std::{mem, thread};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{BoundObject, ffi};

/// Any Python object, as an argument.
pub type Any<'a, 'py> = &'a Bound<'py, PyAny>;

unsafe extern "C-unwind" {
    /// PyO3 declares this as a function that never unwinds.
    fn PyObject_CallObject(callable: *mut ffi::PyObject, arguments: *mut ffi::PyObject)
    -> *mut ffi::PyObject;
}

/// Runs `work`, which may reach Python code through a function that is declared to unwind.
pub fn parking_at_exit<T>(work: impl FnOnce() -> T) -> T {
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            while !thread::panicking() {
                thread::park();
            }
        }
    }
    let park = Park;
    let result = work();
    mem::forget(park);
    result
}

/// Calls anything that may be written in Python.
pub fn call<'py>(
    callable: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Target = PyTuple, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = callable.py();
    let arguments = arguments.into_pyobject(py).map_err(Into::into)?.into_bound();
    // SAFETY: the thread is attached, the arguments are a tuple, and the result is a new reference or null.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            parking_at_exit(|| PyObject_CallObject(callable.as_ptr(), arguments.as_ptr())),
        )
    }
}

/// Calls a function of a module that has been imported already.
pub fn call_in<'py>(
    py: Python<'py>,
    (module, function): (&str, &str),
    arguments: impl IntoPyObject<'py, Target = PyTuple, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    call(&py.import(module)?.getattr(function)?, arguments)
}
