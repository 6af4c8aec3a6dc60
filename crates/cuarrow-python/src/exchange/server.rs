//! The table server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cuarrow::{Result, ipc as core, memory};
use pyo3::prelude::*;

use super::client::Ticket;
use super::{Any, with_batches_to_put, with_table_to_put};
use crate::arguments::user_ids;
use crate::closable::Closable;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::place::context_and_output;
use crate::reports::{ServerStatus, TableInfo};
use crate::resources::Resource;
use crate::spill::SpillStore;
use crate::waiting::{detached, timeout};

/// Offers named tables to other processes, from threads of its own. Tables that are not on a pool are copied to `out`.
///
/// A table that is replaced or removed stays whole for those who are reading it, and its memory is then cleared.
///
/// `allow_changes` lets this user's clients put and remove tables. Users in `admit_users` read copies of the tables.
/// Users in `allow_changes_by` may change them too. Users in `share_memory_with` map the server's memory, and so can read
/// all of it and, on a GPU, overwrite it.
///
/// With a `SpillStore` as `spill`, the tables may be larger than its pool, which is then the default `out`. A read that finds
/// the pool held by readers waits for room. It is aborted if no read moves for `spill_timeout` seconds, unless that is None.
#[pyclass(module = "cuarrow", frozen)]
pub struct Server {
    server: Closable<(Arc<core::Server>, memory::ExecContext, memory::Resource)>,
    /// The socket's absolute path.
    #[pyo3(get)]
    path: PathBuf,
    spills: bool,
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
        share_memory_with=Vec::new(), spill=None, spill_timeout=Some(30.0), ctx=None, out=None))]
    #[pyo3(
        text_signature = "(path, *, allow_changes=False, max_readers=None, admit_users=(), allow_changes_by=(), \
        share_memory_with=(), spill=None, spill_timeout=30.0, ctx=None, out=None)"
    )]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        allow_changes: bool,
        max_readers: Option<usize>,
        #[pyo3(from_py_with = user_ids)] admit_users: Vec<u32>,
        #[pyo3(from_py_with = user_ids)] allow_changes_by: Vec<u32>,
        #[pyo3(from_py_with = user_ids)] share_memory_with: Vec<u32>,
        spill: Option<&SpillStore>,
        spill_timeout: Option<f64>,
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
        let builder = spill.into_iter().fold(builder, |builder, spill| builder.spill(&spill.store));
        let builder = builder.spill_timeout(timeout(spill_timeout)?.unwrap_or(Duration::MAX));
        let pool = spill.map(|spill| Resource(spill.out.clone()));
        let (ctx, out) = detached(py, || context_and_output(None, ctx, out.or(pool.as_ref())))?;
        let server = detached(py, || builder.bind(path, &ctx, &out))?;
        Ok(Self {
            path: server.path().into(),
            spills: spill.is_some(),
            server: Closable::new((server.into(), ctx, out), "server"),
        })
    }

    /// Offers a batch, an iterable of them or a table on the host, in place of any table that has this name. Columns are
    /// matched by name.
    ///
    /// With `batch_rows`, a table on the host is uploaded as batches of that many rows, so that shards are even. A longer batch
    /// on the device is sliced. A server that spills takes one batch at a time, so the table need not fit on the device, unless it
    /// is a `Receiver`. A few batches must fit at once, so give `batch_rows` for a table with large chunks.
    #[pyo3(signature = (name, batches, *, schema=None, batch_rows=None))]
    fn put(
        &self,
        name: &str,
        batches: Any<'_, '_>,
        schema: Option<Any<'_, '_>>,
        batch_rows: Option<i64>,
    ) -> Raises<Ticket> {
        let py = batches.py();
        let place = self
            .server
            .with(py, |(_, ctx, out)| Ok((Some(ExecContext(ctx.clone())), Some(Resource(out.clone())))))?;
        if self.spills {
            let put = |schema, batches| self.with(py, |server| server.put(name, schema, batches));
            return with_batches_to_put((batches, schema, batch_rows), place, put).map(Ticket);
        }
        with_table_to_put((batches, schema, batch_rows), place, |schema, batches| {
            self.with(py, |server| server.put(name, schema, batches))
        })
        .map(Ticket)
    }

    /// Removes the table with this name. Its readers can still read it to the end.
    fn remove(&self, py: Python<'_>, name: &str) -> Raises<()> {
        self.with(py, |server| server.remove(name))
    }

    /// Returns a `TableInfo` for each table, in order of name.
    fn list(&self, py: Python<'_>) -> Raises<Vec<TableInfo>> {
        Ok(self.with(py, |server| server.list())?.into_iter().map(Into::into).collect())
    }

    /// Returns the server's memory figures, and the readers that hold its memory.
    fn status(&self, py: Python<'_>) -> Raises<ServerStatus> {
        self.with(py, |server| server.status()).map(Into::into)
    }

    /// Removes the socket, and aborts the reads under way. What they have received stays readable.
    fn close(&self, py: Python<'_>) {
        self.server.close(py);
    }

    fn __repr__(&self) -> String {
        self.server.repr(format_args!("cuarrow.Server at {:?}", self.path))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}
