//! Batches between processes.

pub mod bytes;
pub mod receiver;
pub mod sender;
pub mod tables;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::batch::RecordBatch;
use crate::error::{Raises, invalid};
use crate::interpreter::call_in;
use crate::types::schema_from;

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

/// A batch, or an iterable of them. Its schema is the one given, or the iterable's, or the first batch's.
fn table(
    data: &Bound<'_, PyAny>,
    schema: Option<&Bound<'_, PyAny>>,
) -> Raises<(SchemaRef, Vec<DeviceRecordBatch>)> {
    let batch = |item: &Bound<'_, PyAny>| match item.cast::<RecordBatch>() {
        Ok(batch) => Ok(batch.get().0.clone()),
        Err(_) => Err(PyTypeError::new_err(format!(
            "{} is not a cuarrow.RecordBatch: use cuarrow.record_batch",
            item.get_type()
        ))),
    };
    let batches = match batch(data) {
        Ok(only) => vec![only],
        Err(wrong) => {
            let items = call_in(data.py(), ("cuarrow._convert", "items_of"), (data,))?;
            items
                .cast::<PyList>()
                .map_err(|_| wrong)?
                .iter()
                .map(|item| batch(&item))
                .collect::<PyResult<_>>()?
        }
    };
    let schema = match schema.cloned().or(data.getattr_opt("schema")?) {
        Some(schema) => schema_from(&schema)?,
        None => batches.first().ok_or_else(|| invalid("with no batches, schema= is needed"))?.schema(),
    };
    Ok((schema, batches))
}
