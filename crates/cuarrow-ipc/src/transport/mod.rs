//! Sockets and threads, around the protocol.

mod address;
mod bell;
mod connection;
mod interrupt;
mod link;
mod unshared;
mod wire;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

pub(crate) use address::{Bound, connect};
pub(crate) use connection::Lifeline;
use cuarrow_memory::__private::IoContext;
use cuarrow_memory::{Error, ErrorKind, Result};
pub use interrupt::interruptible;
pub(crate) use link::Link;
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
pub(crate) use unshared::Unshared;
pub(crate) use wire::Wire;

/// When a wait gives up, if ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    end: Option<Instant>,
    /// Until then, the wait keeps checking instead of sleeping.
    spin_end: Option<Instant>,
}

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self { end: timeout.and_then(|timeout| Instant::now().checked_add(timeout)), spin_end: None }
    }

    pub(crate) fn spinning_until(self, spin_end: Option<Instant>) -> Self {
        Self { spin_end, ..self }
    }

    fn is_spinning(self) -> bool {
        self.spin_end.is_some_and(|end| Instant::now() < end)
    }

    /// How long to sleep, if that is limited. Fails when no time is left, saying what was `awaited`.
    ///
    /// This may run a signal handler, so call it with no lock held.
    pub(crate) fn remaining(self, awaited: &str) -> Result<Option<Duration>> {
        match self.end.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => {
                Err(Error::new(ErrorKind::TimedOut, format!("timed out waiting for {awaited}")))
            }
            left => interrupt::shorten(left),
        }
    }
}

/// Sleeps until a descriptor is ready or the time is up. May return early.
pub(crate) fn poll(descriptors: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(descriptors, timeout.as_ref()) {
        Err(Errno::INTR) => Ok(()),
        polled => polled.map(drop).or_io("cannot wait on a socket"),
    }
}

/// The process at the other end of a socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Credentials {
    /// None if it is in another namespace.
    pub(crate) process_id: Option<u32>,
    pub(crate) user_id: u32,
}

impl Credentials {
    pub(crate) fn is_another_user(self) -> bool {
        self.user_id != rustix::process::geteuid().as_raw()
    }
}

/// Checks that the peer is a process of this user, or of one of the `others`.
pub(crate) fn check_peer(socket: BorrowedFd<'_>, others: &[u32]) -> Result<Credentials> {
    // Through libc, because rustix's process id cannot be zero.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the socket is open, and the pointers are to a `ucred` and its size.
    if unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    } != 0
    {
        return Err(io::Error::last_os_error()).or_io("cannot read the peer's credentials");
    }
    match rustix::process::geteuid().as_raw() {
        ours if ours == peer.uid || others.contains(&peer.uid) => {
            Ok(Credentials { process_id: Some(peer.pid as u32).filter(|&id| id != 0), user_id: peer.uid })
        }
        ours => Err(Error::new(
            ErrorKind::Rejected,
            format!("the peer is user {}, whom user {ours} has not admitted", peer.uid),
        )),
    }
}
