//! Batches between processes.

pub mod bytes;
pub mod host_stream;
pub mod offers;
pub mod receiver;
pub mod sender;
pub mod tables;

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::memory::__private::IoContext;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use self::receiver::Receiver;
use crate::batch::RecordBatch;
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call_in};
use crate::types::schema_from;

/// Calls `work` with a batch, or with an iterable's. Their schema is the one given, or the iterable's, or the first batch's.
///
/// If this fails, a receiver keeps its batches.
fn with_table<R>(
    data: Any<'_, '_>,
    schema: Option<Any<'_, '_>>,
    work: impl FnOnce(SchemaRef, Vec<DeviceRecordBatch>) -> Raises<R>,
) -> Raises<R> {
    let with_schema = |batches: Vec<DeviceRecordBatch>| {
        let schema = match schema.cloned().or(data.getattr_opt("schema")?) {
            Some(schema) => schema_from(&schema)?,
            None => batches.first().ok_or_else(|| invalid("with no batches, schema= is needed"))?.schema(),
        };
        work(schema, batches)
    };
    match data.cast::<Receiver>() {
        Ok(receiver) => receiver.get().convert(data.py(), true, with_schema),
        Err(_) => with_schema(batches_of(data)?),
    }
}

/// A descriptor for asyncio, which Python must close.
fn copy_of_flag(flag: BorrowedFd<'_>) -> cuarrow::Result<RawFd> {
    flag.try_clone_to_owned().map(IntoRawFd::into_raw_fd).or_io("cannot watch the channel")
}

fn batches_of(data: Any<'_, '_>) -> PyResult<Vec<DeviceRecordBatch>> {
    let batch = |item: &Bound<'_, PyAny>| match item.cast::<RecordBatch>() {
        Ok(batch) => Ok(batch.get().0.clone()),
        Err(_) => Err(PyTypeError::new_err(format!(
            "{} is not a cuarrow.RecordBatch: use cuarrow.record_batch",
            item.get_type()
        ))),
    };
    batch(data).map(|only| vec![only]).or_else(|wrong| {
        let items = call_in(data.py(), ("cuarrow._convert", "items_of"), (data,))?;
        items.cast::<PyList>().map_err(|_| wrong)?.iter().map(|item| batch(&item)).collect()
    })
}
