//! Waiting for receivers.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs};

use cuarrow_base::{Condvar, Generation, Mutex};
use cuarrow_memory::Result;
use cuarrow_memory::{IoContext, check_not_forked};
use rustix::event::{PollFd, PollFlags, epoll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::request::{Caller, Request};
use crate::transport::{Bound, Deadline, poll};

/// Beyond this many connections that have yet to say what they want, the oldest is dropped.
const MOST_SILENT_CALLERS: usize = 256;

/// A Unix socket on which receivers ask for streams. Its path is removed on drop.
///
/// Only processes of the same user are admitted, unless you [admit](Self::admit_user) others. See the [crate](crate) for an example.
pub struct Listener {
    bound: Bound,
    /// Watches the socket and the callers.
    poller: OwnedFd,
    other_users: Vec<u32>,
    /// `None` while a thread is in `accept` with them.
    callers: Mutex<Option<VecDeque<Caller>>>,
    returned: Condvar,
    timeout: Option<Duration>,
    generation: Generation,
}

impl Listener {
    /// Listens at `path`, replacing the socket of a listener that has died.
    ///
    /// Fails if a live listener, or anything but a socket, is there. An empty file, `path` with `.lock`
    /// added, exists beside the socket while it is in use.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let (bound, poller) =
            (Bound::new(path.as_ref())?, epoll::create(epoll::CreateFlags::CLOEXEC).or_io("cannot listen")?);
        watch(&poller, &bound.socket)?;
        Ok(Self {
            bound,
            poller,
            other_users: Vec::new(),
            callers: Mutex::new(Some(VecDeque::new())),
            returned: Condvar::default(),
            timeout: None,
            generation: Generation::current(),
        })
    }

    /// Limits each wait in [`accept`](Self::accept). By default there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Admits the processes of another user too. The socket's file is opened to all, and credentials then decide.
    ///
    /// That user gets copies of what is sent, unless its request is answered with [`Request::share_memory`].
    pub fn admit_user(&mut self, user_id: u32) -> Result<()> {
        fs::set_permissions(self.path(), fs::Permissions::from_mode(0o666))
            .or_io("cannot open the socket to others")?;
        self.other_users.push(user_id);
        Ok(())
    }

    /// The socket's absolute path.
    pub fn path(&self) -> &Path {
        self.bound.path()
    }

    /// A descriptor for an event loop, readable when [`accept`](Self::accept) has something to look at. Call that with
    /// a timeout of zero, since a caller may not have finished its request.
    pub fn poll_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Waits for a receiver's request. Connections that stay silent or talk nonsense hold up no others.
    pub fn accept(&self) -> Result<Request> {
        check_not_forked(self.generation)?;
        let deadline = Deadline::after(self.timeout);
        let mut callers = loop {
            if let Some(callers) = self.callers.lock().take() {
                break callers;
            }
            let left = deadline.remaining("a receiver")?;
            let slot = self.callers.lock();
            if slot.is_none() {
                drop(self.returned.wait(slot, left));
            }
        };
        let request = self.serve(&mut callers, deadline);
        *self.callers.lock() = Some(callers);
        self.returned.notify_all();
        request
    }

    fn serve(&self, callers: &mut VecDeque<Caller>, deadline: Deadline) -> Result<Request> {
        loop {
            // Callers go first if this fails: it is most likely their descriptors that are lacking.
            let (socket, failure) =
                self.next_socket().map_or_else(|error| (None, Some(error)), |socket| (socket, None));
            if let Some(socket) = socket {
                match Caller::new(socket, &self.other_users)
                    .and_then(|caller| watch(&self.poller, caller.wire.socket()).map(|()| caller))
                {
                    Ok(caller) => callers.push_back(caller),
                    Err(error) => tracing::debug!(%error, "refused a connection"),
                }
            }
            for _ in 0..callers.len() {
                let Some(mut caller) = callers.pop_front() else { break };
                match caller.wire.try_receive().transpose() {
                    None => callers.push_back(caller),
                    Some(greeting) => {
                        _ = epoll::delete(&self.poller, caller.wire.socket());
                        match greeting.and_then(|greeting| caller.into_request(greeting)) {
                            Ok(request) => return Ok(request),
                            Err(error) => tracing::debug!(%error, "dropped a connection"),
                        }
                    }
                }
            }
            match failure {
                Some(error) if callers.is_empty() => return Err(error),
                None if callers.len() <= MOST_SILENT_CALLERS => {}
                _ => drop(callers.pop_front()),
            }
            poll(&mut [PollFd::new(&self.poller, PollFlags::IN)], deadline.remaining("a receiver")?)?;
        }
    }

    fn next_socket(&self) -> Result<Option<OwnedFd>> {
        match accept_with(&self.bound.socket, SocketFlags::CLOEXEC) {
            Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => Ok(None),
            accepted => accepted.map(Some).or_io("cannot accept a connection"),
        }
    }
}

fn watch(poller: &OwnedFd, socket: impl AsFd) -> Result<()> {
    epoll::add(poller, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .or_io("cannot watch a socket")
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("path", &self.path()).finish_non_exhaustive()
    }
}
