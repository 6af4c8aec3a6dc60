//! The resource-contract check, for an operation written in Python.

mod ignored;

use cuarrow::column::DeviceArray;
use cuarrow::testing::{Caller, check_resource_contract_for};
use cuarrow::{Error, ErrorKind, memory};
pub use ignored::note_context;
use pyo3::exceptions::{PyAssertionError, PyException, PyMemoryError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::device::{Device, ExecContext, device_or_default};
use crate::error::Raises;
use crate::interpreter::{call as call_python, call_in};
use crate::lines;
use crate::reports::ContractReport;
use crate::resources::Resource;

/// `operation` returns a list of arrays.
#[pyfunction]
pub fn check_resource_contract(
    py: Python<'_>,
    operation: Py<PyAny>,
    device: Option<&Device>,
) -> Raises<ContractReport> {
    let caller = Caller { location: lines::of_the_check(py), list_lines: Some(lines::of_the_operation) };
    let mut ignoring = Vec::new();
    // An exception from the first call, in which nothing is made to fail, is the caller's to see. So is Ctrl-C.
    let (mut is_first, mut raised) = (true, None);
    let call = |ctx: &memory::ExecContext, out: &memory::Resource| {
        if raised.is_some() {
            return Err(Error::new(ErrorKind::Aborted, "it was interrupted"));
        }
        Python::attach(|py| {
            let arguments = (ExecContext(ctx.clone()), Resource(out.clone()));
            let (result, calls) = ignored::watch(ctx, || call_python(operation.bind(py), arguments));
            for location in calls.into_iter().map(|line| line.unwrap_or_else(|| caller.location.clone())) {
                if !ignoring.contains(&location) {
                    ignoring.push(location);
                }
            }
            let arrays = result.and_then(|result| {
                let arrays: Vec<PyRef<'_, Array>> = result.extract()?;
                Ok(arrays.iter().map(|array| array.array.clone()).collect::<Vec<DeviceArray>>())
            });
            let arrays = arrays.map_err(|error| {
                let kind = if error.is_instance_of::<PyMemoryError>(py) {
                    ErrorKind::OutOfMemory
                } else {
                    ErrorKind::Aborted
                };
                let described = Error::new(kind, error.to_string());
                raised = (is_first || !error.is_instance_of::<PyException>(py)).then_some(error);
                described
            });
            is_first = false;
            // What is left only in a cycle, such as a traceback's frames, has not leaked.
            _ = call_in(py, ("gc", "collect"), ());
            arrays
        })
    };
    let report = py.detach(|| check_resource_contract_for(&caller, &device_or_default(device)?, call));
    let report = raised.map_or_else(|| Raises::Ok(report?), |raised| Err(raised.into()))?;
    let mut failure = ignored::describe(&ignoring);
    failure.extend((!report.violations.is_empty()).then(|| report.to_string()));
    if failure.is_empty() {
        Ok(report.into())
    } else {
        Err(PyAssertionError::new_err(failure.join("\n")).into())
    }
}
