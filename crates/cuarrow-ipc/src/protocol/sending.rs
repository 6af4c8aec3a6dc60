//! The sender's side: what the receiver holds, and what to send it next.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use cuarrow_memory::__private::{Chunk, Lease};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::description::{ColumnLease, Described, EndedLeases, Outgoing};
use super::mailbox::{Mailbox, Ring};
use super::message::{ChunkPlace, Progress};
use super::{Envelope, MOST_CHUNKS_IN_FLIGHT, Message, Role, printable, violation};

/// A region's id, and a slot in it.
type Place = (u64, usize);

pub(crate) struct Sending {
    window: u64,
    /// Batches that have not gone out, which the receiver knows nothing of.
    queue: VecDeque<Outgoing>,
    /// How many columns of the first of them have had all their chunks passed.
    searched_columns: usize,
    awaits_device: bool,
    ending: Ending,
    failure: Option<Error>,
    accepted: u64,
    sent: u64,
    delivered: u64,
    /// Each batch with a column still leased, by the id of its first column's lease.
    leases: BTreeMap<u64, Sent>,
    next_lease: u64,
    /// The first lease of the batch whose frame is being written, of which the receiver knows nothing yet.
    writing: Option<u64>,
    /// Released, and to be dropped when there is nothing more urgent to do.
    spent: Vec<ColumnLease>,
    described: Described,
    chunks: Chunks,
    peer_gone: bool,
}

#[derive(PartialEq)]
enum Ending {
    Undecided,
    /// `Finish` or `Abort`, to follow the queue.
    Queued(Message),
    Writing,
    Written,
}

struct Sent {
    columns: Vec<Option<ColumnLease>>,
    held: usize,
    since: Instant,
}

/// The chunks that the receiver has, which count against their pool until it unmaps them.
struct Chunks {
    places: BTreeSet<Place>,
    /// A run of slots in one region that are all in `places`, which spares most buffers the search.
    run: (u64, Range<usize>),
    current: HashMap<u64, (Place, Arc<Chunk>)>,
    retiring: HashMap<u64, Arc<Chunk>>,
    /// Retired by their pool, and yet to be announced.
    retired: Vec<u64>,
    mailbox: Arc<Mailbox>,
    passed: u64,
    mapped: u64,
}

impl Sending {
    pub(crate) fn new(window: usize, bell: Arc<dyn Ring>) -> Self {
        let chunks = Chunks {
            places: BTreeSet::new(),
            run: (0, 0..0),
            current: HashMap::new(),
            retiring: HashMap::new(),
            retired: Vec::new(),
            mailbox: Mailbox::new(bell),
            passed: 0,
            mapped: 0,
        };
        Self {
            window: window as u64,
            queue: VecDeque::new(),
            searched_columns: 0,
            awaits_device: false,
            ending: Ending::Undecided,
            failure: None,
            accepted: 0,
            sent: 0,
            delivered: 0,
            leases: BTreeMap::new(),
            next_lease: 0,
            writing: None,
            spent: Vec::new(),
            described: Described::default(),
            chunks,
            peer_gone: false,
        }
    }

    /// Queues a batch, or returns it if the window is full or the stream has failed.
    pub(crate) fn offer(&mut self, batch: Outgoing) -> Option<Outgoing> {
        if self.failure.is_some() || !self.is_ready() {
            return Some(batch);
        }
        self.accepted += 1;
        self.queue.push_back(batch);
        None
    }

    /// The size of the leased buffers, each counted once, and when the oldest lease began.
    pub(crate) fn held(&self) -> (usize, Option<Instant>) {
        let leases = self.leases.values().flat_map(|batch| batch.columns.iter().flatten().flatten());
        let buffers: BTreeSet<_> = leases.map(Lease::extent).collect();
        (buffers.iter().map(|(_, len)| len).sum(), self.leases.values().next().map(|batch| batch.since))
    }

    /// Why no more batches can go out.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    /// Fails if the stream has, unless the receiver took every batch and only then left.
    pub(crate) fn check_delivery(&self) -> Result<()> {
        let is_harmless =
            |error: &Error| error.kind() == ErrorKind::Disconnected && self.delivered == self.accepted;
        self.failure().filter(|error| !is_harmless(error)).map_or(Ok(()), Err)
    }

    /// Ends the stream after the batches that are queued, unless it has an ending already.
    pub(crate) fn end(&mut self, ending: Message) {
        if self.ending == Ending::Undecided {
            self.ending = Ending::Queued(ending);
        }
    }

    /// Whether the ending has been sent. A receiver that took every batch and then left does not need it.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        if self.ending == Ending::Written {
            return Ok(true);
        }
        self.check_delivery().map(|()| self.failure.is_some())
    }

    /// Stops sending batches. Those that went out stay leased.
    fn fail(&mut self, error: Error) {
        self.awaits_device = false;
        self.failure.get_or_insert(error);
        self.spent.extend(self.queue.drain(..).flat_map(|batch| batch.columns));
    }

    fn next_ending(&mut self) -> Option<Envelope> {
        let Ending::Queued(message) = &self.ending else { return None };
        let message = message.clone();
        self.ending = Ending::Writing;
        Some((message, None))
    }

    /// The next message on the way to sending the first queued batch.
    fn advance(&mut self) -> Result<Option<Envelope>> {
        let Some(batch) = self.queue.front() else { return Ok(None) };
        for column in &batch.columns[self.searched_columns..] {
            if let Some((lease, slot)) =
                column.iter().find_map(|lease| Some((lease, self.chunks.missing(lease)?)))
            {
                return self.chunks.pass(lease, slot);
            }
            self.searched_columns += 1;
        }
        for lease in batch.columns.iter().flatten() {
            if !lease.is_written()? {
                self.awaits_device = true;
                return Ok(None);
            }
        }
        let Some(mut batch) = self.queue.pop_front() else { return Ok(None) };
        batch.abbreviate(&mut self.described);
        let Outgoing { description, columns, .. } = batch;
        let held = columns.len();
        tracing::trace!(first = self.next_lease, count = held, "leases have started");
        self.writing = Some(self.next_lease);
        if held > 0 {
            self.leases.insert(
                self.next_lease,
                Sent { columns: columns.into_iter().map(Some).collect(), held, since: Instant::now() },
            );
        }
        (self.searched_columns, self.sent, self.next_lease) =
            (0, self.sent + 1, self.next_lease + held as u64);
        Ok(Some((Message::Batch(description), None)))
    }

    fn progress(&mut self, progress: Progress) -> Result<()> {
        if !(self.delivered..=self.sent).contains(&progress.delivered)
            || !(self.chunks.mapped..=self.chunks.passed).contains(&progress.mapped)
        {
            return Err(violation(
                "its counts of batches or chunks ran backwards, or ahead of what was sent",
            ));
        }
        (self.delivered, self.chunks.mapped) = (progress.delivered, progress.mapped);
        tracing::trace!(released = ?progress.released, unmapped = ?progress.unmapped, "leases and chunks have come back");
        for id in progress.released {
            self.release(id)
                .ok_or_else(|| violation(format!("it released lease {id}, which it does not hold")))?;
        }
        for id in progress.unmapped {
            let chunk = self.chunks.retiring.remove(&id);
            chunk.ok_or_else(|| violation(format!("it unmapped chunk {id}, which was not retired")))?;
        }
        Ok(())
    }

    fn release(&mut self, id: u64) -> Option<()> {
        let (&first, batch) = self.leases.range_mut(..=id).next_back()?;
        self.spent.push(batch.columns.get_mut((id - first) as usize)?.take()?);
        batch.held -= 1;
        if batch.held == 0 {
            self.leases.remove(&first);
        }
        Some(())
    }
}

impl Drop for Sending {
    /// Leases are left only if the connection's thread has panicked. The receiver may still be reading them.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.leases));
    }
}

impl Chunks {
    /// The first slot under a buffer whose chunk the receiver lacks.
    fn missing(&mut self, lease: &Lease) -> Option<usize> {
        let (region, slots) = lease.slots()?;
        let (id, (run_id, run)) = (region.id(), &mut self.run);
        if *run_id != id || !(run.start..=run.end).contains(&slots.start) {
            (*run_id, *run) = (id, slots.start..slots.start);
        }
        while run.end < slots.end && self.places.contains(&(id, run.end)) {
            run.end += 1;
        }
        (run.end < slots.end).then_some(run.end)
    }

    fn pass(&mut self, lease: &Lease, slot: usize) -> Result<Option<Envelope>> {
        let Some((region, _)) = lease.slots() else { return Ok(None) };
        if self.passed - self.mapped >= MOST_CHUNKS_IN_FLIGHT as u64 {
            return Ok(None);
        }
        let chunk = region.watch(slot, Arc::<Mailbox>::downgrade(&self.mailbox))?;
        let descriptor = chunk.export()?;
        let (id, region_len, chunk_len) = (chunk.id(), region.range().len(), region.chunk_len());
        tracing::trace!(chunk = id, region = region.id(), slot, "passing a chunk");
        self.passed += 1;
        self.places.insert((region.id(), slot));
        self.current.insert(id, ((region.id(), slot), chunk));
        Ok(Some((
            Message::Chunk(ChunkPlace { id, region: region.id(), region_len, chunk_len, slot }),
            Some(descriptor),
        )))
    }

    /// The next retirement to announce. A pool posts each before it reuses the slot, so announcing them
    /// all before any batch puts each ahead of the chunk that replaces it.
    fn next_retirement(&mut self) -> Option<u64> {
        self.retired.extend(self.mailbox.take());
        loop {
            let id = self.retired.pop()?;
            if let Some((place, chunk)) = self.current.remove(&id) {
                self.places.remove(&place);
                self.run = (0, 0..0);
                self.retiring.insert(id, chunk);
                tracing::trace!(chunk = id, "retiring a chunk");
                return Some(id);
            }
        }
    }
}

impl Role for Sending {
    fn receive(&mut self, message: Message, _: &mut VecDeque<OwnedFd>) -> Result<()> {
        match message {
            Message::Progress(progress) => self.progress(progress),
            Message::Cancel(reason) => {
                let message = format!("the receiver stopped receiving: {}", printable(&reason));
                self.fail(Error::new(ErrorKind::Disconnected, message));
                Ok(())
            }
            other => Err(violation(format!("a receiver sent {}", other.name()))),
        }
    }

    fn next(&mut self) -> Option<Envelope> {
        (self.awaits_device, self.writing) = (false, None);
        if self.ending == Ending::Writing {
            self.ending = Ending::Written;
        }
        if let Some(chunk) = self.chunks.next_retirement() {
            return Some((Message::Retire(chunk), None));
        }
        match self.advance() {
            Ok(None) if self.queue.is_empty() && self.failure.is_none() => self.next_ending(),
            Ok(envelope) => envelope,
            Err(error) => {
                let abort = Message::Abort(error.to_string());
                self.fail(error);
                Some((abort, None))
            }
        }
    }

    fn disconnected(&mut self, error: Option<Error>) {
        self.fail(error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the receiver has gone")));
        let unsent = self.writing.take().and_then(|first| self.leases.remove(&first));
        self.spent.extend(unsent.into_iter().flat_map(|batch| batch.columns).flatten());
        // A receiver that is cut off unmaps every chunk in which it holds no lease, and cannot say so.
        let leases = self.leases.values().flat_map(|batch| batch.columns.iter().flatten().flatten());
        let slots = leases.filter_map(Lease::slots);
        let leased: BTreeSet<Place> =
            slots.flat_map(|(region, slots)| slots.map(|slot| (region.id(), slot))).collect();
        self.chunks.current.retain(|_, (place, _)| leased.contains(place));
        self.chunks.retiring.clear();
    }

    fn peer_gone(&mut self) {
        self.peer_gone = true;
        tracing::debug!(batches = self.leases.len(), "the receiver has gone, which ends its leases");
        // Chunks first, so that whoever sees the memory come back finds no chunk still charged to the pool.
        self.chunks.current.clear();
        self.spent
            .extend(mem::take(&mut self.leases).into_values().flat_map(|batch| batch.columns).flatten());
    }

    fn is_ready(&self) -> bool {
        self.failure.is_some() || self.accepted - self.delivered < self.window
    }

    fn awaits_device(&self) -> bool {
        self.awaits_device
    }

    fn tidy(&mut self) -> EndedLeases {
        EndedLeases(mem::take(&mut self.spent))
    }

    fn is_done(&self) -> bool {
        self.peer_gone
    }
}
