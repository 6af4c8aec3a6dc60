//! Sockets, rings and threads, around the protocol.

mod address;
mod bell;
mod connection;
mod duplex;
mod interrupt;
mod link;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod replay;
mod ring;
mod unshared;
mod waiting;
mod wire;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

pub(crate) use address::{Bound, SocketId, connect};
pub(crate) use bell::Bell;
pub(crate) use connection::Lifeline;
use cuarrow_memory::IoContext;
use cuarrow_memory::{Error, ErrorKind, Result};
pub use interrupt::interruptible;
pub(crate) use link::{Link, prepare_thread};
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
pub(crate) use unshared::Unshared;
pub(crate) use waiting::{Deadline, Spin};
pub(crate) use wire::Wire;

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

    /// Checks that the process is of this user, or of one of the `others`.
    pub(crate) fn check(self, others: &[u32]) -> Result<()> {
        match rustix::process::geteuid().as_raw() {
            ours if ours == self.user_id || others.contains(&self.user_id) => Ok(()),
            ours => Err(Error::new(
                ErrorKind::Rejected,
                format!("the peer is user {}, whom user {ours} has not admitted", self.user_id),
            )),
        }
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
    let peer = Credentials { process_id: Some(peer.pid as u32).filter(|&id| id != 0), user_id: peer.uid };
    peer.check(others).map(|()| peer)
}
