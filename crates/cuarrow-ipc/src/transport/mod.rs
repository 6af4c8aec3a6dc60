//! The I/O and the threads that carry the [protocol](crate::protocol)'s messages.
//!
//! Each layer owns the one above it in this table:
//!
//! | layer | what it adds |
//! | --- | --- |
//! | [`FramedSocket`] | Frames and file descriptors over a Unix socket. The handshake needs only this layer. |
//! | [`Duplex`](duplex::Duplex) | A ring in each direction. It merges the ring and the socket into one ordered sequence. |
//! | [`Connection`](connection::Connection) | The protocol's state machine, which gives and takes the messages, and the lifeline. |
//! | [`Link`] | A lock, blocking waits and a background thread. Senders and receivers hold a link. |
//!
//! A connection works in *turns*. In one turn, a thread that holds the link's lock reads what has arrived, writes what
//! is ready, and does any deferred work. A turn never blocks.

mod address;
mod close_on_fork;
mod connection;
mod duplex;
mod framed_socket;
mod interrupt;
mod link;
mod notifier;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod replay;
mod ring;
mod waiting;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

pub(crate) use address::{BoundSocket, SocketId, connect};
pub(crate) use close_on_fork::CloseOnFork;
pub(crate) use connection::Lifeline;
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};
pub(crate) use framed_socket::FramedSocket;
pub use interrupt::interruptible;
pub(crate) use link::{Link, prepare_thread};
pub(crate) use notifier::EventFd;
use rustix::event::{PollFd, Timespec};
use rustix::io::Errno;
pub(crate) use waiting::{Deadline, Spin};

/// Sleeps until a descriptor is ready or the timeout has passed. A signal makes it return early.
pub(crate) fn poll(descriptors: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(descriptors, timeout.as_ref()) {
        Err(Errno::INTR) => Ok(()),
        polled => polled.map(drop).io_context("cannot wait on a socket"),
    }
}

/// The process at the other end of a socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Credentials {
    /// `None` if the process is in another PID namespace.
    pub(crate) process_id: Option<u32>,
    pub(crate) user_id: u32,
}

impl Credentials {
    pub(crate) fn is_another_user(self) -> bool {
        self.user_id != rustix::process::geteuid().as_raw()
    }

    /// Checks that the process belongs to this user, or to one of the `others`.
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

/// Returns the peer's credentials, after checking that it belongs to this user or to one of the `others`.
pub(crate) fn check_peer(socket: BorrowedFd<'_>, others: &[u32]) -> Result<Credentials> {
    // This uses libc because the process id may be zero, which rustix's type does not allow.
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
        return Err(io::Error::last_os_error()).io_context("cannot read the peer's credentials");
    }
    let peer = Credentials { process_id: Some(peer.pid as u32).filter(|&id| id != 0), user_id: peer.uid };
    peer.check(others).map(|()| peer)
}
