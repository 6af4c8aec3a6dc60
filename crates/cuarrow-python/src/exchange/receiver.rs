//! The receiving end of a channel.

use std::collections::VecDeque;
use std::iter;
use std::path::PathBuf;
use std::time::Duration;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::{Result, ipc as core, memory};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use super::Any;
use crate::batch::RecordBatch;
use crate::capsules::stream_capsule;
use crate::closable::Closable;
use crate::device::{Device, Stream};
use crate::error::Raises;
use crate::interpreter::call;
use crate::types::Schema;
use crate::waiting::{self, detached, on_behalf};

struct Inbox {
    receiver: core::Receiver,
    /// Batches that a call received and then failed to return, each with its metadata. They come next.
    unread: VecDeque<(DeviceRecordBatch, Vec<u8>)>,
    /// That of the batch that was returned last.
    metadata: Vec<u8>,
}

impl Inbox {
    /// Adds a batch to the unread ones, and says whether there was one.
    fn receive(&mut self, timeout: Duration) -> Result<bool> {
        self.receiver.set_timeout(Some(timeout));
        let batch = self.receiver.recv()?;
        Ok(batch.map(|batch| self.unread.push_back((batch, self.receiver.metadata().into()))).is_some())
    }

    fn next(&mut self, timeout: Duration) -> Result<Option<DeviceRecordBatch>> {
        if self.unread.is_empty() {
            self.receive(timeout)?;
        }
        let (batch, metadata) = self.unread.pop_front().unzip();
        self.metadata = metadata.unwrap_or_default();
        Ok(batch)
    }
}

/// Yields batches that lie in the sender's memory. Dropping a column hands its memory back.
///
/// Batches stay readable after the receiver is closed, and after the sender exits or is killed.
#[pyclass(module = "cuarrow", frozen)]
pub struct Receiver {
    receiver: Closable<Inbox>,
    schema: SchemaRef,
    device: memory::Device,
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
        let inbox = Inbox { receiver, unread: VecDeque::new(), metadata: Vec::new() };
        Ok(Self { receiver: Closable::new(inbox, "receiver"), schema, device, timeout })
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
pub fn connect(
    py: Python<'_>,
    path: PathBuf,
    request: Option<&[u8]>,
    label: &str,
    timeout: Option<f64>,
    wait_for_listener: bool,
    admit_users: Vec<u32>,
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

    /// What was sent with the batch that was received last.
    #[getter]
    fn metadata(&self, py: Python<'_>) -> Raises<Vec<u8>> {
        self.receiver.with(py, |inbox| Ok(inbox.metadata.clone()))
    }

    /// Waits for the next batch, or None if the sender has finished. After a timeout, you can wait again.
    #[pyo3(signature = (*, timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> Raises<Option<RecordBatch>> {
        let timeout = timeout.map_or(Ok(self.timeout), |_| waiting::timeout(timeout))?;
        Ok(self.receiver.wait(py, timeout, Inbox::next)?.map(RecordBatch))
    }

    /// Calls `convert` with the next batch in a list or, if `to_end`, with all that are left. If waiting for them fails, or if
    /// `convert` does, they stay to be received again.
    fn _convert<'py>(&self, convert: Any<'_, 'py>, to_end: bool) -> Raises<Bound<'py, PyAny>> {
        let py = convert.py();
        let take = |inbox: &mut Inbox, turn| {
            let has_more = (to_end || inbox.unread.is_empty()) && inbox.receive(turn)?;
            let count = inbox.unread.len().min(if to_end { usize::MAX } else { 1 });
            Ok((!to_end || !has_more).then(|| inbox.unread.drain(..count).collect::<Vec<_>>()))
        };
        let taken = loop {
            match self.receiver.wait(py, self.timeout, take)? {
                Some(taken) => break taken,
                None => py.check_signals()?,
            }
        };
        let converted =
            call(convert, (taken.iter().map(|(batch, _)| RecordBatch(batch.clone())).collect::<Vec<_>>(),));
        let has_converted = converted.is_ok();
        // If the receiver has been closed meanwhile, there is nothing to keep.
        _ = self.receiver.with(py, |inbox| {
            match has_converted {
                true => {
                    inbox.metadata = taken.last().map(|(_, metadata)| metadata.clone()).unwrap_or_default()
                }
                false => taken.into_iter().rev().for_each(|batch| inbox.unread.push_front(batch)),
            }
            Ok(())
        });
        Ok(converted?)
    }

    /// Gives up the batches that have not been received.
    fn close(&self, py: Python<'_>) {
        self.receiver.close(py);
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
        _ = requested_schema;
        let batches = || {
            let Inbox { mut receiver, unread, .. } = self.receiver.take(py, None)?;
            receiver.set_timeout(self.timeout);
            Ok(unread
                .into_iter()
                .map(|(batch, _)| Ok(batch))
                .chain(iter::from_fn(move || on_behalf(|| receiver.next()))))
        };
        stream_capsule(py, (self.schema.clone(), Some(&self.device)), batches, stream, kwargs)
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<RecordBatch>> {
        Ok(self.recv(py, None)?)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}
