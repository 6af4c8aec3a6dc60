//! A server's tables and readers. No lock is held while a table is copied, sent or freed.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use arrow_schema::SchemaRef;
use cuarrow_column::__private::{Keep, Relocation, with_schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::{Lease, Mutex, check_sharing, clear_when_freed};
use cuarrow_memory::{Buffer, Error, ErrorKind, Event, ExecContext, Resource, Result, Stream};

use super::messages::{ReaderInfo, ServerStatus, TableInfo, Which};
use super::ticket::{Ticket, machine};
use crate::private_memory::private_reports;
use crate::protocol::{LONGEST_TEXT, Outgoing, Role, Sending, schema};
use crate::request::Request;
use crate::sender::Sender;
use crate::transport::Link;

pub(super) struct Table {
    pub(super) info: TableInfo,
    pub(super) schema: SchemaRef,
    pub(super) batches: Vec<DeviceRecordBatch>,
    /// The streams on which its memory will be cleared.
    streams: Vec<Stream>,
}

pub(super) struct Registry {
    pub(super) ctx: ExecContext,
    out: Resource,
    /// These complete when the tables that have gone, and that nobody held, have been cleared.
    cleared: Mutex<Vec<Event>>,
    /// What every ticket of this run is like.
    template: Ticket,
    next_id: AtomicU64,
    tables: Mutex<BTreeMap<String, Arc<Table>>>,
    /// A connection lasts, by its own thread, until its last lease ends.
    readers: Mutex<Vec<(ReaderInfo, Weak<Link<Sending>>)>>,
    /// The readers that have a place, and are being answered.
    joining: AtomicUsize,
    most_readers: usize,
}

impl Registry {
    pub(super) fn new(path: &Path, ctx: &ExecContext, out: &Resource, most_readers: usize) -> Self {
        let run = RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
        Self {
            ctx: ctx.clone(),
            out: out.clone(),
            cleared: Mutex::default(),
            template: Ticket { machine: machine(), run, table: 0, path: path.into() },
            next_id: AtomicU64::new(1),
            tables: Mutex::default(),
            readers: Mutex::default(),
            joining: AtomicUsize::new(0),
            most_readers,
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
        schema::encode(&schema)?;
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

        let (mut seen, mut bytes, mut streams, mut recorded) = (HashSet::new(), 0, Vec::new(), Ok(()));
        for column in batches.iter().flat_map(DeviceRecordBatch::columns) {
            for_each_buffer(column, &mut |buffer| {
                // A reader can see all of a chunk, and so would find what a table had left in it.
                let stream = clear_when_freed(buffer).filter(|&stream| !streams.contains(stream));
                streams.extend(stream.cloned());
                // Record the write's event now: when a reader comes, the writer's stream may be under capture.
                if recorded.is_ok() {
                    recorded = Lease::new(buffer).pin_write();
                }
                bytes += if seen.insert((buffer.address(), buffer.len())) { buffer.len() } else { 0 };
            });
        }
        recorded?;
        let info = TableInfo {
            name: name.into(),
            ticket: Ticket { table: self.next_id.fetch_add(1, Ordering::Relaxed), ..self.template.clone() },
            rows: batches.iter().fold(0, |rows, batch| batch.num_rows().saturating_add(rows)),
            columns: schema.fields().len(),
            batches: batches.len(),
            bytes,
        };
        tracing::debug!(name, rows = info.rows, bytes = info.bytes, "a table has been put");
        let replaced = self
            .tables
            .lock()
            .insert(name.into(), Arc::new(Table { info: info.clone(), schema, batches, streams }));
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
        self.cleared.lock().clone()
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
        self.tables.lock().values().map(|table| table.info.clone()).collect()
    }

    pub(super) fn find(&self, which: &Which) -> Result<Arc<Table>> {
        let ticket: Ticket = match which {
            Which::Name(name) => return self.tables.lock().get(name).cloned().ok_or_else(|| no_table(name)),
            Which::Ticket(ticket) => ticket.parse()?,
        };
        let refuse = |message| Error::new(ErrorKind::NotFound, message);
        if ticket.run != self.template.run {
            return Err(refuse("the ticket is from an earlier run of the server"));
        }
        let found =
            self.tables.lock().values().find(|table| table.info.ticket.table == ticket.table).cloned();
        found.ok_or_else(|| refuse("the table that the ticket names has been replaced or removed"))
    }

    /// Accepts a reader of the table with this name, unless there are too many.
    pub(super) fn add_reader(&self, request: Request, table: String, schema: SchemaRef) -> Result<Sender> {
        let mut readers = self.readers.lock();
        readers.retain(|(_, link)| link.strong_count() > 0);
        let has_place = readers.len() + self.joining.load(Ordering::SeqCst) < self.most_readers;
        self.joining.fetch_add(usize::from(has_place), Ordering::SeqCst);
        // A reply may call the user's resource.
        drop(readers);
        if !has_place {
            let message = format!("the server has its limit of {} readers", self.most_readers);
            request.reject(&message);
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        let (label, process_id) = (request.label().to_owned(), request.process_id());
        let info = ReaderInfo { label, process_id, table, bytes_held: 0, oldest_lease: None };
        let sender = request.reply(schema, &self.ctx, &self.out);
        let mut readers = self.readers.lock();
        readers.extend(sender.as_ref().ok().map(|sender| (info, Arc::downgrade(&sender.link))));
        self.joining.fetch_sub(1, Ordering::SeqCst);
        sender
    }

    pub(super) fn status(&self) -> ServerStatus {
        let readers = self.readers.lock().clone();
        let readers = readers.into_iter().filter_map(|(info, link)| {
            let (bytes_held, since) =
                link.upgrade()?.peek(|sending| (!sending.is_done()).then(|| sending.held())).ok()??;
            Some(ReaderInfo { bytes_held, oldest_lease: since.map(|since| since.elapsed()), ..info })
        });
        let reports: Vec<_> = private_reports(&self.out).into_iter().chain(self.out.report()).collect();
        ServerStatus {
            device_uuid: self.ctx.device().uuid(),
            reserved_bytes: reports.iter().map(|report| report.reserved_bytes).sum(),
            live_bytes: reports.iter().map(|report| report.live_bytes).sum(),
            leased_bytes: reports.iter().map(|report| report.leased_bytes).sum(),
            readers: readers.collect(),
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
