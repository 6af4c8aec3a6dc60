//! Tracks a server's readers, and the memory that each holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cuarrow_base::Mutex;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::messages::ReaderInfo;
use crate::protocol::Sending;
use crate::serving::StreamRequest;
use crate::transport::Link;

/// A set of buffers, each given as its address and its size.
pub(super) type Extents = BTreeSet<(usize, usize)>;

/// The number of bytes in the buffers. Bytes in which buffers overlap are counted once.
pub(super) fn bytes_in(buffers: &Extents) -> usize {
    let mut total = 0;
    let mut counted_until = 0;
    for &(start, len) in buffers {
        total += (start + len).saturating_sub(start.max(counted_until));
        counted_until = counted_until.max(start + len);
    }
    total
}

pub(super) struct Readers {
    limit: usize,
    list: Mutex<ReaderList>,
}

#[derive(Default)]
struct ReaderList {
    last_id: u64,
    by_id: BTreeMap<u64, Reader>,
}

#[derive(Clone)]
struct Reader {
    info: ReaderInfo,
    link: Weak<Link<Sending>>,
    stream: u64,
}

/// Keeps a reader in the list until this is dropped.
pub(super) struct ReaderGuard {
    readers: Arc<Readers>,
    id: u64,
}

impl Drop for ReaderGuard {
    fn drop(&mut self) {
        self.readers.list.lock().by_id.remove(&self.id);
    }
}

impl Readers {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, list: Mutex::default() })
    }

    /// Adds a reader of the named table. Fails if the server has its limit of readers or connections.
    pub(super) fn admit(self: &Arc<Self>, request: &StreamRequest<'_>, table: String) -> Result<ReaderGuard> {
        request.may_read.clone()?;
        let label = request.label.clone();
        let process_id = request.peer.process_id;
        let info = ReaderInfo { label, process_id, table, bytes_held: 0, oldest_lease: None };
        let ReaderList { last_id, by_id } = &mut *self.list.lock();
        if by_id.len() >= self.limit {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("the server has its limit of {} readers", self.limit),
            ));
        }
        *last_id += 1;
        by_id.insert(*last_id, Reader { info, link: Arc::downgrade(request.link), stream: request.stream });
        Ok(ReaderGuard { readers: self.clone(), id: *last_id })
    }

    /// Returns the readers, oldest first, and all the buffers that they hold.
    pub(super) fn report(&self) -> (Vec<ReaderInfo>, Extents) {
        let readers: Vec<_> = self.list.lock().by_id.values().cloned().collect();
        let mut links = HashMap::new();
        let mut all = Extents::new();
        let describe = |Reader { info, link, stream }: Reader| {
            let held =
                links.entry(link.as_ptr()).or_insert_with(|| link.upgrade()?.peek(held_by_stream).ok());
            let (since, buffers) = held.as_mut()?.remove(&stream).unzip();
            all.extend(buffers.iter().flatten());
            let bytes_held = buffers.as_ref().map_or(0, bytes_in);
            let oldest_lease = since.map(|since| since.elapsed());
            Some(ReaderInfo { bytes_held, oldest_lease, ..info })
        };
        (readers.into_iter().filter_map(describe).collect(), all)
    }
}

/// For each stream that has leases, returns when the oldest lease began, and the leased buffers.
fn held_by_stream(sending: &Sending) -> HashMap<u64, (Instant, Extents)> {
    let mut held = HashMap::new();
    for (stream, since, lease) in sending.leases() {
        held.entry(stream).or_insert_with(|| (since, Extents::new())).1.insert(lease.extent());
    }
    held
}
