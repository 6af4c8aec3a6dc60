//! Opens a stream, either on a new connection or on the connection that this process already has to a server.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};

use super::{Receiver, ReceiverBuilder};
use crate::protocol::{
    Envelope, FIRST_STREAM, LIMITS_ON_SENDER, MAX_REQUEST_LEN, MAX_TEXT_LEN, Message, RING, Receiving,
    STREAMS, VERSION,
};
use crate::transport::{
    self, CloseOnFork, Credentials, Deadline, FramedSocket, Lifeline, Link, SocketId, Spin, check_peer,
};

const AWAITED: &str = "the sender's reply";
/// How many existing connections a request tries before it makes its own. A server of an earlier release lets none be
/// shared.
const MAX_TRIES: usize = 4;

/// The key is the server's socket, and the user id that this process had when it connected.
type Links = HashMap<(SocketId, u32), KnownLink>;

struct KnownLink {
    link: Weak<Link<Receiving>>,
    peer: Credentials,
}

/// This process's connections to servers. Each is owned by its background thread, which ends after the connection has
/// been idle for some time.
static LINKS: PerProcess<Mutex<Links>> = PerProcess::new();

/// One stream of a connection. Dropping this cancels the stream.
pub(crate) struct StreamHandle {
    pub(crate) link: Arc<Link<Receiving>>,
    pub(super) stream: u64,
    pub(crate) peer: Credentials,
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        self.link.update(|receiving| receiving.drop_stream(self.stream));
    }
}

impl ReceiverBuilder {
    /// Opens a stream on a connection that no other stream will share. `attachment` is sent with the request.
    pub(super) fn open_exclusive(
        &self,
        socket: OwnedFd,
        attachment: Option<OwnedFd>,
        deadline: Deadline,
    ) -> Result<Receiver> {
        self.check_lengths()?;
        self.await_answer(self.start_connection(socket, attachment, RING)?, deadline)
    }

    /// Opens a stream on this process's connection to the server at `path`. Connects first if there is no such
    /// connection.
    pub(crate) fn open_shared(&self, path: &Path) -> Result<Receiver> {
        self.check_lengths()?;
        let deadline = Deadline::after(self.timeout);
        let user = rustix::process::geteuid().as_raw();
        // The connections that turned out to accept no more streams.
        let mut exhausted = Vec::<Arc<Link<Receiving>>>::new();
        let find = |links: &Links, id: &SocketId, exhausted: &[Arc<_>]| {
            let KnownLink { link, peer } =
                links.get(&(id.clone(), user)).filter(|_| exhausted.len() < MAX_TRIES)?;
            Some((
                link.upgrade().filter(|link| !exhausted.iter().any(|other| Arc::ptr_eq(link, other)))?,
                *peer,
            ))
        };
        loop {
            let id = SocketId::at(path);
            let known = id.as_ref().and_then(|id| find(&LINKS.get().lock(), id, &exhausted));
            if let Some((link, peer)) = known {
                match self.open_on(&link, peer, deadline)? {
                    Some(receiver) => return Ok(receiver),
                    None => exhausted.push(link),
                }
                continue;
            }
            let socket = transport::connect(path, self.waits_for_listener, deadline)?;
            // If the socket's file changed while connecting, it is not known which server answered, so start again.
            let Some(id) = id.filter(|id| SocketId::at(path).as_ref() == Some(id)) else { continue };
            let mut links = LINKS.get().lock();
            if find(&links, &id, &exhausted).is_none() {
                let first = self.start_connection(socket, None, RING | STREAMS)?;
                links.retain(|_, known| known.link.strong_count() > 0);
                links.insert((id, user), KnownLink { link: Arc::downgrade(&first.link), peer: first.peer });
                drop(links);
                return self.await_answer(first, deadline);
            }
        }
    }

    /// Opens a stream on an existing connection. Returns `None` if the connection accepts no more streams, as when its
    /// server has stopped or is of an earlier release.
    fn open_on(
        &self,
        link: &Arc<Link<Receiving>>,
        peer: Credentials,
        deadline: Deadline,
    ) -> Result<Option<Receiver>> {
        peer.check(&self.other_users)?;
        let open = |receiving: &mut Receiving| {
            let is_shared = receiving.is_shared()?;
            Some(Ok(is_shared.then(|| receiving.open(self.label.clone(), self.request.clone()))))
        };
        let Some(stream) = link.wait(deadline, AWAITED, &mut Spin::never(), |_| (), open)? else {
            return Ok(None);
        };
        match self.await_answer(StreamHandle { link: link.clone(), stream, peer }, deadline) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::Busy)
                    && link.peek(Receiving::is_shared)? == Some(false) =>
            {
                Ok(None)
            }
            answer => answer.map(Some),
        }
    }

    fn check_lengths(&self) -> Result<()> {
        let request = self.request.len();
        let label = self.label.len();
        if request <= MAX_REQUEST_LEN && label <= MAX_TEXT_LEN {
            return Ok(());
        }
        let message = format!("a request may have 1 MiB and a label 4 KiB, not {request} and {label} bytes");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    /// Starts a connection. Its first turn writes `Hello`.
    fn start_connection(
        &self,
        socket: OwnedFd,
        attachment: Option<OwnedFd>,
        features: u64,
    ) -> Result<StreamHandle> {
        let peer = check_peer(socket.as_fd(), &self.other_users)?;
        let (reading_end, writing_end) = CloseOnFork::pipe().io_context("cannot create a pipe")?;
        let label = self.label.clone();
        let request = self.request.clone();
        let mut socket = FramedSocket::new(socket, LIMITS_ON_SENDER);
        let message = Message::Hello { version: VERSION, features, label, request };
        socket.start(Envelope { stream: FIRST_STREAM, message, descriptor: Some(reading_end) });
        socket.attachments.extend(attachment);
        let lifeline = Lifeline { pipe: writing_end.into(), is_sender: false };
        let link = Link::start(socket, lifeline, |notifier| {
            Receiving::new(features, self.device.clone(), notifier)
        })?;
        Ok(StreamHandle { link, stream: FIRST_STREAM, peer })
    }

    fn await_answer(&self, handle: StreamHandle, deadline: Deadline) -> Result<Receiver> {
        let StreamHandle { link, stream, .. } = &handle;
        let mut spin = Spin::up_to(self.spin.min(Spin::BRIEF));
        let (device, schema) =
            link.wait(deadline, AWAITED, &mut spin, |_| (), |receiving| receiving.answer(*stream))?;
        Ok(Receiver::new(handle, schema, device, self))
    }
}
