//! Opening a stream: on a connection of its own, or on the one that this process already has to a server.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_memory::IoContext;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::{Receiver, ReceiverBuilder};
use crate::protocol::{
    Envelope, FIRST_STREAM, FROM_SENDER, LONGEST_REQUEST, LONGEST_TEXT, Message, RING, Receiving, STREAMS,
    VERSION,
};
use crate::transport::{
    self, Credentials, Deadline, Lifeline, Link, SocketId, Spin, Unshared, Wire, check_peer,
};

const AWAITED: &str = "the sender's reply";
/// How many existing connections a request tries before it makes its own. A server of an earlier release shares none.
const MOST_TRIES: usize = 4;

/// By the server's socket, and the user that this process was when it connected.
type Links = HashMap<(SocketId, u32), (Weak<Link<Receiving>>, Credentials)>;

/// This process's connections to servers. Each lasts, by its own thread, until it has been idle for some time.
static LINKS: PerProcess<Mutex<Links>> = PerProcess::new();

/// One stream of a connection, which is given up on drop.
pub(crate) struct Subscription {
    pub(crate) link: Arc<Link<Receiving>>,
    pub(super) stream: u64,
    pub(crate) peer: Credentials,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.link.update(|receiving| receiving.drop_stream(self.stream));
    }
}

impl ReceiverBuilder {
    /// Opens a connection for this stream alone. `attachment` goes with the request.
    pub(super) fn open_alone(
        &self,
        socket: OwnedFd,
        attachment: Option<OwnedFd>,
        deadline: Deadline,
    ) -> Result<Receiver> {
        self.check_lengths()?;
        self.await_answer(self.greet(socket, attachment, RING)?, deadline)
    }

    /// Opens a stream on this process's connection to the server at `path`, and makes one if there is none.
    pub(crate) fn open_shared(&self, path: &Path) -> Result<Receiver> {
        self.check_lengths()?;
        let (deadline, user) = (Deadline::after(self.timeout), rustix::process::geteuid().as_raw());
        // The connections that have been found to take no more streams.
        let mut spent = Vec::<Arc<Link<Receiving>>>::new();
        let find = |links: &Links, id: &SocketId, spent: &[Arc<_>]| {
            let (link, peer) = links.get(&(id.clone(), user)).filter(|_| spent.len() < MOST_TRIES)?;
            Some((link.upgrade().filter(|link| !spent.iter().any(|other| Arc::ptr_eq(link, other)))?, *peer))
        };
        loop {
            let id = SocketId::at(path);
            let known = id.as_ref().and_then(|id| find(&LINKS.get().lock(), id, &spent));
            if let Some((link, peer)) = known {
                match self.open_on(&link, peer, deadline)? {
                    Some(receiver) => return Ok(receiver),
                    None => spent.push(link),
                }
                continue;
            }
            let socket = transport::connect(path, self.waits_for_listener, deadline)?;
            // Otherwise there is no telling which server has answered.
            let Some(id) = id.filter(|id| SocketId::at(path).as_ref() == Some(id)) else { continue };
            let mut links = LINKS.get().lock();
            if find(&links, &id, &spent).is_none() {
                let first = self.greet(socket, None, RING | STREAMS)?;
                links.retain(|_, (link, _)| link.strong_count() > 0);
                links.insert((id, user), (Arc::downgrade(&first.link), first.peer));
                drop(links);
                return self.await_answer(first, deadline);
            }
        }
    }

    /// `None` if the connection takes no more streams, as when its server has stopped or is of an earlier release.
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
        let Some(stream) = link.wait((deadline, AWAITED), &mut Spin::never(), |_| (), open)? else {
            return Ok(None);
        };
        match self.await_answer(Subscription { link: link.clone(), stream, peer }, deadline) {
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
        let (request, label) = (self.request.len(), self.label.len());
        if request <= LONGEST_REQUEST && label <= LONGEST_TEXT {
            return Ok(());
        }
        let message = format!("a request may have 1 MiB and a label 4 KiB, not {request} and {label} bytes");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    /// Starts a connection, whose first turn writes `Hello`.
    fn greet(&self, socket: OwnedFd, attachment: Option<OwnedFd>, features: u64) -> Result<Subscription> {
        let peer = check_peer(socket.as_fd(), &self.other_users)?;
        let (watched, held) = Unshared::pipe().or_io("cannot create a pipe")?;
        let (label, request) = (self.label.clone(), self.request.clone());
        let (mut wire, message) =
            (Wire::new(socket, FROM_SENDER), Message::Hello { version: VERSION, features, label, request });
        wire.start(Envelope { stream: FIRST_STREAM, message, descriptor: Some(watched) });
        wire.attachments.extend(attachment);
        let lifeline = Lifeline { pipe: held.into(), is_senders: false };
        let link = Link::start(wire, lifeline, |bell| Receiving::new(features, self.device.clone(), bell))?;
        Ok(Subscription { link, stream: FIRST_STREAM, peer })
    }

    fn await_answer(&self, subscription: Subscription, deadline: Deadline) -> Result<Receiver> {
        let (Subscription { link, stream, .. }, mut spin) =
            (&subscription, Spin::up_to(self.spin.min(Spin::BRIEF)));
        let (device, schema) =
            link.wait((deadline, AWAITED), &mut spin, |_| (), |receiving| receiving.answer(*stream))?;
        Ok(Receiver::new(subscription, schema, device, self))
    }
}
