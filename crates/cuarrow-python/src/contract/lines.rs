//! Finding the user's own lines among the Python calls that are running.

use std::env;
use std::path::Path;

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

/// The module whose frames lie between the check's caller and the operation.
const CHECK: &str = "cuarrow.testing";

struct Frame {
    module: String,
    /// As `file:line`.
    location: String,
}

impl Frame {
    fn is_users(&self) -> bool {
        !self.module.split('.').next().is_some_and(|package| LIBRARIES.contains(&package))
    }
}

/// The line that called the check.
pub fn of_the_check(py: Python<'_>) -> PyResult<String> {
    let frame = frames(py)?.into_iter().find(Frame::is_users);
    Ok(frame.map_or_else(|| CHECK.into(), |frame| frame.location))
}

/// The operation's lines that are running on this thread, innermost first.
pub fn of_the_operation() -> Vec<String> {
    // A thread of cuarrow's own has no lines, and the thread that waits for it may hold the GIL.
    // SAFETY: any thread may call this, attached or not.
    if unsafe { pyo3::ffi::PyGILState_GetThisThreadState() }.is_null() {
        return Vec::new();
    }
    let frames = Python::try_attach(|py| frames(py).ok()).flatten().unwrap_or_default();
    let in_operation = frames.into_iter().take_while(|frame| frame.module != CHECK);
    in_operation.filter(Frame::is_users).map(|frame| frame.location).collect()
}

/// Innermost first. This runs no Python code, in which a signal's handler could raise an exception that would be lost.
fn frames(py: Python<'_>) -> PyResult<Vec<Frame>> {
    let (here, mut frames) = (env::current_dir().unwrap_or_default(), Vec::new());
    // SAFETY: the thread is attached, and the result is a borrowed reference or null.
    let mut next = unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyEval_GetFrame().cast()) };
    while let Some(frame) = next.filter(|frame| !frame.is_none()) {
        let module = frame.getattr("f_globals")?.get_item("__name__").map(|name| name.to_string());
        let file = frame.getattr("f_code")?.getattr("co_filename")?.to_string();
        let file = Path::new(&file).strip_prefix(&here).unwrap_or(Path::new(&file)).display();
        let location = format!("{file}:{}", frame.getattr("f_lineno")?);
        frames.push(Frame { module: module.unwrap_or_default(), location });
        next = Some(frame.getattr("f_back")?);
    }
    Ok(frames)
}
