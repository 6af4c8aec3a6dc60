//! Answering a table server's requests.

use std::iter;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arrow_schema::Schema;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::IoContext;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use super::messages::{Answer, Ask, Read, StatusRecord, TableInfo, TableRecord};
use super::registry::Registry;
use super::storage::Storage;
use crate::copying::Copying;
use crate::protocol::{DEFAULT_WINDOW, Feed, LONGEST_REQUEST, Outgoing, Terms, schema};
use crate::receiver::Receiver;
use crate::serving::{Asking, PATIENCE, Reply, Route, Service, stopping};
use crate::transport::Credentials;

/// How many answers a connection may leave unread. Each takes memory here until it has gone out.
const MOST_ANSWERS: usize = 256;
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
    fn objection_to_changes(&self, peer: Credentials) -> Option<String> {
        match (peer.is_another_user(), self.allows_changes) {
            _ if self.changers.contains(&peer.user_id) => None,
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
    pub(super) grants: Grants,
    pub(super) is_stopping: AtomicBool,
}

impl Service for TableService {
    fn open(self: Arc<Self>, asking: Asking<'_>) -> Result<Reply> {
        let ask = serde_json::from_slice(&asking.request).map_err(|cause| {
            rejected("this is a table server, and that is not a request for one").with_source(cause)
        })?;
        if let (Ask::Put { .. } | Ask::Remove { .. }, Some(objection)) =
            (&ask, self.grants.objection_to_changes(asking.peer))
        {
            return Err(rejected(&objection));
        }
        if !matches!(ask, Ask::Read(_)) && Arc::strong_count(asking.counter) > MOST_ANSWERS {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("this process has {MOST_ANSWERS} requests under way"),
            ));
        }
        let answer = match ask {
            Ask::Read(read) => return self.read(&asking, &read),
            Ask::Put { name } => {
                let (socket, peer) = (
                    asking.attachment.ok_or_else(|| rejected("a put must come with a socket"))?,
                    asking.peer,
                );
                let put = move || match self.put(socket, peer, &name) {
                    Ok(table) => Answer { tables: vec![TableRecord(table)], ..Answer::default() },
                    Err(error) => Answer { error: Some(error.to_string()), ..Answer::default() },
                };
                return answer_with(put, true, asking.counter);
            }
            Ask::Remove { name } => self.registry.remove(&name).map(|()| Answer::default())?,
            Ask::List => Answer {
                tables: self.registry.list().into_iter().map(TableRecord).collect(),
                ..Answer::default()
            },
            Ask::Status => {
                Answer { status: Some(StatusRecord(self.registry.status()?)), ..Answer::default() }
            }
        };
        answer_with(|| answer, false, asking.counter)
    }
}

impl TableService {
    fn read(&self, asking: &Asking<'_>, read: &Read) -> Result<Reply> {
        let Registry { storage: Storage { ctx, out, spilling }, readers, .. } = &self.registry;
        let table = self.registry.find(&read.table)?;
        let (name, batch_bytes) = (table.info.name.clone(), table.info.bytes / table.info.batches.max(1));
        let ((schema, positions, make), place) = (table.select(read)?, readers.admit(asking, name)?);
        let is_trusted = !asking.peer.is_another_user() || self.grants.sharers.contains(&asking.peer.user_id);
        let route = Route {
            device: ctx.device().clone(),
            copying: if is_trusted { Copying::Forbidden } else { Copying::everything(ctx, out)? },
            to_host_for: read.on_host.then_some(asking.peer.user_id),
            preconditions: self.registry.cleared(),
            patience: spilling.as_ref().map(|spilling| spilling.pressure.patience(batch_bytes)),
        };
        route.reply(schema, positions, make, place)
    }

    fn put(&self, socket: OwnedFd, peer: Credentials, name: &str) -> Result<TableInfo> {
        let mut options =
            Receiver::builder().label("the table server").admit_user(peer.user_id).timeout(TIME_TO_START);
        options.device = Some(self.registry.storage.ctx.device().clone());
        let mut receiver = options.over(socket.into())?;
        receiver.set_timeout(Some(PATIENCE));
        let schema = receiver.schema();
        let next = || {
            while !self.is_stopping.load(Ordering::Relaxed) {
                match receiver.recv() {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {}
                    outcome => return outcome.transpose(),
                }
            }
            Some(Err(stopping()))
        };
        self.registry.put(name, schema, iter::from_fn(next))
    }
}

fn rejected(reason: &str) -> Error {
    Error::new(ErrorKind::Rejected, reason)
}

/// An answer is JSON, in the metadata of batches with no columns. They are on the host device, so a client needs no GPU.
fn answer_with(
    answer: impl FnOnce() -> Answer + Send + 'static,
    is_slow: bool,
    counter: &Arc<()>,
) -> Result<Reply> {
    let empty = DeviceRecordBatch::try_new(Schema::empty().into(), vec![])?;
    let terms = Terms {
        device: Device::host().uuid(),
        schema: schema::encode(empty.schema_ref())?,
        window: DEFAULT_WINDOW as u32,
    };
    let carrying = move |part: &[u8]| -> Result<Outgoing> {
        let mut outgoing = Copying::Forbidden.describe(&empty)?;
        outgoing.prepare(part).map(|()| outgoing)
    };
    let parts = move |answer: Answer| match serde_json::to_vec(&answer).or_io("cannot write JSON") {
        Ok(json) => json.chunks(LONGEST_REQUEST).map(&carrying).collect(),
        Err(error) => vec![Err(error)],
    };
    let feed = Feed { batches: Box::new(iter::once_with(answer).flat_map(parts)), is_slow };
    Ok(Reply { terms, feed, place: Box::new(counter.clone()) })
}
