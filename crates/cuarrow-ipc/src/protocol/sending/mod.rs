//! The sender's state machine. It tracks what the receiver holds, and chooses the next message to send.

mod chunks;
mod leases;
mod served;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{iter, mem};

use cuarrow_base::printable;
use cuarrow_memory::share::Lease;
use cuarrow_memory::{Error, ErrorKind, Result};

use self::chunks::Chunks;
use self::leases::Leases;
pub(crate) use self::served::ServerEvent;
pub(crate) use self::stream::{BatchSource, SendingStream};
use self::stream::{Ending, Step};
use super::id_queue::Notify;
use super::leased_buffers::EndedLeases;
use super::message::{Progress, StreamParams};
use super::outgoing::Outgoing;
use super::readiness::{Readiness, ReadyFlag};
use super::{Descriptors, Endpoint, Envelope, FIRST_STREAM, Message, STREAMS, VERSION, violation};

/// When this many requests are waiting for a server to handle them, the connection stops reading.
const MAX_UNHANDLED_REQUESTS: usize = 64;
/// How long a receiver with no stream has to unmap a retired chunk. It is shorter than a pool's wait for the chunk.
const UNMAP_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Sending {
    /// The features that both ends support.
    features: u64,
    streams: BTreeMap<u64, SendingStream>,
    last_opened: u64,
    /// The ids of the streams that have something to send. They are served in round-robin order.
    scheduled: VecDeque<u64>,
    awaits_device: bool,
    /// The frame being written, if something must happen when the write completes or fails.
    writing: Option<Writing>,
    leases: Leases,
    chunks: Chunks,
    /// The events for a server to handle. `None` for a plain channel, which never forgets its one stream.
    events: Option<VecDeque<ServerEvent>>,
    /// How many of the events are [`ServerEvent::Opened`].
    unhandled_requests: usize,
    /// When the connection began to have no stream while a retired chunk was still mapped by the receiver.
    awaits_unmap_since: Option<Instant>,
    must_announce_closing: bool,
    has_event_loop: bool,
    is_connected: bool,
    is_done: bool,
}

enum Writing {
    /// A batch, with the id of its first lease.
    Batch(u64),
    /// The last message of the stream with this id.
    Ending(u64),
    /// The `Reject` that answers `Hello`.
    Refusal,
}

impl Sending {
    /// Creates a sender whose first stream is waiting to be accepted or rejected.
    pub(crate) fn new(features: u64, notifier: Weak<dyn Notify>) -> Self {
        Self {
            features,
            streams: [(FIRST_STREAM, SendingStream::default())].into(),
            last_opened: FIRST_STREAM,
            scheduled: VecDeque::new(),
            awaits_device: false,
            writing: None,
            leases: Leases::default(),
            chunks: Chunks::new(notifier),
            events: None,
            unhandled_requests: 0,
            awaits_unmap_since: None,
            must_announce_closing: false,
            has_event_loop: false,
            is_connected: true,
            is_done: false,
        }
    }

    /// Whether the receiver has agreed to the feature "streams".
    fn has_streams(&self) -> bool {
        self.features & STREAMS != 0
    }

    /// The stream of a plain channel, which has only one.
    pub(crate) fn only_stream(&self) -> &SendingStream {
        &self.streams[&FIRST_STREAM]
    }

    /// Queues a stream's `Accept`, unless the stream has already failed or ended. Returns false if it has also been
    /// forgotten.
    pub(crate) fn accept(&mut self, id: u64, params: StreamParams) -> bool {
        let features = self.features;
        self.change(id, |stream, _| {
            if stream.takes_batches() {
                stream.window = params.window.into();
                stream.accept_message = Some(Message::Accept { version: VERSION, features, params });
            }
        })
        .is_some()
    }

    /// Queues a batch, or returns it if the window is full or the stream is over.
    pub(crate) fn try_queue(&mut self, id: u64, batch: Outgoing) -> Option<Outgoing> {
        let mut batch = Some(batch);
        self.change(id, |stream, _| {
            if stream.takes_batches() && stream.is_ready() {
                batch.take().into_iter().for_each(|batch| stream.push(batch));
            }
        });
        batch
    }

    /// Ends a stream after the batches that are queued, unless it is over already.
    pub(crate) fn end(&mut self, id: u64, ending: Message) {
        self.change(id, |stream, _| {
            if stream.takes_batches() {
                stream.ending = Ending::Queued(ending.into());
            }
        });
    }

    /// Each leased buffer, with its stream's id and the time when it was sent, oldest first.
    pub(crate) fn leases(&self) -> impl Iterator<Item = (u64, Instant, &Lease)> {
        self.leases.iter()
    }

    /// Keeps `flag` set while [`SendingStream::is_ready`] is true of the only stream.
    pub(crate) fn set_ready_flag(&mut self, flag: Arc<dyn ReadyFlag>) {
        self.has_event_loop = true;
        self.change(FIRST_STREAM, |stream, _| stream.readiness = Readiness::with(flag));
    }

    /// Changes a stream, and then applies the consequences: schedules the stream, updates its flag, and queues events
    /// for a server. Returns `None` if the stream has been forgotten.
    fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut SendingStream, &mut Leases) -> T) -> Option<T> {
        let stream = self.streams.get_mut(&id)?;
        let outcome = change(stream, &mut self.leases);
        if stream.has_work() && !mem::replace(&mut stream.is_scheduled, true) {
            self.scheduled.push_back(id);
        }
        let is_ready = stream.is_ready();
        stream.readiness.update(is_ready || !stream.takes_batches());
        let Some(events) = &mut self.events else { return Some(outcome) };
        if !stream.takes_batches() {
            events.extend(stream.idle_source.take().map(ServerEvent::Discard));
        } else if is_ready {
            events.extend(stream.idle_source.take().map(|source| ServerEvent::Resume(id, source)));
        }
        if stream.leased_batches == 0 && (stream.ending == Ending::Written || !self.is_connected) {
            self.streams.remove(&id);
            events.push_back(ServerEvent::Closed(id));
        }
        Some(outcome)
    }

    fn change_all(&mut self, change: impl Fn(&mut SendingStream, &mut Leases)) {
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.change(id, &change);
        }
    }

    /// Stops sending a stream's batches. With `must_abort`, also queues an `Abort`, unless the stream's last message
    /// has been sent.
    fn fail(&mut self, id: u64, error: Error, must_abort: bool) {
        self.change(id, |stream, leases| {
            let abort = Message::Abort(error.to_string());
            stream.fail(error, leases);
            if must_abort && stream.ending == Ending::Undecided {
                stream.ending = Ending::Queued(abort.into());
            }
        });
    }

    fn progress(&mut self, id: u64, progress: Progress) -> Result<()> {
        // On a shared connection, the receiver forgets a stream once it has ended. Its `delivered` then means nothing.
        let is_shared = self.has_streams();
        let confirm = |stream: &mut SendingStream, _: &mut Leases| match stream.ending {
            Ending::Writing | Ending::Written if is_shared => Ok(()),
            _ => stream.confirm(progress.delivered),
        };
        self.change(id, confirm).transpose()?;
        tracing::trace!(released = ?progress.released, unmapped = ?progress.unmapped, "leases and chunks have come back");
        self.chunks.confirm(progress.mapped, &progress.unmapped)?;
        let mut emptied = smallvec::SmallVec::<[u64; 8]>::new();
        let released = self.leases.release(&progress.released, |stream| emptied.push(stream));
        emptied.into_iter().for_each(|id| _ = self.change(id, |stream, _| stream.leased_batches -= 1));
        released
    }

    /// The next message of the first scheduled stream that has one ready.
    fn next_stream_message(&mut self) -> Option<Envelope> {
        let mut streams_to_try = self.scheduled.len();
        while streams_to_try > 0
            && let Some(id) = self.scheduled.pop_front()
        {
            streams_to_try -= 1;
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            let step = stream.advance(id, &mut self.chunks, &mut self.leases);
            stream.is_scheduled = stream.has_work();
            self.scheduled.extend(stream.is_scheduled.then_some(id));
            match step {
                Ok(Step::SendBatch(message, first)) => {
                    self.writing = Some(Writing::Batch(first));
                    return Some(Envelope::new(id, message));
                }
                Ok(Step::Send(message, descriptor)) => {
                    self.writing = match message {
                        Message::Reject { .. } if id == FIRST_STREAM => Some(Writing::Refusal),
                        _ => (stream.ending == Ending::Writing).then_some(Writing::Ending(id)),
                    };
                    return Some(Envelope { stream: id, message, descriptor });
                }
                Ok(Step::AwaitDevice) => self.awaits_device = true,
                Ok(Step::Nothing) => {}
                Err(error) => {
                    self.fail(id, error, true);
                    streams_to_try = self.scheduled.len();
                }
            }
        }
        None
    }
}

impl Endpoint for Sending {
    const READS_AHEAD: bool = true;

    fn receive(&mut self, id: u64, message: Message, _: &mut Descriptors) -> Result<()> {
        match message {
            Message::Open { label, request } if self.has_streams() => self.open(id, label, request),
            _ if id > self.last_opened => Err(violation(format!("it never opened stream {id}"))),
            Message::Progress(progress) => self.progress(id, progress),
            Message::Cancel(reason) => {
                let message = format!("the receiver stopped receiving: {}", printable(&reason));
                self.fail(id, Error::new(ErrorKind::Disconnected, message), self.has_streams());
                Ok(())
            }
            other => Err(violation(format!("a receiver sent {}", other.name()))),
        }
    }

    fn on_written(&mut self) {
        match self.writing.take() {
            Some(Writing::Ending(id)) => _ = self.change(id, |stream, _| stream.ending = Ending::Written),
            Some(Writing::Refusal) => self.is_done = true,
            Some(Writing::Batch(_)) | None => {}
        }
    }

    fn next_message(&mut self) -> Option<Envelope> {
        self.on_written();
        self.awaits_device = false;
        if let Some(chunk) = self.chunks.next_retirement() {
            return Some(Envelope::new(FIRST_STREAM, Message::Retire(chunk)));
        }
        // `Closing` must follow the first `Accept`, which agrees on the feature that allows the message.
        if self.must_announce_closing
            && self.streams.get(&FIRST_STREAM).is_none_or(|first| first.accept_message.is_none())
        {
            self.must_announce_closing = false;
            return Some(Envelope::new(FIRST_STREAM, Message::Closing));
        }
        self.next_stream_message()
    }

    fn on_disconnected(&mut self, error: Option<Error>) {
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the receiver has gone"));
        if let Some(Writing::Batch(first)) = self.writing.take()
            && let Some(id) = self.leases.end_unsent(first)
        {
            self.change(id, |stream, _| stream.leased_batches -= 1);
        }
        self.is_connected = false;
        self.awaits_device = false;
        self.change_all(|stream, leases| stream.fail(error.clone(), leases));
        self.chunks.keep_only_under(self.leases.iter().map(|(_, _, lease)| lease));
    }

    fn on_peer_gone(&mut self) {
        self.is_done = true;
        tracing::debug!("the receiver has gone, which ends its leases");
        // Chunks are dropped first, so that a thread which sees the leases end finds no chunk still counted against the
        // pool.
        self.chunks.keep_only_under(iter::empty());
        self.leases.end_all();
        self.change_all(|stream, _| stream.leased_batches = 0);
    }

    fn has_event_loop(&self) -> bool {
        self.has_event_loop
    }

    fn awaits_device(&self) -> bool {
        self.awaits_device
    }

    fn has_backlog(&self) -> bool {
        self.unhandled_requests >= MAX_UNHANDLED_REQUESTS
    }

    fn closes_in(&self) -> Option<Duration> {
        self.awaits_unmap_since.map(|since| UNMAP_TIMEOUT.saturating_sub(since.elapsed()))
    }

    /// Closes an idle connection that does not unmap a retired chunk in time. Otherwise a stopped process that holds no
    /// lease could keep a pool from using its whole limit.
    fn finish_turn(&mut self) -> EndedLeases {
        let awaits_unmap = self.streams.is_empty() && self.chunks.are_any_retiring();
        self.awaits_unmap_since = awaits_unmap.then(|| self.awaits_unmap_since.unwrap_or_else(Instant::now));
        self.is_done |= self.closes_in() == Some(Duration::ZERO);
        mem::take(&mut self.leases.ended)
    }

    fn is_done(&self) -> bool {
        self.is_done
    }
}
