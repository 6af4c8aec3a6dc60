//! The receiver's side: opening streams, building batches over the sender's chunks, and reporting what has been let go.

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
use self::stream::{Accepted, Inflow};
use super::flag::{Flag, Readiness};
use super::held::EndedLeases;
use super::mailbox::Doorbell;
use super::message::Progress;
use super::schema::Schemas;
use super::{Descriptors, Envelope, FIRST_STREAM, Message, Role, STREAMS, violation};

/// The most ids in each list of a `Progress`, which keeps it within the longest frame.
const MOST_IDS: usize = 1 << 16;
/// How long a shared connection stays open with no stream and no lease.
const LINGER: Duration = Duration::from_secs(10);

pub(crate) struct Receiving {
    /// The features that were offered, and once the first stream is accepted, those in use.
    features: u64,
    phase: Phase,
    streams: BTreeMap<u64, Inflow>,
    last_opened: u64,
    /// How many of the streams are [open](Inflow::is_open), and how many have a flag.
    open_streams: usize,
    flags: usize,
    /// `Open`, `Cancel` and `Progress`. The last gets its counts of chunks, and its leases, as it goes out.
    outbox: VecDeque<Envelope>,
    chunks: Chunks,
    leases: Leases,
    /// How many `Chunk` messages have been handled, and how many of them the sender has been told of.
    chunks_handled: u64,
    chunks_reported: u64,
    unmapped: Vec<u64>,
    /// Why a chunk could not be mapped, if one could not.
    loss: Option<Error>,
    schemas: Schemas,
    /// The last device that a stream was on, which spares the next a search.
    device: Option<Device>,
    /// Whether no other device is accepted, so that a peer cannot make this process start one.
    has_fixed_device: bool,
    idle_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// `Hello` has had no answer.
    Greeting,
    /// More streams can be opened.
    Shared,
    /// No more can, and the connection closes when those that there are have let go of everything.
    Closing,
    SenderGone,
}

impl Receiving {
    /// Starts with the first stream waiting for its answer to a `Hello` that offered these features.
    pub(crate) fn new(features: u64, only_device: Option<Device>, bell: Weak<dyn Doorbell>) -> Self {
        Self {
            features,
            phase: Phase::Greeting,
            streams: [(FIRST_STREAM, Inflow::default())].into(),
            last_opened: FIRST_STREAM,
            open_streams: 1,
            flags: 0,
            outbox: VecDeque::new(),
            chunks: Chunks::default(),
            leases: Leases::new(bell),
            chunks_handled: 0,
            chunks_reported: 0,
            unmapped: Vec::new(),
            loss: None,
            schemas: Schemas::default(),
            has_fixed_device: only_device.is_some(),
            device: only_device,
            idle_since: None,
        }
    }

    /// Whether more streams can be opened. `None` until the sender has answered `Hello`.
    pub(crate) fn is_shared(&self) -> Option<bool> {
        (self.phase != Phase::Greeting).then_some(self.phase == Phase::Shared)
    }

    /// Whether the sender has agreed to the feature "streams".
    pub(crate) fn has_streams(&self) -> bool {
        self.features & STREAMS != 0
    }

    /// Asks for another stream, on a connection that [is shared](Self::is_shared).
    pub(crate) fn open(&mut self, label: String, request: Bytes) -> u64 {
        (self.last_opened, self.open_streams) = (self.last_opened + 1, self.open_streams + 1);
        self.streams.insert(self.last_opened, Inflow::default());
        self.outbox.push_back(Envelope::new(self.last_opened, Message::Open { label, request }));
        self.last_opened
    }

    /// A stream's device and schema, or why it has none. `None` until the sender has answered.
    pub(crate) fn answer(&self, id: u64) -> Option<Result<(Device, SchemaRef)>> {
        let stream = self.streams.get(&id)?;
        match &stream.accepted {
            Some(Accepted { device: Some(device), shape, .. }) => {
                Some(Ok((device.clone(), shape.schema.clone())))
            }
            // A failure is reported only once the sender has ended the stream. Before that, it might refuse a retry as one too many.
            _ if self.has_streams() && !stream.has_ended => None,
            _ => stream.outcome.clone()?.err().map(Err),
        }
    }

    /// A stream's next batch, or how it ended. `None` if neither has arrived.
    pub(crate) fn take(&mut self, id: u64) -> Option<Result<Option<(DeviceRecordBatch, Bytes)>>> {
        let stream = self.streams.get_mut(&id)?;
        let Some(batch) = stream.deliver() else {
            return stream.outcome.clone().map(|outcome| outcome.map(|()| None));
        };
        if stream.is_report_due() {
            stream.reported = stream.delivered;
            self.outbox.push_back(report(id, stream.delivered));
        }
        Some(Ok(Some(batch)))
    }

    /// Gives up a stream: the batches that have not been taken, and those to come.
    pub(crate) fn drop_stream(&mut self, id: u64) {
        self.cancel(id, "it was dropped");
        let Some(stream) = self.streams.get_mut(&id) else { return };
        stream.queue.clear();
        self.flags -= usize::from(stream.readiness.is_watched());
        self.change(id, |stream| stream.is_dropped = true);
    }

    /// Keeps `flag` raised while [`Self::take`] has something for a stream.
    pub(crate) fn set_flag(&mut self, id: u64, flag: Arc<dyn Flag>) {
        self.flags += 1;
        self.change(id, |stream| stream.readiness = Readiness::with(flag));
    }

    /// Changes a stream, and does all that follows from its new state.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Inflow)) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        let was_open = stream.is_open();
        change(stream);
        self.open_streams -= usize::from(was_open && !stream.is_open());
        stream.readiness.update(stream.is_ready());
        if stream.is_dropped && stream.has_ended && self.has_streams() {
            self.streams.remove(&id);
        }
    }

    /// Asks the sender to stop, if it has not. The count goes first, so that it knows what was taken.
    fn cancel(&mut self, id: u64, reason: &str) {
        if let Some(stream) = self.streams.get_mut(&id).filter(|stream| stream.is_open()) {
            self.outbox.extend((stream.delivered > stream.reported).then(|| report(id, stream.delivered)));
            stream.reported = stream.delivered;
            self.outbox.push_back(Envelope::new(id, Message::Cancel(reason.into())));
        }
    }

    fn end(&mut self, id: u64, outcome: Result<()>) {
        if self.phase == Phase::Greeting {
            self.phase = Phase::Closing;
        }
        self.change(id, |stream| {
            stream.has_ended = true;
            stream.outcome.get_or_insert(outcome);
        });
    }

    /// What is left of the first stream's allowance for repeated dictionaries.
    #[cfg(test)]
    pub(super) fn allowance(&mut self) -> &mut usize {
        &mut self.streams.get_mut(&FIRST_STREAM).unwrap().accepted.as_mut().unwrap().allowance
    }

    fn has_news_of_chunks(&self) -> bool {
        self.chunks_handled > self.chunks_reported || !self.unmapped.is_empty()
    }

    fn is_idle(&self) -> bool {
        self.open_streams == 0 && self.leases.are_all_over()
    }
}

fn report(stream: u64, delivered: u64) -> Envelope {
    Envelope::new(stream, Message::Progress(Progress { delivered, ..Progress::default() }))
}

impl Role for Receiving {
    const READS_AHEAD: bool = false;

    fn receive(&mut self, id: u64, message: Message, descriptors: &mut Descriptors) -> Result<()> {
        let name = message.name();
        self.handle(id, message, descriptors).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidData => violation(format!("bad {name}: {error}")),
            _ => error,
        })
    }

    fn next(&mut self) -> Option<Envelope> {
        self.leases.collect();
        let has_news = self.has_news_of_chunks() || !self.leases.released.is_empty();
        // Releases go before a request, so that a read that is over does not count against the next.
        if has_news && self.outbox.front().is_none_or(|next| matches!(next.message, Message::Open { .. })) {
            let delivered = self.streams.get(&FIRST_STREAM).map_or(0, |first| first.last_sent);
            self.outbox.push_front(report(FIRST_STREAM, delivered));
        }
        let mut envelope = self.outbox.pop_front()?;
        if let Message::Progress(progress) = &mut envelope.message {
            if let Some(stream) = self.streams.get_mut(&envelope.stream) {
                stream.last_sent = progress.delivered;
            }
            let some = |ids: &mut Vec<u64>| ids.split_off(ids.len().saturating_sub(MOST_IDS));
            (progress.released, progress.unmapped) =
                (some(&mut self.leases.released), some(&mut self.unmapped));
            progress.mapped = self.chunks_handled;
            self.chunks_reported = self.chunks_handled;
        }
        Some(envelope)
    }

    fn has_urgent_messages(&self) -> bool {
        !self.outbox.is_empty() || self.has_news_of_chunks()
    }

    fn disconnected(&mut self, error: Option<Error>) {
        let cause = match self.phase {
            Phase::Greeting => "the peer closed the connection before it was open",
            _ => "the stream was cut short: the sender has gone",
        };
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, cause));
        self.phase = Phase::Closing;
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.end(id, Err(error.clone()));
        }
        // Buffers hold the chunks that they lie in. No batch will come to use the others.
        self.chunks = Chunks::default();
    }

    fn peer_gone(&mut self) {
        self.phase = Phase::SenderGone;
    }

    fn has_flags(&self) -> bool {
        self.flags > 0
    }

    fn closes_in(&self) -> Option<Duration> {
        self.idle_since.map(|since| LINGER.saturating_sub(since.elapsed()))
    }

    fn tidy(&mut self) -> EndedLeases {
        self.leases.collect();
        self.idle_since = self.is_idle().then(|| self.idle_since.unwrap_or_else(Instant::now));
        EndedLeases::default()
    }

    fn is_done(&self) -> bool {
        match self.phase {
            Phase::SenderGone => true,
            Phase::Shared => self.is_idle() && self.closes_in() == Some(Duration::ZERO),
            Phase::Greeting | Phase::Closing => self.is_idle(),
        }
    }
}
