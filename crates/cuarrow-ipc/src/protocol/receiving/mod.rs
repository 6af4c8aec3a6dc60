//! The receiver's state machine. It opens streams, builds batches over the sender's chunks, and reports released
//! leases.

mod arrivals;
mod chunks;
mod leases;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use self::chunks::Chunks;
use self::leases::Leases;
use self::stream::{Accepted, ReceivingStream};
use super::id_queue::Notify;
use super::leased_buffers::EndedLeases;
use super::message::Progress;
use super::readiness::{Readiness, ReadyFlag};
use super::schema::SchemaCache;
use super::{Descriptors, Endpoint, Envelope, FIRST_STREAM, Message, STREAMS, violation};

/// The most ids in each list of a `Progress`. This keeps the message within the limit on a frame's length.
const MAX_IDS: usize = 1 << 16;
/// How long a shared connection stays open with no stream and no lease.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Receiving {
    /// The features that `Hello` offered. Once the first stream is accepted, these are the features in use.
    features: u64,
    phase: Phase,
    streams: BTreeMap<u64, ReceivingStream>,
    last_opened: u64,
    /// How many of the streams are [open](ReceivingStream::is_open).
    open_streams: usize,
    /// How many of the streams an event loop is watching.
    watched_streams: usize,
    /// The `Open`, `Cancel` and `Progress` messages to send. The chunks and leases of a `Progress` are filled in as it
    /// is sent.
    outbox: VecDeque<Envelope>,
    chunks: Chunks,
    leases: Leases,
    /// How many `Chunk` messages have been handled.
    chunks_handled: u64,
    /// The value of `chunks_handled` that was last sent to the sender.
    chunks_reported: u64,
    /// The ids of retired chunks that have been unmapped but not yet reported.
    unmapped: Vec<u64>,
    /// Why a chunk could not be mapped, if one could not.
    mapping_error: Option<Error>,
    schemas: SchemaCache,
    /// The device of the last stream. It is cached so that the next stream need not search by UUID.
    device: Option<Device>,
    /// Whether `device` is the only device accepted, so that a peer cannot make this process initialise another.
    has_fixed_device: bool,
    idle_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// `Hello` has had no answer.
    AwaitingAccept,
    /// More streams can be opened.
    Shared,
    /// No more streams can be opened. The connection closes when it has no open stream and no lease.
    Closing,
    SenderGone,
}

impl Receiving {
    /// Creates a receiver whose first stream is waiting for the answer to a `Hello` that offered these features.
    pub(crate) fn new(features: u64, only_device: Option<Device>, notifier: Weak<dyn Notify>) -> Self {
        Self {
            features,
            phase: Phase::AwaitingAccept,
            streams: [(FIRST_STREAM, ReceivingStream::default())].into(),
            last_opened: FIRST_STREAM,
            open_streams: 1,
            watched_streams: 0,
            outbox: VecDeque::new(),
            chunks: Chunks::default(),
            leases: Leases::new(notifier),
            chunks_handled: 0,
            chunks_reported: 0,
            unmapped: Vec::new(),
            mapping_error: None,
            schemas: SchemaCache::default(),
            has_fixed_device: only_device.is_some(),
            device: only_device,
            idle_since: None,
        }
    }

    /// Whether more streams can be opened. `None` until the sender has answered `Hello`.
    pub(crate) fn is_shared(&self) -> Option<bool> {
        (self.phase != Phase::AwaitingAccept).then_some(self.phase == Phase::Shared)
    }

    /// Whether the sender has agreed to the feature "streams".
    pub(crate) fn has_streams(&self) -> bool {
        self.features & STREAMS != 0
    }

    /// Asks for another stream, and returns its id. The connection must [be shared](Self::is_shared).
    pub(crate) fn open(&mut self, label: String, request: Bytes) -> u64 {
        self.last_opened += 1;
        self.open_streams += 1;
        self.streams.insert(self.last_opened, ReceivingStream::default());
        self.outbox.push_back(Envelope::new(self.last_opened, Message::Open { label, request }));
        self.last_opened
    }

    /// A stream's device and schema, or the error that ended it first. `None` until the sender has answered.
    pub(crate) fn answer(&self, id: u64) -> Option<Result<(Device, SchemaRef)>> {
        let stream = self.streams.get(&id)?;
        match &stream.accepted {
            Some(Accepted { device: Some(device), prepared, .. }) => {
                Some(Ok((device.clone(), prepared.schema.clone())))
            }
            // A failure is reported only after the sender has ended the stream. Until then the stream counts against
            // the server's limit of readers, which could make it refuse a retry.
            _ if self.has_streams() && !stream.has_ended => None,
            _ => stream.outcome.clone()?.err().map(Err),
        }
    }

    /// Takes a stream's next batch and its metadata, or returns how the stream ended. `None` if neither has arrived.
    pub(crate) fn take(&mut self, id: u64) -> Option<Result<Option<(DeviceRecordBatch, Bytes)>>> {
        let stream = self.streams.get_mut(&id)?;
        let Some(batch) = stream.deliver() else {
            return stream.outcome.clone().map(|outcome| outcome.map(|()| None));
        };
        if stream.is_report_due() {
            stream.reported = stream.delivered;
            self.outbox.push_back(progress_message(id, stream.delivered));
        }
        Some(Ok(Some(batch)))
    }

    /// Cancels a stream, and discards both its queued batches and any that arrive later.
    pub(crate) fn drop_stream(&mut self, id: u64) {
        self.cancel(id, "it was dropped");
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.queue.clear();
        self.watched_streams -= usize::from(stream.readiness.is_watched());
        self.change(id, |stream| stream.is_dropped = true);
    }

    /// Keeps `flag` set while [`Self::take`] has a result for the stream.
    pub(crate) fn set_ready_flag(&mut self, id: u64, flag: Arc<dyn ReadyFlag>) {
        self.watched_streams += 1;
        self.change(id, |stream| stream.readiness = Readiness::with(flag));
    }

    /// Changes a stream, and then updates the count of open streams and the stream's flag. Forgets a stream that is
    /// over.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut ReceivingStream)) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let was_open = stream.is_open();
        change(stream);
        self.open_streams -= usize::from(was_open && !stream.is_open());
        stream.readiness.update(stream.is_ready());
        if stream.is_dropped && stream.has_ended && self.has_streams() {
            self.streams.remove(&id);
        }
    }

    /// Asks the sender to stop, if the stream is still open. A `Progress` goes first, so that the sender knows how many
    /// batches were taken.
    fn cancel(&mut self, id: u64, reason: &str) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.is_open()) {
            self.outbox
                .extend((stream.delivered > stream.reported).then(|| progress_message(id, stream.delivered)));
            stream.reported = stream.delivered;
            self.outbox.push_back(Envelope::new(id, Message::Cancel(reason.into())));
        }
    }

    fn end(&mut self, id: u64, outcome: Result<()>) {
        if self.phase == Phase::AwaitingAccept {
            self.phase = Phase::Closing;
        }
        self.change(id, |stream| {
            stream.has_ended = true;
            stream.outcome.get_or_insert(outcome);
        });
    }

    /// What is left of the first stream's budget for repeated dictionaries.
    #[cfg(test)]
    pub(super) fn repeat_budget(&mut self) -> &mut usize {
        &mut self.streams.get_mut(&FIRST_STREAM).unwrap().accepted.as_mut().unwrap().repeat_budget
    }

    fn has_unreported_chunks(&self) -> bool {
        self.chunks_handled > self.chunks_reported || !self.unmapped.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.open_streams == 0 && self.leases.have_all_ended()
    }
}

fn progress_message(stream: u64, delivered: u64) -> Envelope {
    Envelope::new(stream, Message::Progress(Progress { delivered, ..Progress::default() }))
}

impl Endpoint for Receiving {
    const READS_AHEAD: bool = false;

    fn receive(&mut self, id: u64, message: Message, descriptors: &mut Descriptors) -> Result<()> {
        let name = message.name();
        self.handle(id, message, descriptors).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidData => violation(format!("bad {name}: {error}")),
            _ => error,
        })
    }

    fn next_message(&mut self) -> Option<Envelope> {
        self.leases.collect();
        let has_unreported = self.has_unreported_chunks() || !self.leases.released.is_empty();
        // Releases go before an `Open`, so that a finished read does not count against the server's limits for the next
        // read.
        if has_unreported
            && self.outbox.front().is_none_or(|next| matches!(next.message, Message::Open { .. }))
        {
            let delivered = self.streams.get(&FIRST_STREAM).map_or(0, |first| first.last_sent);
            self.outbox.push_front(progress_message(FIRST_STREAM, delivered));
        }
        let mut envelope = self.outbox.pop_front()?;
        if let Message::Progress(progress) = &mut envelope.message {
            if let Some(stream) = self.streams.get_mut(&envelope.stream) {
                stream.last_sent = progress.delivered;
            }
            let take_ids = |ids: &mut Vec<u64>| ids.split_off(ids.len().saturating_sub(MAX_IDS));
            progress.released = take_ids(&mut self.leases.released);
            progress.unmapped = take_ids(&mut self.unmapped);
            progress.mapped = self.chunks_handled;
            self.chunks_reported = self.chunks_handled;
        }
        Some(envelope)
    }

    fn has_urgent_messages(&self) -> bool {
        !self.outbox.is_empty() || self.has_unreported_chunks()
    }

    fn on_disconnected(&mut self, error: Option<Error>) {
        let cause = match self.phase {
            Phase::AwaitingAccept => "the peer closed the connection before it was open",
            _ => "the stream was cut short: the sender has gone",
        };
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, cause));
        self.phase = Phase::Closing;
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.end(id, Err(error.clone()));
        }
        // Each buffer keeps its own chunks mapped. No more batches will arrive to use the other chunks.
        self.chunks = Chunks::default();
    }

    fn on_peer_gone(&mut self) {
        self.phase = Phase::SenderGone;
    }

    fn has_event_loop(&self) -> bool {
        self.watched_streams > 0
    }

    fn closes_in(&self) -> Option<Duration> {
        self.idle_since.map(|since| IDLE_TIMEOUT.saturating_sub(since.elapsed()))
    }

    fn finish_turn(&mut self) -> EndedLeases {
        self.leases.collect();
        self.idle_since = self.is_idle().then(|| self.idle_since.unwrap_or_else(Instant::now));
        EndedLeases::default()
    }

    fn is_done(&self) -> bool {
        match self.phase {
            Phase::SenderGone => true,
            Phase::Shared => self.is_idle() && self.closes_in() == Some(Duration::ZERO),
            Phase::AwaitingAccept | Phase::Closing => self.is_idle(),
        }
    }
}
