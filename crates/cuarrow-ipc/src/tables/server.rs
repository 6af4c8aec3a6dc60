//! The table server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fmt, iter};

use arrow_schema::SchemaRef;
use cuarrow_base::Generation;
use cuarrow_column::{DeviceRecordBatch, SpillStore};
use cuarrow_memory::{ExecContext, Resource, Result, check_not_forked};

use super::messages::{ServerStatus, TableInfo};
use super::registry::Registry;
use super::service::{Grants, TableService};
use super::storage::Storage;
use super::ticket::Ticket;
use crate::listener::Listener;
use crate::serving::Serving;

const DEFAULT_READERS: usize = 1 << 20;
const DEFAULT_SPILL_TIMEOUT: Duration = Duration::from_secs(30);

/// Offers named tables to any number of processes, each reading at its own pace. It serves from threads of its own.
///
/// A table that is replaced or removed stays whole for those who are reading it, and its memory is cleared and returns
/// when the last lets go. Dropping the server removes its socket and aborts the reads under way; what they got stays readable.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_ipc::{Server, Ticket};
/// use cuarrow_memory::{Device, ExecContext, Pool};
///
/// let (device, folder) = (Device::detect(), tempfile::tempdir()?);
/// let (ctx, pool) = (ExecContext::new(&device)?, Pool::new(&device)?);
/// let batch = DeviceRecordBatch::from_host(&record_batch!(("id", Int32, [1, 2]), ("to", Utf8, ["A", "B"]))?, &ctx, &pool)?;
/// let server = Server::bind(folder.path().join("tables.sock"), &ctx, &pool)?;
/// let ticket = server.put("flights", batch.schema(), [batch])?.to_string();
///
/// // Usually in another process.
/// for batch in ticket.parse::<Ticket>()?.read().columns(["to"]).open()? {
///     assert_eq!(batch?.num_columns(), 1);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    /// First, so that the threads stop before the tables go.
    _serving: Serving,
    service: Arc<TableService>,
    path: PathBuf,
    generation: Generation,
}

/// The options of a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    grants: Grants,
    other_users: Vec<u32>,
    most_readers: usize,
    store: Option<SpillStore>,
    spill_timeout: Duration,
    tables: Vec<(String, SchemaRef, Vec<DeviceRecordBatch>)>,
}

impl ServerBuilder {
    /// Lets this user's clients put, replace and remove tables. By default they can only read and look.
    pub fn allow_changes(mut self) -> Self {
        self.grants.allows_changes = true;
        self
    }

    /// Admits the processes of another user too, as [`Listener::admit_user`] does. They read copies of the tables, and
    /// cannot change them.
    pub fn admit_user(mut self, user_id: u32) -> Self {
        self.other_users.push(user_id);
        self
    }

    /// Admits another user, who maps the tables' own memory instead of copies.
    /// See [`Request::share_memory`](crate::Request::share_memory).
    pub fn share_memory_with(mut self, user_id: u32) -> Self {
        self.grants.sharers.push(user_id);
        self.admit_user(user_id)
    }

    /// Admits another user, who may put, replace and remove tables.
    pub fn allow_changes_by(mut self, user_id: u32) -> Self {
        self.grants.changers.push(user_id);
        self.admit_user(user_id)
    }

    /// How many readers there may be at once, those that only hold batches included: by default 2^20.
    /// More are refused, as [`Busy`](cuarrow_memory::ErrorKind::Busy).
    pub fn max_readers(mut self, readers: usize) -> Self {
        self.most_readers = readers;
        self
    }

    /// Keeps the tables in `store`, so that they may be larger than its pool. Pass that pool as `out`.
    ///
    /// A read brings each batch back when it is next in line, and holds only a window of them on the device. When readers
    /// hold the whole pool, reads wait for them to drop batches.
    pub fn spill(mut self, store: &SpillStore) -> Self {
        self.store = Some(store.clone());
        self
    }

    /// How long a read waits for room while no other read moves either: by default 30 seconds. It is then aborted.
    pub fn spill_timeout(mut self, timeout: Duration) -> Self {
        self.spill_timeout = timeout;
        self
    }

    /// A table to [put](Server::put) before the first client is answered.
    pub fn table(
        mut self,
        name: &str,
        schema: SchemaRef,
        batches: impl IntoIterator<Item = DeviceRecordBatch>,
    ) -> Self {
        self.tables.push((name.into(), schema, batches.into_iter().collect()));
        self
    }

    /// Starts serving at `path`, as [`Listener::bind`] does. Tables that are not in shareable memory are copied to
    /// `out`, on the context's stream.
    pub fn bind(self, path: impl AsRef<Path>, ctx: &ExecContext, out: &Resource) -> Result<Server> {
        self.load_and_bind(
            path,
            iter::empty::<Result<(String, SchemaRef, iter::Empty<DeviceRecordBatch>)>>(),
            ctx,
            out,
        )
    }

    /// As [`bind`](Self::bind), but first [puts](Server::put) these tables: each a name, a schema and its batches.
    ///
    /// Unlike [`table`](Self::table), it takes one batch at a time, so a server that [spills](Self::spill) can load more than
    /// fits. The socket is made only when they have all been loaded.
    pub fn load_and_bind(
        self,
        path: impl AsRef<Path>,
        tables: impl IntoIterator<
            Item = Result<(
                String,
                SchemaRef,
                impl IntoIterator<Item = impl Into<Result<DeviceRecordBatch>>>,
            )>,
        >,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Server> {
        let (storage, mut loaded) =
            (Storage::new(self.store.map(|store| (store, self.spill_timeout)), ctx, out)?, Vec::new());
        for table in tables {
            let (name, schema, batches) = table?;
            loaded.push(storage.take(&name, schema, batches.into_iter().map(Into::into))?);
        }
        let mut listener = Listener::bind(path)?;
        self.other_users.iter().try_for_each(|&user| listener.admit_user(user))?;
        let (path, registry) =
            (listener.path().to_owned(), Registry::new(listener.path(), storage, self.most_readers));
        for (name, schema, batches) in self.tables {
            registry.put(&name, schema, batches.into_iter().map(Ok))?;
        }
        loaded.into_iter().for_each(|contents| _ = registry.publish(contents));
        let service =
            Arc::new(TableService { registry, grants: self.grants, is_stopping: AtomicBool::new(false) });
        Ok(Server {
            _serving: Serving::start(listener, service.clone())?,
            service,
            path,
            generation: Generation::current(),
        })
    }
}

impl Server {
    /// Starts serving with the default options. See [`ServerBuilder::bind`].
    pub fn bind(path: impl AsRef<Path>, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Self::builder().bind(path, ctx, out)
    }

    /// Starts a server with options.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            grants: Grants::default(),
            other_users: Vec::new(),
            most_readers: DEFAULT_READERS,
            store: None,
            spill_timeout: DEFAULT_SPILL_TIMEOUT,
            tables: Vec::new(),
        }
    }

    /// Offers batches under a name of up to 4 KiB, in place of any table that has it. Those on a pool are not copied.
    ///
    /// Columns are matched to the schema by name. `batches` may yield results, as a reader or a
    /// [`Receiver`](crate::Receiver) does. After an error, nothing has changed. For a table on the host, pass
    /// [`DeviceRecordBatch::from_host_split`].
    pub fn put(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl IntoIterator<Item = impl Into<Result<DeviceRecordBatch>>>,
    ) -> Result<Ticket> {
        Ok(self.registry()?.put(name, schema, batches.into_iter().map(Into::into))?.ticket)
    }

    /// Withdraws a table. Fails if there is none of this name.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.registry()?.remove(name)
    }

    /// The tables, by name.
    pub fn list(&self) -> Result<Vec<TableInfo>> {
        self.registry().map(Registry::list)
    }

    /// The memory, and who holds it.
    pub fn status(&self) -> Result<ServerStatus> {
        self.registry()?.status()
    }

    /// The socket's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn registry(&self) -> Result<&Registry> {
        check_not_forked(self.generation)?;
        Ok(&self.service.registry)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.service.is_stopping.store(true, Ordering::Relaxed);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("path", &self.path).finish_non_exhaustive()
    }
}
