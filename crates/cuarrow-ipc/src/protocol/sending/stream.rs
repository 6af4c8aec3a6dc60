//! One stream of a connection, at the sender.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use cuarrow_memory::{Error, ErrorKind, Result};

use super::chunks::Chunks;
use super::leases::Leases;
use crate::protocol::flag::Readiness;
use crate::protocol::outgoing::{Described, Outgoing};
use crate::protocol::{Message, violation};

/// The batches of a stream that a server has yet to send.
pub(crate) struct Feed {
    /// From a slow feed, [`ErrorKind::Busy`] means that the batch should be asked for again.
    pub(crate) batches: Box<dyn Iterator<Item = Result<Outgoing>> + Send>,
    /// Whether getting a batch takes long enough to hold up the connection's other streams.
    pub(crate) is_slow: bool,
}

#[derive(Default)]
pub(crate) struct Outflow {
    /// An `Accept` to send.
    pub(super) acceptance: Option<Message>,
    /// Zero until the stream is accepted.
    pub(super) window: u64,
    /// Batches that have not gone out, which the receiver knows nothing of.
    queue: VecDeque<Outgoing>,
    /// How many buffers of the first of them have had all their chunks passed.
    searched: usize,
    pub(super) ending: Ending,
    failure: Option<Error>,
    queued: u64,
    sent: u64,
    delivered: u64,
    /// How many of its batches have a column that is still leased.
    pub(super) leased_batches: usize,
    described: Described,
    /// Whether it is among the connection's streams that have something to send.
    pub(super) is_listed: bool,
    /// Waiting for room in the window.
    pub(super) parked: Option<Feed>,
    pub(super) readiness: Readiness,
}

#[derive(Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Undecided,
    /// `Finish`, `Abort` or `Reject`, to follow the queue.
    Queued(Box<Message>),
    Writing,
    Written,
}

/// What a stream can do next.
pub(super) enum Step {
    Send(Message, Option<OwnedFd>),
    /// A `Batch`, and the id of its first lease.
    SendBatch(Message, u64),
    AwaitDevice,
    /// It has nothing to send, or waits for a message from the receiver.
    Nothing,
}

impl Outflow {
    /// Whether the application's next `send` would return without waiting.
    pub(crate) fn is_ready(&self) -> bool {
        self.failure.is_some() || self.queued - self.delivered < self.window
    }

    /// Why no more batches can go out.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    /// Fails if the stream has, unless the receiver took every batch and only then left.
    pub(crate) fn check_delivery(&self) -> Result<()> {
        let is_harmless =
            |error: &Error| error.kind() == ErrorKind::Disconnected && self.delivered == self.queued;
        self.failure().filter(|error| !is_harmless(error)).map_or(Ok(()), Err)
    }

    /// Whether the ending has been sent. A receiver that took every batch and then left does not need it.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        if self.ending == Ending::Written {
            return Ok(true);
        }
        self.check_delivery().map(|()| self.failure.is_some())
    }

    pub(super) fn takes_batches(&self) -> bool {
        self.failure.is_none() && self.ending == Ending::Undecided
    }

    pub(super) fn has_work(&self) -> bool {
        self.acceptance.is_some() || !self.queue.is_empty() || matches!(self.ending, Ending::Queued(_))
    }

    pub(super) fn push(&mut self, batch: Outgoing) {
        self.queued += 1;
        self.queue.push_back(batch);
    }

    /// Stops sending batches. Those that went out stay leased.
    pub(super) fn fail(&mut self, error: Error, leases: &mut Leases) {
        self.failure.get_or_insert(error);
        for batch in self.queue.drain(..) {
            leases.ended.add(batch.held);
            leases.ended.add_events(batch.preconditions);
        }
        if let Ending::Queued(_) = self.ending {
            self.ending = Ending::Undecided;
        }
    }

    pub(super) fn confirm(&mut self, delivered: u64) -> Result<()> {
        if !(self.delivered..=self.sent).contains(&delivered) {
            return Err(violation("its count of batches ran backwards, or ahead of what was sent"));
        }
        self.delivered = delivered;
        Ok(())
    }

    /// The next message on the way to sending the first queued batch, or the ending.
    pub(super) fn advance(&mut self, id: u64, chunks: &mut Chunks, leases: &mut Leases) -> Result<Step> {
        if let Some(accept) = self.acceptance.take() {
            return Ok(Step::Send(accept, None));
        }
        let Some(batch) = self.queue.front_mut() else {
            let Ending::Queued(message) = &self.ending else { return Ok(Step::Nothing) };
            let message = (**message).clone();
            self.ending = Ending::Writing;
            return Ok(Step::Send(message, None));
        };
        if !batch.are_preconditions_met()? {
            return Ok(Step::AwaitDevice);
        }
        let lacking = |(position, buffer)| chunks.missing(buffer).map(|chunk| (position, chunk));
        if let Some((position, (region, slot))) = batch.held.buffers_from(self.searched).find_map(lacking) {
            self.searched = position;
            let send = |(place, descriptor)| Step::Send(Message::Chunk(place), Some(descriptor));
            return Ok(chunks.pass(region, slot)?.map_or(Step::Nothing, send));
        }
        if !batch.is_written()? {
            return Ok(Step::AwaitDevice);
        }
        let Some(mut batch) = self.queue.pop_front() else { return Ok(Step::Nothing) };
        batch.abbreviate(&mut self.described);
        leases.ended.add_events(batch.preconditions);
        (self.searched, self.sent) = (0, self.sent + 1);
        self.leased_batches += usize::from(batch.held.has_columns_left());
        Ok(Step::SendBatch(Message::Batch(batch.description), leases.start(id, batch.held)))
    }
}
