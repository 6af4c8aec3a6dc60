//! Waking whichever thread is asleep on a connection. It costs a system call only if one is.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use cuarrow_memory::IoContext;
use cuarrow_memory::Result;
use rustix::event::{EventfdFlags, eventfd};

use crate::protocol::{Doorbell, Flag};

const QUIET: u8 = 0;
const RUNG: u8 = 1;
const LISTENING: u8 = 2;

/// An eventfd. It also serves as the flag that an event loop polls.
pub(crate) struct Bell {
    state: AtomicU8,
    pub(super) event: OwnedFd,
}

impl Bell {
    pub(super) fn new() -> Result<Self> {
        let event =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).or_io("cannot create an eventfd")?;
        Ok(Self { state: AtomicU8::new(QUIET), event })
    }

    /// Call before looking at the mailbox.
    pub(super) fn reset(&self) {
        self.state.store(QUIET, SeqCst);
    }

    /// Call before sleeping on the event. False if the bell has rung since it was reset.
    pub(super) fn listen(&self) -> bool {
        self.state.compare_exchange(QUIET, LISTENING, SeqCst, SeqCst).is_ok()
    }

    /// Makes the event readable. This fails only when it already is.
    pub(super) fn sound(&self) {
        let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
    }

    /// Makes the event unreadable. This fails only when it already is.
    pub(super) fn silence(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

impl Flag for Bell {
    fn set(&self, is_raised: bool) {
        if is_raised { self.sound() } else { self.silence() }
    }
}

impl Doorbell for Bell {
    fn ring(&self) {
        if self.state.swap(RUNG, SeqCst) == LISTENING {
            self.sound();
        }
    }
}
