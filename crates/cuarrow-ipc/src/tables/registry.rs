//! A server's tables and readers. No lock is held while a table is copied, sent or freed.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow_schema::SchemaRef;
use cuarrow_column::parts::{Keep, Relocation, with_schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Mutex;
use cuarrow_memory::share::{Lease, check_sharing, clear_when_freed};
use cuarrow_memory::{Buffer, Error, ErrorKind, Event, ExecContext, MemoryReport, Resource, Result};

use super::messages::{ServerStatus, TableInfo, Which};
use super::readers::{Extents, Readers, bytes_in};
use super::table::Table;
use super::ticket::{Ticket, machine};
use crate::private_memory::private_reports;
use crate::protocol::{LONGEST_TEXT, Outgoing, schema};
use crate::serving::random_id;

#[derive(Default)]
struct Tables {
    by_name: BTreeMap<String, Arc<Table>>,
    /// By the number in their tickets.
    by_id: HashMap<u64, Arc<Table>>,
}

impl Tables {
    /// Returns the table that had the name.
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
    pub(super) ctx: ExecContext,
    pub(super) out: Resource,
    /// These complete when the tables that have gone, and that nobody held, have been cleared.
    cleared: Mutex<Vec<Event>>,
    /// What every ticket of this run is like.
    template: Ticket,
    next_id: AtomicU64,
    tables: Mutex<Tables>,
    pub(super) readers: Arc<Readers>,
}

impl Registry {
    pub(super) fn new(path: &Path, ctx: &ExecContext, out: &Resource, most_readers: usize) -> Self {
        let run = random_id();
        Self {
            ctx: ctx.clone(),
            out: out.clone(),
            cleared: Mutex::default(),
            template: Ticket { machine: machine(), run, table: 0, path: path.into() },
            next_id: AtomicU64::new(1),
            tables: Mutex::default(),
            readers: Readers::new(most_readers),
        }
    }

    /// Nothing changes unless every batch comes, and fits.
    pub(super) fn put(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<DeviceRecordBatch>>,
    ) -> Result<TableInfo> {
        if !(1..=LONGEST_TEXT).contains(&name.len()) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("a name has 1 to 4,096 bytes, not {}", name.len()),
            ));
        }
        let encoded_schema = schema::encode(&schema)?;
        check_sharing(self.ctx.device())?;
        let mut copies = Relocation::new(Keep::Shareable, &self.ctx, &self.out).clearing();
        let keep = |(index, batch): (usize, Result<DeviceRecordBatch>)| {
            let batch = batch?;
            self.check(&batch, &schema)
                .and_then(|batch| copies.batch(&batch))
                .map_err(|error| error.context(format!("batch {index}")))
        };
        let batches = batches.enumerate().map(keep).collect::<Result<Vec<_>>>()?;
        if copies.bytes_copied() > 0 {
            if batches.iter().any(|batch| Outgoing::of(batch).is_none()) {
                let message =
                    format!("neither the table nor {:?} has shareable memory: serve from a Pool", self.out);
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            // The originals may be a client's, which is about to be told that it can exit.
            self.ctx.synchronize()?;
        }
        drop(copies);

        let (mut buffers, mut streams, mut recorded) = (Extents::new(), Vec::new(), Ok(()));
        for column in batches.iter().flat_map(DeviceRecordBatch::columns) {
            for_each_buffer(column, &mut |buffer| {
                // A reader can see all of a chunk, and so would find what a table had left in it.
                let stream = clear_when_freed(buffer).filter(|&stream| !streams.contains(stream));
                streams.extend(stream.cloned());
                // Record the write's event now: when a reader comes, the writer's stream may be under capture.
                if recorded.is_ok() {
                    recorded = Lease::new(buffer).pin_write();
                }
                buffers.insert((buffer.address(), buffer.len()));
            });
        }
        recorded?;
        let info = TableInfo {
            name: name.into(),
            ticket: Ticket { table: self.next_id.fetch_add(1, Ordering::Relaxed), ..self.template.clone() },
            rows: batches.iter().fold(0, |rows, batch| batch.num_rows().saturating_add(rows)),
            columns: schema.fields().len(),
            batches: batches.len(),
            bytes: bytes_in(&buffers),
        };
        tracing::debug!(name, rows = info.rows, bytes = info.bytes, "a table has been put");
        let table = Table::new(info.clone(), (schema, encoded_schema), batches, streams);
        let replaced = self.tables.lock().insert(table.into());
        replaced.into_iter().for_each(|table| self.discard(table));
        Ok(info)
    }

    fn discard(&self, table: Arc<Table>) {
        let streams = table.streams.clone();
        drop(table);
        let events: Vec<_> = streams.iter().filter_map(|stream| stream.record().ok()).collect();
        let mut cleared = self.cleared.lock();
        let over: Vec<_> = cleared.extract_if(.., |event| event.is_complete().unwrap_or(true)).collect();
        cleared.extend(events);
        // An event may have the last handle of a user's stream.
        drop((cleared, over));
    }

    /// What a new reader must wait for.
    pub(super) fn cleared(&self) -> Vec<Event> {
        let events = self.cleared.lock().clone();
        events.into_iter().filter(|event| !event.is_complete().unwrap_or(false)).collect()
    }

    fn check(&self, batch: &DeviceRecordBatch, schema: &SchemaRef) -> Result<DeviceRecordBatch> {
        if let Some(device) = batch.device().filter(|&device| device != self.ctx.device()) {
            return Err(Error::new(
                ErrorKind::DeviceMismatch,
                format!("it is on {device}, and the server on {}", self.ctx.device()),
            ));
        }
        with_schema(batch, schema)
    }

    pub(super) fn remove(&self, name: &str) -> Result<()> {
        let removed = self.tables.lock().remove(name);
        self.discard(removed.ok_or_else(|| no_table(name))?);
        tracing::debug!(name, "a table has been removed");
        Ok(())
    }

    pub(super) fn list(&self) -> Vec<TableInfo> {
        self.tables.lock().by_name.values().map(|table| table.info.clone()).collect()
    }

    pub(super) fn find(&self, which: &Which) -> Result<Arc<Table>> {
        let ticket: Ticket = match which {
            Which::Name(name) => {
                return self.tables.lock().by_name.get(name).cloned().ok_or_else(|| no_table(name));
            }
            Which::Ticket(ticket) => ticket.parse()?,
        };
        let refuse = |message| Error::new(ErrorKind::NotFound, message);
        if ticket.run != self.template.run {
            return Err(refuse("the ticket is from an earlier run of the server"));
        }
        let found = self.tables.lock().by_id.get(&ticket.table).cloned();
        found.ok_or_else(|| refuse("the table that the ticket names has been replaced or removed"))
    }

    pub(super) fn status(&self) -> ServerStatus {
        let (readers, mut buffers) = self.readers.report();
        let (leased, tables): (_, Vec<_>) =
            (bytes_in(&buffers), self.tables.lock().by_id.values().cloned().collect());
        for column in tables.iter().flat_map(|table| &table.batches).flat_map(DeviceRecordBatch::columns) {
            for_each_buffer(column, &mut |buffer| _ = buffers.insert((buffer.address(), buffer.len())));
        }
        let reports: Vec<_> = private_reports(&self.out).into_iter().chain(self.out.report()).collect();
        // A table may lie on a pool that is not `out`.
        let total =
            |figure: fn(&MemoryReport) -> usize, least: usize| least.max(reports.iter().map(figure).sum());
        let live = bytes_in(&buffers);
        ServerStatus {
            device_uuid: self.ctx.device().uuid(),
            reserved_bytes: total(|report| report.reserved_bytes, live),
            live_bytes: total(|report| report.live_bytes, live),
            leased_bytes: total(|report| report.leased_bytes, leased),
            readers,
        }
    }
}

fn no_table(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"))
}

fn for_each_buffer(array: &DeviceArray, visit: &mut impl FnMut(&Buffer)) {
    array.validity().into_iter().chain(array.buffers()).for_each(&mut *visit);
    array.children().iter().for_each(|child| for_each_buffer(child, visit));
}
