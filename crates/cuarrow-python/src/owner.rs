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

pub fn is_exiting() -> bool {
    IS_EXITING.load(Ordering::Relaxed)
}

/// Keeps another library's memory. Whichever thread drops this takes the GIL to release the memory.
///
/// Without the GIL, PyO3 would put off dropping a Python object until this module's next call. pylibcudf's Arrow arrays
/// also need the GIL to be released safely, and do not take it themselves.
pub struct Owner(Option<Box<dyn Send + Sync>>);

impl Owner {
    pub fn new(value: impl Send + Sync + 'static) -> Self {
        Self(Some(Box::new(value)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if !is_exiting() {
            Python::try_attach(|_| self.0.take().map(drop));
        }
        mem::forget(self.0.take());
    }
}
