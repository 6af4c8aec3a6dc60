//! A receiver that is waiting for its answer.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_base::Generation;
use cuarrow_memory::share::check_sharing;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result, check_not_forked, check_same_device};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use crate::copying::Copying;
use crate::protocol::{
    DEFAULT_WINDOW, FIRST_STREAM, FROM_RECEIVER, Message, RING, Sending, Terms, WIDEST_WINDOW, schema,
    violation,
};
use crate::sender::Sender;
use crate::transport::{Credentials, Deadline, Lifeline, Link, Unshared, Wire, check_peer};

/// A connection that has yet to say what it wants.
pub(crate) struct Caller {
    pub(crate) wire: Wire,
    peer: Credentials,
}

impl Caller {
    pub(crate) fn new(socket: OwnedFd, other_users: &[u32]) -> Result<Self> {
        let mut wire = Wire::new(socket, FROM_RECEIVER);
        let peer = check_peer(wire.socket().as_fd(), other_users);
        let peer = peer.inspect_err(|error| wire.send_last(Message::refusal(error)))?;
        Ok(Self { wire, peer })
    }

    pub(crate) fn into_request(self, greeting: Message) -> Result<Request> {
        let Self { mut wire, peer } = self;
        let descriptors = std::mem::take(&mut wire.descriptors).into_iter().collect::<Result<Vec<_>>>();
        let busy = |error: &Error| Message::refusal(&Error::new(ErrorKind::Busy, error.to_string()));
        let mut descriptors = descriptors.inspect_err(|error| wire.send_last(busy(error)))?.into_iter();
        let (Message::Hello { version: 1.., features, label, request }, Some(lifeline)) =
            (greeting, descriptors.next().filter(is_read_end))
        else {
            let error = violation("it did not open with a Hello that has a version and a lifeline");
            wire.send_last(Message::refusal(&error));
            return Err(error);
        };
        let (attachment, generation) = (descriptors.next(), Generation::current());
        Ok(Request {
            wire,
            lifeline: Lifeline { pipe: Unshared::new(lifeline).into(), is_senders: true },
            features,
            label,
            body: request,
            attachment,
            peer,
            window: DEFAULT_WINDOW,
            may_copy: true,
            copies_everything: peer.is_another_user(),
            generation,
        })
    }
}

/// Only the reading end of a pipe reports a hang-up when the other closes.
fn is_read_end(file: &OwnedFd) -> bool {
    fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo())
        && fcntl_getfl(file)
            .is_ok_and(|flags| !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::PATH))
}

/// A receiver's request for a stream, to be answered with [`reply`](Self::reply) or
/// [`reject`](Self::reject). Dropping it closes the connection.
pub struct Request {
    wire: Wire,
    lifeline: Lifeline,
    /// Those that the receiver has.
    features: u64,
    label: String,
    body: Bytes,
    /// A second descriptor, which the table server has a use for.
    pub(crate) attachment: Option<OwnedFd>,
    pub(crate) peer: Credentials,
    window: usize,
    may_copy: bool,
    /// Whether the receiver must be kept out of the memory that the batches lie in.
    pub(crate) copies_everything: bool,
    generation: Generation,
}

impl Request {
    /// Reads the request from a socket that is already connected, such as one of a pair. Its other end must have
    /// been made by this user; only a [`Listener`](crate::Listener) admits others.
    pub fn from_socket(socket: UnixStream, timeout: Option<Duration>) -> Result<Self> {
        let mut caller = Caller::new(socket.into(), &[])?;
        let greeting = caller.wire.receive(Deadline::after(timeout), "the receiver's request")?;
        caller.into_request(greeting)
    }

    /// What the receiver asked for. Its meaning is up to you.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// What the receiver calls itself.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The process that connected, if it is visible from this one's namespace.
    pub fn process_id(&self) -> Option<u32> {
        self.peer.process_id
    }

    /// The user that the process had when it connected.
    pub fn user_id(&self) -> u32 {
        self.peer.user_id
    }

    /// Makes it an error to send a buffer that would have to be copied.
    #[must_use]
    pub fn forbid_copies(mut self) -> Self {
        self.may_copy = false;
        self
    }

    /// Lets a receiver of another user map the batches' memory, as one of this user does.
    ///
    /// By default it gets copies, in memory that serves only it. With this, it can read all that ever lies in the same chunks
    /// of the pool, and on a GPU it can overwrite that too.
    #[must_use]
    pub fn share_memory(mut self) -> Self {
        self.copies_everything = false;
        self
    }

    /// How many batches may be sent and not yet taken by the receiver: from 1 to 65,536, and 16 by default.
    ///
    /// Batches that the receiver has taken do not count, however long it keeps them.
    #[must_use]
    pub fn window(mut self, batches: usize) -> Self {
        self.window = batches;
        self
    }

    /// Starts a stream of batches with this schema, on the context's device. Does not wait for the receiver.
    ///
    /// Buffers that cannot be shared will be copied to `out`, on the context's stream. The copies for another user are
    /// in a pool of their own, and count against the limit of `out`.
    pub fn reply(mut self, schema: SchemaRef, ctx: &ExecContext, out: &Resource) -> Result<Sender> {
        check_not_forked(self.generation)?;
        let terms = self.terms(&schema, ctx, out).and_then(|terms| Ok((terms, self.copying(ctx, out)?)));
        let (terms, copying) = terms.inspect_err(|error| self.wire.send_last(Message::refusal(error)))?;
        let link = Link::start(self.wire, self.lifeline, |bell| Sending::new(self.features & RING, bell))?;
        link.update(|sending| _ = sending.accept(FIRST_STREAM, terms));
        tracing::debug!(label = self.label, process = self.peer.process_id, "a channel has opened");
        Ok(Sender::new(link, schema, ctx.device().clone(), copying))
    }

    /// Makes a server's connection, which has no thread yet, and this request as its first event.
    pub(crate) fn into_served_link(self, features: u64) -> Result<Arc<Link<Sending>>> {
        Link::new(self.wire, self.lifeline, |bell| {
            Sending::new(self.features & features, bell).served(self.label, self.body)
        })
    }

    /// Refuses the request. The receiver gets an [`ErrorKind::Rejected`] with up to 4 KiB of `reason`.
    pub fn reject(self, reason: &str) {
        self.refuse(&Error::new(ErrorKind::Rejected, reason));
    }

    pub(crate) fn refuse(mut self, error: &Error) {
        tracing::debug!(%error, "a request has been refused");
        if self.generation.is_current() {
            self.wire.send_last(Message::refusal(error));
        }
    }

    fn copying(&self, ctx: &ExecContext, out: &Resource) -> Result<Copying> {
        match (self.copies_everything, self.may_copy) {
            (false, false) => Ok(Copying::Forbidden),
            (false, true) => Ok(Copying::Unshareable(ctx.clone(), out.clone())),
            (true, true) => Copying::everything(ctx, out),
            (true, false) => Err(Error::new(
                ErrorKind::InvalidArgument,
                "copies are forbidden, but the receiver is another user, who gets copies unless `share_memory` is set",
            )),
        }
    }

    fn terms(&self, schema: &SchemaRef, ctx: &ExecContext, out: &Resource) -> Result<Terms> {
        if !(1..=WIDEST_WINDOW).contains(&self.window) {
            let message = format!("a window must be from 1 to {WIDEST_WINDOW} batches, not {}", self.window);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        check_same_device("context", ctx.device(), "resource", out.device())?;
        check_sharing(ctx.device())?;
        let (device, window) = (ctx.device().uuid(), self.window as u32);
        Ok(Terms { device, schema: schema::encode(schema)?, window })
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("label", &self.label)
            .field("body", &self.body)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifeline_is_the_reading_end_of_a_pipe() {
        let ((reading, writing), (socket, _)) = (rustix::pipe::pipe().unwrap(), UnixStream::pair().unwrap());
        assert_eq!([&reading, &writing, &socket.into()].map(is_read_end), [true, false, false]);
    }
}
