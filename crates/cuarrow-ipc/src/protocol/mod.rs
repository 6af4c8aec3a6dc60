//! The channel protocol of `format/channel.md`, with no sockets or threads: messages in, messages out.

// flatc's output, from `scripts/generate`.
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, dead_code, unsafe_op_in_unsafe_fn, unused_imports)]
#[allow(missing_debug_implementations, mismatched_lifetime_syntaxes, unknown_lints)]
mod channel_generated;
#[cfg(test)]
mod fixtures;
mod flag;
mod held;
mod incoming;
mod mailbox;
mod message;
mod outgoing;
mod receiving;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod replay;
pub(crate) mod schema;
mod sending;
#[cfg(test)]
mod shuffled;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Duration;

use cuarrow_memory::{Error, ErrorKind, Result};
pub(crate) use flag::Flag;
pub(crate) use held::EndedLeases;
pub(crate) use mailbox::Doorbell;
pub(crate) use message::{Message, Terms};
pub(crate) use outgoing::Outgoing;
pub(crate) use receiving::Receiving;
pub(crate) use sending::{Event, Feed, Sending};

pub(crate) const VERSION: u32 = 1;
/// The feature by which small messages go through shared memory.
pub(crate) const RING: u64 = 1;
/// The feature by which a connection carries any number of streams.
pub(crate) const STREAMS: u64 = 2;

/// The stream that `Hello` opens.
pub(crate) const FIRST_STREAM: u64 = 0;
/// The most streams that a sender keeps track of for one connection.
pub(crate) const MOST_STREAMS: usize = 1 << 21;

/// The longest frame from a sender, which leaves room for some three million columns.
pub(crate) const LONGEST_SENDER_FRAME: usize = 256 << 20;
/// Of a request, and of a batch's metadata.
pub(crate) const LONGEST_REQUEST: usize = 1 << 20;
/// The longest label. Reasons are cut to this length.
pub(crate) const LONGEST_TEXT: usize = 4096;
pub(crate) const DEFAULT_WINDOW: usize = 16;
pub(crate) const WIDEST_WINDOW: usize = 1 << 16;
/// The most chunks passed and not yet mapped. The kernel limits each user's descriptors in flight.
pub(crate) const MOST_CHUNKS_IN_FLIGHT: usize = 64;

/// What one end will take in from the other before it has a whole message.
#[derive(Clone, Copy)]
pub(crate) struct Allowance {
    pub(crate) frame_len: usize,
    pub(crate) descriptors: usize,
}

/// The one descriptor beyond the chunks is the ring's.
pub(crate) const FROM_SENDER: Allowance =
    Allowance { frame_len: LONGEST_SENDER_FRAME, descriptors: MOST_CHUNKS_IN_FLIGHT + 1 };
pub(crate) const FROM_RECEIVER: Allowance = Allowance { frame_len: 2 << 20, descriptors: 2 };

/// Descriptors that have arrived, for the messages that carry one to take in order. One that was lost is an error.
pub(crate) type Descriptors = VecDeque<Result<OwnedFd>>;

/// A message, and the descriptor that travels with it.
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

/// One end of a connection.
pub(crate) trait Role: Send + 'static {
    /// Whether a call takes in all that has arrived. Otherwise it stops as soon as it has what it came for.
    const READS_AHEAD: bool;

    /// Takes in a message, and its descriptor if it has one. An error breaks the connection.
    fn receive(&mut self, stream: u64, message: Message, descriptors: &mut Descriptors) -> Result<()>;

    /// The next message to write, which counts as sent from now on. Called only when the one before has
    /// been written in full.
    fn next(&mut self) -> Option<Envelope>;

    /// Whether it has so much to do that it should take in nothing more for now.
    fn has_backlog(&self) -> bool {
        false
    }

    /// Whether it has something to say that cannot wait for a nap. A call that has what it came for leaves the rest.
    fn has_urgent_messages(&self) -> bool {
        true
    }

    /// The last message has been written in full. [`Self::next`] implies this.
    fn written(&mut self) {}

    /// No more messages will pass, because of `error` or, with none, because the peer closed the socket.
    fn disconnected(&mut self, error: Option<Error>);

    /// After a disconnection, the peer has closed its end of the lifeline too, or has died.
    fn peer_gone(&mut self);

    /// Whether an event loop is watching a stream, and so must hear of each message at once.
    fn has_flags(&self) -> bool;

    /// How soon it will [be done](Self::is_done) if nothing happens.
    fn closes_in(&self) -> Option<Duration>;

    /// Whether [`Self::next`] is held up by the device, which sends no notice when it is done.
    fn awaits_device(&self) -> bool {
        false
    }

    /// Does what can wait until pending messages have been written.
    fn tidy(&mut self) -> EndedLeases;

    /// Whether the connection has nothing left to do.
    fn is_done(&self) -> bool;
}

pub(crate) fn violation(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {}", message.into()))
}
