//! One ordered sequence of messages in each direction, over a socket and, if both ends agree, a pair of rings.
//!
//! A message goes through the ring if it has no descriptor and there is room. Otherwise it goes through the socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use cuarrow_memory::Result;

use super::framed_socket::{FramedSocket, ReadOutcome};
use super::ring::{RingMemory, RingWatch, Rings};
use crate::protocol::{Descriptors, Envelope, FIRST_STREAM, Message, RING, violation};

/// The rings do not show that a peer has died, so a connection that never sleeps reads the socket at this interval.
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_micros(200);

pub(super) struct Duplex {
    pub(super) socket: FramedSocket,
    rings: Option<Rings>,
    /// The descriptor of this end's ring, until it has been sent to the peer.
    ring_to_pass: Option<OwnedFd>,
    must_wake_peer: bool,
    /// Whether the frame being written to the socket is one of the endpoint's messages, and not `Ring` or `Wake`.
    is_writing_message: bool,
    socket_state: SocketState,
    socket_checked: Instant,
}

/// What is known about the socket in the current turn.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SocketState {
    /// The socket needs a read only if the peer's ring announces a frame there.
    Quiet,
    /// The socket may have bytes that have not been read.
    MustRead,
    /// A read in this turn has emptied the socket.
    Drained,
    Closed,
}

pub(super) enum Arrival {
    Message(u64, Message),
    /// A `Ring` or a `Wake`, which the endpoint does not see.
    Handled,
    Nothing,
    /// The peer has closed the socket, and all that it sent has been received.
    End,
}

impl Duplex {
    pub(super) fn new(socket: FramedSocket) -> Self {
        Self {
            socket,
            rings: None,
            ring_to_pass: None,
            must_wake_peer: false,
            is_writing_message: false,
            socket_state: SocketState::MustRead,
            socket_checked: Instant::now(),
        }
    }

    pub(super) fn descriptors(&mut self) -> &mut Descriptors {
        &mut self.socket.descriptors
    }

    /// Makes the next turn read the socket, even if the peer's ring announces no frame there.
    pub(super) fn check_socket(&mut self) {
        if self.socket_state != SocketState::Closed {
            self.socket_state = SocketState::MustRead;
        }
    }

    /// Call this before each series of calls to [`Self::receive`].
    pub(super) fn start_turn(&mut self) {
        if self.socket_state == SocketState::Drained {
            self.socket_state = SocketState::Quiet;
        }
        let now = Instant::now();
        if now - self.socket_checked >= SOCKET_CHECK_INTERVAL {
            self.socket_checked = now;
            self.check_socket();
        }
    }

    pub(super) fn receive(&mut self) -> Result<Arrival> {
        loop {
            // A slot that precedes a socket frame was written before that frame. So checking the ring after each read
            // of the socket keeps the messages in order.
            if let Some(rings) = &mut self.rings
                && let Some(frame) = rings.pop(self.socket.frames_read)?
            {
                return Message::decode(frame).map(|(stream, message)| Arrival::Message(stream, message));
            }
            if let Some((stream, message)) = self.socket.decode()? {
                return self.handle_socket_message(stream, message);
            }
            let announced = || self.rings.as_ref().and_then(Rings::peers_socket_frames);
            self.socket_state = match self.socket_state {
                SocketState::Closed => return Ok(Arrival::End),
                SocketState::Drained => return Ok(Arrival::Nothing),
                SocketState::Quiet if announced().is_some_and(|frames| frames <= self.socket.frames_read) => {
                    return Ok(Arrival::Nothing);
                }
                SocketState::Quiet | SocketState::MustRead => match self.socket.read()? {
                    ReadOutcome::More => SocketState::MustRead,
                    ReadOutcome::Drained => SocketState::Drained,
                    ReadOutcome::Closed => SocketState::Closed,
                },
            };
        }
    }

    /// Handles `Wake` and `Ring` here, and passes any other message on.
    fn handle_socket_message(&mut self, stream: u64, message: Message) -> Result<Arrival> {
        match (&message, &mut self.rings) {
            (Message::Wake, Some(_)) => Ok(Arrival::Handled),
            (Message::Ring, Some(rings)) => {
                let file = self.socket.descriptors.pop_front();
                rings.attach(file.ok_or_else(|| violation("a ring came with no descriptor"))??.as_fd())?;
                Ok(Arrival::Handled)
            }
            _ => self.create_ring_if_agreed(stream, &message).map(|()| Arrival::Message(stream, message)),
        }
    }

    /// Creates this end's ring when the first `Accept` is sent or received, if it has the ring feature.
    fn create_ring_if_agreed(&mut self, stream: u64, message: &Message) -> Result<()> {
        if let (FIRST_STREAM, Message::Accept { features, .. }, None) = (stream, message, &self.rings)
            && features & RING != 0
        {
            let (memory, file) = RingMemory::create()?;
            self.rings = Some(Rings::new(memory));
            self.ring_to_pass = Some(file);
        }
        Ok(())
    }

    /// Starts sending a message. [`Self::flush`] must have returned true since the previous message.
    pub(super) fn send(&mut self, envelope: Envelope) -> Result<()> {
        self.create_ring_if_agreed(envelope.stream, &envelope.message)?;
        let frames_before = self.socket.frames_started;
        if let Some(rings) = self.rings.as_mut().filter(|_| envelope.descriptor.is_none()) {
            if rings.push(self.socket.encode(envelope.stream, &envelope.message), frames_before)? {
                self.must_wake_peer |= rings.must_wake_peer();
                return Ok(());
            }
            self.socket.start_encoded(None);
            rings.publish_socket_frames(self.socket.frames_started);
        } else {
            self.start_on_socket(envelope);
        }
        self.is_writing_message = true;
        Ok(())
    }

    fn start_on_socket(&mut self, envelope: Envelope) {
        self.socket.start(envelope);
        self.rings.iter().for_each(|rings| rings.publish_socket_frames(self.socket.frames_started));
    }

    /// Writes as much as the socket will take. Returns whether everything has been written.
    pub(super) fn flush(&mut self) -> Result<bool> {
        while self.socket.flush()? {
            self.is_writing_message = false;
            let (message, descriptor) = match self.ring_to_pass.take() {
                Some(file) => (Message::Ring, Some(file)),
                None if std::mem::take(&mut self.must_wake_peer) => (Message::Wake, None),
                None => return Ok(true),
            };
            self.start_on_socket(Envelope { stream: FIRST_STREAM, message, descriptor });
        }
        Ok(false)
    }

    /// Whether the last message given to [`Self::send`] has been written in full, so that the peer may have it.
    pub(super) fn has_written_last(&self) -> bool {
        !self.is_writing_message
    }

    /// Call this before sleeping on the socket, and [`Self::wake_up`] afterwards. Returns false if there is already
    /// something to receive.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.socket_state != SocketState::Closed
            && !self.socket.has_whole_frame()
            && self.rings.as_mut().is_none_or(|rings| rings.prepare_to_sleep(self.socket.frames_read))
    }

    pub(super) fn wake_up(&mut self) {
        self.rings.iter_mut().for_each(Rings::wake_up);
        self.check_socket();
    }

    pub(super) fn watch(&self) -> Option<RingWatch> {
        self.rings.as_ref()?.watch(self.socket.frames_read)
    }
}
