//! The receiver's side: mapping chunks, building batches over them, and reporting what has been let go.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::__private::Mirror;
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, Result};

use super::description::{Described, EndedLeases, MOST_REPEATED};
use super::mailbox::{Mailbox, Ring};
use super::message::{ChunkPlace, Description, Progress};
use super::{Envelope, Message, Role, printable, violation};

/// The most addresses that one sender can make us reserve.
const MOST_MIRRORED: usize = 32 << 40;
/// The most ids in each list of a `Progress`, which keeps it within the longest frame.
const MOST_IDS: usize = 1 << 16;

pub(crate) struct Receiving {
    device: Device,
    schema: SchemaRef,
    window: usize,
    /// Batches that the application has yet to take, each with its metadata and its share of the allowance.
    queue: VecDeque<(DeviceRecordBatch, Bytes, usize)>,
    /// What is left of [`MOST_REPEATED`].
    pub(super) allowance: usize,
    described: Described,
    /// How the stream ends, once the queue is empty.
    ending: Option<Result<()>>,
    cancelled: bool,
    /// A `Cancel` to send.
    farewell: Option<String>,
    mirrors: BTreeMap<u64, Mirror>,
    /// The region and slot of each mapped chunk.
    chunks: HashMap<u64, (u64, usize)>,
    mailbox: Arc<Mailbox>,
    next_lease: u64,
    /// Leases whose end has not been taken from the mailbox.
    held: usize,
    progress: Progress,
    /// The counts in the last `Progress`: batches delivered, and chunks mapped.
    reported: (u64, u64),
}

/// The leases of one batch. Each ends when the last buffer of its column has gone.
struct Leases {
    first_id: u64,
    /// How many buffers each column has left.
    buffers: Box<[AtomicUsize]>,
    mailbox: Arc<Mailbox>,
}

/// One buffer's share of a lease.
struct Held {
    leases: Arc<Leases>,
    column: usize,
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.leases.buffers[self.column].fetch_sub(1, Ordering::AcqRel) == 1 {
            self.leases.mailbox.post(self.leases.first_id + self.column as u64);
        }
    }
}

impl Receiving {
    pub(crate) fn new(device: Device, schema: SchemaRef, window: usize, bell: Arc<dyn Ring>) -> Self {
        Self {
            device,
            schema,
            window,
            queue: VecDeque::new(),
            allowance: MOST_REPEATED,
            described: Described::default(),
            ending: None,
            cancelled: false,
            farewell: None,
            mirrors: BTreeMap::new(),
            chunks: HashMap::new(),
            mailbox: Mailbox::new(bell),
            next_lease: 0,
            held: 0,
            progress: Progress::default(),
            reported: (0, 0),
        }
    }

    /// The next batch, or how the stream ended. `None` if neither has arrived.
    pub(crate) fn take(&mut self) -> Option<Result<Option<(DeviceRecordBatch, Bytes)>>> {
        let Some(batch) = self.deliver() else {
            return self.ending.clone().map(|ending| ending.map(|()| None));
        };
        Some(Ok(Some(batch)))
    }

    fn deliver(&mut self) -> Option<(DeviceRecordBatch, Bytes)> {
        let (batch, metadata, repeated) = self.queue.pop_front()?;
        self.progress.delivered += 1;
        self.allowance += repeated;
        Some((batch, metadata))
    }

    /// The next batch, if it is here and the sender need not hear at once that it has been taken.
    pub(crate) fn take_quietly(&mut self) -> Option<(DeviceRecordBatch, Bytes)> {
        let is_quiet = self.progress.delivered + 1 - self.reported.0 < self.window.div_ceil(2) as u64;
        is_quiet.then(|| self.deliver()).flatten()
    }

    /// Gives up the batches that have not been taken, and those to come.
    pub(crate) fn cancel(&mut self, reason: &str) {
        self.cancelled = true;
        self.queue.clear();
        if self.ending.is_none() {
            self.farewell = Some(reason.into());
        }
    }

    fn map(&mut self, place: ChunkPlace, descriptor: Option<OwnedFd>) -> Result<()> {
        let descriptor = descriptor.ok_or_else(|| violation("a chunk came with no descriptor"))?;
        if place.region == 0 || self.chunks.contains_key(&place.id) {
            return Err(violation(format!("chunk {} was passed twice, or is in region 0", place.id)));
        }
        let mirrored: usize = self.mirrors.values().map(|mirror| mirror.shape().0).sum();
        let mirror = match self.mirrors.entry(place.region) {
            Entry::Occupied(entry) if entry.get().shape() == (place.region_len, place.chunk_len) => {
                entry.into_mut()
            }
            Entry::Occupied(_) => {
                return Err(violation(format!("region {} changed its shape", place.region)));
            }
            Entry::Vacant(_) if place.region_len > MOST_MIRRORED - mirrored => {
                return Err(violation("its regions add up to more than 32 TiB"));
            }
            Entry::Vacant(entry) => {
                entry.insert(Mirror::new(&self.device, place.region_len, place.chunk_len)?)
            }
        };
        mirror.map(place.slot, descriptor.as_fd())?;
        self.chunks.insert(place.id, (place.region, place.slot));
        self.progress.mapped += 1;
        tracing::trace!(chunk = place.id, region = place.region, slot = place.slot, "mapped a chunk");
        Ok(())
    }

    fn unmap(&mut self, chunk: u64) -> Result<()> {
        let (region, slot) =
            self.chunks.remove(&chunk).ok_or_else(|| violation("it retired a chunk that is not mapped"))?;
        if let Entry::Occupied(mut mirror) = self.mirrors.entry(region) {
            mirror.get_mut().unmap(slot)?;
            if mirror.get().is_empty() {
                mirror.remove();
            }
        }
        self.progress.unmapped.push(chunk);
        Ok(())
    }

    fn open(&mut self, description: Description) -> Result<()> {
        if self.queue.len() >= self.window {
            return Err(violation("it sent more batches than its window"));
        }
        let (first_id, columns) = (self.next_lease, self.schema.fields().len());
        let buffers = (0..columns).map(|_| AtomicUsize::new(0)).collect();
        let leases = Arc::new(Leases { first_id, buffers, mailbox: self.mailbox.clone() });
        (self.next_lease, self.held) = (first_id + columns as u64, self.held + columns);
        // The columns that have had a buffer. A lease with none ends here and now.
        let mut opened = vec![false; columns];
        let mut left = self.allowance;
        let batch = description.build(&self.schema, &mut self.described, &mut left, |column, span| {
            if span.length() == 0 {
                return Ok(Buffer::empty(&self.device));
            }
            let unknown =
                || Error::new(ErrorKind::InvalidData, format!("region {} is unknown", span.region()));
            let mirror = self.mirrors.get(&span.region()).ok_or_else(unknown)?;
            leases.buffers[column].fetch_add(1, Ordering::Relaxed);
            opened[column] = true;
            let held = Held { leases: leases.clone(), column };
            // SAFETY: a sender describes only buffers whose writes have finished, and is trusted to leave them
            // alone until the lease ends, which is when its last `Held` is dropped. No buffer is dropped before
            // its column is whole, unless the batch fails.
            unsafe { mirror.buffer(span.offset() as usize, span.length() as usize, held) }
        });
        (first_id..).zip(opened).filter(|(_, opened)| !opened).for_each(|(id, _)| self.mailbox.post(id));
        let batch = batch?;
        if !self.cancelled {
            self.queue.push_back((batch, description.metadata, self.allowance - left));
            self.allowance = left;
        }
        Ok(())
    }

    fn collect_releases(&mut self) {
        let released = self.mailbox.take();
        self.held -= released.len();
        self.progress.released.extend(released);
    }

    /// Deliveries alone are worth a message only when the sender may be running out of window.
    fn has_news(&self) -> bool {
        let Progress { delivered, mapped, released, unmapped } = &self.progress;
        let threshold = if self.cancelled { 1 } else { self.window.div_ceil(2) as u64 };
        delivered - self.reported.0 >= threshold
            || *mapped > self.reported.1
            || released.len() + unmapped.len() > 0
    }
}

impl Role for Receiving {
    fn receive(&mut self, message: Message, descriptors: &mut VecDeque<OwnedFd>) -> Result<()> {
        let name = message.name();
        let outcome = match message {
            Message::Retire(chunk) => self.unmap(chunk),
            _ if self.ending.is_some() => {
                Err(violation(format!("it sent {name} after the end of the stream")))
            }
            Message::Chunk(place) => self.map(place, descriptors.pop_front()),
            Message::Batch(description) => self.open(description),
            Message::Finish => {
                self.ending = Some(Ok(()));
                Ok(())
            }
            Message::Abort(reason) => {
                let message = format!("the sender aborted the stream: {}", printable(&reason));
                self.ending = Some(Err(Error::new(ErrorKind::Aborted, message)));
                Ok(())
            }
            _ => Err(violation(format!("a sender sent {name}"))),
        };
        outcome.map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidData => violation(format!("bad {name}: {error}")),
            ErrorKind::Protocol => error,
            _ => error.context(format!("cannot receive a {name}")),
        })
    }

    fn next(&mut self) -> Option<Envelope> {
        self.collect_releases();
        if !self.has_news() {
            return self.farewell.take().map(|reason| (Message::Cancel(reason), None));
        }
        let some = |ids: &mut Vec<u64>| ids.split_off(ids.len().saturating_sub(MOST_IDS));
        let Progress { delivered, mapped, released, unmapped } = &mut self.progress;
        self.reported = (*delivered, *mapped);
        let progress = Progress {
            delivered: *delivered,
            mapped: *mapped,
            released: some(released),
            unmapped: some(unmapped),
        };
        Some((Message::Progress(progress), None))
    }

    fn disconnected(&mut self, error: Option<Error>) {
        let cut_short =
            || Error::new(ErrorKind::Disconnected, "the stream was cut short: the sender has gone");
        self.ending.get_or_insert_with(|| Err(error.unwrap_or_else(cut_short)));
        // Buffers hold the chunks that they lie in. No batch will come to use the others.
        self.mirrors.clear();
        self.chunks.clear();
    }

    fn is_ready(&self) -> bool {
        !self.queue.is_empty() || self.ending.is_some()
    }

    fn tidy(&mut self) -> EndedLeases {
        self.collect_releases();
        EndedLeases::default()
    }

    fn is_done(&self) -> bool {
        (self.cancelled || self.ending.is_some()) && self.held == 0
    }
}
