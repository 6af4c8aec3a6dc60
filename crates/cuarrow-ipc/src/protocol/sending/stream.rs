//! One stream of a connection, at the sender.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use cuarrow_memory::{Error, ErrorKind, Result};

use super::chunks::Chunks;
use super::leases::Leases;
use crate::protocol::outgoing::{LastDictionaries, Outgoing};
use crate::protocol::readiness::Readiness;
use crate::protocol::{Message, violation};

/// Produces the batches that a server has yet to send on one stream.
pub(crate) struct BatchSource {
    /// If the source is slow, an [`ErrorKind::Busy`] means that the same batch should be requested again.
    pub(crate) batches: Box<dyn Iterator<Item = Result<Outgoing>> + Send>,
    /// Whether producing a batch takes long enough to delay the connection's other streams.
    pub(crate) is_slow: bool,
}

#[derive(Default)]
pub(crate) struct SendingStream {
    /// The `Accept`, until it has been sent.
    pub(super) accept_message: Option<Message>,
    /// Zero until the stream is accepted.
    pub(super) window: u64,
    /// The batches that have not been sent yet.
    queue: VecDeque<Outgoing>,
    /// How many buffers of the first queued batch are known to need no more chunks sent.
    buffers_checked: usize,
    pub(super) ending: Ending,
    failure: Option<Error>,
    /// Running totals of batches: queued by the application, sent, and taken by the receiving application.
    queued: u64,
    sent: u64,
    delivered: u64,
    /// How many of the stream's batches still have a leased column.
    pub(super) leased_batches: usize,
    last_dictionaries: LastDictionaries,
    /// Whether the stream is in [`Sending::scheduled`](super::Sending::scheduled).
    pub(super) is_scheduled: bool,
    /// A server's source, while it waits for room in the window.
    pub(super) idle_source: Option<BatchSource>,
    pub(super) readiness: Readiness,
}

/// The state of a stream's last message.
#[derive(Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Undecided,
    /// A `Finish`, `Abort` or `Reject`, to be sent after the queued batches.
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
    /// The stream has nothing to send, or is waiting for a message from the receiver.
    Nothing,
}

impl SendingStream {
    /// Whether the application's next `send` would return without waiting.
    pub(crate) fn is_ready(&self) -> bool {
        self.failure.is_some() || self.queued - self.delivered < self.window
    }

    /// The error that stopped the stream, if one has.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.failure.clone()
    }

    /// Returns the stream's error, unless the error is only that the receiver left after taking every batch.
    pub(crate) fn check_delivery(&self) -> Result<()> {
        let is_harmless =
            |error: &Error| error.kind() == ErrorKind::Disconnected && self.delivered == self.queued;
        self.failure().filter(|error| !is_harmless(error)).map_or(Ok(()), Err)
    }

    /// Whether the stream's last message has been sent, or is not needed because the receiver took every batch and then
    /// left.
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
        self.accept_message.is_some() || !self.queue.is_empty() || matches!(self.ending, Ending::Queued(_))
    }

    pub(super) fn push(&mut self, batch: Outgoing) {
        self.queued += 1;
        self.queue.push_back(batch);
    }

    /// Discards the queued batches, and takes no more. Batches that were already sent stay leased.
    pub(super) fn fail(&mut self, error: Error, leases: &mut Leases) {
        self.failure.get_or_insert(error);
        for batch in self.queue.drain(..) {
            leases.ended.add(batch.buffers);
            leases.ended.add_events(batch.preconditions);
        }
        if let Ending::Queued(_) = self.ending {
            self.ending = Ending::Undecided;
        }
    }

    /// Applies the receiver's count of the batches that it has taken.
    pub(super) fn confirm(&mut self, delivered: u64) -> Result<()> {
        if !(self.delivered..=self.sent).contains(&delivered) {
            return Err(violation("its count of batches ran backwards, or ahead of what was sent"));
        }
        self.delivered = delivered;
        Ok(())
    }

    /// Takes the next step: sends the `Accept`, a chunk that the first queued batch needs, that batch, or the last
    /// message.
    pub(super) fn advance(&mut self, id: u64, chunks: &mut Chunks, leases: &mut Leases) -> Result<Step> {
        if let Some(accept) = self.accept_message.take() {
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
        let find_missing = |(position, buffer)| chunks.first_missing(buffer).map(|chunk| (position, chunk));
        if let Some((position, (region, slot))) =
            batch.buffers.iter_from(self.buffers_checked).find_map(find_missing)
        {
            self.buffers_checked = position;
            let send = |(info, descriptor)| Step::Send(Message::Chunk(info), Some(descriptor));
            return Ok(chunks.export(region, slot)?.map_or(Step::Nothing, send));
        }
        if !batch.is_written()? {
            return Ok(Step::AwaitDevice);
        }
        let Some(mut batch) = self.queue.pop_front() else { return Ok(Step::Nothing) };
        batch.abbreviate(&mut self.last_dictionaries);
        leases.ended.add_events(batch.preconditions);
        self.buffers_checked = 0;
        self.sent += 1;
        self.leased_batches += usize::from(batch.buffers.has_columns_left());
        Ok(Step::SendBatch(Message::Batch(batch.description), leases.start(id, batch.buffers)))
    }
}
