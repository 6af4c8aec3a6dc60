//! Batches between processes.

pub mod bytes;
pub mod client;
pub mod host_stream;
pub mod offers;
pub mod receiver;
pub mod sender;
pub mod server;

use std::iter;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::memory::IoContext;
use cuarrow::{Error, ErrorKind, Result};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use self::receiver::Receiver;
use crate::batch::RecordBatch;
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call, call_in};
use crate::resources::Resource;
use crate::types::schema_from;
use crate::waiting::raise_later;

/// Calls `work` with a batch, or with an iterable's. Their schema is the one given, or the iterable's, or the first batch's.
///
/// If this fails, a receiver keeps its batches.
fn with_table<R>(
    data: Any<'_, '_>,
    schema: Option<Any<'_, '_>>,
    work: impl FnOnce(SchemaRef, Vec<DeviceRecordBatch>) -> Raises<R>,
) -> Raises<R> {
    let with_schema =
        |batches: Vec<DeviceRecordBatch>| work(schema_of(data, schema, batches.first())?, batches);
    match data.cast::<Receiver>() {
        Ok(receiver) => receiver.get().consume(data.py(), true, with_schema),
        Err(_) => with_schema(batches_of(data)?),
    }
}

/// As [`with_table`], for data that may be on the host, and is then uploaded. No batch has more than `batch_rows` rows.
fn with_table_to_put<R>(
    (data, schema, batch_rows): (Any<'_, '_>, Option<Any<'_, '_>>, Option<i64>),
    (ctx, out): (Option<ExecContext>, Option<Resource>),
    put: impl FnOnce(SchemaRef, Vec<DeviceRecordBatch>) -> Raises<R>,
) -> Raises<R> {
    let batch_rows = checked_rows(batch_rows)?;
    let uploaded = call_in(data.py(), ("cuarrow._tables", "upload_all"), (data, batch_rows, ctx, out))?;
    with_table(&uploaded, schema, |schema, batches| {
        put(
            schema,
            batches.into_iter().flat_map(|batch| slices(Ok(batch), batch_rows)).collect::<Result<_>>()?,
        )
    })
}

/// As [`with_table_to_put`], but each batch is read and uploaded only when `put` asks for it. So the table need not fit.
fn with_batches_to_put<R>(
    (data, schema, batch_rows): (Any<'_, '_>, Option<Any<'_, '_>>, Option<i64>),
    (ctx, out): (Option<ExecContext>, Option<Resource>),
    put: impl FnOnce(SchemaRef, Box<dyn Iterator<Item = Result<DeviceRecordBatch>> + Send>) -> Raises<R>,
) -> Raises<R> {
    let batch_rows = checked_rows(batch_rows)?;
    let data = call_in(data.py(), ("cuarrow._tables", "upload_lazily"), (data, batch_rows, ctx, out))?;
    let Some(next_batch) = data.getattr_opt("next_batch")?.map(Bound::unbind) else {
        return with_table(&data, schema, |schema, batches| {
            put(schema, Box::new(batches.into_iter().flat_map(move |batch| slices(Ok(batch), batch_rows))))
        });
    };
    let next = move |py: Python<'_>| -> PyResult<_> {
        let item = call(next_batch.bind(py), ())?.extract::<Option<(Bound<'_, PyAny>,)>>()?;
        item.map(|(item,)| Ok(batch_of(&item)?.get().0.clone())).transpose()
    };
    let first = next(data.py())?;
    let schema = schema_of(&data, schema, first.as_ref())?;
    let failed = |raised| {
        raise_later(raised);
        Error::new(ErrorKind::Aborted, "the batches ended early")
    };
    let rest =
        first.is_some().then(|| iter::from_fn(move || Python::attach(&next).map_err(failed).transpose()));
    let batches = first.map(Ok).into_iter().chain(rest.into_iter().flatten());
    put(schema, Box::new(batches.flat_map(move |batch| slices(batch, batch_rows))))
}

/// The schema that was given, or the iterable's, or the first batch's.
fn schema_of(
    data: Any<'_, '_>,
    given: Option<Any<'_, '_>>,
    first: Option<&DeviceRecordBatch>,
) -> Raises<SchemaRef> {
    match given.cloned().or(data.getattr_opt("schema")?) {
        Some(schema) => schema_from(&schema),
        None => Ok(first.ok_or_else(|| invalid("with no batches, schema= is needed"))?.schema()),
    }
}

fn checked_rows(batch_rows: Option<i64>) -> Result<Option<usize>> {
    let positive = |rows| usize::try_from(rows).ok().filter(|&rows| rows > 0);
    batch_rows.map(|rows| positive(rows).ok_or_else(|| invalid("batch_rows must be at least 1"))).transpose()
}

/// The batch in slices of up to `most` rows.
fn slices(batch: Result<DeviceRecordBatch>, most: Option<usize>) -> Vec<Result<DeviceRecordBatch>> {
    let (Ok(whole), Some(most)) = (&batch, most) else { return vec![batch] };
    let rows = whole.num_rows();
    (0..rows).step_by(most).map(|start| whole.slice(start, most.min(rows - start))).collect()
}

/// A copy of the descriptor that shows when a channel is ready, for asyncio. Python must close it.
fn duplicate_poll_fd(descriptor: BorrowedFd<'_>) -> Result<RawFd> {
    descriptor.try_clone_to_owned().map(IntoRawFd::into_raw_fd).io_context("cannot watch the channel")
}

pub fn batch_of<'a, 'py>(item: Any<'a, 'py>) -> PyResult<&'a Bound<'py, RecordBatch>> {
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
