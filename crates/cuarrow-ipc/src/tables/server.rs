//! The table server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use arrow_schema::SchemaRef;
use cuarrow_base::ForkGeneration;
use cuarrow_column::{DeviceRecordBatch, SpillStore};
use cuarrow_memory::{ExecContext, Resource, Result, check_not_forked};

use super::messages::{ServerStatus, TableInfo};
use super::registry::Registry;
use super::service::{Permissions, TableService};
use super::storage::Storage;
use super::ticket::Ticket;
use crate::listener::Listener;
use crate::serving::ServerThreads;

const DEFAULT_MAX_READERS: usize = 1 << 20;
const DEFAULT_SPILL_TIMEOUT: Duration = Duration::from_secs(30);

/// Offers named tables to any number of processes, each of which reads at its own pace. The server runs on its own
/// threads.
///
/// A table that is replaced or removed stays intact for the readers that have opened it. When the last of them releases
/// it, its memory is zeroed and freed.
///
/// Dropping the server removes its socket and aborts the reads in progress. Batches already received stay readable.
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
    /// This field comes first, so that the threads stop before the tables are dropped.
    _threads: ServerThreads,
    service: Arc<TableService>,
    path: PathBuf,
    generation: ForkGeneration,
}

/// The options of a [`Server`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    permissions: Permissions,
    other_users: Vec<u32>,
    max_readers: usize,
    store: Option<SpillStore>,
    spill_timeout: Duration,
    tables: Vec<(String, SchemaRef, Vec<DeviceRecordBatch>)>,
}

impl ServerBuilder {
    /// Lets this user's clients put, replace and remove tables. By default they can only read, list and ask for the
    /// status.
    pub fn allow_changes(mut self) -> Self {
        self.permissions.allows_changes = true;
        self
    }

    /// Also admits the processes of another user, as [`Listener::admit_user`] does. They read copies of the tables, and
    /// cannot change the tables.
    pub fn admit_user(mut self, user_id: u32) -> Self {
        self.other_users.push(user_id);
        self
    }

    /// Admits another user, who maps the tables' own memory instead of copies.
    /// See [`Request::share_memory`](crate::Request::share_memory).
    pub fn share_memory_with(mut self, user_id: u32) -> Self {
        self.permissions.users_who_map.push(user_id);
        self.admit_user(user_id)
    }

    /// Admits another user, who may put, replace and remove tables.
    pub fn allow_changes_by(mut self, user_id: u32) -> Self {
        self.permissions.users_who_change.push(user_id);
        self.admit_user(user_id)
    }

    /// Limits the number of readers at one time, including those that have finished reading but still hold batches. The
    /// default is 2^20. Further reads fail with [`Busy`](cuarrow_memory::ErrorKind::Busy).
    pub fn max_readers(mut self, readers: usize) -> Self {
        self.max_readers = readers;
        self
    }

    /// Keeps the tables in `store`, so that they may be larger than its pool. Pass that pool as `out`.
    ///
    /// A read brings each batch back to the device just before sending it, and holds at most one window of batches
    /// there. When readers hold the whole pool, reads wait for them to drop batches.
    pub fn spill(mut self, store: &SpillStore) -> Self {
        self.store = Some(store.clone());
        self
    }

    /// Sets how long a read may wait for memory while no other read makes progress either. The read is then aborted.
    /// The default is 30 seconds.
    pub fn spill_timeout(mut self, timeout: Duration) -> Self {
        self.spill_timeout = timeout;
        self
    }

    /// Adds a table to [put](Server::put) before the first client is answered.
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

    /// Like [`bind`](Self::bind), but first [puts](Server::put) these tables. Each is a name, a schema and batches.
    ///
    /// Unlike [`table`](Self::table), this takes one batch at a time, so a server that [spills](Self::spill) can load
    /// more than fits on the device. The socket is created only after every table has been loaded.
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
        let storage = Storage::new(self.store.map(|store| (store, self.spill_timeout)), ctx, out)?;
        let mut loaded = Vec::new();
        for table in tables {
            let (name, schema, batches) = table?;
            loaded.push(storage.load(&name, schema, batches.into_iter().map(Into::into))?);
        }
        let mut listener = Listener::bind(path)?;
        self.other_users.iter().try_for_each(|&user| listener.admit_user(user))?;
        let path = listener.path().to_owned();
        let registry = Registry::new(listener.path(), storage, self.max_readers);
        for (name, schema, batches) in self.tables {
            registry.put(&name, schema, batches.into_iter().map(Ok))?;
        }
        loaded.into_iter().for_each(|loaded_table| _ = registry.publish(loaded_table));
        let service = Arc::new(TableService { registry, permissions: self.permissions });
        Ok(Server {
            _threads: ServerThreads::start(listener, service.clone())?,
            service,
            path,
            generation: ForkGeneration::current(),
        })
    }
}

impl Server {
    /// Starts serving with the default options. See [`ServerBuilder::bind`].
    pub fn bind(path: impl AsRef<Path>, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Self::builder().bind(path, ctx, out)
    }

    /// Returns a builder, for a server with options.
    pub fn builder() -> ServerBuilder {
        ServerBuilder {
            permissions: Permissions::default(),
            other_users: Vec::new(),
            max_readers: DEFAULT_MAX_READERS,
            store: None,
            spill_timeout: DEFAULT_SPILL_TIMEOUT,
            tables: Vec::new(),
        }
    }

    /// Offers batches as a table, replacing any table with the same name. The name may have up to 4 KiB. Batches that
    /// are on a pool are not copied.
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

    /// Removes a table. Fails if there is no table with this name.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.registry()?.remove(name)
    }

    /// Lists the tables, sorted by name.
    pub fn list(&self) -> Result<Vec<TableInfo>> {
        self.registry().map(Registry::list)
    }

    /// Reports the server's memory use, and which readers hold its memory.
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

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("path", &self.path).finish_non_exhaustive()
    }
}
