//! Who is reading a server's tables, and what each holds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cuarrow_base::Mutex;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::messages::ReaderInfo;
use crate::protocol::Sending;
use crate::serving::Asking;
use crate::transport::Link;

/// Buffers, each by its address and size.
pub(super) type Extents = BTreeSet<(usize, usize)>;

/// The bytes in some buffers, each counted once even if they overlap.
pub(super) fn bytes_in(buffers: &Extents) -> usize {
    let add = |(total, end): (usize, usize), &(start, len): &(usize, usize)| {
        (total + (start + len).saturating_sub(start.max(end)), end.max(start + len))
    };
    buffers.iter().fold((0, 0), add).0
}

pub(super) struct Readers {
    most: usize,
    /// The next reader's number, and the readers by theirs.
    all: Mutex<(u64, BTreeMap<u64, Reader>)>,
}

#[derive(Clone)]
struct Reader {
    info: ReaderInfo,
    link: Weak<Link<Sending>>,
    stream: u64,
}

/// Counts a reader until it is dropped.
pub(super) struct Place(Arc<Readers>, u64);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.all.lock().1.remove(&self.1);
    }
}

impl Readers {
    pub(super) fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, all: Mutex::default() })
    }

    /// Admits a reader of the table with this name, unless there are too many.
    pub(super) fn admit(self: &Arc<Self>, asking: &Asking<'_>, table: String) -> Result<Place> {
        asking.room_to_read.clone()?;
        let (label, process_id) = (asking.label.clone(), asking.peer.process_id);
        let info = ReaderInfo { label, process_id, table, bytes_held: 0, oldest_lease: None };
        let (next, readers) = &mut *self.all.lock();
        if readers.len() >= self.most {
            return Err(Error::new(
                ErrorKind::Busy,
                format!("the server has its limit of {} readers", self.most),
            ));
        }
        *next += 1;
        readers.insert(*next, Reader { info, link: Arc::downgrade(asking.link), stream: asking.stream });
        Ok(Place(self.clone(), *next))
    }

    /// The readers in the order in which they came, and all the buffers that they hold.
    pub(super) fn report(&self) -> (Vec<ReaderInfo>, Extents) {
        let readers: Vec<_> = self.all.lock().1.values().cloned().collect();
        let (mut links, mut all) = (HashMap::new(), Extents::new());
        let describe = |Reader { info, link, stream }: Reader| {
            let held =
                links.entry(link.as_ptr()).or_insert_with(|| link.upgrade()?.peek(held_by_stream).ok());
            let (since, buffers) = held.as_mut()?.remove(&stream).unzip();
            all.extend(buffers.iter().flatten());
            let (bytes_held, oldest_lease) =
                (buffers.as_ref().map_or(0, bytes_in), since.map(|since| since.elapsed()));
            Some(ReaderInfo { bytes_held, oldest_lease, ..info })
        };
        (readers.into_iter().filter_map(describe).collect(), all)
    }
}

/// For each stream that has leases, when the oldest began, and their buffers.
fn held_by_stream(sending: &Sending) -> HashMap<u64, (Instant, Extents)> {
    let mut held = HashMap::new();
    for (stream, since, lease) in sending.leases() {
        held.entry(stream).or_insert_with(|| (since, Extents::new())).1.insert(lease.extent());
    }
    held
}
