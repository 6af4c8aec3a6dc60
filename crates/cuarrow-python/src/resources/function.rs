//! A Python function that a Rust resource keeps, and may call from any thread.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{self, Ordering};
use std::sync::{Arc, Weak};

use cuarrow::{Result, memory as core};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::error::unsupported;
use crate::owner::Owner;

thread_local!(static IS_FORBIDDEN: Cell<bool> = const { Cell::new(false) });

/// Runs `work` inside PyTorch's allocator. A thread with the GIL may be waiting for that allocator's lock, so a resource must
/// not call Python meanwhile.
pub fn without_python<T>(work: impl FnOnce() -> T) -> T {
    let _restore = scopeguard::guard(IS_FORBIDDEN.replace(true), |outer| IS_FORBIDDEN.set(outer));
    work()
}

/// Rust's reference to the function. Its clones share that one reference.
#[derive(Clone)]
pub struct Function(Arc<Held>);

struct Held(Option<Py<PyAny>>);

impl Drop for Held {
    fn drop(&mut self) {
        drop(Owner::new(self.0.take()));
    }
}

/// A second reference to the function, for the resource's Python object.
pub struct Reference {
    function: Py<PyAny>,
    held_by_rust: Weak<Held>,
}

impl Function {
    /// `name` is that of the argument.
    pub fn new(name: &str, function: &Bound<'_, PyAny>) -> PyResult<(Self, Reference)> {
        if !function.is_callable() {
            let found = function.get_type().name()?;
            return Err(PyTypeError::new_err(format!("{name} must be a function, not {found}")));
        }
        let held = Arc::new(Held(Some(function.clone().unbind())));
        let reference =
            Reference { function: function.clone().unbind(), held_by_rust: Arc::downgrade(&held) };
        Ok((Self(held), reference))
    }

    /// Runs `work` with the GIL and the function. Fails if Python cannot run now.
    pub fn attach<T>(&self, work: impl FnOnce(&Bound<'_, PyAny>) -> T) -> Result<T> {
        if IS_FORBIDDEN.get() {
            return Err(unsupported(
                "a Callback cannot run inside PyTorch's allocator: give use_for_torch an Arena over it, or a Pool",
            ));
        }
        let run = |py: Python<'_>| {
            apart_from_exception(py, || self.0.0.as_ref().map(|function| work(function.bind(py))))
        };
        Python::try_attach(run)
            .flatten()
            .ok_or_else(|| unsupported("Python has exited, so a Callback cannot run"))
    }
}

/// Python frees a frame's values while an exception is passing through it, and no code may run until that is set aside.
fn apart_from_exception<T>(_: Python<'_>, work: impl FnOnce() -> T) -> T {
    let (mut class, mut value, mut traceback) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the thread is attached, and the pointers are to locals.
    unsafe { ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback) };
    let result = work();
    // SAFETY: the thread is attached, and this hands back the references that were fetched.
    unsafe { ffi::PyErr_Restore(class, value, traceback) };
    result
}

/// What a resource's Python object tells the garbage collector, so that a cycle through its functions is collected.
pub struct References {
    resource: core::Resource,
    functions: Vec<Reference>,
}

impl References {
    /// `resource` is the one in the object's base class.
    pub fn new(resource: &core::Resource, functions: impl Into<Vec<Reference>>) -> Self {
        Self { resource: resource.clone(), functions: functions.into() }
    }

    /// Rust's references count as the object's own only while no buffer, context or other resource can call the functions.
    ///
    /// Another thread can change that during a collection, but only through a reachable object. The object's own references
    /// are always visited, so the functions are then found reachable too.
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        // The two handles are this one and the base class's.
        let is_unshared = self.resource.handle_count() == 2;
        // A free clones its function before it drops its handle, so the counts are read in the other order.
        atomic::fence(Ordering::Acquire);
        for Reference { function, held_by_rust } in &self.functions {
            visit.call(function)?;
            if is_unshared && held_by_rust.strong_count() == 1 {
                visit.call(function)?;
            }
        }
        Ok(())
    }
}
