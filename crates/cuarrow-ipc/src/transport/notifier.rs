//! Waking a thread that sleeps in `poll`: an application's event loop, or the thread that sleeps on a connection.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use cuarrow_memory::{IoContext, Result};
use rustix::event::{EventfdFlags, eventfd};

use crate::protocol::{Notify, ReadyFlag};

/// A non-blocking Linux eventfd.
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub(super) fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .io_context("cannot create an eventfd")
    }

    /// Makes the descriptor readable. The write can fail only if it is readable already.
    pub(super) fn signal(&self) {
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable. The read can fail only if it is unreadable already.
    pub(super) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl ReadyFlag for EventFd {
    fn set(&self, is_ready: bool) {
        if is_ready { self.signal() } else { self.clear() }
    }
}

// The states of a `Notifier`.
const IDLE: u8 = 0;
const NOTIFIED: u8 = 1;
const SLEEPING: u8 = 2;

/// Wakes the thread that sleeps on a connection. A notification costs a system call only if a thread is asleep.
pub(super) struct Notifier {
    state: AtomicU8,
    pub(super) event: EventFd,
}

impl Notifier {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { state: AtomicU8::new(IDLE), event: EventFd::new()? })
    }

    /// Forgets earlier notifications. Call this before checking for work, so that a later notification is not missed.
    pub(super) fn reset(&self) {
        self.state.store(IDLE, SeqCst);
    }

    /// Call this before sleeping on `event`. Returns false if there has been a notification since the last reset.
    pub(super) fn prepare_to_sleep(&self) -> bool {
        self.state.compare_exchange(IDLE, SLEEPING, SeqCst, SeqCst).is_ok()
    }
}

impl Notify for Notifier {
    fn notify(&self) {
        if self.state.swap(NOTIFIED, SeqCst) == SLEEPING {
            self.event.signal();
        }
    }
}
