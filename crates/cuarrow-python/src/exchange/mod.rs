//! Batches between processes.

pub mod bytes;
pub mod client;
pub mod host_stream;
pub mod offers;
pub mod receiver;
pub mod sender;
pub mod server;

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use cuarrow::Result;
use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::memory::__private::IoContext;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use self::receiver::Receiver;
use crate::batch::RecordBatch;
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call_in};
use crate::resources::Resource;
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

/// As [`with_table`], for data that may be on the host, and is then uploaded. No batch has more than `batch_rows` rows.
fn with_table_to_put<R>(
    (data, schema, batch_rows): (Any<'_, '_>, Option<Any<'_, '_>>, Option<i64>),
    (ctx, out): (Option<ExecContext>, Option<Resource>),
    put: impl FnOnce(SchemaRef, Vec<DeviceRecordBatch>) -> Raises<R>,
) -> Raises<R> {
    let positive = |rows| {
        usize::try_from(rows)
            .ok()
            .filter(|&rows| rows > 0)
            .ok_or_else(|| invalid("batch_rows must be at least 1"))
    };
    let batch_rows = batch_rows.map(positive).transpose()?;
    let uploaded = call_in(data.py(), ("cuarrow._tables", "uploaded"), (data, batch_rows, ctx, out))?;
    with_table(&uploaded, schema, |schema, batches| {
        let Some(most) = batch_rows else { return put(schema, batches) };
        let slices = batches.iter().flat_map(|batch| {
            let rows = batch.num_rows();
            (0..rows).step_by(most).map(move |start| batch.slice(start, most.min(rows - start)))
        });
        put(schema, slices.collect::<Result<_>>()?)
    })
}

/// A descriptor for asyncio, which Python must close.
fn copy_of_flag(flag: BorrowedFd<'_>) -> Result<RawFd> {
    flag.try_clone_to_owned().map(IntoRawFd::into_raw_fd).or_io("cannot watch the channel")
}

fn batch_of<'a, 'py>(item: Any<'a, 'py>) -> PyResult<&'a Bound<'py, RecordBatch>> {
    let wrong = |_| {
        PyTypeError::new_err(format!(
            "{} is not a cuarrow.RecordBatch: use cuarrow.record_batch",
            item.get_type()
        ))
    };
    item.cast().map_err(wrong)
}

fn batches_of(data: Any<'_, '_>) -> PyResult<Vec<DeviceRecordBatch>> {
    batch_of(data).map(|only| vec![only.get().0.clone()]).or_else(|wrong| {
        let items = call_in(data.py(), ("cuarrow._convert", "items_of"), (data,))?;
        items
            .cast::<PyList>()
            .map_err(|_| wrong)?
            .iter()
            .map(|item| Ok(batch_of(&item)?.get().0.clone()))
            .collect()
    })
}
