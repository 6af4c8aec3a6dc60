//! Answers a table server's commands.

use std::iter;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arrow_schema::Schema;
use cuarrow_memory::{Device, Error, ErrorKind, IoContext, Result};

use super::messages::{Answer, Command, ReadCommand, StatusRecord, TableInfo, TableRecord};
use super::registry::Registry;
use super::storage::Storage;
use super::table::Selection;
use crate::copying::Copying;
use crate::protocol::{BatchSource, DEFAULT_WINDOW, MAX_REQUEST_LEN, Outgoing, StreamParams, schema};
use crate::receiver::Receiver;
use crate::serving::{
    Delivery, Reply, STOP_CHECK_INTERVAL, Service, StreamCounter, StreamRequest, stopping_error,
};
use crate::transport::Credentials;

/// The most answers that one connection may leave unread. Each takes memory in the server until it has been sent.
const MAX_ANSWERS: usize = 256;
/// How long a client has to start sending a table after it asks to put one.
const PUT_START_TIMEOUT: Duration = Duration::from_secs(5);

/// What clients may do beyond the default, which for another user is to read copies.
#[derive(Clone, Debug, Default)]
pub(super) struct Permissions {
    /// Whether this user's clients may put and remove tables.
    pub(super) allows_changes: bool,
    /// The other users who may put and remove tables.
    pub(super) users_who_change: Vec<u32>,
    /// The other users who may map the tables' own memory.
    pub(super) users_who_map: Vec<u32>,
}

impl Permissions {
    /// Returns the reason why a client may not put or remove tables, or `None` if it may.
    fn reason_to_refuse_changes(&self, peer: Credentials) -> Option<String> {
        match (peer.is_another_user(), self.allows_changes) {
            _ if self.users_who_change.contains(&peer.user_id) => None,
            (false, true) => None,
            (false, false) => Some(
                "this server does not let clients change its tables: see its option allow_changes".into(),
            ),
            (true, _) => Some(format!("this server does not let user {} change its tables", peer.user_id)),
        }
    }
}

pub(super) struct TableService {
    pub(super) registry: Registry,
    pub(super) permissions: Permissions,
}

impl Service for TableService {
    fn open(self: Arc<Self>, request: StreamRequest<'_>) -> Result<Reply> {
        let command = serde_json::from_slice(&request.body).map_err(|cause| {
            rejected("this is a table server, and that is not a request for one").with_source(cause)
        })?;
        if let (Command::Put { .. } | Command::Remove { .. }, Some(reason)) =
            (&command, self.permissions.reason_to_refuse_changes(request.peer))
        {
            return Err(rejected(&reason));
        }
        if !matches!(command, Command::Read(_)) && request.counter.count() >= MAX_ANSWERS {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("this process has {MAX_ANSWERS} requests under way"),
            ));
        }
        let answer = match command {
            Command::Read(read) => return self.read(&request, &read),
            Command::Put { name } => {
                let socket = request.attachment.ok_or_else(|| rejected("a put must come with a socket"))?;
                let peer = request.peer;
                let is_stopping = request.is_stopping.clone();
                let put = move || match self.put(socket, peer, &name, &is_stopping) {
                    Ok(table) => Answer { tables: vec![TableRecord(table)], ..Answer::default() },
                    Err(error) => Answer { error: Some(error.to_string()), ..Answer::default() },
                };
                return answer_with(put, true, request.counter);
            }
            Command::Remove { name } => self.registry.remove(&name).map(|()| Answer::default())?,
            Command::List => Answer {
                tables: self.registry.list().into_iter().map(TableRecord).collect(),
                ..Answer::default()
            },
            Command::Status => {
                Answer { status: Some(StatusRecord(self.registry.status()?)), ..Answer::default() }
            }
        };
        answer_with(|| answer, false, request.counter)
    }
}

impl TableService {
    fn read(&self, request: &StreamRequest<'_>, read: &ReadCommand) -> Result<Reply> {
        let Registry { storage: Storage { ctx, out, spilling }, readers, .. } = &self.registry;
        let table = self.registry.find(&read.table)?;
        let name = table.info.name.clone();
        let batch_bytes = table.info.bytes / table.info.batches.max(1);
        let Selection { encoded_schema, positions, batch_at } = table.select(read)?;
        let guard = readers.admit(request, name)?;
        let is_trusted =
            !request.peer.is_another_user() || self.permissions.users_who_map.contains(&request.peer.user_id);
        let delivery = Delivery {
            device: ctx.device().clone(),
            copying: if is_trusted { Copying::Forbidden } else { Copying::everything(ctx, out)? },
            to_host_for: read.on_host.then_some(request.peer.user_id),
            preconditions: self.registry.pending_clears(),
            memory_wait: spilling.as_ref().map(|spilling| spilling.backpressure.for_read(batch_bytes)),
        };
        delivery.reply(encoded_schema, positions, batch_at, guard)
    }

    /// Receives a table over the socket that came with the command, and publishes it.
    fn put(
        &self,
        socket: OwnedFd,
        peer: Credentials,
        name: &str,
        is_stopping: &AtomicBool,
    ) -> Result<TableInfo> {
        let mut options =
            Receiver::builder().label("the table server").admit_user(peer.user_id).timeout(PUT_START_TIMEOUT);
        options.device = Some(self.registry.storage.ctx.device().clone());
        let mut receiver = options.over(socket.into())?;
        receiver.set_timeout(Some(STOP_CHECK_INTERVAL));
        let schema = receiver.schema();
        let next = || {
            while !is_stopping.load(Ordering::Relaxed) {
                match receiver.recv() {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    outcome => return outcome.transpose(),
                }
            }
            Some(Err(stopping_error()))
        };
        self.registry.put(name, schema, iter::from_fn(next))
    }
}

fn rejected(reason: &str) -> Error {
    Error::new(ErrorKind::Rejected, reason)
}

/// Replies with an answer's JSON, split over the metadata of batches that have no columns. The stream is on the host
/// device, so a client needs no GPU to read it.
fn answer_with(
    answer: impl FnOnce() -> Answer + Send + 'static,
    is_slow: bool,
    counter: &StreamCounter,
) -> Result<Reply> {
    let params = StreamParams {
        device: Device::host().uuid(),
        schema: schema::encode(&Schema::empty())?,
        window: DEFAULT_WINDOW as u32,
    };
    let batch_with = move |part: &[u8]| -> Result<Outgoing> {
        let mut outgoing = Outgoing::without_columns();
        outgoing.prepare(part).map(|()| outgoing)
    };
    let parts = move |answer: Answer| match serde_json::to_vec(&answer).io_context("cannot write JSON") {
        Ok(json) => json.chunks(MAX_REQUEST_LEN).map(&batch_with).collect(),
        Err(error) => vec![Err(error)],
    };
    let source = BatchSource { batches: Box::new(iter::once_with(answer).flat_map(parts)), is_slow };
    Ok(Reply { params, source, guard: Box::new(counter.add_stream()) })
}
