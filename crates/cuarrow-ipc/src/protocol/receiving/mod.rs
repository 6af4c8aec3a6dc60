//! The receiver's side: opening streams, building batches over the sender's chunks, and reporting what has been let go.

mod chunks;
mod leases;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::share::Lender;
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, Result};

use self::chunks::Chunks;
use self::leases::Leases;
use self::stream::{Accepted, Arrived, Inflow};
use super::flag::{Flag, Readiness};
use super::held::EndedLeases;
use super::incoming::MOST_REPEATED;
use super::mailbox::Doorbell;
use super::message::{ChunkPlace, Description, Progress, Terms};
use super::schema::Schemas;
use super::{
    Envelope, FIRST_STREAM, MOST_STREAMS, Message, Role, STREAMS, VERSION, WIDEST_WINDOW, printable,
    violation,
};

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
    /// How many chunks have been handled, and how many of them reported.
    mapped: (u64, u64),
    unmapped: Vec<u64>,
    /// What is left of [`MOST_REPEATED`].
    pub(super) allowance: usize,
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
            mapped: (0, 0),
            unmapped: Vec::new(),
            allowance: MOST_REPEATED,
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
    pub(crate) fn open(&mut self, label: String, request: Bytes) -> Result<u64> {
        // The sender may not yet have heard of the end of as many again.
        if self.streams.len() >= MOST_STREAMS / 2 {
            return Err(Error::new(
                ErrorKind::Busy,
                "this process has its limit of 2^20 reads of one server",
            ));
        }
        (self.last_opened, self.open_streams) = (self.last_opened + 1, self.open_streams + 1);
        self.streams.insert(self.last_opened, Inflow::default());
        self.outbox.push_back(Envelope::new(self.last_opened, Message::Open { label, request }));
        Ok(self.last_opened)
    }

    /// A stream's device and schema, or why it has none. `None` until the sender has answered.
    pub(crate) fn answer(&self, id: u64) -> Option<Result<(Device, SchemaRef)>> {
        let stream = self.streams.get(&id)?;
        match &stream.accepted {
            Some(Accepted { device: Some(device), shape, .. }) => {
                Some(Ok((device.clone(), shape.schema.clone())))
            }
            _ => stream.outcome.clone()?.err().map(Err),
        }
    }

    /// A stream's next batch, or how it ended. `None` if neither has arrived.
    pub(crate) fn take(&mut self, id: u64) -> Option<Result<Option<(DeviceRecordBatch, Bytes)>>> {
        let stream = self.streams.get_mut(&id)?;
        let Some(Arrived { batch, metadata, repeated }) = stream.queue.pop_front() else {
            return stream.outcome.clone().map(|outcome| outcome.map(|()| None));
        };
        (stream.delivered, self.allowance) = (stream.delivered + 1, self.allowance + repeated);
        stream.readiness.update(stream.is_ready());
        if stream.is_report_due() {
            stream.reported = stream.delivered;
            self.outbox.push_back(report(id, stream.delivered));
        }
        Some(Ok(Some((batch, metadata))))
    }

    /// Gives up a stream: the batches that have not been taken, and those to come.
    pub(crate) fn drop_stream(&mut self, id: u64) {
        self.cancel(id, "it was dropped");
        let Some(stream) = self.streams.get_mut(&id) else { return };
        self.allowance += stream.queue.drain(..).map(|arrived| arrived.repeated).sum::<usize>();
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

    fn accept(&mut self, id: u64, version: u32, features: u64, terms: &Terms) -> Result<()> {
        let window = terms.window as usize;
        if version != VERSION || !(1..=WIDEST_WINDOW).contains(&window) {
            return Err(violation(format!("it chose version {version} and a window of {window}")));
        }
        if self.phase == Phase::Greeting {
            self.features &= features;
            self.phase = if self.has_streams() { Phase::Shared } else { Phase::Closing };
        }
        let (shape, device) = (self.schemas.decode(&terms.schema)?, self.find_device(terms.device));
        device.as_ref().err().into_iter().for_each(|error| self.cancel(id, &error.to_string()));
        self.change(id, |stream| {
            stream.outcome = device.as_ref().err().cloned().map(Err);
            stream.accepted = Some(Accepted { device: device.ok(), shape, window });
        });
        Ok(())
    }

    fn find_device(&mut self, uuid: [u8; 16]) -> Result<Device> {
        match &self.device {
            Some(known) if known.uuid() == uuid => Ok(known.clone()),
            Some(only) if self.has_fixed_device => Err(Error::new(
                ErrorKind::DeviceMismatch,
                format!("the batches must be on {only} ({})", only.name()),
            )),
            _ => Device::from_uuid(uuid).inspect(|device| self.device = Some(device.clone())),
        }
    }

    fn map(&mut self, id: u64, place: ChunkPlace, descriptor: Option<OwnedFd>) -> Result<()> {
        let descriptor = descriptor.ok_or_else(|| violation("a chunk came with no descriptor"))?;
        let device = self.streams.get(&id).and_then(|stream| stream.accepted.as_ref()?.device.as_ref());
        self.chunks.map(place, device, descriptor).map(|()| self.mapped.0 += 1)
    }

    fn add_batch(&mut self, id: u64, description: Description) -> Result<()> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        let (is_wanted, Some(Accepted { device, shape, window })) = (stream.is_open(), &stream.accepted)
        else {
            return Ok(());
        };
        if stream.queue.len() >= *window {
            return Err(violation("it sent more batches than its window"));
        }
        let leases = self.leases.start(shape.schema.fields().len());
        let Some(device) = device.as_ref().filter(|_| is_wanted) else {
            leases.end_unused();
            return Ok(());
        };
        let (lender, mut left): (Arc<dyn Lender>, _) = (leases.clone(), self.allowance);
        let batch = description.build(
            shape,
            &mut stream.described,
            &mut left,
            #[inline(always)]
            |column, span| {
                if span.length() == 0 {
                    return Ok(Buffer::empty(device));
                }
                let mirror = self.chunks.mirror(span.region(), device)?;
                // SAFETY: a sender describes only buffers whose writes have finished, and is trusted to leave them
                // alone until the lease ends, which is when the last of its column's buffers is given back. None is
                // dropped before its column is whole, unless the batch fails.
                let buffer = unsafe {
                    mirror.buffer(span.offset() as usize, span.length() as usize, &lender, column)
                }?;
                leases.count(column);
                Ok(buffer)
            },
        );
        leases.end_unused();
        stream.queue.push_back(Arrived {
            batch: batch?,
            metadata: description.metadata,
            repeated: self.allowance - left,
        });
        stream.readiness.update(true);
        self.allowance = left;
        Ok(())
    }

    fn handle(&mut self, id: u64, message: Message, descriptors: &mut VecDeque<OwnedFd>) -> Result<()> {
        let aborted = |reason: &str| {
            Error::new(ErrorKind::Aborted, format!("the sender aborted the stream: {}", printable(reason)))
        };
        let stream = self.streams.get(&id).filter(|stream| !stream.has_ended);
        match (message, stream.map(|stream| stream.accepted.is_some())) {
            (Message::Retire(chunk), _) => self.chunks.unmap(chunk).map(|()| self.unmapped.push(chunk))?,
            (Message::Closing, _) if self.phase == Phase::Shared => self.phase = Phase::Closing,
            // This is how a sender says why it is about to close the socket.
            (Message::Abort(reason), None) if id == FIRST_STREAM => return Err(aborted(&reason)),
            (message, None) => {
                return Err(violation(format!("it sent {} after the end of the stream", message.name())));
            }
            (Message::Abort(reason), _) => self.end(id, Err(aborted(&reason))),
            (Message::Accept { version, features, terms }, Some(false)) => {
                self.accept(id, version, features, &terms)?
            }
            (Message::Reject { reason, kind }, Some(false)) => {
                let preface =
                    if kind == ErrorKind::NotFound { "" } else { "the sender rejected the request: " };
                self.end(id, Err(Error::new(kind, format!("{preface}{}", printable(&reason)))));
            }
            (other, Some(false)) => return Err(violation(format!("it replied with {}", other.name()))),
            (Message::Chunk(place), _) => self.map(id, place, descriptors.pop_front())?,
            (Message::Batch(description), _) => self.add_batch(id, description)?,
            (Message::Finish, _) => self.end(id, Ok(())),
            (other, _) => return Err(violation(format!("a sender sent {}", other.name()))),
        }
        Ok(())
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

    fn receive(&mut self, id: u64, message: Message, descriptors: &mut VecDeque<OwnedFd>) -> Result<()> {
        let name = message.name();
        self.handle(id, message, descriptors).map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument | ErrorKind::InvalidData => violation(format!("bad {name}: {error}")),
            ErrorKind::Protocol | ErrorKind::Aborted => error,
            _ => error.context(format!("cannot receive a {name}")),
        })
    }

    fn next(&mut self) -> Option<Envelope> {
        self.leases.collect();
        let has_news = self.mapped.0 > self.mapped.1 || self.leases.released.len() + self.unmapped.len() > 0;
        let mut envelope = self.outbox.pop_front().or_else(|| {
            let first = self.streams.get_mut(&FIRST_STREAM).filter(|_| has_news);
            let delivered = first.map_or(0, |first| {
                first.reported = first.delivered;
                first.delivered
            });
            has_news.then(|| report(FIRST_STREAM, delivered))
        })?;
        if let Message::Progress(progress) = &mut envelope.message {
            let some = |ids: &mut Vec<u64>| ids.split_off(ids.len().saturating_sub(MOST_IDS));
            (progress.released, progress.unmapped) =
                (some(&mut self.leases.released), some(&mut self.unmapped));
            (progress.mapped, self.mapped.1) = (self.mapped.0, self.mapped.0);
        }
        Some(envelope)
    }

    fn has_urgent_messages(&self) -> bool {
        !self.outbox.is_empty() || self.mapped.0 > self.mapped.1 || !self.unmapped.is_empty()
    }

    fn disconnected(&mut self, error: Option<Error>) {
        let cause = match self.phase {
            Phase::Greeting => "the peer closed the connection before it was open",
            _ => "the stream was cut short: the sender has gone",
        };
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, cause));
        self.phase = Phase::Closing;
        self.streams
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.end(id, Err(error.clone())));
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
