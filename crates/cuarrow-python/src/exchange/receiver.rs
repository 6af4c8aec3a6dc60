//! The receiving end of a channel.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{iter, mem};

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::column::ffi::field_of;
use cuarrow::{Result, ipc as core, memory};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::host_stream::HostStream;
use super::{Any, duplicate_poll_fd};
use crate::arguments::user_ids;
use crate::batch::RecordBatch;
use crate::capsules::stream_capsule;
use crate::closable::Closable;
use crate::device::{Device, ExecContext, Stream};
use crate::error::Raises;
use crate::interpreter::{call, call_in};
use crate::place::context;
use crate::requested;
use crate::resources::Resource;
use crate::types::{Schema, describe_columns};
use crate::waiting::{self, detached, for_other_library};

#[derive(Default)]
struct Inbox {
    /// Batches that have been received and not yet returned, each with its metadata. They come next.
    unread: VecDeque<(DeviceRecordBatch, Vec<u8>)>,
    /// The metadata of the batch that was returned last.
    metadata: Vec<u8>,
}

/// Yields batches that lie in the sender's memory. Dropping a column hands its memory back.
///
/// Batches stay readable after the receiver is closed, and after the sender exits or is killed.
#[pyclass(module = "cuarrow", frozen)]
pub struct Receiver {
    receiver: Closable<core::Receiver>,
    /// It has a lock of its own, so that putting batches back never waits for another thread's turn.
    inbox: Mutex<Inbox>,
    schema: SchemaRef,
    device: memory::Device,
    is_copied: bool,
    timeout: Option<Duration>,
}

impl Receiver {
    pub fn open(
        py: Python<'_>,
        timeout: Option<Duration>,
        open: impl FnOnce() -> Result<core::Receiver> + Send,
    ) -> Raises<Self> {
        let receiver = detached(py, open)?;
        let (schema, device) = (receiver.schema(), receiver.device().clone());
        Ok(Self {
            is_copied: receiver.transport() == core::Transport::Copied,
            receiver: Closable::new(receiver, "receiver"),
            inbox: Mutex::default(),
            schema,
            device,
            timeout,
        })
    }

    /// Calls `convert` with the next batch or, if `to_end`, with all that are left. If waiting for them fails, or if `convert`
    /// does, they stay to be received again.
    pub fn consume<R>(
        &self,
        py: Python<'_>,
        to_end: bool,
        convert: impl FnOnce(Vec<DeviceRecordBatch>) -> Raises<R>,
    ) -> Raises<R> {
        let taken = self.take(py, self.timeout, to_end)?;
        let converted = convert(taken.iter().map(|(batch, _)| batch.clone()).collect());
        if converted.is_ok() {
            self.inbox.lock().metadata =
                taken.last().map(|(_, metadata)| metadata.clone()).unwrap_or_default();
        } else if self.receiver.is_open() {
            let unread = &mut self.inbox.lock().unread;
            taken.into_iter().rev().for_each(|batch| unread.push_front(batch));
        }
        converted
    }

    /// The rest of the stream, for another library to read. This is then closed.
    fn hand_over(&self, py: Python<'_>) -> Raises<impl Iterator<Item = Result<DeviceRecordBatch>> + use<>> {
        let mut receiver = self.receiver.take(py, None)?;
        let unread = mem::take(&mut self.inbox.lock().unread);
        receiver.set_timeout(self.timeout);
        Ok(unread
            .into_iter()
            .map(|(batch, _)| Ok(batch))
            .chain(iter::from_fn(move || for_other_library(|| receiver.next()))))
    }

    /// Takes the next batch or, if `to_end`, all that are left. After an error, what has come is still unread.
    fn take(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        to_end: bool,
    ) -> Raises<Vec<(DeviceRecordBatch, Vec<u8>)>> {
        let step = |receiver: &mut core::Receiver, turn| {
            receiver.set_timeout(Some(turn));
            let needs_more = to_end || self.inbox.lock().unread.is_empty();
            let batch = if needs_more { receiver.recv()? } else { None };
            let (is_done, unread) = (!to_end || batch.is_none(), &mut self.inbox.lock().unread);
            unread.extend(batch.map(|batch| (batch, receiver.metadata().into())));
            let count = if to_end { unread.len() } else { unread.len().min(1) };
            Ok(is_done.then(|| unread.drain(..count).collect()))
        };
        loop {
            match self.receiver.wait(py, timeout, step)? {
                Some(taken) => return Ok(taken),
                None => py.check_signals()?,
            }
        }
    }
}

pub fn options(
    label: &str,
    timeout: Option<Duration>,
    wait_for_listener: bool,
    admit_users: Vec<u32>,
) -> core::ReceiverBuilder {
    let options = timeout
        .into_iter()
        .fold(core::Receiver::builder().label(label), |options, limit| options.timeout(limit));
    admit_users
        .into_iter()
        .fold(if wait_for_listener { options.wait_for_listener() } else { options }, |options, user| {
            options.admit_user(user)
        })
}

/// Asks the listener at `path` for a stream. `timeout` limits the wait for its reply, and each later wait for a batch.
#[pyfunction]
#[pyo3(signature = (path, *, request=None, label="", timeout=None, wait_for_listener=false, admit_users=Vec::new()))]
#[pyo3(
    text_signature = "(path, *, request=None, label='', timeout=None, wait_for_listener=False, admit_users=())"
)]
pub fn connect(
    py: Python<'_>,
    path: PathBuf,
    request: Option<&[u8]>,
    label: &str,
    timeout: Option<f64>,
    wait_for_listener: bool,
    #[pyo3(from_py_with = user_ids)] admit_users: Vec<u32>,
) -> Raises<Receiver> {
    let timeout = waiting::timeout(timeout)?;
    let options =
        options(label, timeout, wait_for_listener, admit_users).request(request.unwrap_or_default());
    Receiver::open(py, timeout, || options.connect(path))
}

#[pymethods]
impl Receiver {
    /// The schema of every batch.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.schema.clone())
    }

    /// The device that the batches are on.
    #[getter]
    fn device(&self) -> Device {
        Device(self.device.clone())
    }

    /// How the batches arrive: "mapped" if they lie in the sender's memory, and otherwise "copied".
    #[getter]
    fn transport(&self) -> &'static str {
        if self.is_copied { "copied" } else { "mapped" }
    }

    /// The bytes that were sent with the batch that was received last.
    #[getter]
    fn metadata(&self) -> Vec<u8> {
        self.inbox.lock().metadata.clone()
    }

    /// Waits for the next batch, and returns None if the sender has finished. After a timeout, you can wait again.
    #[pyo3(signature = (*, timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> Raises<Option<RecordBatch>> {
        let timeout = timeout.map_or(Ok(self.timeout), |_| waiting::timeout(timeout))?;
        let (batch, metadata) = self.take(py, timeout, false)?.pop().unzip();
        self.inbox.lock().metadata = metadata.unwrap_or_default();
        Ok(batch.map(RecordBatch))
    }

    /// Does the same as `recv`, for asyncio. A task that is cancelled loses no batch.
    #[pyo3(signature = (*, timeout=None))]
    fn recv_async<'py>(this: &Bound<'py, Self>, timeout: Option<f64>) -> Raises<Bound<'py, PyAny>> {
        let timeout = timeout.map_or(Ok(this.get().timeout), |_| waiting::timeout(timeout))?;
        Ok(call_in(
            this.py(),
            ("cuarrow._asyncio", "receive"),
            (this, timeout.map(|timeout| timeout.as_secs_f64())),
        )?)
    }

    /// Returns the rest of the stream as one batch. Several batches are concatenated on `out`. A single batch stays where it lies, unless `out` is given.
    ///
    /// If this fails, as with a timeout, the batches that had come are kept for the next call.
    #[pyo3(signature = (*, ctx=None, out=None))]
    fn read_all<'py>(
        this: &Bound<'py, Self>,
        ctx: Option<&Bound<'py, ExecContext>>,
        out: Option<&Bound<'py, Resource>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._convert", "read_all"), (this, ctx, out))
    }

    /// Hands over the rest of the stream, to be downloaded batch by batch by pyarrow, Polars, DuckDB or any other reader of
    /// Arrow. This closes the receiver.
    #[pyo3(signature = (*, ctx=None))]
    fn to_host(&self, py: Python<'_>, ctx: Option<&ExecContext>) -> Raises<HostStream> {
        let ctx = detached(py, || context(Some(&self.device), ctx, None))?;
        Ok(HostStream::new(self.schema.clone(), Box::new(self.hand_over(py)?), ctx))
    }

    fn _duplicate_poll_fd(&self, py: Python<'_>) -> Raises<RawFd> {
        self.receiver.with(py, |receiver| duplicate_poll_fd(receiver.poll_fd()?))
    }

    /// Calls `convert` with a list of the next batch or of all that are left, which stay unread if it fails.
    fn _consume<'py>(&self, convert: Any<'_, 'py>, to_end: bool) -> Raises<Bound<'py, PyAny>> {
        self.consume(convert.py(), to_end, |batches| {
            Ok(call(convert, (batches.into_iter().map(RecordBatch).collect::<Vec<_>>(),))?)
        })
    }

    /// Gives up the batches that have not been received.
    fn close(&self, py: Python<'_>) {
        self.receiver.close(py);
        let unread = mem::take(&mut self.inbox.lock().unread);
        drop(unread);
    }

    /// Hands over the rest of the stream, which leaves this closed.
    #[pyo3(signature = (requested_schema=None, *, stream=None, **kwargs))]
    fn __arrow_c_device_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Any<'_, 'py>>,
        stream: Option<&Stream>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Raises<Bound<'py, PyCapsule>> {
        // This only refuses a schema with the wrong number of fields. A cast would copy every batch, so the stream keeps
        // its own types, as the interface allows.
        requested::differs(&field_of(&self.schema), requested_schema)?;
        stream_capsule(py, (self.schema.clone(), Some(&self.device)), || self.hand_over(py), stream, kwargs)
    }

    fn __repr__(&self) -> String {
        let (columns, transport) = (describe_columns(&self.schema), self.transport());
        self.receiver.repr(format_args!("cuarrow.Receiver of {columns}, {transport} on {}", self.device))
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<RecordBatch>> {
        Ok(self.recv(py, None)?)
    }

    fn __aiter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __anext__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let timeout = this.get().timeout.map(|timeout| timeout.as_secs_f64());
        call_in(this.py(), ("cuarrow._asyncio", "next_batch"), (this, timeout))
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._asyncio", "enter"), (this,))
    }

    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        kind: Any<'_, 'py>,
        exception: Any<'_, 'py>,
        traceback: Any<'_, 'py>,
    ) -> PyResult<Bound<'py, PyAny>> {
        call_in(this.py(), ("cuarrow._asyncio", "leave"), (this, kind, exception, traceback))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}
