//! The sender's side: what the receiver holds, and what to send it next.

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
pub(crate) use self::served::Event;
use self::stream::{Ending, Step};
pub(crate) use self::stream::{Feed, Outflow};
use super::flag::{Flag, Readiness};
use super::held::EndedLeases;
use super::mailbox::Doorbell;
use super::message::{Progress, Terms};
use super::outgoing::Outgoing;
use super::{Descriptors, Envelope, FIRST_STREAM, Message, Role, STREAMS, VERSION, violation};

/// The most requests that wait for a server before it reads no more of them.
const MOST_UNHANDLED: usize = 64;
/// How long a receiver with no stream has to unmap a retired chunk. It is less than a pool waits for that.
const TIME_TO_UNMAP: Duration = Duration::from_millis(500);

pub(crate) struct Sending {
    /// Those that both ends have.
    features: u64,
    streams: BTreeMap<u64, Outflow>,
    last_opened: u64,
    /// The streams that have something to send. They take turns.
    listed: VecDeque<u64>,
    awaits_device: bool,
    /// The frame that is being written, of which the receiver knows nothing yet.
    writing: Option<Writing>,
    leases: Leases,
    chunks: Chunks,
    /// For a server to handle. A connection that is not a server's has none, and never forgets its stream.
    events: Option<VecDeque<Event>>,
    /// How many of the events are requests.
    unhandled: usize,
    /// Since when the connection has had no stream, and a chunk that the receiver has yet to unmap.
    awaits_unmap_since: Option<Instant>,
    must_announce_closing: bool,
    has_flags: bool,
    is_connected: bool,
    is_done: bool,
}

enum Writing {
    /// With the id of its first lease.
    Batch(u64),
    /// Of this stream.
    Ending(u64),
    /// The refusal of `Hello`.
    Refusal,
}

impl Sending {
    /// Starts with the first stream waiting for its answer.
    pub(crate) fn new(features: u64, bell: Weak<dyn Doorbell>) -> Self {
        Self {
            features,
            streams: [(FIRST_STREAM, Outflow::default())].into(),
            last_opened: FIRST_STREAM,
            listed: VecDeque::new(),
            awaits_device: false,
            writing: None,
            leases: Leases::default(),
            chunks: Chunks::new(bell),
            events: None,
            unhandled: 0,
            awaits_unmap_since: None,
            must_announce_closing: false,
            has_flags: false,
            is_connected: true,
            is_done: false,
        }
    }

    /// Whether the receiver has agreed to the feature "streams".
    fn has_streams(&self) -> bool {
        self.features & STREAMS != 0
    }

    /// The only stream of a connection that is not a server's.
    pub(crate) fn only_stream(&self) -> &Outflow {
        &self.streams[&FIRST_STREAM]
    }

    /// Starts a stream, unless it has already been given up. False if it has closed too.
    pub(crate) fn accept(&mut self, id: u64, terms: Terms) -> bool {
        let features = self.features;
        self.change(id, |stream, _| {
            if stream.takes_batches() {
                stream.window = terms.window.into();
                stream.acceptance = Some(Message::Accept { version: VERSION, features, terms });
            }
        })
        .is_some()
    }

    /// Queues a batch, or returns it if the window is full or the stream is over.
    pub(crate) fn offer(&mut self, id: u64, batch: Outgoing) -> Option<Outgoing> {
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

    /// Each lease on a buffer, with its stream and the time that it began, oldest first.
    pub(crate) fn leases(&self) -> impl Iterator<Item = (u64, Instant, &Lease)> {
        self.leases.iter()
    }

    /// Keeps `flag` raised while [`Outflow::is_ready`] holds for the only stream.
    pub(crate) fn set_flag(&mut self, flag: Arc<dyn Flag>) {
        self.has_flags = true;
        self.change(FIRST_STREAM, |stream, _| stream.readiness = Readiness::with(flag));
    }

    /// Changes a stream, if it is still known, and does all that follows from its new state.
    fn change<T>(&mut self, id: u64, change: impl FnOnce(&mut Outflow, &mut Leases) -> T) -> Option<T> {
        let stream = self.streams.get_mut(&id)?;
        let outcome = change(stream, &mut self.leases);
        if stream.has_work() && !mem::replace(&mut stream.is_listed, true) {
            self.listed.push_back(id);
        }
        let is_ready = stream.is_ready();
        stream.readiness.update(is_ready || !stream.takes_batches());
        let Some(events) = &mut self.events else { return Some(outcome) };
        if !stream.takes_batches() {
            events.extend(stream.parked.take().map(Event::Discard));
        } else if is_ready {
            events.extend(stream.parked.take().map(|feed| Event::Resume(id, feed)));
        }
        if stream.leased_batches == 0 && (stream.ending == Ending::Written || !self.is_connected) {
            self.streams.remove(&id);
            events.push_back(Event::Closed(id));
        }
        Some(outcome)
    }

    fn change_all(&mut self, change: impl Fn(&mut Outflow, &mut Leases)) {
        for id in self.streams.keys().copied().collect::<Vec<_>>() {
            self.change(id, &change);
        }
    }

    /// Stops a stream's batches. If `must_abort`, an `Abort` follows, unless the stream has had its ending.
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
        // A receiver forgets a shared connection's streams once they have ended, and then has no count for them.
        let is_shared = self.has_streams();
        let confirm = |stream: &mut Outflow, _: &mut Leases| match stream.ending {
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

    /// The next message of the first stream in line that has one ready.
    fn next_of_streams(&mut self) -> Option<Envelope> {
        let mut turns = self.listed.len();
        while turns > 0
            && let Some(id) = self.listed.pop_front()
        {
            turns -= 1;
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            let step = stream.advance(id, &mut self.chunks, &mut self.leases);
            stream.is_listed = stream.has_work();
            self.listed.extend(stream.is_listed.then_some(id));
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
                    turns = self.listed.len();
                }
            }
        }
        None
    }
}

impl Role for Sending {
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

    fn written(&mut self) {
        match self.writing.take() {
            Some(Writing::Ending(id)) => _ = self.change(id, |stream, _| stream.ending = Ending::Written),
            Some(Writing::Refusal) => self.is_done = true,
            Some(Writing::Batch(_)) | None => {}
        }
    }

    fn next(&mut self) -> Option<Envelope> {
        self.written();
        self.awaits_device = false;
        if let Some(chunk) = self.chunks.next_retirement() {
            return Some(Envelope::new(FIRST_STREAM, Message::Retire(chunk)));
        }
        // `Closing` waits for the first `Accept`, which tells the receiver that there can be such a message.
        if self.must_announce_closing
            && self.streams.get(&FIRST_STREAM).is_none_or(|first| first.acceptance.is_none())
        {
            self.must_announce_closing = false;
            return Some(Envelope::new(FIRST_STREAM, Message::Closing));
        }
        self.next_of_streams()
    }

    fn disconnected(&mut self, error: Option<Error>) {
        let error = error.unwrap_or_else(|| Error::new(ErrorKind::Disconnected, "the receiver has gone"));
        if let Some(Writing::Batch(first)) = self.writing.take()
            && let Some(id) = self.leases.take_back(first)
        {
            self.change(id, |stream, _| stream.leased_batches -= 1);
        }
        (self.is_connected, self.awaits_device) = (false, false);
        self.change_all(|stream, leases| stream.fail(error.clone(), leases));
        self.chunks.keep_only_under(self.leases.iter().map(|(_, _, lease)| lease));
    }

    fn peer_gone(&mut self) {
        self.is_done = true;
        tracing::debug!("the receiver has gone, which ends its leases");
        // Chunks first, so that whoever sees the memory come back finds no chunk still charged to the pool.
        self.chunks.keep_only_under(iter::empty());
        self.leases.end_all();
        self.change_all(|stream, _| stream.leased_batches = 0);
    }

    fn has_flags(&self) -> bool {
        self.has_flags
    }

    fn awaits_device(&self) -> bool {
        self.awaits_device
    }

    fn has_backlog(&self) -> bool {
        self.unhandled >= MOST_UNHANDLED
    }

    fn closes_in(&self) -> Option<Duration> {
        self.awaits_unmap_since.map(|since| TIME_TO_UNMAP.saturating_sub(since.elapsed()))
    }

    /// A stopped process that holds nothing must not keep a pool from its limit, so its connection is closed.
    fn tidy(&mut self) -> EndedLeases {
        let awaits_unmap = self.streams.is_empty() && self.chunks.are_any_retiring();
        self.awaits_unmap_since = awaits_unmap.then(|| self.awaits_unmap_since.unwrap_or_else(Instant::now));
        self.is_done |= self.closes_in() == Some(Duration::ZERO);
        mem::take(&mut self.leases.ended)
    }

    fn is_done(&self) -> bool {
        self.is_done
    }
}
