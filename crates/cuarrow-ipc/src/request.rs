//! A receiver's request for a stream, from the handshake until the sender answers it.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_base::ForkGeneration;
use cuarrow_memory::share::check_sharing;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result, check_not_forked, check_same_device};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use crate::copying::Copying;
use crate::protocol::{
    DEFAULT_WINDOW, FIRST_STREAM, LIMITS_ON_RECEIVER, MAX_WINDOW, Message, RING, Sending, StreamParams,
    schema, violation,
};
use crate::sender::Sender;
use crate::transport::{CloseOnFork, Credentials, Deadline, FramedSocket, Lifeline, Link, check_peer};

/// A connection that has not yet sent its `Hello`.
pub(crate) struct PendingConnection {
    pub(crate) socket: FramedSocket,
    peer: Credentials,
}

impl PendingConnection {
    /// Fails, and tells the peer why, unless the peer belongs to this user or to one of `other_users`.
    pub(crate) fn new(socket: OwnedFd, other_users: &[u32]) -> Result<Self> {
        let mut socket = FramedSocket::new(socket, LIMITS_ON_RECEIVER);
        let peer = check_peer(socket.fd().as_fd(), other_users);
        let peer = peer.inspect_err(|error| socket.send_last(Message::refusal(error)))?;
        Ok(Self { socket, peer })
    }

    /// Checks the connection's first message, and the descriptors that came with it.
    pub(crate) fn into_request(self, hello: Message) -> Result<Request> {
        let Self { mut socket, peer } = self;
        let descriptors = std::mem::take(&mut socket.descriptors).into_iter().collect::<Result<Vec<_>>>();
        let busy = |error: &Error| Message::refusal(&Error::new(ErrorKind::Busy, error.to_string()));
        let mut descriptors = descriptors.inspect_err(|error| socket.send_last(busy(error)))?.into_iter();
        let (Message::Hello { version: 1.., features, label, request }, Some(lifeline)) =
            (hello, descriptors.next().filter(is_read_end))
        else {
            let error = violation("it did not open with a Hello that has a version and a lifeline");
            socket.send_last(Message::refusal(&error));
            return Err(error);
        };
        let attachment = descriptors.next();
        let generation = ForkGeneration::current();
        Ok(Request {
            socket,
            lifeline: Lifeline { pipe: CloseOnFork::new(lifeline).into(), is_sender: true },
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

/// A lifeline must be the reading end of a pipe, because only that end reports a hang-up when the other end closes.
fn is_read_end(file: &OwnedFd) -> bool {
    fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_fifo())
        && fcntl_getfl(file)
            .is_ok_and(|flags| !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::PATH))
}

/// A receiver's request for a stream, to be answered with [`reply`](Self::reply) or
/// [`reject`](Self::reject). Dropping it closes the connection.
pub struct Request {
    socket: FramedSocket,
    lifeline: Lifeline,
    /// The features that the receiver supports.
    features: u64,
    label: String,
    body: Bytes,
    /// The second descriptor of `Hello`, if there was one. The table server's `put` uses it.
    pub(crate) attachment: Option<OwnedFd>,
    pub(crate) peer: Credentials,
    window: usize,
    may_copy: bool,
    /// Whether the receiver must not map the memory that the batches are in, because it belongs to another user.
    pub(crate) copies_everything: bool,
    generation: ForkGeneration,
}

impl Request {
    /// Reads a request from a socket that is already connected, such as one of a pair. This user must have created the
    /// other end. Only a [`Listener`](crate::Listener) admits other users.
    pub fn from_socket(socket: UnixStream, timeout: Option<Duration>) -> Result<Self> {
        let mut connection = PendingConnection::new(socket.into(), &[])?;
        let hello = connection.socket.receive(Deadline::after(timeout), "the receiver's request")?;
        connection.into_request(hello)
    }

    /// What the receiver asked for. Its meaning is up to you.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The label that the receiver gave itself.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// The id of the process that connected, if it is visible from this process's PID namespace.
    pub fn process_id(&self) -> Option<u32> {
        self.peer.process_id
    }

    /// The user id that the process had when it connected.
    pub fn user_id(&self) -> u32 {
        self.peer.user_id
    }

    /// Makes it an error to send a buffer that would have to be copied.
    #[must_use]
    pub fn forbid_copies(mut self) -> Self {
        self.may_copy = false;
        self
    }

    /// Lets a receiver of another user map the batches' memory, as a receiver of this user does.
    ///
    /// By default, such a receiver gets copies, in memory that is used for nothing else. With this option, it can read
    /// everything that is ever stored in the same chunks of the pool. On a GPU, it can also overwrite that data.
    #[must_use]
    pub fn share_memory(mut self) -> Self {
        self.copies_everything = false;
        self
    }

    /// Sets how many batches may be sent but not yet taken by the receiver. The range is 1 to 65,536, and the default
    /// is 16.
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
        let params = self.params(&schema, ctx, out).and_then(|params| Ok((params, self.copying(ctx, out)?)));
        let (params, copying) = params.inspect_err(|error| self.socket.send_last(Message::refusal(error)))?;
        let link =
            Link::start(self.socket, self.lifeline, |notifier| Sending::new(self.features & RING, notifier))?;
        link.update(|sending| _ = sending.accept(FIRST_STREAM, params));
        tracing::debug!(label = self.label, process = self.peer.process_id, "a channel has opened");
        Ok(Sender::new(link, schema, ctx.device().clone(), copying))
    }

    /// Converts this to a server's connection, whose first event is this request. The link has no thread yet.
    pub(crate) fn into_served_link(self, features: u64) -> Result<Arc<Link<Sending>>> {
        Link::new(self.socket, self.lifeline, |notifier| {
            Sending::new(self.features & features, notifier).served(self.label, self.body)
        })
    }

    /// Refuses the request. The receiver gets an [`ErrorKind::Rejected`] with up to 4 KiB of `reason`.
    pub fn reject(self, reason: &str) {
        self.refuse(&Error::new(ErrorKind::Rejected, reason));
    }

    pub(crate) fn refuse(mut self, error: &Error) {
        tracing::debug!(%error, "a request has been refused");
        if self.generation.is_current() {
            self.socket.send_last(Message::refusal(error));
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

    fn params(&self, schema: &SchemaRef, ctx: &ExecContext, out: &Resource) -> Result<StreamParams> {
        if !(1..=MAX_WINDOW).contains(&self.window) {
            let message = format!("a window must be from 1 to {MAX_WINDOW} batches, not {}", self.window);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        check_same_device("context", ctx.device(), "resource", out.device())?;
        check_sharing(ctx.device())?;
        let device = ctx.device().uuid();
        let window = self.window as u32;
        Ok(StreamParams { device, schema: schema::encode(schema)?, window })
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
        let (reading, writing) = rustix::pipe::pipe().unwrap();
        let (socket, _) = UnixStream::pair().unwrap();
        assert_eq!([&reading, &writing, &socket.into()].map(is_read_end), [true, false, false]);
    }
}
