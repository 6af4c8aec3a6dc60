//! The socket on which a sender waits for receivers.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use cuarrow_base::{Condvar, ForkGeneration, Mutex};
use cuarrow_memory::{IoContext, Result, check_not_forked};
use rustix::event::{PollFd, PollFlags, epoll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::request::{PendingConnection, Request};
use crate::transport::{BoundSocket, Deadline, poll};

/// If more connections than this have not yet sent their request, the oldest is dropped.
const MAX_PENDING: usize = 256;

/// A Unix socket on which receivers ask for streams. Its path is removed on drop.
///
/// Only processes of the same user are admitted, unless you [admit](Self::admit_user) others. See the [crate's docs](crate) for an example.
pub struct Listener {
    bound: BoundSocket,
    /// An epoll instance that watches the socket and the pending connections.
    poller: OwnedFd,
    other_users: Vec<u32>,
    /// The connections that have not yet sent their request. A thread in `accept` takes them, and leaves `None`.
    pending: Mutex<Option<VecDeque<PendingConnection>>>,
    /// Signalled when a thread puts `pending` back.
    pending_returned: Condvar,
    timeout: Option<Duration>,
    generation: ForkGeneration,
}

impl Listener {
    /// Listens at `path`, replacing the socket of a listener that has died.
    ///
    /// Fails if a live listener, or anything but a socket, is at the path. While the socket is in use, an empty lock
    /// file exists beside it, named `path` with `.lock` added.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let bound = BoundSocket::new(path.as_ref())?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC).io_context("cannot listen")?;
        watch(&poller, &bound.socket)?;
        Ok(Self {
            bound,
            poller,
            other_users: Vec::new(),
            pending: Mutex::new(Some(VecDeque::new())),
            pending_returned: Condvar::default(),
            timeout: None,
            generation: ForkGeneration::current(),
        })
    }

    /// Limits each wait in [`accept`](Self::accept). By default there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Also admits the processes of another user. The socket's file becomes writable by everyone, and each connection
    /// is then checked by its credentials.
    ///
    /// That user gets copies of what is sent, unless its request is answered with [`Request::share_memory`].
    pub fn admit_user(&mut self, user_id: u32) -> Result<()> {
        fs::set_permissions(self.path(), fs::Permissions::from_mode(0o666))
            .io_context("cannot open the socket to others")?;
        self.other_users.push(user_id);
        Ok(())
    }

    /// The socket's absolute path.
    pub fn path(&self) -> &Path {
        self.bound.path()
    }

    /// A descriptor for an event loop, which is readable when [`accept`](Self::accept) has work to do. Call `accept`
    /// with a timeout of zero, because the receiver may not have sent its whole request yet.
    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Waits for a receiver's request. A connection that sends nothing, or invalid bytes, does not delay the others.
    pub fn accept(&self) -> Result<Request> {
        check_not_forked(self.generation)?;
        let deadline = Deadline::after(self.timeout);
        let mut pending = loop {
            if let Some(pending) = self.pending.lock().take() {
                break pending;
            }
            let left = deadline.remaining("a receiver")?;
            let slot = self.pending.lock();
            if slot.is_none() {
                drop(self.pending_returned.wait(slot, left));
            }
        };
        let request = self.wait_for_request(&mut pending, deadline);
        *self.pending.lock() = Some(pending);
        self.pending_returned.notify_all();
        request
    }

    fn wait_for_request(
        &self,
        pending: &mut VecDeque<PendingConnection>,
        deadline: Deadline,
    ) -> Result<Request> {
        loop {
            // If this fails, the process has most likely run out of descriptors. Pending connections are then dropped,
            // oldest first, before the error is returned.
            let (socket, failure) =
                self.next_socket().map_or_else(|error| (None, Some(error)), |socket| (socket, None));
            if let Some(socket) = socket {
                match PendingConnection::new(socket, &self.other_users)
                    .and_then(|connection| watch(&self.poller, connection.socket.fd()).map(|()| connection))
                {
                    Ok(connection) => pending.push_back(connection),
                    Err(error) => tracing::debug!(%error, "refused a connection"),
                }
            }
            for _ in 0..pending.len() {
                let Some(mut connection) = pending.pop_front() else { break };
                match connection.socket.try_receive().transpose() {
                    None => pending.push_back(connection),
                    Some(hello) => {
                        _ = epoll::delete(&self.poller, connection.socket.fd());
                        match hello.and_then(|hello| connection.into_request(hello)) {
                            Ok(request) => return Ok(request),
                            Err(error) => tracing::debug!(%error, "dropped a connection"),
                        }
                    }
                }
            }
            match failure {
                Some(error) if pending.is_empty() => return Err(error),
                None if pending.len() <= MAX_PENDING => {}
                _ => drop(pending.pop_front()),
            }
            poll(&mut [PollFd::new(&self.poller, PollFlags::IN)], deadline.remaining("a receiver")?)?;
        }
    }

    fn next_socket(&self) -> Result<Option<OwnedFd>> {
        match accept_with(&self.bound.socket, SocketFlags::CLOEXEC) {
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => Ok(None),
            accepted => accepted.map(Some).io_context("cannot accept a connection"),
        }
    }
}

fn watch(poller: &OwnedFd, socket: impl AsFd) -> Result<()> {
    epoll::add(poller, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .io_context("cannot watch a socket")
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("path", &self.path()).finish_non_exhaustive()
    }
}
