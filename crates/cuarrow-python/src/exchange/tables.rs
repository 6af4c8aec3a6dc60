//! The table server, its clients and its tickets.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::column::DeviceRecordBatch;
use cuarrow::{ErrorKind, Result, ipc as core, memory};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::receiver::{Receiver, options};
use super::{Any, with_table};
use crate::closable::Closable;
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::interpreter::call_in;
use crate::place::place;
use crate::reports::{ServerStatus, TableInfo};
use crate::resources::Resource;
use crate::waiting::{self, detached};

/// Offers named tables to other processes, from threads of its own. Tables that are not on a pool are copied to `out`.
///
/// A table that is replaced or removed stays whole for those who are reading it, and its memory is then cleared.
///
/// `allow_changes` lets this user's clients put and remove tables. Users in `admit_users` read copies of the tables.
/// Users in `allow_changes_by` may change them too. Users in `share_memory_with` map the server's memory, and so can read
/// all of it and, on a GPU, overwrite it.
#[pyclass(module = "cuarrow", frozen)]
pub struct Server {
    server: Closable<(Arc<core::Server>, memory::ExecContext, memory::Resource)>,
    /// The socket's absolute path.
    #[pyo3(get)]
    path: PathBuf,
}

impl Server {
    /// The server takes calls from many threads at once, so `work` runs unlocked.
    fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&core::Server) -> Result<R> + Send,
    ) -> Raises<R> {
        let server = self.server.with(py, |(server, ..)| Ok(server.clone()))?;
        detached(py, move || work(&server))
    }
}

#[pymethods]
impl Server {
    #[new]
    #[pyo3(signature = (path, *, allow_changes=false, max_readers=None, admit_users=Vec::new(), allow_changes_by=Vec::new(),
        share_memory_with=Vec::new(), ctx=None, out=None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        allow_changes: bool,
        max_readers: Option<usize>,
        admit_users: Vec<u32>,
        allow_changes_by: Vec<u32>,
        share_memory_with: Vec<u32>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Self> {
        let builder =
            if allow_changes { core::Server::builder().allow_changes() } else { core::Server::builder() };
        let builder = max_readers.into_iter().fold(builder, |builder, readers| builder.max_readers(readers));
        let builder = admit_users.into_iter().fold(builder, |builder, user| builder.admit_user(user));
        let builder =
            allow_changes_by.into_iter().fold(builder, |builder, user| builder.allow_changes_by(user));
        let builder =
            share_memory_with.into_iter().fold(builder, |builder, user| builder.share_memory_with(user));
        let (ctx, out) = detached(py, || place(None, ctx, out))?;
        let server = detached(py, || builder.bind(path, &ctx, &out))?;
        Ok(Self { path: server.path().into(), server: Closable::new((server.into(), ctx, out), "server") })
    }

    /// Offers a batch, an iterable of them or a table on the host, in place of any table that has this name. Columns are
    /// matched by name.
    ///
    /// With `batch_rows`, a table on the host is uploaded as batches of that many rows, so that shards are even. A longer batch
    /// on the device is sliced.
    #[pyo3(signature = (name, batches, *, schema=None, batch_rows=None))]
    fn put(
        &self,
        name: &str,
        batches: Any<'_, '_>,
        schema: Option<Any<'_, '_>>,
        batch_rows: Option<usize>,
    ) -> Raises<Ticket> {
        let py = batches.py();
        let place = self
            .server
            .with(py, |(_, ctx, out)| Ok((Some(ExecContext(ctx.clone())), Some(Resource(out.clone())))))?;
        with_table_to_put((batches, schema, batch_rows), place, |schema, batches| {
            self.with(py, |server| server.put(name, schema, batches))
        })
        .map(Ticket)
    }

    /// Withdraws a table.
    fn remove(&self, py: Python<'_>, name: &str) -> Raises<()> {
        self.with(py, |server| server.remove(name))
    }

    /// The tables, by name.
    fn list(&self, py: Python<'_>) -> Raises<Vec<TableInfo>> {
        Ok(self.with(py, |server| server.list())?.into_iter().map(Into::into).collect())
    }

    /// The memory, and who holds it.
    fn status(&self, py: Python<'_>) -> Raises<ServerStatus> {
        self.with(py, |server| server.status()).map(Into::into)
    }

    /// Removes the socket, and aborts the reads under way. What they have received stays readable.
    fn close(&self, py: Python<'_>) {
        self.server.close(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}

/// As [`with_table`], for data that may be on the host, and is then uploaded. No batch has more than `batch_rows` rows.
fn with_table_to_put<R>(
    (data, schema, batch_rows): (Any<'_, '_>, Option<Any<'_, '_>>, Option<usize>),
    (ctx, out): (Option<ExecContext>, Option<Resource>),
    put: impl FnOnce(SchemaRef, Vec<DeviceRecordBatch>) -> Raises<R>,
) -> Raises<R> {
    if batch_rows == Some(0) {
        return Err(invalid("batch_rows must be at least 1").into());
    }
    let uploaded = call_in(data.py(), ("cuarrow._convert", "uploaded"), (data, batch_rows, ctx, out))?;
    with_table(&uploaded, schema, |schema, batches| {
        let Some(most) = batch_rows else { return put(schema, batches) };
        let slices = batches.iter().flat_map(|batch| {
            let rows = batch.num_rows();
            (0..rows).step_by(most).map(move |start| batch.slice(start, most.min(rows - start)))
        });
        put(schema, slices.collect::<Result<_>>()?)
    })
}

/// The keywords of `Ticket.open` and `Client.read`.
struct Wanted<'a> {
    columns: Option<Vec<String>>,
    shard: Option<(usize, usize)>,
    rows: Option<(usize, usize)>,
    copy: Option<bool>,
    ctx: Option<&'a ExecContext>,
    out: Option<&'a Resource>,
}

impl Wanted<'_> {
    fn open(self, read: core::TableRead) -> Result<core::Receiver> {
        let read = self.columns.into_iter().fold(read, |read, columns| read.columns(columns));
        let read = self.shard.into_iter().fold(read, |read, (index, count)| read.shard(index, count));
        let read = self.rows.into_iter().fold(read, |read, (start, stop)| read.rows(start..stop));
        // Finding the default place may start CUDA, so it waits until copies are certain.
        match (self.copy != Some(true)).then(|| read.clone().copy(false).open()) {
            Some(Err(error)) if error.kind() == ErrorKind::DeviceMismatch && self.copy.is_none() => {}
            Some(mapped) => return mapped,
            None => {}
        }
        let (ctx, out) = place(None, self.ctx, self.out)?;
        read.copy(true).copies_on(&ctx, &out).open()
    }
}

/// Opens one table, as it was put, from any process on the machine. It pickles, and `Ticket(str(ticket))` is equal.
#[pyclass(module = "cuarrow", frozen, eq, hash)]
#[derive(Clone, PartialEq, Hash)]
pub struct Ticket(pub core::Ticket);

#[pymethods]
impl Ticket {
    #[new]
    fn new(text: &str) -> Raises<Self> {
        Ok(Self(text.parse()?))
    }

    /// Reads the table: all of it, some columns, rows `(start, stop)`, or shard `(i, n)`, which is batches `i`, `i + n` and so
    /// on of those rows.
    ///
    /// The server's memory is mapped, unless this process cannot see its GPU. It then gets copies, on `out`. `copy=True` asks
    /// for copies, and `copy=False` forbids them.
    #[pyo3(signature = (*, columns=None, shard=None, rows=None, copy=None, label="", timeout=None, ctx=None, out=None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn open(
        &self,
        py: Python<'_>,
        columns: Option<Vec<String>>,
        shard: Option<(usize, usize)>,
        rows: Option<(usize, usize)>,
        copy: Option<bool>,
        label: &str,
        timeout: Option<f64>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Receiver> {
        let timeout = waiting::timeout(timeout)?;
        let client = core::Client::with_options(self.0.path(), options(label, timeout, false, Vec::new()));
        Receiver::open(py, timeout, || {
            Wanted { columns, shard, rows, copy, ctx, out }.open(client.read_ticket(&self.0))
        })
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> (Bound<'py, PyType>, (String,)) {
        (this.get_type(), (this.get().0.to_string(),))
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Ticket('{}')", self.0)
    }
}

/// Asks a `Server` in another process. All of a process's clients of one server share a connection.
#[pyclass(module = "cuarrow", frozen)]
pub struct Client(core::Client, Option<Duration>);

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (path, *, label="", timeout=None, wait_for_listener=false, admit_users=Vec::new()))]
    fn new(
        path: PathBuf,
        label: &str,
        timeout: Option<f64>,
        wait_for_listener: bool,
        admit_users: Vec<u32>,
    ) -> Raises<Self> {
        let timeout = waiting::timeout(timeout)?;
        Ok(Self(
            core::Client::with_options(path, options(label, timeout, wait_for_listener, admit_users)),
            timeout,
        ))
    }

    /// As `Ticket.open`, for a table's name or for a ticket.
    #[pyo3(signature = (table, *, columns=None, shard=None, rows=None, copy=None, ctx=None, out=None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn read(
        &self,
        table: Any<'_, '_>,
        columns: Option<Vec<String>>,
        shard: Option<(usize, usize)>,
        rows: Option<(usize, usize)>,
        copy: Option<bool>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Receiver> {
        let read = match table.cast::<Ticket>() {
            Ok(ticket) => self.0.read_ticket(&ticket.get().0),
            Err(_) => self.0.read(&table.extract::<String>()?),
        };
        Receiver::open(table.py(), self.1, || Wanted { columns, shard, rows, copy, ctx, out }.open(read))
    }

    /// Gives the server a table, if it allows changes. It makes its own copy, so this process may then exit.
    #[pyo3(signature = (name, batches, *, schema=None, batch_rows=None, ctx=None, out=None))]
    fn put(
        &self,
        name: &str,
        batches: Any<'_, '_>,
        schema: Option<Any<'_, '_>>,
        batch_rows: Option<usize>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Ticket> {
        let py = batches.py();
        let put = |schema, batches: Vec<DeviceRecordBatch>| {
            let (ctx, out) = place(batches.iter().find_map(|batch| batch.device()), ctx, out)?;
            self.0.put(name, schema, batches, &ctx, &out)
        };
        let place = (ctx.map(|ctx| ExecContext(ctx.0.clone())), out.map(|out| Resource(out.0.clone())));
        with_table_to_put((batches, schema, batch_rows), place, |schema, batches| {
            detached(py, || put(schema, batches))
        })
        .map(Ticket)
    }

    /// Withdraws a table, if the server allows changes.
    fn remove(&self, py: Python<'_>, name: &str) -> Raises<()> {
        detached(py, || self.0.remove(name))
    }

    /// The tables, by name.
    fn list(&self, py: Python<'_>) -> Raises<Vec<TableInfo>> {
        Ok(detached(py, || self.0.list())?.into_iter().map(Into::into).collect())
    }

    /// The server's memory, and who holds it.
    fn status(&self, py: Python<'_>) -> Raises<ServerStatus> {
        detached(py, || self.0.status()).map(Into::into)
    }
}
