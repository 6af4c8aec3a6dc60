//! Tickets, and a table server's clients.

use std::path::PathBuf;
use std::time::Duration;

use cuarrow::column::DeviceRecordBatch;
use cuarrow::{ErrorKind, Result, ipc as core};
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::receiver::{Receiver, options};
use super::{Any, with_table_to_put};
use crate::arguments::{column_names, user_ids};
use crate::device::ExecContext;
use crate::error::{Raised, Raises, invalid};
use crate::place::context_and_output;
use crate::reports::{ServerStatus, TableInfo};
use crate::resources::Resource;
use crate::waiting::{self, detached};

/// Two counts, as `rows` and `shard` take them. A second that is None has no limit.
struct TwoCounts(usize, usize);

impl FromPyObject<'_, '_> for TwoCounts {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match pair.extract::<Vec<Option<i128>>>().as_deref() {
            Ok(&[Some(first @ 0..), second @ (None | Some(0..))]) => {
                let count = |count: i128| usize::try_from(count).unwrap_or(usize::MAX);
                Ok(Self(count(first), second.map_or(usize::MAX, count)))
            }
            _ => {
                Err(Raised::from(invalid(format!("{} is not two numbers that are 0 or more", pair.repr()?)))
                    .into())
            }
        }
    }
}

/// The keywords of `Ticket.open` and `Client.read`.
struct ReadArguments<'a> {
    columns: Option<Vec<String>>,
    shard: Option<TwoCounts>,
    rows: Option<TwoCounts>,
    copy: Option<bool>,
    ctx: Option<&'a ExecContext>,
    out: Option<&'a Resource>,
}

impl ReadArguments<'_> {
    fn open(self, read: core::TableRead) -> Result<core::Receiver> {
        let read = self.columns.into_iter().fold(read, |read, columns| read.columns(columns));
        let read =
            self.shard.into_iter().fold(read, |read, TwoCounts(index, count)| read.shard(index, count));
        let read = self.rows.into_iter().fold(read, |read, TwoCounts(start, stop)| read.rows(start..stop));
        // Finding the default place may start CUDA, so it waits until copies are certain.
        match (self.copy != Some(true)).then(|| read.clone().copy(false).open()) {
            Some(Err(error)) if error.kind() == ErrorKind::DeviceMismatch && self.copy.is_none() => {}
            Some(mapped) => return mapped,
            None => {}
        }
        let (ctx, out) = context_and_output(None, self.ctx, self.out)?;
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
        #[pyo3(from_py_with = column_names)] columns: Option<Vec<String>>,
        shard: Option<TwoCounts>,
        rows: Option<TwoCounts>,
        copy: Option<bool>,
        label: &str,
        timeout: Option<f64>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Receiver> {
        let timeout = waiting::timeout(timeout)?;
        let client = core::Client::with_options(self.0.path(), options(label, timeout, false, Vec::new()));
        Receiver::open(py, timeout, || {
            ReadArguments { columns, shard, rows, copy, ctx, out }.open(client.read_ticket(&self.0))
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

/// Reads and changes the tables of a `Server` in another process. All of a process's clients of one server share a connection.
#[pyclass(module = "cuarrow", frozen)]
pub struct Client {
    client: core::Client,
    path: PathBuf,
    timeout: Option<Duration>,
}

#[pymethods]
impl Client {
    #[new]
    #[pyo3(signature = (path, *, label="", timeout=None, wait_for_listener=false, admit_users=Vec::new()))]
    #[pyo3(text_signature = "(path, *, label='', timeout=None, wait_for_listener=False, admit_users=())")]
    fn new(
        path: PathBuf,
        label: &str,
        timeout: Option<f64>,
        wait_for_listener: bool,
        #[pyo3(from_py_with = user_ids)] admit_users: Vec<u32>,
    ) -> Raises<Self> {
        let timeout = waiting::timeout(timeout)?;
        let client =
            core::Client::with_options(&path, options(label, timeout, wait_for_listener, admit_users));
        Ok(Self { client, path, timeout })
    }

    /// Reads the table with this name or ticket. The options are those of `Ticket.open`.
    #[pyo3(signature = (table, *, columns=None, shard=None, rows=None, copy=None, ctx=None, out=None))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn read(
        &self,
        table: Any<'_, '_>,
        #[pyo3(from_py_with = column_names)] columns: Option<Vec<String>>,
        shard: Option<TwoCounts>,
        rows: Option<TwoCounts>,
        copy: Option<bool>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Receiver> {
        let read = match table.cast::<Ticket>() {
            Ok(ticket) => self.client.read_ticket(&ticket.get().0),
            Err(_) => self.client.read(&table.extract::<String>()?),
        };
        Receiver::open(table.py(), self.timeout, || {
            ReadArguments { columns, shard, rows, copy, ctx, out }.open(read)
        })
    }

    /// Gives the server a table, if it allows changes. It makes its own copy, so this process may then exit.
    #[pyo3(signature = (name, batches, *, schema=None, batch_rows=None, ctx=None, out=None))]
    fn put(
        &self,
        name: &str,
        batches: Any<'_, '_>,
        schema: Option<Any<'_, '_>>,
        batch_rows: Option<i64>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Ticket> {
        let py = batches.py();
        let put = |schema, batches: Vec<DeviceRecordBatch>| {
            let (ctx, out) = context_and_output(batches.iter().find_map(|batch| batch.device()), ctx, out)?;
            self.client.put(name, schema, batches, &ctx, &out)
        };
        let place = (ctx.cloned(), out.cloned());
        with_table_to_put((batches, schema, batch_rows), place, |schema, batches| {
            detached(py, || put(schema, batches))
        })
        .map(Ticket)
    }

    /// Withdraws a table, if the server allows changes.
    fn remove(&self, py: Python<'_>, name: &str) -> Raises<()> {
        detached(py, || self.client.remove(name))
    }

    /// Returns a `TableInfo` for each table, in order of name.
    fn list(&self, py: Python<'_>) -> Raises<Vec<TableInfo>> {
        Ok(detached(py, || self.client.list())?.into_iter().map(Into::into).collect())
    }

    /// Returns the server's memory figures, and the readers that hold its memory.
    fn status(&self, py: Python<'_>) -> Raises<ServerStatus> {
        detached(py, || self.client.status()).map(Into::into)
    }

    fn __repr__(&self) -> String {
        format!("<cuarrow.Client of {:?}>", self.path)
    }
}
