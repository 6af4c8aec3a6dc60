//! A server's tables and readers. No lock is held while a table is copied, sent or freed.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_schema::SchemaRef;
use cuarrow_base::Mutex;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Error, ErrorKind, Event, MemoryReport, Result};

use super::messages::{ServerStatus, TableInfo, TableRef};
use super::readers::{Readers, bytes_in};
use super::storage::{LoadedTable, Storage, StoredBatch, add_extents};
use super::table::Table;
use super::ticket::{Ticket, machine};
use crate::private_memory::private_reports;
use crate::serving::random_id;

#[derive(Default)]
struct Tables {
    by_name: BTreeMap<String, Arc<Table>>,
    /// By the id in each table's ticket.
    by_id: HashMap<u64, Arc<Table>>,
}

impl Tables {
    /// Adds a table, and returns the table that it replaces.
    fn insert(&mut self, table: Arc<Table>) -> Option<Arc<Table>> {
        let replaced = self.remove(&table.info.name);
        self.by_name.insert(table.info.name.clone(), table.clone());
        self.by_id.insert(table.info.ticket.table, table);
        replaced
    }

    fn remove(&mut self, name: &str) -> Option<Arc<Table>> {
        self.by_name.remove(name).inspect(|table| drop(self.by_id.remove(&table.info.ticket.table)))
    }
}

pub(super) struct Registry {
    pub(super) storage: Storage,
    /// Events that complete when the memory of removed tables has been zeroed. A table that a reader still holds is
    /// zeroed later, and is not covered.
    pending_clears: Mutex<Vec<Event>>,
    /// The fields that all of this server's tickets share.
    template: Ticket,
    next_id: AtomicU64,
    tables: Mutex<Tables>,
    pub(super) readers: Arc<Readers>,
}

impl Registry {
    pub(super) fn new(path: &Path, storage: Storage, max_readers: usize) -> Self {
        let run = random_id();
        Self {
            storage,
            pending_clears: Mutex::default(),
            template: Ticket { machine: machine(), run, table: 0, path: path.into() },
            next_id: AtomicU64::new(1),
            tables: Mutex::default(),
            readers: Readers::new(max_readers),
        }
    }

    /// Loads and publishes a table. Nothing changes unless every batch arrives and fits.
    pub(super) fn put(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<DeviceRecordBatch>>,
    ) -> Result<TableInfo> {
        self.storage.load(name, schema, batches).map(|loaded_table| self.publish(loaded_table))
    }

    /// Makes a table available to readers, replacing any table with the same name.
    pub(super) fn publish(&self, loaded_table: LoadedTable) -> TableInfo {
        let ticket = Ticket { table: self.next_id.fetch_add(1, Ordering::Relaxed), ..self.template.clone() };
        let table = Table::new(loaded_table, ticket);
        let info = table.describe();
        tracing::debug!(name = info.name, rows = info.rows, bytes = info.bytes, "a table has been put");
        let replaced = self.tables.lock().insert(table.into());
        replaced.into_iter().for_each(|table| self.discard(table));
        info
    }

    /// Drops a table that has been replaced or removed, and records events after the zeroing of its memory.
    fn discard(&self, table: Arc<Table>) {
        let streams = table.streams.clone();
        drop(table);
        let events: Vec<_> = streams.iter().filter_map(|stream| stream.record().ok()).collect();
        let mut pending_clears = self.pending_clears.lock();
        let completed: Vec<_> =
            pending_clears.extract_if(.., |event| event.is_complete().unwrap_or(true)).collect();
        pending_clears.extend(events);
        // An event may hold the last reference to a user's stream, so the events are dropped after the lock is
        // released.
        drop((pending_clears, completed));
    }

    /// The events that must complete before a new reader gets any memory, so that it cannot see a removed table.
    pub(super) fn pending_clears(&self) -> Vec<Event> {
        let events = self.pending_clears.lock().clone();
        events.into_iter().filter(|event| !event.is_complete().unwrap_or(false)).collect()
    }

    pub(super) fn remove(&self, name: &str) -> Result<()> {
        let removed = self.tables.lock().remove(name);
        self.discard(removed.ok_or_else(|| no_table(name))?);
        tracing::debug!(name, "a table has been removed");
        Ok(())
    }

    pub(super) fn list(&self) -> Vec<TableInfo> {
        let tables: Vec<_> = self.tables.lock().by_name.values().cloned().collect();
        tables.iter().map(|table| table.describe()).collect()
    }

    pub(super) fn find(&self, table_ref: &TableRef) -> Result<Arc<Table>> {
        let ticket: Ticket = match table_ref {
            TableRef::Name(name) => {
                return self.tables.lock().by_name.get(name).cloned().ok_or_else(|| no_table(name));
            }
            TableRef::Ticket(ticket) => ticket.parse()?,
        };
        let refuse = |message| Error::new(ErrorKind::NotFound, message);
        if ticket.run != self.template.run {
            return Err(refuse("the ticket is from an earlier run of the server"));
        }
        let found = self.tables.lock().by_id.get(&ticket.table).cloned();
        found.ok_or_else(|| refuse("the table that the ticket names has been replaced or removed"))
    }

    pub(super) fn status(&self) -> Result<ServerStatus> {
        let Storage { ctx, out, .. } = &self.storage;
        let store = self.storage.store();
        let (readers, mut buffers) = self.readers.report();
        let leased = bytes_in(&buffers);
        let tables: Vec<_> = self.tables.lock().by_id.values().cloned().collect();
        for batch in tables.iter().flat_map(|table| &table.batches) {
            if let StoredBatch::OnDevice(batch) = batch {
                add_extents(batch, &mut buffers);
            }
        }
        let spill = store.map(|store| store.report()).transpose()?;
        let reports: Vec<_> = private_reports(out).into_iter().chain(out.report()).collect();
        // A table may be on a pool other than `out`, so each figure is raised to what the tables and readers account
        // for.
        let total =
            |figure: fn(&MemoryReport) -> usize, least: usize| least.max(reports.iter().map(figure).sum());
        let live = bytes_in(&buffers).max(spill.map_or(0, |spill| spill.device_bytes));
        Ok(ServerStatus {
            device_uuid: ctx.device().uuid(),
            reserved_bytes: total(|report| report.reserved_bytes, live),
            live_bytes: total(|report| report.live_bytes, live),
            leased_bytes: total(|report| report.leased_bytes, leased),
            readers,
            spill,
        })
    }
}

fn no_table(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"))
}
