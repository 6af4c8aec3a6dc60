//! Pickling host copies, types and schemas as Arrow IPC streams, and refusing to pickle device memory.
//!
//! A host copy passes through the host device, whose writer keeps only the bytes that the rows use.

use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::array::{RecordBatch, RecordBatchOptions};
use cuarrow::arrow::datatypes::{self as arrow, FieldRef, SchemaRef};
use cuarrow::column::{DeviceRecordBatch, IpcReader, IpcWriter};
use cuarrow::memory::{Device, Direct, ExecContext};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Raises, invalid};
use crate::host::{HostArray, HostBatch};
use crate::types::{DataType, Schema};
use crate::waiting::detached;

/// What `__reduce__` returns: [`unpickle`], and its arguments.
pub type Reduced<'py> = (Bound<'py, PyAny>, (&'static str, Bound<'py, PyBytes>));

pub fn refuse_pickling() -> PyErr {
    PyTypeError::new_err(
        "device memory cannot be pickled, since the bytes would outlive it: multiprocessing's queues, pipes and pools take \
         batches and arrays as they are; otherwise put the batch on a cuarrow.Server and pass its ticket, or pickle to_host()",
    )
}

pub fn reduce_type<'py>(py: Python<'py>, field: &FieldRef) -> Raises<Reduced<'py>> {
    reduce(py, "DataType", schema_of_column(field), None)
}

pub fn reduce_schema<'py>(py: Python<'py>, schema: &SchemaRef) -> Raises<Reduced<'py>> {
    reduce(py, "Schema", schema.clone(), None)
}

pub fn reduce_array<'py>(py: Python<'py>, column: &HostArray) -> Raises<Reduced<'py>> {
    let options = RecordBatchOptions::new().with_row_count(Some(column.array.len()));
    let batch = RecordBatch::try_new_with_options(
        schema_of_column(&column.field),
        vec![column.array.clone()],
        &options,
    )
    .map_err(|cause| invalid("the array cannot be pickled").with_source(cause))?;
    reduce(py, "HostArray", batch.schema(), Some(&batch))
}

pub fn reduce_batch<'py>(py: Python<'py>, batch: &RecordBatch) -> Raises<Reduced<'py>> {
    reduce(py, "HostBatch", batch.schema(), Some(batch))
}

fn reduce<'py>(
    py: Python<'py>,
    class: &'static str,
    schema: SchemaRef,
    batch: Option<&RecordBatch>,
) -> Raises<Reduced<'py>> {
    let stream = detached(py, || {
        let (mut writer, ctx) = (IpcWriter::stream(Vec::new(), schema, Default::default())?, host_context()?);
        if let Some(batch) = batch {
            writer.write(&DeviceRecordBatch::from_host(batch, &ctx, ctx.temp())?, &ctx)?;
        }
        writer.finish()
    })?;
    Ok((py.import("cuarrow._native")?.getattr("unpickle")?, (class, PyBytes::new(py, &stream))))
}

/// Makes an object of the class with this name from its stream.
#[pyfunction]
pub fn unpickle(py: Python<'_>, class_name: &str, stream: &[u8]) -> Raises<Py<PyAny>> {
    let (schema, batch) = detached(py, || {
        let ctx = host_context()?;
        let mut reader = IpcReader::builder().read(stream, &ctx, ctx.temp())?;
        Ok((reader.schema(), reader.next().map(|batch| batch?.to_host(&ctx)).transpose()?))
    })?;
    Ok(match (class_name, &schema.fields()[..], batch) {
        ("DataType", [field], None) => DataType(field.clone()).into_py_any(py),
        ("Schema", _, None) => Schema(schema.clone()).into_py_any(py),
        ("HostArray", [field], Some(batch)) => {
            HostArray { is_reduction: false, array: batch.column(0).clone(), field: field.clone() }
                .into_py_any(py)
        }
        ("HostBatch", _, Some(batch)) => HostBatch(batch).into_py_any(py),
        _ => return Err(invalid(format!("the pickle does not hold a {class_name:?}")).into()),
    }?)
}

fn schema_of_column(field: &FieldRef) -> SchemaRef {
    Arc::new(arrow::Schema::new(vec![(**field).clone().with_nullable(true)]))
}

/// A context that uses no default resource, so that a worker can call `set_defaults` after it has unpickled its arguments.
fn host_context() -> Result<ExecContext> {
    let device = Device::host();
    ExecContext::builder(&device).temp(&Direct::new(&device)).build()
}
