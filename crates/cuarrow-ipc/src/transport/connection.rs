//! Passing messages between a [`Role`] and its peer, without ever waiting.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};

use super::duplex::{Arrival, Duplex};
use super::ring::Watch;
use super::wire::{RETRY, Wire};
use super::{Unshared, poll};
use crate::protocol::{EndedLeases, Message, Role};

/// The longest that a busy connection goes without being looked at.
pub(super) const NAP: Duration = Duration::from_millis(1);
const SHORTEST_DEVICE_POLL: Duration = Duration::from_micros(10);
/// A peer that never stops writing must not keep us from everything else.
const MESSAGES_A_TURN: usize = 256;
/// More messages than a socket and a ring can hold.
const MOST_LEFT_BEHIND: usize = 1 << 20;

/// One end of the pipe whose closing says that the receiver holds nothing. Unlike a socket, a pipe
/// cannot fail or be shut down, so nothing but that and the receiver's death closes it.
pub(crate) struct Lifeline {
    pub(crate) pipe: Arc<Unshared>,
    pub(crate) is_senders: bool,
}

/// A connection goes through these in order.
enum State {
    Open(Box<Duplex>, Lifeline),
    /// No more messages can pass, but leases remain.
    Leased(Lifeline),
    Closed,
}

pub(super) struct Connection<R> {
    pub(super) role: R,
    state: State,
    awaiting_device_since: Option<Instant>,
}

impl<R: Role> Connection<R> {
    pub(super) fn new(role: R, wire: Wire, lifeline: Lifeline) -> Self {
        Self { role, state: State::Open(Duplex::new(wire).into(), lifeline), awaiting_device_since: None }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// Has the next [`Self::read`] notice a peer that has gone, even a moment ago.
    pub(super) fn check_socket(&mut self) {
        if let State::Open(duplex, _) = &mut self.state {
            duplex.check_socket();
        }
    }

    /// Hands the role what has arrived, until it `has_enough`. Says whether anything happened.
    pub(super) fn read(&mut self, has_enough: impl FnMut(&mut R) -> bool) -> bool {
        let has_news = self.read_messages(MESSAGES_A_TURN, has_enough);
        let State::Leased(Lifeline { pipe, .. }) = &self.state else { return has_news };
        // A hang-up at the reading end, and an error at the writing end, are always reported.
        let mut descriptors = [PollFd::new(pipe, PollFlags::empty())];
        let is_gone = poll(&mut descriptors, Some(Duration::ZERO)).is_ok()
            && descriptors[0].revents().intersects(PollFlags::HUP | PollFlags::ERR);
        if is_gone {
            self.role.peer_gone();
        }
        has_news || is_gone
    }

    fn read_messages(&mut self, most: usize, mut has_enough: impl FnMut(&mut R) -> bool) -> bool {
        let State::Open(duplex, _) = &mut self.state else { return false };
        let mut count = 0;
        let mut read_to_end = || -> Result<bool> {
            while count < most && !has_enough(&mut self.role) {
                if count == 0 {
                    duplex.start_turn();
                }
                match duplex.receive()? {
                    Arrival::Message(stream, message) => {
                        self.role.receive(stream, message, duplex.descriptors())?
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

    /// Writes what the role has to say, until the socket is full. Says whether anything happened.
    pub(super) fn write(&mut self) -> bool {
        let State::Open(duplex, _) = &mut self.state else { return false };
        let mut has_news = !duplex.wire.is_flushed();
        let mut write_all = || -> Result<()> {
            while duplex.flush()?
                && let Some(envelope) = self.role.next()
            {
                (has_news, self.awaiting_device_since) = (true, None);
                duplex.send(envelope)?;
            }
            Ok(())
        };
        let Err(error) = write_all() else { return has_news };
        if error.kind() != ErrorKind::Disconnected {
            self.disconnect(Some(error));
            return true;
        }
        // A peer that has gone may have left messages, and they count.
        duplex.check_socket();
        self.read_messages(MOST_LEFT_BEHIND, |_| false);
        self.disconnect(None);
        true
    }

    /// Does what was put off until the writing was done, and ends the connection if it is over. Drop the result unlocked.
    pub(super) fn finish_turn(&mut self) -> EndedLeases {
        let ended = self.role.tidy();
        if self.role.awaits_device() {
            self.awaiting_device_since.get_or_insert_with(Instant::now);
        }
        if !self.is_closed() && self.role.is_done() {
            self.disconnect(None);
            self.state = State::Closed;
            tracing::debug!("a connection has closed");
        }
        ended
    }

    /// The descriptor to sleep on, and its events. `None` if there is something to do now. Otherwise, call
    /// [`Self::wake_up`] after the sleep.
    pub(super) fn prepare_to_sleep(&mut self) -> Option<(Arc<Unshared>, PollFlags)> {
        match &mut self.state {
            State::Open(duplex, _) => duplex.prepare_to_sleep().then(|| {
                let is_blocked = !duplex.wire.is_flushed() && !duplex.wire.is_throttled();
                (
                    duplex.wire.socket().clone(),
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

    pub(super) fn watch(&self) -> Option<Watch> {
        let State::Open(duplex, _) = &self.state else { return None };
        duplex.watch()
    }

    /// When to look again at what sends no notice. The longer the device takes, the less often.
    pub(super) fn retry_in(&self) -> Option<Duration> {
        let device = self.awaiting_device_since.filter(|_| self.role.awaits_device());
        let device = device.map(|since| (since.elapsed() / 8).clamp(SHORTEST_DEVICE_POLL, NAP));
        let is_throttled = || matches!(&self.state, State::Open(duplex, _) if duplex.wire.is_throttled());
        device.or_else(|| is_throttled().then_some(RETRY))
    }

    fn disconnect(&mut self, error: Option<Error>) {
        self.state = match mem::replace(&mut self.state, State::Closed) {
            State::Open(mut duplex, lifeline) => {
                if let Some(error) = &error {
                    tracing::debug!(%error, "a connection has broken");
                    let farewell = if lifeline.is_senders { Message::Abort } else { Message::Cancel };
                    duplex.wire.send_last(farewell(error.to_string()));
                }
                if duplex.has_written_last() {
                    self.role.written();
                }
                duplex.wire.close();
                self.role.disconnected(error);
                State::Leased(lifeline)
            }
            later => later,
        }
    }
}
