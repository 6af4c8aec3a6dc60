//! The listener, and the sending end of a channel.

use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Instant;

use cuarrow::ipc as core;
use pyo3::prelude::*;

use super::{Any, batch_of, duplicate_poll_fd};
use crate::arguments::user_ids;
use crate::closable::Closable;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::interpreter::call_in;
use crate::place::context_and_output;
use crate::reports::SendReport;
use crate::resources::Resource;
use crate::types::schema_from;
use crate::waiting::{self, detached};

/// A Unix socket on which receivers ask for streams. Make one with `cuarrow.listen`.
#[pyclass(module = "cuarrow", frozen)]
pub struct Listener {
    listener: Closable<core::Listener>,
    /// The socket's absolute path.
    #[pyo3(get)]
    path: PathBuf,
}

/// Listens at `path`. Only this user's processes are admitted, and those of `admit_users`.
#[pyfunction]
#[pyo3(signature = (path, *, admit_users=Vec::new()), text_signature = "(path, *, admit_users=())")]
pub fn listen(
    py: Python<'_>,
    path: PathBuf,
    #[pyo3(from_py_with = user_ids)] admit_users: Vec<u32>,
) -> Raises<Listener> {
    let mut listener = detached(py, || core::Listener::bind(path))?;
    admit_users.into_iter().try_for_each(|user| listener.admit_user(user))?;
    Ok(Listener { path: listener.path().into(), listener: Closable::new(listener, "listener") })
}

#[pymethods]
impl Listener {
    /// Waits for a receiver's request.
    #[pyo3(signature = (*, timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Raises<Request> {
        let request = self.listener.wait(py, waiting::timeout(timeout)?, |listener, turn| {
            listener.set_timeout(Some(turn));
            listener.accept()
        })?;
        let (body, label, process_id) = (request.body().into(), request.label().into(), request.process_id());
        Ok(Request { body, label, process_id, request: Closable::new(request, "request") })
    }

    fn __repr__(&self) -> String {
        self.listener.repr(format_args!("cuarrow.Listener at {:?}", self.path))
    }

    /// Stops listening, and removes the socket.
    fn close(&self, py: Python<'_>) {
        self.listener.close(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}

/// A receiver that is waiting for its answer.
#[pyclass(module = "cuarrow", frozen)]
pub struct Request {
    request: Closable<core::Request>,
    /// The bytes that the receiver passed to `connect` as `request`.
    #[pyo3(get)]
    body: Vec<u8>,
    /// The label that the receiver gave itself.
    #[pyo3(get)]
    label: String,
    /// The receiver's process ID, or None if this process cannot see it.
    #[pyo3(get)]
    process_id: Option<u32>,
}

#[pymethods]
impl Request {
    /// Starts a stream of batches, of which `window` may be undelivered. Buffers that are not on a pool are copied to `out`,
    /// unless copies are forbidden.
    ///
    /// A receiver of another user gets copies of everything, in memory that serves only it. With `share_memory` it maps the
    /// pool instead, and can then read all that lies beside its batches and, on a GPU, overwrite it.
    #[pyo3(signature = (schema, *, window=16, forbid_copies=false, share_memory=false, ctx=None, out=None))]
    fn reply(
        &self,
        schema: Any<'_, '_>,
        window: usize,
        forbid_copies: bool,
        share_memory: bool,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Sender> {
        let (py, schema) = (schema.py(), schema_from(schema)?);
        let request = self.request.take(py, None)?;
        let sender = detached(py, || {
            let (ctx, out) = context_and_output(None, ctx, out)?;
            let request = if share_memory { request.share_memory() } else { request };
            if forbid_copies { request.forbid_copies() } else { request }
                .window(window)
                .reply(schema, &ctx, &out)
        })?;
        Ok(Sender { sender: Closable::new(sender, "sender"), label: self.label.clone() })
    }

    fn __repr__(&self) -> String {
        let process = self.process_id.map(|id| format!(" in process {id}")).unwrap_or_default();
        self.request.repr(format_args!("cuarrow.Request from {:?}{process}", self.label))
    }

    /// Refuses the request. The receiver gets an error with `reason`.
    fn reject(&self, py: Python<'_>, reason: &str) -> Raises<()> {
        let request = self.request.take(py, None)?;
        py.detach(|| request.reject(reason));
        Ok(())
    }
}

/// Sends batches to one receiver. Leaving its `with` block finishes the stream, or after an exception aborts it.
#[pyclass(module = "cuarrow", frozen)]
pub struct Sender {
    sender: Closable<core::Sender>,
    /// The label of the request that this answers.
    label: String,
}

impl Sender {
    fn end(&self, py: Python<'_>, reason: Option<&str>, timeout: Option<f64>) -> Raises<()> {
        let (timeout, start) = (waiting::timeout(timeout)?, Instant::now());
        let mut sender = self.sender.take(py, timeout)?;
        detached(py, || {
            sender.set_timeout(timeout.map(|timeout| timeout.saturating_sub(start.elapsed())));
            match reason {
                Some(reason) => sender.abort(reason),
                None => sender.finish(),
            }
        })
    }
}

#[pymethods]
impl Sender {
    /// Queues a batch, which goes out once it has been written. Its columns are matched to the stream's by name.
    /// This waits while the window is full.
    #[pyo3(signature = (batch, *, metadata=None, timeout=None))]
    fn send(
        &self,
        py: Python<'_>,
        batch: Any<'_, '_>,
        metadata: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> Raises<SendReport> {
        let batch = batch_of(batch)?.get();
        let report = self.sender.wait(py, waiting::timeout(timeout)?, |sender, turn| {
            sender.set_timeout(Some(turn));
            sender.send_with_metadata(&batch.0, metadata.unwrap_or_default())
        });
        report.map(Into::into)
    }

    /// Does the same as `send`, for asyncio. If the task is cancelled, the batch has not been queued.
    #[pyo3(signature = (batch, *, metadata=None, timeout=None))]
    fn send_async<'py>(
        this: &Bound<'py, Self>,
        batch: Any<'_, 'py>,
        metadata: Option<&[u8]>,
        timeout: Option<f64>,
    ) -> Raises<Bound<'py, PyAny>> {
        let timeout = waiting::timeout(timeout)?.map(|timeout| timeout.as_secs_f64());
        Ok(call_in(this.py(), ("cuarrow._asyncio", "send"), (this, batch, metadata, timeout))?)
    }

    fn _duplicate_poll_fd(&self, py: Python<'_>) -> Raises<RawFd> {
        self.sender.with(py, |sender| duplicate_poll_fd(sender.poll_fd()?))
    }

    /// Ends the stream cleanly, and waits until every batch has gone out. The process may then exit.
    #[pyo3(signature = (*, timeout=None))]
    fn finish(&self, py: Python<'_>, timeout: Option<f64>) -> Raises<()> {
        self.end(py, None, timeout)
    }

    /// Ends the stream as `finish` does, but after the last batch the receiver gets an error with `reason`.
    #[pyo3(signature = (reason, *, timeout=None))]
    fn abort(&self, py: Python<'_>, reason: &str, timeout: Option<f64>) -> Raises<()> {
        self.end(py, Some(reason), timeout)
    }

    fn __repr__(&self) -> String {
        self.sender.repr(format_args!("cuarrow.Sender to {:?}", self.label))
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

    fn __exit__(&self, kind: Any<'_, '_>, exception: Any<'_, '_>, _traceback: Any<'_, '_>) -> Raises<()> {
        if kind.is_none() {
            return if self.sender.is_open() { self.end(kind.py(), None, None) } else { Ok(()) };
        }
        // It goes on in the background, and its failure must not hide the exception.
        _ = self.end(kind.py(), Some(&exception.repr()?.to_string()), Some(0.0));
        self.sender.close(kind.py());
        Ok(())
    }
}
