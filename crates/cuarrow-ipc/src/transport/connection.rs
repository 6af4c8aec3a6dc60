//! Passing messages between a [`Role`] and its socket, without ever waiting.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags};

use super::bell::Bell;
use super::wire::{RETRY, Read, Wire};
use super::{Unshared, poll};
use crate::protocol::{EndedLeases, Message, Role};

/// The longest that a busy connection goes without being looked at.
pub(super) const NAP: Duration = Duration::from_millis(1);
const SHORTEST_DEVICE_POLL: Duration = Duration::from_micros(10);
/// A peer that never stops writing must not keep us from everything else.
const READS_A_TURN: usize = 256;

/// One end of the pipe whose closing says that the receiver holds nothing. Unlike a socket, a pipe
/// cannot fail or be shut down, so nothing but that and the receiver's death closes it.
pub(crate) enum Lifeline {
    /// The sender's end.
    Watched(Arc<Unshared>),
    /// The receiver's end.
    Held(#[expect(dead_code, reason = "held until it is closed")] Unshared),
}

/// A connection goes through these in order.
enum State {
    Open(Box<Wire>, Lifeline),
    /// No more messages can pass, but leases remain.
    Leased(Lifeline),
    Closed,
}

pub(super) struct Connection<R> {
    pub(super) role: R,
    state: State,
    awaiting_device_since: Option<Instant>,
    /// A descriptor that is readable while the role is ready, and whether it is now.
    flag: Option<(Arc<Bell>, bool)>,
}

impl<R: Role> Connection<R> {
    pub(super) fn new(role: R, wire: Wire, lifeline: Lifeline) -> Self {
        Self { role, state: State::Open(wire.into(), lifeline), awaiting_device_since: None, flag: None }
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    /// Hands the role what has arrived.
    pub(super) fn read(&mut self) {
        let State::Open(wire, _) = &mut self.state else { return };
        let mut read_some = || {
            for _ in 0..READS_A_TURN {
                let read = wire.read()?;
                while let Some(message) = wire.decode()? {
                    self.role.receive(message, &mut wire.descriptors)?;
                }
                if read != Read::More {
                    return Ok(read);
                }
            }
            Ok(Read::More)
        };
        match read_some() {
            Ok(Read::More | Read::Drained) => {}
            Ok(Read::Closed) => self.disconnect(None),
            Err(error) => self.disconnect(Some(error)),
        }
    }

    /// Writes what the role has to say, until the socket is full.
    pub(super) fn write(&mut self) {
        while let State::Open(wire, _) = &mut self.state {
            match wire.flush() {
                Ok(true) => match self.role.next() {
                    Some(envelope) => {
                        self.awaiting_device_since = None;
                        wire.start(envelope);
                    }
                    None => return,
                },
                Ok(false) => return,
                Err(error) => {
                    // A peer that has gone may have left messages, and they count.
                    self.read();
                    return self
                        .disconnect(Some(error).filter(|error| error.kind() != ErrorKind::Disconnected));
                }
            }
        }
    }

    /// Does what was put off until the writing was done, and ends the connection if it is over. Drop the result unlocked.
    pub(super) fn finish_turn(&mut self) -> EndedLeases {
        if let State::Leased(Lifeline::Watched(pipe)) = &self.state {
            let mut descriptors = [PollFd::new(pipe, PollFlags::empty())];
            if poll(&mut descriptors, Some(Duration::ZERO)).is_ok()
                && descriptors[0].revents().contains(PollFlags::HUP)
            {
                self.role.peer_gone();
            }
        }
        let ended = self.role.tidy();
        if self.role.awaits_device() {
            self.awaiting_device_since.get_or_insert_with(Instant::now);
        }
        if !self.is_closed() && self.role.is_done() {
            self.disconnect(None);
            self.state = State::Closed;
            tracing::debug!("a channel has closed");
        }
        self.update_flag();
        ended
    }

    pub(super) fn has_flag(&self) -> bool {
        self.flag.is_some()
    }

    pub(super) fn set_flag(&mut self, flag: &Arc<Bell>) {
        self.flag.get_or_insert_with(|| (flag.clone(), false));
        self.update_flag();
    }

    pub(super) fn update_flag(&mut self) {
        if let Some((flag, is_raised)) = &mut self.flag
            && *is_raised != self.role.is_ready()
        {
            *is_raised = !*is_raised;
            if *is_raised { flag.sound() } else { flag.silence() }
        }
    }

    /// The descriptor to sleep on, and its events.
    pub(super) fn watched(&self) -> Option<(Arc<Unshared>, PollFlags)> {
        match &self.state {
            State::Open(wire, _) if wire.is_flushed() || wire.is_throttled() => {
                Some((wire.socket().clone(), PollFlags::IN))
            }
            State::Open(wire, _) => Some((wire.socket().clone(), PollFlags::IN | PollFlags::OUT)),
            // A hang-up is always reported.
            State::Leased(Lifeline::Watched(pipe)) => Some((pipe.clone(), PollFlags::empty())),
            State::Leased(Lifeline::Held(_)) | State::Closed => None,
        }
    }

    /// When to look again at what sends no notice. The longer the device takes, the less often.
    pub(super) fn retry_in(&self) -> Option<Duration> {
        let device = self.awaiting_device_since.filter(|_| self.role.awaits_device());
        let device = device.map(|since| (since.elapsed() / 8).clamp(SHORTEST_DEVICE_POLL, NAP));
        device.or_else(|| matches!(&self.state, State::Open(wire, _) if wire.is_throttled()).then_some(RETRY))
    }

    fn disconnect(&mut self, error: Option<Error>) {
        self.state = match mem::replace(&mut self.state, State::Closed) {
            State::Open(mut wire, lifeline) => {
                if let Some(error) = &error {
                    tracing::debug!(%error, "a channel has broken");
                    let is_sender = matches!(lifeline, Lifeline::Watched(_));
                    wire.send_last(if is_sender { Message::Abort } else { Message::Cancel }(
                        error.to_string(),
                    ));
                }
                wire.close();
                self.role.disconnected(error);
                State::Leased(lifeline)
            }
            later => later,
        }
    }
}
