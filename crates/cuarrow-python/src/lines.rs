//! Finding the user's own lines among the Python calls that are running.

use std::cell::RefCell;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, iter};

use cuarrow_base::printable;
use pyo3::intern;
use pyo3::prelude::*;

/// The packages whose frames are not the user's: cuarrow, and those that call it for a tensor or for memory.
const LIBRARIES: [&str; 12] = [
    "cuarrow",
    "cuda",
    "cudf",
    "cupy",
    "jax",
    "numba",
    "numba_cuda",
    "numpy",
    "pyarrow",
    "pylibcudf",
    "rmm",
    "torch",
];
/// The packages that start the user's code. The frames beyond theirs say nothing about an allocation.
const RUNNERS: [&str; 6] = ["_pytest", "asyncio", "concurrent", "multiprocessing", "runpy", "threading"];

/// The module whose frames lie between the check's caller and the operation.
const CHECK: &str = "cuarrow.testing";
/// How many lines are recorded for an allocation.
const MAX_LINES: usize = 8;

static RECORDERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The user's lines that led to this thread's present call.
    static CALL: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Frame<'py> {
    frame: Bound<'py, PyAny>,
    module: String,
}

impl Frame<'_> {
    fn is_of(&self, packages: &[&str]) -> bool {
        self.module.split('.').next().is_some_and(|package| packages.contains(&package))
    }

    /// As `file:line`.
    fn location(&self, here: &Path) -> PyResult<String> {
        let py = self.frame.py();
        let file =
            self.frame.getattr(intern!(py, "f_code"))?.getattr(intern!(py, "co_filename"))?.to_string();
        let file = Path::new(&file).strip_prefix(here).unwrap_or(Path::new(&file)).to_string_lossy();
        Ok(format!("{}:{}", printable(&file), self.frame.getattr(intern!(py, "f_lineno"))?))
    }
}

/// The line that called the check.
pub fn of_the_check(py: Python<'_>) -> String {
    users_lines(frames(py)).next().unwrap_or_else(|| CHECK.into())
}

/// The operation's lines that are running on this thread, innermost first.
pub fn of_the_operation() -> Vec<String> {
    // A thread of cuarrow's own has no lines, and the thread that waits for it may hold the GIL.
    // SAFETY: any thread may call this, attached or not.
    if unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
        return Vec::new();
    }
    let list = |py: Python<'_>| users_lines(frames(py).take_while(|frame| frame.module != CHECK)).collect();
    Python::try_attach(list).unwrap_or_default()
}

/// While one of these lives, each call records its lines for [`of_the_call`].
pub struct Recorder(());

impl Recorder {
    pub fn start() -> Self {
        RECORDERS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        RECORDERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Runs `work` as one call from Python. The lines are read now, because an allocation that waited for the GIL could deadlock
/// with a thread that has the GIL and wants one of the allocating thread's locks.
pub fn recording<T>(py: Python<'_>, work: impl FnOnce() -> T) -> T {
    if RECORDERS.load(Ordering::Relaxed) == 0 {
        return work();
    }
    let lines = users_lines(frames(py).take_while(|frame| !frame.is_of(&RUNNERS))).take(MAX_LINES).collect();
    let outer = CALL.try_with(|call| call.replace(lines)).unwrap_or_default();
    let _restore = scopeguard::guard(outer, |outer| _ = CALL.try_with(|call| call.replace(outer)));
    work()
}

/// The user's lines that led to this thread's present call, innermost first. A thread of cuarrow's own has none.
pub fn of_the_call() -> Vec<String> {
    CALL.try_with(|call| call.borrow().clone()).unwrap_or_default()
}

fn users_lines<'py>(frames: impl Iterator<Item = Frame<'py>>) -> impl Iterator<Item = String> {
    let here = env::current_dir().unwrap_or_default();
    frames.filter(|frame| !frame.is_of(&LIBRARIES)).filter_map(move |frame| frame.location(&here).ok())
}

/// Innermost first. This runs no Python code, in which a signal's handler could raise an exception that would be lost.
fn frames(py: Python<'_>) -> impl Iterator<Item = Frame<'_>> {
    // SAFETY: the thread is attached, and the result is a borrowed reference or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyEval_GetFrame().cast()) };
    let caller = move |frame: &Bound<'_, PyAny>| frame.getattr(intern!(py, "f_back")).ok().map(Bound::unbind);
    let all = iter::successors(innermost, move |frame| {
        caller(frame).map(|caller| caller.into_bound(py)).filter(|caller| !caller.is_none())
    });
    all.map(move |frame| {
        let name =
            frame.getattr(intern!(py, "f_globals")).and_then(|names| names.get_item(intern!(py, "__name__")));
        Frame { module: name.and_then(|name| name.extract()).unwrap_or_default(), frame }
    })
}
