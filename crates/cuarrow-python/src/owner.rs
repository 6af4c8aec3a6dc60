//! Holding memory that a Python library has handed over.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// From now on, other libraries' memory is left to the end of the process: their destructors may need the interpreter.
#[pyfunction]
pub fn stop_releasing() {
    IS_EXITING.store(true, Ordering::Relaxed);
}

/// Keeps another library's memory, and lets it go with the GIL held, on whichever thread that is.
///
/// A Python object then goes at once, and not at this module's next call. And pylibcudf's Arrow arrays drop Python objects
/// without taking the GIL themselves.
pub struct Owner(Option<Box<dyn Send + Sync>>);

impl Owner {
    pub fn new(value: impl Send + Sync + 'static) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if !IS_EXITING.load(Ordering::Relaxed) {
            Python::try_attach(|_| self.0.take().map(drop));
        }
        mem::forget(self.0.take());
    }
}
