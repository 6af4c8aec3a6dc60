//! The `cuarrow` command, for `cuarrow/__main__.py`.

use std::ffi::OsString;
use std::panic;

use pyo3::prelude::*;

/// The exit code of a Rust program that panics.
const PANICKED: u8 = 101;

/// Runs the command, and returns its exit code. `launcher` is a command line that starts the command in another process.
#[pyfunction]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    py.detach(|| panic::catch_unwind(|| cuarrow_cli::main(arguments, Some(launcher))).unwrap_or(PANICKED))
}
