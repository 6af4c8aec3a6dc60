//! The channel protocol of `format/channel.md`, as two state machines with no sockets or threads.
//!
//! [`Sending`] and [`Receiving`] each take the peer's messages and the application's calls, and produce messages to
//! send. The [transport](crate::transport) drives them through [`Endpoint`]. As in the specification, a *stream* here
//! is the sequence of batches that answers one request, and not a CUDA stream.

// flatc's output, from `scripts/generate`.
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, unsafe_op_in_unsafe_fn, unused_imports)]
#[allow(missing_debug_implementations, mismatched_lifetime_syntaxes, unknown_lints)]
mod channel_generated;
#[cfg(test)]
mod fixtures;
mod id_queue;
mod incoming;
mod leased_buffers;
mod message;
mod outgoing;
#[cfg(test)]
mod random_orders;
mod readiness;
mod receiving;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod replay;
pub(crate) mod schema;
mod sending;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cuarrow_memory::{Error, ErrorKind, Result};
pub(crate) use id_queue::Notify;
pub(crate) use leased_buffers::EndedLeases;
pub(crate) use message::{Message, StreamParams};
pub(crate) use outgoing::Outgoing;
pub(crate) use readiness::ReadyFlag;
pub(crate) use receiving::Receiving;
pub(crate) use sending::{BatchSource, Sending, ServerEvent};

pub(crate) const VERSION: u32 = 1;
/// The feature bit that sends small messages through shared memory.
pub(crate) const RING: u64 = 1;
/// The feature bit that lets a connection carry any number of streams.
pub(crate) const STREAMS: u64 = 2;

/// The stream that `Hello` opens.
pub(crate) const FIRST_STREAM: u64 = 0;
/// The most streams that a sender keeps track of for one connection.
pub(crate) const MAX_STREAMS: usize = 1 << 21;

/// The longest frame from a sender, which leaves room for some three million columns.
pub(crate) const MAX_SENDER_FRAME_LEN: usize = 256 << 20;
/// The longest request. It is also the limit on a batch's metadata.
pub(crate) const MAX_REQUEST_LEN: usize = 1 << 20;
/// The longest label. A longer reason is cut to this length.
pub(crate) const MAX_TEXT_LEN: usize = 4096;
pub(crate) const DEFAULT_WINDOW: usize = 16;
pub(crate) const MAX_WINDOW: usize = 1 << 16;
/// The most chunks that have been sent but not yet mapped. The kernel limits how many descriptors a user has in flight.
pub(crate) const MAX_CHUNKS_IN_FLIGHT: usize = 64;

/// Limits on what one end buffers from its peer before it has a whole message.
#[derive(Clone, Copy)]
pub(crate) struct ReadLimits {
    pub(crate) frame_len: usize,
    pub(crate) descriptors: usize,
}

/// What a receiver accepts from a sender. The extra descriptor is for the ring.
pub(crate) const LIMITS_ON_SENDER: ReadLimits =
    ReadLimits { frame_len: MAX_SENDER_FRAME_LEN, descriptors: MAX_CHUNKS_IN_FLIGHT + 1 };
/// What a sender accepts from a receiver.
pub(crate) const LIMITS_ON_RECEIVER: ReadLimits = ReadLimits { frame_len: 2 << 20, descriptors: 2 };

/// Descriptors that have arrived. Each message that carries one takes the oldest. A descriptor that was lost is an
/// `Err`.
pub(crate) type Descriptors = VecDeque<Result<OwnedFd>>;

/// A message, with its stream's id and the descriptor that is sent with it.
pub(crate) struct Envelope {
    pub(crate) stream: u64,
    pub(crate) message: Message,
    pub(crate) descriptor: Option<OwnedFd>,
}

impl Envelope {
    pub(crate) fn new(stream: u64, message: Message) -> Self {
        Self { stream, message, descriptor: None }
    }
}

/// The state machine at one end of a connection, as the transport sees it.
pub(crate) trait Endpoint: Send + 'static {
    /// Whether a call reads every message that has arrived. Otherwise, a call stops reading as soon as it has its
    /// result.
    const READS_AHEAD: bool;

    /// Handles a message, and takes its descriptor if it carries one. An error breaks the connection.
    fn receive(&mut self, stream: u64, message: Message, descriptors: &mut Descriptors) -> Result<()>;

    /// Returns the next message to write, which counts as sent from now on. This is called only after the previous
    /// message has been written in full.
    fn next_message(&mut self) -> Option<Envelope>;

    /// Whether the endpoint has so much work waiting that no more messages should be read for now.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Whether there are messages that cannot wait for the background thread's next poll. If there are none, a call
    /// that has its result returns without writing.
    fn has_urgent_messages(&self) -> bool {
        true
    }

    /// Called when the last message has been written in full. A call to [`Self::next_message`] implies this.
    fn on_written(&mut self) {}

    /// Called when no more messages can pass. `error` is the cause, or `None` if the peer closed the socket.
    fn on_disconnected(&mut self, error: Option<Error>);

    /// Called after a disconnection, when the peer has also closed its end of the lifeline, or has died.
    fn on_peer_gone(&mut self);

    /// Whether an event loop is watching a stream. If so, each message must be handled as soon as it arrives.
    fn has_event_loop(&self) -> bool;

    /// How long until the endpoint [is done](Self::is_done), if nothing else happens. `None` if no such timer is
    /// running.
    fn closes_in(&self) -> Option<Duration>;

    /// Whether [`Self::next_message`] is waiting for the device. The device sends no event when it finishes, so it must
    /// be polled.
    fn awaits_device(&self) -> bool {
        false
    }

    /// Does the work that was deferred until the messages had been written. Returns the leases that ended in this turn.
    fn finish_turn(&mut self) -> EndedLeases;

    /// Whether the connection has nothing left to do.
    fn is_done(&self) -> bool;
}

/// The error for a peer that has broken the protocol.
pub(crate) fn violation(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {}", message.into()))
}
