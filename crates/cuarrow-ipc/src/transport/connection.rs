//! Passes messages between an [`Endpoint`] and its peer, without blocking.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};

use super::duplex::{Arrival, Duplex};
use super::framed_socket::{FramedSocket, THROTTLE_DELAY};
use super::ring::RingWatch;
use super::{CloseOnFork, poll};
use crate::protocol::{EndedLeases, Endpoint, Message};

/// The longest time for which an active connection goes unchecked.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(1);
const MIN_DEVICE_POLL: Duration = Duration::from_micros(10);
/// Limits one turn, so that a peer that never stops writing cannot starve all other work.
const MAX_MESSAGES_PER_TURN: usize = 256;
/// Limits the last read from a peer that has gone. It is more messages than a socket and a ring can hold.
const MAX_MESSAGES_AFTER_CLOSE: usize = 1 << 20;

/// One end of the lifeline: a pipe that the receiver closes when it no longer uses any of the sender's memory.
///
/// Unlike a socket, a pipe cannot fail or be shut down. It closes only when the receiver closes it, or dies.
pub(crate) struct Lifeline {
    pub(crate) pipe: Arc<CloseOnFork>,
    /// Whether this is the reading end, which the sender holds.
    pub(crate) is_sender: bool,
}

/// A connection goes through these states in order.
enum State {
    Open(Box<Duplex>, Lifeline),
    /// No more messages can pass, but leases remain.
    Leased(Lifeline),
    Closed,
}

pub(super) struct Connection<E> {
    pub(super) endpoint: E,
    state: State,
    awaiting_device_since: Option<Instant>,
}

impl<E: Endpoint> Connection<E> {
    pub(super) fn new(endpoint: E, socket: FramedSocket, lifeline: Lifeline) -> Self {
        Self {
            endpoint,
            state: State::Open(Duplex::new(socket).into(), lifeline),
            awaiting_device_since: None,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// Makes the next [`Self::read`] check the socket, so that it notices a peer that has only just gone.
    pub(super) fn check_socket(&mut self) {
        if let State::Open(duplex, _) = &mut self.state {
            duplex.check_socket();
        }
    }

    /// Gives the endpoint the messages that have arrived, until `has_enough` returns true. Returns whether anything
    /// happened.
    pub(super) fn read(&mut self, has_enough: impl FnMut(&mut E) -> bool) -> bool {
        let made_progress = self.read_messages(MAX_MESSAGES_PER_TURN, has_enough);
        let State::Leased(Lifeline { pipe, .. }) = &self.state else { return made_progress };
        // `poll` always reports a hang-up at the reading end and an error at the writing end, so no events are
        // requested.
        let mut descriptors = [PollFd::new(pipe, PollFlags::empty())];
        let is_gone = poll(&mut descriptors, Some(Duration::ZERO)).is_ok()
            && descriptors[0].revents().intersects(PollFlags::HUP | PollFlags::ERR);
        if is_gone {
            self.endpoint.on_peer_gone();
        }
        made_progress || is_gone
    }

    fn read_messages(&mut self, limit: usize, mut has_enough: impl FnMut(&mut E) -> bool) -> bool {
        let State::Open(duplex, _) = &mut self.state else { return false };
        let mut count = 0;
        let mut read_to_end = || -> Result<bool> {
            while count < limit && !has_enough(&mut self.endpoint) {
                if count == 0 {
                    duplex.start_turn();
                }
                match duplex.receive()? {
                    Arrival::Message(stream, message) => {
                        self.endpoint.receive(stream, message, duplex.descriptors())?
                    }
                    Arrival::Handled => {}
                    Arrival::Nothing => break,
                    Arrival::End => return Ok(true),
                }
                count += 1;
            }
            Ok(false)
        };
        match read_to_end() {
            Ok(false) => return count > 0,
            Ok(true) => self.disconnect(None),
            Err(error) => self.disconnect(Some(error)),
        }
        true
    }

    /// Writes the endpoint's messages until there are no more, or the socket is full. Returns whether anything
    /// happened.
    pub(super) fn write(&mut self) -> bool {
        let State::Open(duplex, _) = &mut self.state else { return false };
        let mut made_progress = !duplex.socket.is_flushed();
        let mut write_all = || -> Result<()> {
            while duplex.flush()?
                && let Some(envelope) = self.endpoint.next_message()
            {
                made_progress = true;
                self.awaiting_device_since = None;
                duplex.send(envelope)?;
            }
            Ok(())
        };
        let Err(error) = write_all() else { return made_progress };
        if error.kind() != ErrorKind::Disconnected {
            self.disconnect(Some(error));
            return true;
        }
        // A peer that has gone may have left messages behind, and they must still be handled.
        duplex.check_socket();
        self.read_messages(MAX_MESSAGES_AFTER_CLOSE, |_| false);
        self.disconnect(None);
        true
    }

    /// Lets the endpoint do its deferred work, and closes the connection if the endpoint is done.
    ///
    /// Release the link's lock before dropping the result.
    pub(super) fn finish_turn(&mut self) -> EndedLeases {
        let ended = self.endpoint.finish_turn();
        if self.endpoint.awaits_device() {
            self.awaiting_device_since.get_or_insert_with(Instant::now);
        }
        if !self.is_closed() && self.endpoint.is_done() {
            self.disconnect(None);
            self.state = State::Closed;
            tracing::debug!("a connection has closed");
        }
        ended
    }

    /// Returns the descriptor to sleep on and the events to wait for. Call [`Self::wake_up`] after the sleep.
    ///
    /// Returns `None` if there is work to do now.
    pub(super) fn prepare_to_sleep(&mut self) -> Option<(Arc<CloseOnFork>, PollFlags)> {
        match &mut self.state {
            State::Open(duplex, _) => duplex.prepare_to_sleep().then(|| {
                let is_blocked = !duplex.socket.is_flushed() && !duplex.socket.is_throttled();
                (
                    duplex.socket.fd().clone(),
                    if is_blocked { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN },
                )
            }),
            State::Leased(Lifeline { pipe, .. }) => Some((pipe.clone(), PollFlags::empty())),
            State::Closed => None,
        }
    }

    pub(super) fn wake_up(&mut self) {
        if let State::Open(duplex, _) = &mut self.state {
            duplex.wake_up();
        }
    }

    /// Returns a way to spin on the peer's ring, if there is a ring.
    pub(super) fn watch(&self) -> Option<RingWatch> {
        let State::Open(duplex, _) = &self.state else { return None };
        duplex.watch()
    }

    /// How soon to check again on something that sends no event: the device, or a throttled socket. The longer the
    /// device has taken so far, the longer the interval.
    pub(super) fn retry_in(&self) -> Option<Duration> {
        let device = self.awaiting_device_since.filter(|_| self.endpoint.awaits_device());
        let device = device.map(|since| (since.elapsed() / 8).clamp(MIN_DEVICE_POLL, POLL_INTERVAL));
        let is_throttled = || matches!(&self.state, State::Open(duplex, _) if duplex.socket.is_throttled());
        device.or_else(|| is_throttled().then_some(THROTTLE_DELAY))
    }

    /// Closes the socket, after telling the peer of `error` if there is one. The lifeline stays open.
    fn disconnect(&mut self, error: Option<Error>) {
        self.state = match mem::replace(&mut self.state, State::Closed) {
            State::Open(mut duplex, lifeline) => {
                if let Some(error) = &error {
                    tracing::debug!(%error, "a connection has broken");
                    let last_message = if lifeline.is_sender { Message::Abort } else { Message::Cancel };
                    duplex.socket.send_last(last_message(error.to_string()));
                }
                if duplex.has_written_last() {
                    self.endpoint.on_written();
                }
                duplex.socket.close();
                self.endpoint.on_disconnected(error);
                State::Leased(lifeline)
            }
            later => later,
        }
    }
}
