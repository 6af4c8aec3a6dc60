//! One ordered series of messages each way, over a socket and, once they are agreed, a pair of rings.
//!
//! A message goes through the ring if it has no descriptor and there is room. Otherwise it goes through the socket.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use cuarrow_memory::Result;

use super::ring::{Memory, Rings, Watch};
use super::wire::{Read, Wire};
use crate::protocol::{Descriptors, Envelope, FIRST_STREAM, Message, RING, violation};

/// The rings do not tell of a peer's death, so a connection that never sleeps looks at the socket this often.
const SOCKET_CHECK: Duration = Duration::from_micros(200);

pub(super) struct Duplex {
    pub(super) wire: Wire,
    rings: Option<Rings>,
    /// The descriptor of our ring, until it is passed.
    ring_to_pass: Option<OwnedFd>,
    must_wake_peer: bool,
    /// Whether the frame on its way through the socket is one of the role's messages.
    is_writing_message: bool,
    socket: Socket,
    socket_checked: Instant,
}

/// What is known of the socket in this turn.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Socket {
    /// It has a frame only if the peer's ring says so.
    Quiet,
    MustRead,
    Drained,
    Closed,
}

pub(super) enum Arrival {
    Message(u64, Message),
    /// A message that is not for the role.
    Handled,
    Nothing,
    /// The peer has closed the socket, and all that it sent has been received.
    End,
}

impl Duplex {
    pub(super) fn new(wire: Wire) -> Self {
        let (socket, socket_checked) = (Socket::MustRead, Instant::now());
        Self {
            wire,
            rings: None,
            ring_to_pass: None,
            must_wake_peer: false,
            is_writing_message: false,
            socket,
            socket_checked,
        }
    }

    pub(super) fn descriptors(&mut self) -> &mut Descriptors {
        &mut self.wire.descriptors
    }

    /// Has the next turn read the socket, whatever the rings say.
    pub(super) fn check_socket(&mut self) {
        if self.socket != Socket::Closed {
            self.socket = Socket::MustRead;
        }
    }

    /// Call before each series of [`Self::receive`].
    pub(super) fn start_turn(&mut self) {
        if self.socket == Socket::Drained {
            self.socket = Socket::Quiet;
        }
        let now = Instant::now();
        if now - self.socket_checked >= SOCKET_CHECK {
            self.socket_checked = now;
            self.check_socket();
        }
    }

    pub(super) fn receive(&mut self) -> Result<Arrival> {
        loop {
            // A slot that comes before a frame was written before it, so the ring is looked at after each read of the socket.
            if let Some(rings) = &mut self.rings
                && let Some(frame) = rings.pop(self.wire.frames_read)?
            {
                return Message::decode(frame).map(|(stream, message)| Arrival::Message(stream, message));
            }
            if let Some((stream, message)) = self.wire.decode()? {
                return self.take_from_socket(stream, message);
            }
            let announced = || self.rings.as_ref().and_then(Rings::peers_socket_frames);
            self.socket = match self.socket {
                Socket::Closed => return Ok(Arrival::End),
                Socket::Drained => return Ok(Arrival::Nothing),
                Socket::Quiet if announced().is_some_and(|frames| frames <= self.wire.frames_read) => {
                    return Ok(Arrival::Nothing);
                }
                Socket::Quiet | Socket::MustRead => match self.wire.read()? {
                    Read::More => Socket::MustRead,
                    Read::Drained => Socket::Drained,
                    Read::Closed => Socket::Closed,
                },
            };
        }
    }

    /// Handles `Wake` and `Ring` here, and passes any other message on.
    fn take_from_socket(&mut self, stream: u64, message: Message) -> Result<Arrival> {
        match (&message, &mut self.rings) {
            (Message::Wake, Some(_)) => Ok(Arrival::Handled),
            (Message::Ring, Some(rings)) => {
                let file = self.wire.descriptors.pop_front();
                rings.attach(file.ok_or_else(|| violation("a ring came with no descriptor"))??.as_fd())?;
                Ok(Arrival::Handled)
            }
            _ => self.notice_agreement(stream, &message).map(|()| Arrival::Message(stream, message)),
        }
    }

    /// Makes our ring when the first `Accept` goes by, in either direction.
    fn notice_agreement(&mut self, stream: u64, message: &Message) -> Result<()> {
        if let (FIRST_STREAM, Message::Accept { features, .. }, None) = (stream, message, &self.rings)
            && features & RING != 0
        {
            let (memory, file) = Memory::create()?;
            (self.rings, self.ring_to_pass) = (Some(Rings::new(memory)), Some(file));
        }
        Ok(())
    }

    /// Starts a message. [`Self::flush`] must have returned true since the last.
    pub(super) fn send(&mut self, envelope: Envelope) -> Result<()> {
        self.notice_agreement(envelope.stream, &envelope.message)?;
        let frames_before = self.wire.frames_started;
        if let Some(rings) = self.rings.as_mut().filter(|_| envelope.descriptor.is_none()) {
            if rings.push(self.wire.encode(envelope.stream, &envelope.message), frames_before)? {
                self.must_wake_peer |= rings.must_wake_peer();
                return Ok(());
            }
            self.wire.start_encoded(None);
            rings.publish(self.wire.frames_started);
        } else {
            self.start_on_socket(envelope);
        }
        self.is_writing_message = true;
        Ok(())
    }

    fn start_on_socket(&mut self, envelope: Envelope) {
        self.wire.start(envelope);
        self.rings.iter().for_each(|rings| rings.publish(self.wire.frames_started));
    }

    /// Writes what the socket will take, and says whether that was all.
    pub(super) fn flush(&mut self) -> Result<bool> {
        while self.wire.flush()? {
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

    /// Whether the peer may have all of the last message that was [sent](Self::send).
    pub(super) fn has_written_last(&self) -> bool {
        !self.is_writing_message
    }

    /// Call before sleeping on the socket, and then [`Self::wake_up`]. False if there is something to receive already.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        self.socket != Socket::Closed
            && !self.wire.has_whole_frame()
            && self.rings.as_mut().is_none_or(|rings| rings.prepare_to_sleep(self.wire.frames_read))
    }

    pub(super) fn wake_up(&mut self) {
        self.rings.iter_mut().for_each(Rings::wake_up);
        self.check_socket();
    }

    pub(super) fn watch(&self) -> Option<Watch> {
        self.rings.as_ref()?.watch(self.wire.frames_read)
    }
}
