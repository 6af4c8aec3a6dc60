//! Answering one request, on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{iter, thread};

use arrow_schema::Schema;
use cuarrow_column::__private::{assemble, positions_of};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, Result};

use super::messages::{Answer, Ask, Read, StatusRecord, TableRecord};
use super::registry::{Registry, Table};
use crate::protocol::LONGEST_REQUEST;
use crate::receiver::Receiver;
use crate::request::Request;
use crate::sender::Sender;

/// How soon a wait notices that the server is stopping.
pub(super) const PATIENCE: Duration = Duration::from_millis(100);
/// How long a client has to start sending a table that it has asked to put.
const TIME_TO_START: Duration = Duration::from_secs(5);

/// What clients may do beyond reading copies.
#[derive(Clone, Debug, Default)]
pub(super) struct Grants {
    /// Whether this user's clients may put and remove.
    pub(super) allows_changes: bool,
    /// The other users who may.
    pub(super) changers: Vec<u32>,
    /// The other users who map the tables' own memory.
    pub(super) sharers: Vec<u32>,
}

impl Grants {
    /// Why a client may not put or remove, if it may not.
    fn objection_to_changes(&self, request: &Request) -> Option<String> {
        match (request.is_from_another_user(), self.allows_changes) {
            _ if self.changers.contains(&request.user_id()) => None,
            (false, true) => None,
            (false, false) => Some("this server does not let clients change its tables".into()),
            (true, _) => {
                Some(format!("this server does not let user {} change its tables", request.user_id()))
            }
        }
    }
}

pub(super) struct Shared {
    pub(super) registry: Registry,
    pub(super) grants: Grants,
    pub(super) is_stopping: AtomicBool,
}

impl Shared {
    pub(super) fn serve(&self, request: Request) -> Result<()> {
        let ask = match serde_json::from_slice(request.body()) {
            Ok(ask) => ask,
            Err(cause) => {
                return refuse(
                    request,
                    rejected("this is a table server, and that is not a request for one").with_source(cause),
                );
            }
        };
        if let (Ask::Put { .. } | Ask::Remove { .. }, Some(objection)) =
            (&ask, self.grants.objection_to_changes(&request))
        {
            return refuse(request, rejected(&objection));
        }
        let answer = match ask {
            Ask::Read(read) => return self.read(request, &read),
            Ask::Put { name } => return self.put(request, &name),
            Ask::Remove { name } => match self.registry.remove(&name) {
                Ok(()) => Answer::default(),
                Err(error) => return refuse(request, error),
            },
            Ask::List => Answer {
                tables: self.registry.list().into_iter().map(TableRecord).collect(),
                ..Answer::default()
            },
            Ask::Status => Answer { status: Some(StatusRecord(self.registry.status())), ..Answer::default() },
        };
        self.answer(accept(request)?, &answer)
    }

    fn read(&self, request: Request, read: &Read) -> Result<()> {
        let (schema, name, batches) =
            match self.registry.find(&read.table).and_then(|table| select(&table, read)) {
                Ok(selected) => selected,
                Err(error) => return refuse(request, error),
            };
        for cleared in self.registry.cleared() {
            while !cleared.is_complete()? {
                if self.is_stopping.load(Ordering::Relaxed) {
                    return Ok(());
                }
                thread::sleep(Duration::from_micros(100));
            }
        }
        let request =
            if self.grants.sharers.contains(&request.user_id()) { request.share_memory() } else { request };
        let mut sender = self.registry.add_reader(request, name, schema)?;
        sender.set_timeout(Some(PATIENCE));
        // Each batch is let go as it is sent, so a slow reader keeps only what it has yet to read.
        for batch in batches {
            if let Err(error) = self.persist(|| sender.send(&batch)) {
                return sender.abort(&error.to_string());
            }
        }
        sender.finish()
    }

    fn put(&self, mut request: Request, name: &str) -> Result<()> {
        let Some(socket) = request.attachment.take() else {
            return refuse(request, rejected("a put must come with a socket"));
        };
        let mut options = Receiver::builder()
            .label("the table server")
            .admit_user(request.user_id())
            .timeout(TIME_TO_START);
        options.device = Some(self.registry.ctx.device().clone());
        let sender = accept(request)?;
        let put = options.over(socket.into()).and_then(|mut receiver| {
            receiver.set_timeout(Some(PATIENCE));
            self.registry.put(
                name,
                receiver.schema(),
                iter::from_fn(|| self.persist(|| receiver.recv()).transpose()),
            )
        });
        let answer = match put {
            Ok(table) => Answer { tables: vec![TableRecord(table)], ..Answer::default() },
            Err(error) => Answer { error: Some(error.to_string()), ..Answer::default() },
        };
        self.answer(sender, &answer)
    }

    /// An answer is JSON, in the metadata of batches with no columns.
    fn answer(&self, mut sender: Sender, answer: &Answer) -> Result<()> {
        let json = serde_json::to_vec(answer)
            .map_err(|cause| Error::new(ErrorKind::Io, "cannot write JSON").with_source(cause))?;
        let empty = DeviceRecordBatch::try_new(Schema::empty().into(), vec![])?;
        sender.set_timeout(Some(PATIENCE));
        json.chunks(LONGEST_REQUEST)
            .try_for_each(|part| self.persist(|| sender.send_with_metadata(&empty, part)).map(drop))?;
        sender.finish()
    }

    /// Repeats a wait for as long as the server runs.
    fn persist<T>(&self, mut wait: impl FnMut() -> Result<T>) -> Result<T> {
        while !self.is_stopping.load(Ordering::Relaxed) {
            match wait() {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                outcome => return outcome,
            }
        }
        Err(Error::new(ErrorKind::Aborted, "the server is stopping"))
    }
}

fn refuse(request: Request, error: Error) -> Result<()> {
    request.refuse(&error);
    Ok(())
}

fn rejected(reason: &str) -> Error {
    Error::new(ErrorKind::Rejected, reason)
}

/// Answers are on the host device, so a client needs no GPU to read one.
fn accept(request: Request) -> Result<Sender> {
    let ctx = ExecContext::for_thread(&Device::host())?;
    request.reply(Schema::empty().into(), &ctx, ctx.temp())
}

/// The schema and batches that a read asks for, and the table's name.
fn select(table: &Table, read: &Read) -> Result<(Arc<Schema>, String, Vec<DeviceRecordBatch>)> {
    let invalid = |message| Error::new(ErrorKind::InvalidArgument, message);
    let (name, (shard, shards)) = (table.info.name.clone(), read.shard.unwrap_or((0, 1)));
    if shard >= shards {
        return Err(invalid(format!("there is no shard {shard} of {shards}: they count from 0")));
    }
    let batches = table.batches.iter().skip(shard).step_by(shards);
    let Some(columns) = &read.columns else {
        return Ok((table.schema.clone(), name, batches.cloned().collect()));
    };
    let places =
        positions_of(columns, &table.schema).map_err(|error| error.context(format!("table {name:?}")))?;
    let fields: Vec<_> = places.iter().map(|&place| table.schema.fields()[place].clone()).collect();
    let schema = Arc::new(Schema::new_with_metadata(fields, table.schema.metadata().clone()));
    let project = |batch: &DeviceRecordBatch| {
        let columns = places.iter().map(|&place| batch.columns()[place].clone()).collect();
        assemble(schema.clone(), columns, batch.num_rows())
    };
    let batches = batches.map(project).collect::<Result<_>>()?;
    Ok((schema, name, batches))
}
